// A PEFT folder: adapter_config.json, and adapter_model.safetensors with each module's A and B.
// Temper adds temper_adapter.json, which tells its source model from others of the same shape.
#ifndef TEMPER_ENGINE_FORMATS_ADAPTER_H_
#define TEMPER_ENGINE_FORMATS_ADAPTER_H_

#include <map>
#include <span>
#include <string>

#include "engine/formats/manifest.h"
#include "engine/job/source_model.h"

namespace temper::engine {

// The source model, as a job names it.
struct SourceName {
  std::string source;
  std::string revision;
};

// An adapter that a job starts from.
class SourceAdapter {
 public:
  // Throws a JobError unless the folder holds a plain LoRA adapter made for this model.
  SourceAdapter(fs::path dir, const SourceModel& source, const SourceName& name);

  const LoraConfig& lora() const { return lora_; }
  void Read(const std::string& name, int64_t first, std::span<float> out) const;
  std::string Fingerprint() const;

 private:
  void RequireShapes(ModelConfig config) const;

  const fs::path dir_;
  std::map<std::string, StoredTensor> tensors_;
  LoraConfig lora_;
};

// Writes the adapter's own three files into `dir`, with fp32 weights. `config` has the LoRA.
void ExportAdapter(const SourceModel& source, const SourceName& name, const ModelConfig& config,
                   CheckpointReader& checkpoint, const fs::path& dir);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FORMATS_ADAPTER_H_

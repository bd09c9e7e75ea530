#ifndef TEMPER_ENGINE_JOB_SOURCE_MODEL_H_
#define TEMPER_ENGINE_JOB_SOURCE_MODEL_H_

#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/formats/safetensors.h"
#include "engine/model/config.h"
#include "engine/model/parameters.h"

namespace temper::engine {

// The Hugging Face folder that a job starts from. Only headers are read up front.
class SourceModel {
 public:
  struct WeightFile {
    std::string name;
    std::vector<StoredTensor> tensors;
  };

  // Throws a JobError unless the folder holds exactly the language model that its config
  // describes. With `random_init` only the config is read.
  SourceModel(fs::path dir, bool random_init);
  SourceModel(const SourceModel&) = delete;
  SourceModel& operator=(const SourceModel&) = delete;

  const fs::path& dir() const { return dir_; }
  bool random_init() const { return random_init_; }
  const ModelConfig& config() const { return config_; }
  const ParameterLayout& layout() const { return layout_; }
  // With `random_init`, the files that an export would have.
  const std::vector<WeightFile>& files() const { return files_; }
  int64_t WeightBytes() const;

  // The parameter whose value a tensor of files() takes, or null if it is not trained.
  const Parameter* ParameterFor(const std::string& name) const;

  void Read(const std::string& name, int64_t first, std::span<float> out) const;
  // A bf16 tensor can be read as it is stored.
  bool IsBf16(const std::string& name) const;
  void Read(const std::string& name, int64_t first, std::span<uint16_t> out) const;

  // Tells models apart by the config, the tensors' headers and the first bytes of each.
  std::string Fingerprint() const;

 private:
  void InventFiles();
  void Validate() const;

  const fs::path dir_;
  const bool random_init_;
  const std::string config_text_;
  std::vector<WeightFile> files_;
  const ModelConfig config_;
  const ParameterLayout layout_;
  std::map<std::string, const Parameter*> parameters_;
  std::map<std::string, std::pair<const WeightFile*, const StoredTensor*>> tensors_;
};

inline constexpr char kWeightIndexName[] = "model.safetensors.index.json";
inline constexpr char kSingleWeightFileName[] = "model.safetensors";

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_JOB_SOURCE_MODEL_H_

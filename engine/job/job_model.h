#ifndef TEMPER_ENGINE_JOB_JOB_MODEL_H_
#define TEMPER_ENGINE_JOB_JOB_MODEL_H_

#include <optional>
#include <string>
#include <vector>

#include "engine/formats/adapter.h"
#include "engine/job/source_model.h"

namespace temper::engine {

// spec.proto's LoraSpec, with what the job left out still unset.
struct LoraSettings {
  std::optional<int64_t> rank;
  std::optional<double> alpha;
  std::vector<std::string> targets;
  bool merge = false;
};

struct ModelSettings {
  SourceName name;
  fs::path dir;
  bool random_init = false;
  fs::path adapter_dir;  // Empty: a new adapter, if any.
  std::optional<LoraSettings> lora;
  bool fp8 = false;
};

// What a job trains: its source, and with LoRA the adapters on it.
class JobModel {
 public:
  // Throws a JobError for whatever cannot be trained.
  JobModel(ModelSettings given, int64_t tokens_per_micro_batch);

  // Whether the job's results include a whole model.
  bool ExportsModel() const { return !settings.lora || settings.lora->merge; }
  // The part of the job's identity that these decide.
  JobIdentity Identity() const;

  const ModelSettings settings;
  const SourceModel source;
  const std::optional<SourceAdapter> adapter;
  const ModelConfig config;
  const ParameterLayout layout;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_JOB_JOB_MODEL_H_

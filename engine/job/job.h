#ifndef TEMPER_ENGINE_JOB_JOB_H_
#define TEMPER_ENGINE_JOB_JOB_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "engine/formats/manifest.h"
#include "engine/job/batches.h"
#include "engine/job/job_model.h"
#include "engine/job/learning_rate.h"
#include "engine/step/engine.h"
#include "engine/step/planner.h"

namespace temper::engine {

// A job's spec and prepared inputs, as the engine needs them.
struct Job {
  std::string id;
  ModelSettings model;
  fs::path train_dir;
  std::string train_fingerprint;
  fs::path eval_dir;  // Empty: no evaluation.
  std::string eval_fingerprint;
  int eval_every_steps = 0;
  int early_stop_patience = 0;

  BatchSettings batches;
  OptimizerSettings optimizer;
  bool gpu = false;
  DType dtype = DType::kF32;
  Recompute recompute = Recompute::kAuto;
  EngineOptions engine;
  int ranks = 1;
  int shard_group = 0;
  int64_t memory_limit = 0;

  fs::path output_dir;
  int checkpoint_every_steps = 0;
  int keep_checkpoints = 0;
  bool keep_best = false;
  fs::path export_overlay_dir;
  // The README of a model or an adapter that is exported into a folder at a step.
  std::function<std::string(const fs::path& dir, int step, bool adapter)> readme;

  int first_traced_step = 0;
  int last_traced_step = 0;
  std::string trace_path;
};

// Opens and checks all that a job reads. Throws a JobError for whatever would stop it.
class JobInputs {
 public:
  // A step size of 0 becomes the one that the output folder records, or one a rank.
  explicit JobInputs(Job given);

  // For a device of this size (0: any), with this many ranks on each host. Without the device
  // itself, the request allows for the kernels that need the most memory.
  MemoryRequest Request(int64_t device_bytes, int ranks_per_host,
                        const Device* device = nullptr) const;

  const JobModel model;
  const Job job;
  const Dataset train;
  const std::optional<Dataset> eval;
  Batches batches;
  const JobIdentity identity;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_JOB_JOB_H_

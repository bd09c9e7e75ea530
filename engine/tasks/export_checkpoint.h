#ifndef TEMPER_ENGINE_TASKS_EXPORT_CHECKPOINT_H_
#define TEMPER_ENGINE_TASKS_EXPORT_CHECKPOINT_H_

#include "engine/job/job.h"

namespace temper::engine {

struct Exported {
  int step = 0;
  fs::path dir;
  bool adapter = false;
};

// Writes the adapter of a checkpoint into `staged`, to be renamed to `dir`.
void StageAdapter(const Job& job, const JobModel& model, CheckpointReader& checkpoint,
                  const fs::path& staged, const fs::path& dir);

// Writes a model from a checkpoint in the job's folder, the newest for step 0, into `dir` or, if
// that is empty, into model-step-N there. With LoRA and no merge it is an adapter, in
// adapter-step-N. Reads none of the job's data.
Exported ExportCheckpoint(const Job& job, int step, fs::path dir);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_EXPORT_CHECKPOINT_H_

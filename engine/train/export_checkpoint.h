#ifndef TEMPER_ENGINE_TRAIN_EXPORT_CHECKPOINT_H_
#define TEMPER_ENGINE_TRAIN_EXPORT_CHECKPOINT_H_

#include "engine/train/job.h"

namespace temper {

struct Exported {
  int step = 0;
  fs::path dir;
};

// Writes a model from a checkpoint in the job's folder, the newest for step 0, into `dir` or, if
// that is empty, into model-step-N there. Reads none of the job's data.
Exported ExportCheckpoint(const Job& job, int step, fs::path dir);

}  // namespace temper

#endif  // TEMPER_ENGINE_TRAIN_EXPORT_CHECKPOINT_H_

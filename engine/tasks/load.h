// Fills a rank's shards. Each reads only its own part, a few megabytes at a time.
#ifndef TEMPER_ENGINE_TASKS_LOAD_H_
#define TEMPER_ENGINE_TASKS_LOAD_H_

#include <cstdint>

#include "engine/formats/manifest.h"
#include "engine/job/job_model.h"
#include "engine/step/engine.h"

namespace temper::engine {

// What is trained comes from `checkpoint` unless that is null, with the optimiser's state if the
// job `resumes`, and the rest from the source. Weights that have no file are drawn as transformers
// and PEFT would, the same for any number of ranks.
void LoadState(const JobModel& model, uint32_t seed, CheckpointReader* checkpoint, bool resumes,
               Engine& engine);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_LOAD_H_

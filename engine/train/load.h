// Fills a rank's shards. Each reads only its own part, a few megabytes at a time.
#ifndef TEMPER_ENGINE_TRAIN_LOAD_H_
#define TEMPER_ENGINE_TRAIN_LOAD_H_

#include <cstdint>

#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/source_model.h"
#include "engine/train/engine.h"

namespace temper {

// With SourceModel::random_init, draws the weights as transformers would, and the same ones for
// any number of ranks.
void LoadSource(const SourceModel& source, uint32_t seed, Engine& engine);

void LoadCheckpoint(CheckpointReader& checkpoint, Engine& engine);

}  // namespace temper

#endif  // TEMPER_ENGINE_TRAIN_LOAD_H_

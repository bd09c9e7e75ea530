// A model's FSDP units as the state sees them, and the parts of its tensors that a rank holds.
#ifndef TEMPER_ENGINE_STEP_UNITS_H_
#define TEMPER_ENGINE_STEP_UNITS_H_

#include <vector>

#include "engine/model/layout.h"
#include "engine/state/state_memory.h"

namespace temper::engine {

// `dtype` is the one that the model computes in.
std::vector<UnitShape> UnitShapesOf(const ModelConfig& config, const ModelLayout& layout,
                                    DType dtype);

// The part of one parameter that lies in a rank's shard.
struct Piece {
  const Parameter* parameter;
  int unit;
  int64_t first;  // In the flattened tensor.
  int64_t size;
  int64_t offset;  // In the shard.
};

std::vector<Piece> PiecesOf(const ModelLayout& layout, const Topology& topology);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STEP_UNITS_H_

// Where each FSDP unit's weights, gradients and optimiser state lie, and the buffers through which
// they reach the model.
#ifndef TEMPER_ENGINE_STATE_STATE_MEMORY_H_
#define TEMPER_ENGINE_STATE_STATE_MEMORY_H_

#include <cstdint>
#include <vector>

#include "engine/comm/topology.h"
#include "engine/core/pools.h"
#include "engine/ops/ops.h"

namespace temper::engine {

// Elements of a unit that are trained.
struct Stretch {
  int64_t first = 0;
  int64_t size = 0;
  bool decays = false;
};

// Parameters that are stored, gathered and reduced as one flat tensor.
struct UnitShape {
  enum Role : uint8_t {
    kLayer,
    kEmbedding,  // Unless it is the head too.
    kHead,
    kReplicated,  // Every rank holds all of it, on its device.
  };

  struct Matrix {
    int64_t first, rows, cols;
  };

  Role role = kLayer;
  int64_t size = 0;
  DType dtype = DType::kF32;
  bool quantised = false;  // The model computes with FP8 weights.
  std::vector<Stretch> trained;
  std::vector<Matrix> matrices;  // Those of its linear layers.

  // What is trained needs its weights as they are, and has a copy in FP8 on the device.
  bool has_fp8_copy() const { return quantised && !trained.empty(); }
  bool only_fp8() const { return quantised && trained.empty(); }
  Shard ShardIn(const Topology& topology) const {
    return role == kReplicated ? Shard{0, size, size} : topology.ShardOf(size);
  }
};

// Which parts of a unit live in host memory.
struct Offloaded {
  bool weights = false;
  bool gradients = false;
  bool optimizer = false;

  bool any() const { return weights || gradients || optimizer; }
};

// plan.proto's MemoryPlan and spec.proto say what the switches mean.
struct StateSettings {
  std::vector<Offloaded> offloaded;  // For each unit.
  bool keeps_gathered = false;
  bool reduces_once = false;
  bool copies_within_hosts = false;
  bool bf16_moments = false;
  bool bf16_reductions = false;
};

struct UnitMemory {
  // Shard::capacity elements, each in its home. A frozen unit has only weights.
  AdamState shard;
  Tensor fp8_copy;
  Tensor scale;  // Of the FP8 weights, on the device.
  // On the device, for those of the shard's weights and gradients that live on the host.
  Tensor weight_window, gradient_window;
  // Empty unless the unit is sharded.
  Tensor whole_weights, whole_gradients;
  Tensor second_copy;  // This rank's part of its host's copy of the weights.
  // Units of one number take turns in the same memory. -1: the unit needs none.
  int weight_buffer = -1;
  int gradient_buffer = -1;
  // In the device's pool of gradients, whether or not this unit has any there.
  int64_t gradient_offset = 0;
};

struct StateMemory {
  // Layers take turns in two buffers. The embedding and the head, which are several layers large,
  // take turns in one of their own. The device's gradients lie in the reverse of the order in which
  // a backward pass writes them.
  StateMemory(const std::vector<UnitShape>& shapes, const Topology& topology,
              const StateSettings& settings, Arenas& device, Arenas& host);

  std::vector<UnitMemory> units;
  // State on the host is updated a stretch at a time, through each of these in turn.
  std::vector<AdamState> update_windows;
  mutable size_t updates = 0;  // Whose turn it is.
  Tensor reduction_staging;
  Tensor largest_weights;  // For each quantised unit.
  Tensor loading_window;   // For weights on their way to being held only in FP8.
};

// Elements `first` to `first + size` of each tensor that is not empty.
AdamState Slice(const AdamState& state, int64_t first, int64_t size);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STATE_STATE_MEMORY_H_

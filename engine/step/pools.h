// Every buffer of a rank, laid out before the first step.
#ifndef TEMPER_ENGINE_STEP_POOLS_H_
#define TEMPER_ENGINE_STEP_POOLS_H_

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "engine/comm/topology.h"
#include "engine/core/arena.h"
#include "engine/model/activations.h"
#include "engine/model/parameters.h"
#include "engine/step/schedule.h"

namespace temper::engine {

enum Pool : uint8_t {
  kWeights,
  kGradients,
  kOptimizer,
  kWeightBuffers,
  kGradientBuffers,
  kActivations,
  kWorkspace,
  kRuntime,  // CUDA's and NCCL's own.
  kPoolCount
};
inline constexpr std::array<std::string_view, kPoolCount> kPoolNames = {
    "weights",          "gradients",   "optimizer", "weight_buffers",
    "gradient_buffers", "activations", "workspace", "runtime"};

using PoolBytes = std::array<int64_t, kPoolCount>;
using Arenas = std::array<Arena, kPoolCount>;

// What all ranks add up at the end of a step, in fp64.
enum Total : uint8_t { kLossSum, kSquaredNorm, kStopVotes, kSaveVotes, kTraceVotes, kTotalCount };

struct RankMemory {
  RankMemory(const ModelConfig& config, const ParameterLayout& layout, const Topology& topology,
             const ActivationSettings& settings, Arenas& arenas);

  // For each unit, with Shard::capacity elements. A frozen unit has only weights.
  std::vector<AdamState> shards;
  // With FP8, each layer's shard of weights in that form, and the largest magnitude in each layer.
  std::vector<Operand> quantised;
  Tensor largest_weights;
  // Empty unless the state is sharded.
  std::array<Tensor, kBufferCount> weight_buffers;
  std::array<Tensor, kBufferCount> gradient_buffers;
  Activations activations;
  Tensor ops_scratch;
  Tensor totals;
  // If the small parameters are frozen, the place for the sums that fused kernels make anyway.
  Tensor small_gradients;
};

// Elements `first` to `first + size` of each tensor that is not empty.
AdamState Slice(const AdamState& state, int64_t first, int64_t size);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STEP_POOLS_H_

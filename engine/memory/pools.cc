#include "engine/memory/pools.h"

#include <algorithm>

namespace temper {

RankMemory::RankMemory(const ModelConfig& config, const ParameterLayout& layout,
                       const Topology& topology, const ActivationSettings& settings, Arenas& arenas)
    : activations(config, settings, arenas[kActivations], arenas[kWorkspace]),
      ops_scratch(arenas[kWorkspace].Vector(DType::kByte, settings.ops.scratch)),
      totals(arenas[kWorkspace].Vector(DType::kF64, kTotalCount)) {
  std::array<int64_t, kBufferCount> buffer_sizes{};
  for (int unit = 0; unit < std::ssize(layout.units); ++unit) {
    const int64_t size = ShardOf(layout, unit, topology).capacity;
    const bool small = unit == layout.small_unit;
    const DType dtype = small ? DType::kF32 : settings.dtype;
    shards.push_back({
        .weights = arenas[kWeights].Vector(dtype, size),
        .remainders = arenas[kOptimizer].Vector(DType::kI16, dtype == DType::kBF16 ? size : 0),
        .gradients = arenas[kGradients].Vector(DType::kF32, size),
        .first_moments = arenas[kOptimizer].Vector(DType::kF32, size),
        .second_moments = arenas[kOptimizer].Vector(DType::kF32, size),
    });
    if (small || !topology.sharded()) continue;
    int64_t& buffer = buffer_sizes[unit < layout.embedding_unit ? unit % 2 : kTableBuffer];
    buffer = std::max(buffer, size * topology.group);
  }
  for (int buffer = 0; buffer < kBufferCount; ++buffer) {
    weight_buffers[buffer] = arenas[kWeightBuffers].Vector(settings.dtype, buffer_sizes[buffer]);
    gradient_buffers[buffer] = arenas[kGradientBuffers].Vector(DType::kF32, buffer_sizes[buffer]);
  }
}

AdamState Slice(const AdamState& state, int64_t first, int64_t size) {
  return {state.weights.Cols(first, size),
          state.remainders.empty() ? Tensor() : state.remainders.Cols(first, size),
          state.gradients.Cols(first, size), state.first_moments.Cols(first, size),
          state.second_moments.Cols(first, size)};
}

}  // namespace temper

#include "engine/step/pools.h"

#include <algorithm>

namespace temper::engine {

RankMemory::RankMemory(const ModelConfig& config, const ParameterLayout& layout,
                       const Topology& topology, const ActivationSettings& settings, Arenas& arenas)
    : activations(config, settings, arenas[kActivations], arenas[kWorkspace]),
      ops_scratch(arenas[kWorkspace].Vector(DType::kByte, settings.ops.scratch)),
      totals(arenas[kWorkspace].Vector(DType::kF64, kTotalCount)) {
  std::array<int64_t, kBufferCount> buffer_sizes{};
  for (int unit = 0; unit < std::ssize(layout.units); ++unit) {
    const int64_t size = ShardOf(layout, unit, topology).capacity;
    const int64_t trained = layout.units[unit].trained ? size : 0;
    const DType dtype = unit == layout.small_unit ? DType::kF32 : settings.dtype;
    shards.push_back({
        .weights = arenas[kWeights].Vector(dtype, size),
        .remainders = arenas[kOptimizer].Vector(DType::kI16, dtype == DType::kBF16 ? trained : 0),
        .gradients = arenas[kGradients].Vector(DType::kF32, trained),
        .first_moments = arenas[kOptimizer].Vector(DType::kF32, trained),
        .second_moments = arenas[kOptimizer].Vector(DType::kF32, trained),
    });
    if (config.shape.fp8 && unit < layout.embedding_unit) {
      const Tensor fp8 = arenas[kWeights].Vector(DType::kE4M3, size);
      quantised.emplace_back(Tensor(), fp8, Tensor(), arenas[kWeights].Vector(DType::kF32, 1));
    }
    if (layout.Whole(unit) || !topology.sharded()) continue;
    int64_t& buffer = buffer_sizes[unit < layout.embedding_unit ? unit % 2 : kTableBuffer];
    buffer = std::max(buffer, size * topology.group);
  }
  for (int buffer = 0; buffer < kBufferCount; ++buffer) {
    weight_buffers[buffer] = arenas[kWeightBuffers].Vector(
        config.shape.fp8 && buffer != kTableBuffer ? DType::kE4M3 : settings.dtype,
        buffer_sizes[buffer]);
    gradient_buffers[buffer] =
        arenas[kGradientBuffers].Vector(DType::kF32, layout.frozen() ? 0 : buffer_sizes[buffer]);
  }
  largest_weights = arenas[kWorkspace].Vector(DType::kF32, std::ssize(quantised));
  const AdamState& small = shards[layout.small_unit];
  small_gradients = layout.frozen() ? arenas[kWorkspace].Vector(DType::kF32, small.weights.cols)
                                    : small.gradients;
}

AdamState Slice(const AdamState& state, int64_t first, int64_t size) {
  const auto cut = [&](Tensor all) { return all.empty() ? Tensor() : all.Cols(first, size); };
  return {cut(state.weights), cut(state.remainders), cut(state.gradients), cut(state.first_moments),
          cut(state.second_moments)};
}

}  // namespace temper::engine

#ifndef TEMPER_ENGINE_CORE_POOLS_H_
#define TEMPER_ENGINE_CORE_POOLS_H_

#include <array>
#include <cstdint>
#include <numeric>
#include <string_view>

#include "engine/core/arena.h"

namespace temper::engine {

// What a rank's memory is for, on its device or on its host.
enum Pool : uint8_t {
  kWeights,
  kGradients,
  kOptimizer,
  kWeightBuffers,
  kGradientBuffers,
  kActivations,
  kWorkspace,
  kCheckpoint,  // The copy of the state that a save writes out. Taken only meanwhile.
  kRuntime,     // What CUDA, NCCL and the program itself take.
  kPoolCount
};
inline constexpr std::array<std::string_view, kPoolCount> kPoolNames = {
    "weights",     "gradients", "optimizer",  "weight_buffers", "gradient_buffers",
    "activations", "workspace", "checkpoint", "runtime"};
inline constexpr std::array kDevicePools = {kWeights,       kGradients,       kOptimizer,
                                            kWeightBuffers, kGradientBuffers, kActivations,
                                            kWorkspace,     kRuntime};
inline constexpr std::array kHostPools = {kWeights,     kGradients,  kOptimizer,
                                          kActivations, kCheckpoint, kRuntime};

using PoolBytes = std::array<int64_t, kPoolCount>;
using Arenas = std::array<Arena, kPoolCount>;

inline int64_t Total(const PoolBytes& pools) { return std::reduce(pools.begin(), pools.end()); }

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_POOLS_H_

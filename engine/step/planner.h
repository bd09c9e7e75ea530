// Decides how the state is sharded and which activations are kept. Needs no device.
#ifndef TEMPER_ENGINE_STEP_PLANNER_H_
#define TEMPER_ENGINE_STEP_PLANNER_H_

#include <cstdint>
#include <functional>

#include "engine/step/pools.h"

namespace temper::engine {

enum class Recompute : uint8_t { kAuto, kNone, kAll };

struct MemoryRequest {
  ModelConfig config;
  DType dtype = DType::kF32;
  bool gpu = false;
  std::function<OpsMemory(const OpsShape&)> ops_memory = [](const OpsShape&) {
    return OpsMemory();
  };
  Recompute recompute = Recompute::kAuto;
  int ranks = 1;
  int ranks_per_host = 0;  // 0 if the hosts differ in that.
  int group = 0;           // 0: choose.
  int64_t limit = 0;       // 0: none.
};

struct MemoryPlan {
  int group = 1;
  ActivationSettings activations;
  PoolBytes pools{};
  int64_t limit = 0;

  int64_t Total() const;
};

// What the plan allows for a CUDA context with its libraries' code and handles, and for NCCL.
inline constexpr int64_t kCudaRuntimeBytes = int64_t{768} << 20;
inline constexpr int64_t kNcclRuntimeBytes = int64_t{1024} << 20;

// Keeps as many activations as fit, and drops first what is cheapest to rebuild per byte. If
// nothing fits, throws a JobError that says how many ranks or how few tokens would.
MemoryPlan PlanMemory(const MemoryRequest& request);

// The lowest limit for which PlanMemory succeeds.
int64_t MinimumMemory(const MemoryRequest& request);

// What one rank sends in a step of `rounds` micro-batches a rank, with ring collectives.
int64_t BytesSentPerStep(const ModelConfig& config, DType dtype, const Topology& topology,
                         int rounds);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STEP_PLANNER_H_

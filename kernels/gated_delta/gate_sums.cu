// The gradients of a_log and dt_bias. A warp adds one head's partial sums, in a fixed order.
#include "kernels/gated_delta/gate_sums.cuh"

namespace temper::kernels::gated_delta {
namespace {

TEMPER_KERNEL(32, 1) void GateSumsKernel(Problem p, const int32_t* count) {
  FollowPrevious();
  const int head = BlockIndex();
  GateSums total{};
  for (int entry = Lane(); entry < *count; entry += 32) {
    const GateSums sums = p.gate_sums[HeadToken(p, head, entry)];
    total.a_log += sums.a_log;
    total.dt_bias += sums.dt_bias;
  }
  total = SumWarp(total);
  if (Lane() == 0) {
    p.d_a_log[head] += total.a_log;
    p.d_dt_bias[head] += total.dt_bias;
  }
}

}  // namespace

void LaunchGateSums(const Problem& problem, const Device& device, const int32_t* count) {
  if (problem.d_a_log == nullptr) return;
  Launch(GateSumsKernel, problem.value_heads, 32, 0, device, problem, count);
}

}  // namespace temper::kernels::gated_delta

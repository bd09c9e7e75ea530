#ifndef TEMPER_BENCH_KERNELS_WORKLOADS_H_
#define TEMPER_BENCH_KERNELS_WORKLOADS_H_

#include <cstdint>

#include "bench/kernels/timer.h"
#include "engine/ops/ops.h"

namespace temper::engine::bench {

inline constexpr int64_t kTokens = 8192;
inline constexpr int64_t kHeadRows = 4096;
inline constexpr DType kBf16 = DType::kBF16;
inline constexpr DType kF32 = DType::kF32;

inline Tensor Rows(Operands& o, int64_t cols, double passes = 1) {
  return o.Take(kBf16, kTokens, cols, passes);
}
inline Tensor Small(Operands& o, int64_t size) { return o.Take(kF32, 1, size); }

// The FP8 kernels and GEMMs. The operations must have been made with OpsShape::fp8.
void TimeFp8(Timer& timer, Ops& ops, const OpsShape& shape);

}  // namespace temper::engine::bench

#endif  // TEMPER_BENCH_KERNELS_WORKLOADS_H_

#ifndef TEMPER_BENCH_KERNELS_TIMER_H_
#define TEMPER_BENCH_KERNELS_TIMER_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "engine/ops/cuda/runtime.h"
#include "engine/ops/ops.h"

namespace temper::engine::bench {

// Hands out stretches of device memory in turn, so that no run finds its operands in the cache,
// and counts the bytes that a run has to move.
class Operands {
 public:
  explicit Operands(Tensor memory) : memory_(memory) {}

  // `passes` is how often the operation must read or write it.
  Tensor Take(DType dtype, int64_t rows, int64_t cols, double passes = 1);
  // From memory that Take never gives, for results that must not be read as inputs later.
  Tensor TakeApart(DType dtype, int64_t rows, int64_t cols);
  double moved_bytes() const { return moved_bytes_; }

 private:
  Tensor Cut(Tensor from, int64_t& next, Tensor like, double passes);

  Tensor memory_;
  int64_t next_ = 0;
  int64_t next_apart_ = 0;
  double moved_bytes_ = 0;
};

using Run = std::function<void(Operands&)>;

// Times operations on the default stream, and prints a line for each.
class Timer {
 public:
  // Times only operations whose names contain `filter`.
  explicit Timer(std::string filter);

  // Device memory that lasts as long as the timer.
  Tensor Allocate(int64_t bytes);
  // Fills the operands' memory with normal bf16 numbers, which read as normal fp32 ones too.
  void Randomise(Ops& ops) const;

  Operands operands() const { return Operands(memory_); }

  // Against the bandwidth of a large copy.
  void Moving(const std::string& name, const Run& run);
  // Against the GPU's rate on a large GEMM.
  void Computing(const std::string& name, double flops, const Run& run);
  // Measures both of these floors.
  void Calibrate(Ops& ops);

 private:
  struct Measurement {
    double seconds = 0;
    double bytes = 0;
  };
  Measurement Measure(const Run& run);

  std::string filter_;
  std::vector<cuda_ops::Owned<void*, cudaFree>> allocations_;
  Tensor memory_;
  double bytes_per_second_ = 0;
  double flops_per_second_ = 0;
};

}  // namespace temper::engine::bench

#endif  // TEMPER_BENCH_KERNELS_TIMER_H_

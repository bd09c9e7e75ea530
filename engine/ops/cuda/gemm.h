#ifndef TEMPER_ENGINE_OPS_CUDA_GEMM_H_
#define TEMPER_ENGINE_OPS_CUDA_GEMM_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

#include "engine/core/tensor.h"

namespace temper::engine::cuda_ops {

// out = left right + addend + bias, where either operand may be stored transposed. Sums are fp32.
// Operands are bf16, or both FP8 with scales, and then only the right one is stored transposed.
struct Gemm {
  Tensor left;
  bool left_transposed = false;
  Tensor right;
  bool right_transposed = false;
  const float* left_scale = nullptr;
  const float* right_scale = nullptr;
  Tensor addend;               // Optional, of out's type. It may be `out`.
  const void* bias = nullptr;  // Optional: a row of out's type.
  Tensor out;                  // bf16 or fp32
};

// GEMMs through cuBLASLt, with a plan kept for each layout. Not thread-safe.
class CublasLt {
 public:
  // What cuBLAS recommends for Hopper, and more than it does for earlier GPUs.
  static constexpr int64_t kWorkspaceBytes = 32 << 20;

  // `workspace` holds nothing between calls.
  CublasLt(void* workspace, cudaStream_t stream);
  ~CublasLt();

  void Run(const Gemm& gemm);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_GEMM_H_

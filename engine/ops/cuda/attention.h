#ifndef TEMPER_ENGINE_OPS_CUDA_ATTENTION_H_
#define TEMPER_ENGINE_OPS_CUDA_ATTENTION_H_

#include <cstdint>
#include <memory>
#include <span>

#include "engine/ops/cuda/cuda_ops.h"
#include "engine/ops/cuda/uploader.h"
#include "engine/ops/ops.h"

namespace temper::engine::cuda_ops {

// Attention's inputs, or their gradients.
struct Qkv {
  Tensor q, k, v;
};

// Causal attention within each example of a pack. It saves the log of each softmax's sum, a float
// for each token and head. Not thread-safe.
class PackedAttention {
 public:
  virtual ~PackedAttention() = default;

  virtual void SetBounds(std::span<const int32_t> bounds, Uploader& uploader) = 0;
  virtual void Forward(const Qkv& in, Tensor y, float* log_sums) = 0;
  virtual void Backward(Tensor dy, const Qkv& in, Tensor y, float* log_sums, const Qkv& d_in) = 0;
};

inline int64_t LogSumBytes(const OpsShape& shape) {
  return shape.max_tokens * shape.heads * SizeOf(DType::kF32);
}

// LibTorch's FlashAttention-2. It takes FlashLibraryBytes from LibTorch's allocator when it is
// made, and FlashTableSize of the uploader's room for each pack.
std::unique_ptr<PackedAttention> MakeFlashAttention(const OpsShape& shape, bool deterministic,
                                                    cudaStream_t stream);
int64_t FlashLibraryBytes(const OpsShape& shape, bool deterministic);
int64_t FlashTableSize(const OpsShape& shape);

// Our own kernels, which are always deterministic and allocate nothing. `scratch` is LogSumBytes.
bool UsesHopperAttention(const OpsShape& shape, CudaKernels choice);
std::unique_ptr<PackedAttention> MakeHopperAttention(const OpsShape& shape, float* scratch,
                                                     cudaStream_t stream);
int64_t HopperTableSize(const OpsShape& shape);

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_ATTENTION_H_

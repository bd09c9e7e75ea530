#ifndef TEMPER_ENGINE_OPS_CUDA_LAYOUT_H_
#define TEMPER_ENGINE_OPS_CUDA_LAYOUT_H_

#include <cstdint>

#include "engine/ops/cuda/cuda_ops.h"
#include "engine/ops/ops.h"

namespace temper::engine::cuda_ops {

// Throws a JobError that names the operation and the size if a kernel cannot serve the shape.
void CheckShape(const OpsShape& shape);

// The operations' scratch memory, cut into its parts.
struct ScratchLayout {
  struct Part {
    DType dtype = DType::kByte;
    int64_t offset = 0;
    int64_t size = 0;

    Tensor In(const Tensor& scratch) const {
      return Tensor::Vector(scratch.data + offset, dtype, size);
    }
  };

  ScratchLayout(const OpsShape& shape, CudaKernels choice);

  Part workspace;    // Each operation's in turn, since they run on one stream.
  Part tables;       // The current pack's.
  Part frequencies;  // Rotary's.
  Part bias;         // The running GEMM's, rounded to bf16.
  Part search;       // For the running FP8 kernel's scales.
  Part counter;      // Of the running GEMM's tiles.
  int64_t bytes = 0;
};

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_LAYOUT_H_

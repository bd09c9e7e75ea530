#ifndef TEMPER_ENGINE_OPS_CUDA_LINEAR_H_
#define TEMPER_ENGINE_OPS_CUDA_LINEAR_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "engine/ops/cuda/products.h"
#include "engine/ops/ops.h"

namespace temper::cuda_ops {

// The three products of a linear layer, as ops.h defines them, in bf16 or FP8. Not thread-safe.
class LinearOps {
 public:
  static int64_t WorkspaceBytes(const OpsShape& shape);
  static int64_t WidestOutput(const OpsShape& shape);

  // Neither holds anything between calls. `bias` is bf16, of WidestOutput elements.
  LinearOps(Tensor workspace, Tensor bias, cudaStream_t stream);

  void Forward(const Factor& x, const Factor& weight, Tensor bias, Tensor residual, Tensor y);
  void BackwardInput(const Factor& dy, const Factor& weight, Write write, Tensor dx);
  void BackwardWeight(const Factor& dy, const Factor& x, Write write, Tensor d_weight);

 private:
  // x's FP8 transpose. If x has none, it is made at the start of `room`, which shrinks.
  Tensor Transposed(const Factor& x, Tensor& room) const;

  Tensor transposes_;
  Tensor bias_;
  cudaStream_t stream_;
  Products products_;
};

}  // namespace temper::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_LINEAR_H_

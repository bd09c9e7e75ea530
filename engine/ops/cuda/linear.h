#ifndef TEMPER_ENGINE_OPS_CUDA_LINEAR_H_
#define TEMPER_ENGINE_OPS_CUDA_LINEAR_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "engine/ops/cuda/gemm.h"
#include "engine/ops/ops.h"
#include "kernels/gemm/head.h"

namespace temper::engine::cuda_ops {

// The three GEMMs of a linear layer, as ops.h defines them, in bf16 or FP8. Not thread-safe.
class LinearOps {
 public:
  static int64_t WorkspaceBytes(const OpsShape& shape);
  static int64_t WidestOutput(const OpsShape& shape);

  // The first two hold nothing between calls. `bias` is bf16, of WidestOutput elements. `counter`
  // is one int32 for Hopper's kernels; without it, every GEMM goes to cuBLASLt. `search` is
  // the FP8 kernels'.
  LinearOps(Tensor workspace, Tensor bias, Tensor counter, Tensor search, cudaStream_t stream);

  void Forward(const Operand& x, const Operand& weight, Tensor bias, Tensor residual, Tensor y);
  void BackwardInput(const Operand& dy, const Operand& weight, Write write, Tensor dx);
  void BackwardWeight(const Operand& dy, const Operand& x, Write write, Tensor d_weight);
  void TransposeWeights(const Operand& weight, int64_t first, Tensor y);

  // Each of these runs several operations as one, or does nothing and returns false.
  bool TryForward(const Operand& x, const Operand& weight, const LoraTerm& lora, Tensor residual,
                  Tensor y);
  bool TryBackwardInput(const Operand& dy, const Operand& weight, Tensor d_low, Tensor a,
                        Write write, Tensor dx);
  bool TrySwiGlu(const Operand& x, const Operand& weight, const LoraTerm& lora,
                 const Operand& gate_up, const Operand& y);
  bool TrySwiGluBackward(const Operand& d_out, const Operand& weight, Tensor d_low, Tensor a,
                         const Operand& y, const Operand& gate_up, const Operand& d_gate_up);
  bool TryLoraBackward(Tensor dy, const LoraTerm& lora, float scale, Tensor d_low);
  bool TryHeadLoss(Tensor x, Tensor weight, const kernels::Targets& targets, Tensor logits,
                   Tensor losses, Write write, Tensor d_weight);

 private:
  bool TryFp8SwiGluBackward(const Operand& d_out, const Operand& weight, const Operand& y,
                            const Operand& gate_up, const Operand& d_gate_up);
  // Whether Hopper's kernels take the GEMM of `left` and `weight` that gives `out`.
  bool OwnKernelTakes(const Operand& left, const Operand& weight, const Operand& out) const;
  // The same in FP8, for the result's plain form.
  bool OwnFp8KernelTakes(const Operand& left, const Operand& weight, const Tensor& out) const;
  // Whether they take the term too, for a result of `outputs` columns.
  bool OwnKernelTakes(const LoraTerm& lora, int64_t outputs) const;
  // With its parts' b as one block-diagonal matrix, which is made in the workspace if need be.
  kernels::LowRank Joined(const LoraTerm& lora, int64_t rows, int64_t outputs) const;
  // x's FP8 transpose. If x has none, it is made at the start of `room`, which shrinks.
  Tensor Transposed(const Operand& x, Tensor& room) const;

  Tensor workspace_;
  Tensor spare_;  // The workspace that cuBLASLt leaves alone.
  Tensor bias_;
  Tensor search_;
  kernels::GemmQueue queue_;
  CublasLt library_;
};

}  // namespace temper::engine::cuda_ops

#endif  // TEMPER_ENGINE_OPS_CUDA_LINEAR_H_

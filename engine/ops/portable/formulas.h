// The model's formulas on ATen tensors, differentiable by autograd. Tokens are the first axis.
#ifndef TEMPER_ENGINE_OPS_PORTABLE_FORMULAS_H_
#define TEMPER_ENGINE_OPS_PORTABLE_FORMULAS_H_

#include <ATen/core/Tensor.h>

#include "engine/ops/ops.h"

namespace temper::engine::formulas {

// Over the last axis.
at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& scale, double epsilon);

at::Tensor SwiGlu(const at::Tensor& gate_up);

// x [tokens, heads, head_dim]; weight [head_dim] or undefined; angles [tokens, frequencies].
at::Tensor NormAndRotate(const OpsShape& shape, const at::Tensor& x, const at::Tensor& weight,
                         const at::Tensor& angles);

at::Tensor GatedRmsNorm(const OpsShape& shape, const at::Tensor& x, const at::Tensor& gate,
                        const at::Tensor& weight);

// An Operand's scale for its largest magnitude.
double Fp8Scale(double largest, DType type);

// These take one example, in the layouts of ops.h.
at::Tensor Attention(const OpsShape& shape, const at::Tensor& q, const at::Tensor& k,
                     const at::Tensor& v);
at::Tensor ConvSilu(const at::Tensor& x, const at::Tensor& filter);
at::Tensor GatedDelta(const OpsShape& shape, const at::Tensor& qkv, const at::Tensor& a,
                      const at::Tensor& b, const at::Tensor& a_log, const at::Tensor& dt_bias);

}  // namespace temper::engine::formulas

#endif  // TEMPER_ENGINE_OPS_PORTABLE_FORMULAS_H_

#include "engine/ops/portable/formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace temper::engine::formulas {
namespace {

// [tokens, heads * size] to [heads, tokens, size], and back.
at::Tensor SplitHeads(const at::Tensor& x, int64_t heads) {
  return x.unflatten(1, {heads, -1}).transpose(0, 1);
}
at::Tensor JoinHeads(const at::Tensor& x) { return x.transpose(0, 1).flatten(1); }

at::Tensor L2Norm(const at::Tensor& x) { return x * (x.square().sum(-1, true) + 1e-6).rsqrt(); }

}  // namespace

at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& scale, double epsilon) {
  return x * (x.square().mean(-1, true) + epsilon).rsqrt() * scale;
}

at::Tensor SwiGlu(const at::Tensor& gate_up) {
  const auto halves = gate_up.chunk(2, 1);
  return at::silu(halves[0]) * halves[1];
}

at::Tensor NormAndRotate(const OpsShape& shape, const at::Tensor& x, const at::Tensor& weight,
                         const at::Tensor& angles) {
  const at::Tensor normed =
      weight.defined() ? RmsNorm(x, weight + shape.norm_offset, shape.norm_epsilon) : x;
  const int64_t half = angles.size(1);
  const auto parts = normed.split_with_sizes({half, half, shape.head_dim - 2 * half}, 2);
  const at::Tensor cos = angles.cos().unsqueeze(1) * shape.rotary_scale;
  const at::Tensor sin = angles.sin().unsqueeze(1) * shape.rotary_scale;
  return at::cat({parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin, parts[2]}, 2);
}

at::Tensor GatedRmsNorm(const OpsShape& shape, const at::Tensor& x, const at::Tensor& gate,
                        const at::Tensor& weight) {
  const at::Tensor heads = x.unflatten(1, {-1, shape.value_dim});
  return RmsNorm(heads, weight, shape.norm_epsilon).flatten(1) * at::silu(gate);
}

at::Tensor Attention(const OpsShape& shape, const at::Tensor& q, const at::Tensor& k,
                     const at::Tensor& v) {
  const auto shared = [&](const at::Tensor& x) {
    return SplitHeads(x, shape.kv_heads).repeat_interleave(shape.heads / shape.kv_heads, 0);
  };
  const at::Tensor y = at::scaled_dot_product_attention(
      SplitHeads(q, shape.heads).unsqueeze(0), shared(k).unsqueeze(0), shared(v).unsqueeze(0),
      /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true);
  return JoinHeads(y.squeeze(0));
}

at::Tensor ConvSilu(const at::Tensor& x, const at::Tensor& filter) {
  const int64_t width = filter.size(1);
  const at::Tensor padded = at::constant_pad_nd(x, {0, 0, width - 1, 0});
  at::Tensor sum = x * filter.select(1, width - 1);
  for (int64_t tap = 0; tap < width - 1; ++tap) {
    sum = sum + padded.narrow(0, tap, x.size(0)) * filter.select(1, tap);
  }
  return at::silu(sum);
}

// Token by token, with S [key_dim, value_dim]:
//   S <- exp(g) S;  u = beta (v - k S);  S <- S + k^T u;  y = q S.
// Within a chunk the u's depend on each other through a unit lower triangular system.
at::Tensor GatedDelta(const OpsShape& shape, const at::Tensor& qkv, const at::Tensor& a,
                      const at::Tensor& b, const at::Tensor& a_log, const at::Tensor& dt_bias) {
  constexpr int64_t kChunk = 64;
  const auto parts =
      qkv.split_with_sizes({shape.key_width(), shape.key_width(), shape.value_width()}, 1);
  const auto chunks_of_keys = [&](const at::Tensor& x, double scale) {
    return (L2Norm(SplitHeads(x, shape.key_heads)) * scale)
        .repeat_interleave(shape.value_heads / shape.key_heads, 0)
        .split(kChunk, 1);
  };
  // Each chunk is [value_heads, tokens, size].
  const auto qs = chunks_of_keys(parts[0], 1 / std::sqrt(static_cast<double>(shape.key_dim)));
  const auto ks = chunks_of_keys(parts[1], 1);
  const auto vs = SplitHeads(parts[2], shape.value_heads).split(kChunk, 1);
  const auto betas = b.sigmoid().t().unsqueeze(2).split(kChunk, 1);
  const auto gs = (-a_log.exp() * at::softplus(a + dt_bias)).t().unsqueeze(2).split(kChunk, 1);

  at::Tensor state = qkv.new_zeros({shape.value_heads, shape.key_dim, shape.value_dim});
  std::vector<at::Tensor> ys;
  for (size_t c = 0; c < qs.size(); ++c) {
    const at::Tensor &q = qs[c], &k = ks[c], &beta = betas[c];
    const int64_t tokens = q.size(1);
    const at::Tensor from_start = gs[c].cumsum(1).exp();
    // between[i][j] = exp(g[j + 1] + ... + g[i]). Summing each span keeps steep gates accurate,
    // where a difference of running sums would cancel.
    const at::Tensor between = gs[c].expand({-1, -1, tokens}).tril(-1).cumsum(1).exp().tril();
    const at::Tensor u = at::linalg_solve_triangular(
        (beta * k.matmul(k.mT()) * between).tril(-1), beta * (vs[c] - from_start * k.matmul(state)),
        /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
    ys.push_back(from_start * q.matmul(state) + (q.matmul(k.mT()) * between).matmul(u));
    const at::Tensor to_end = between.select(1, tokens - 1).unsqueeze(2);
    state = from_start.narrow(1, tokens - 1, 1) * state + (k * to_end).mT().matmul(u);
  }
  return JoinHeads(at::cat(ys, 1));
}

double Fp8Scale(double largest, DType type) {
  if (!std::isfinite(largest)) return NAN;
  const double end = type == DType::kE4M3 ? 448 : 57'344;
  const double step = type == DType::kE4M3 ? 4 : 256;
  double scale = 0x1p-56;
  while (largest > end * scale) scale *= step;
  return scale;
}

}  // namespace temper::engine::formulas

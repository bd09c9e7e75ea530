// Hopper's FP8 products need both factors stored with the summed index along their rows. The
// forward pass has them so; the backward pass needs transposes.
#include "engine/ops/cuda/linear.h"

#include <algorithm>

#include "engine/ops/cuda/factors.h"
#include "kernels/vectors.h"

namespace temper::cuda_ops {
namespace {

constexpr int64_t kAlignment = 256;

Product InFp8(Tensor left, const Factor& of_left, Tensor right, const Factor& of_right) {
  return {.left = left,
          .right = right,
          .right_transposed = true,
          .left_scale = AsScale(of_left.scale),
          .right_scale = AsScale(of_right.scale)};
}

}  // namespace

int64_t LinearOps::WidestOutput(const OpsShape& shape) {
  return std::max({shape.hidden, 2 * shape.intermediate,
                   shape.gated_query_width() + 2 * shape.kv_width(),
                   shape.conv_channels() + shape.value_width()});
}

int64_t LinearOps::WorkspaceBytes(const OpsShape& shape) {
  // One side of every product is the hidden size.
  const int64_t weight = WidestOutput(shape) * shape.hidden;
  const int64_t activations = (WidestOutput(shape) + shape.hidden) * shape.max_tokens;
  return Products::kWorkspaceBytes +
         (shape.fp8 ? std::max(weight, activations) + 2 * kAlignment : 0);
}

LinearOps::LinearOps(Tensor workspace, Tensor bias, cudaStream_t stream)
    : transposes_(
          workspace.Cols(Products::kWorkspaceBytes, workspace.cols - Products::kWorkspaceBytes)),
      bias_(bias),
      stream_(stream),
      products_(workspace.data, stream) {}

void LinearOps::Forward(const Factor& x, const Factor& weight, Tensor bias, Tensor residual,
                        Tensor y) {
  Require(bias.size() <= bias_.size(), "a bias no wider than a layer's widest projection");
  kernels::RoundToBf16(AsFloats(bias), bias.size(), bias_.as<uint16_t>(), stream_);
  CheckLaunch();
  Product product = x.has_fp8() && weight.has_fp8()
                        ? InFp8(x.fp8, x, weight.fp8, weight)
                        : Product{.left = x.plain, .right = weight.plain, .right_transposed = true};
  product.addend = residual;
  product.bias = bias.empty() ? nullptr : bias_.data;
  product.out = y;
  products_.Run(product);
}

void LinearOps::BackwardInput(const Factor& dy, const Factor& weight, Write write, Tensor dx) {
  Tensor room = transposes_;
  Product product = dy.has_fp8() && weight.has_fp8()
                        ? InFp8(dy.fp8, dy, Transposed(weight, room), weight)
                        : Product{.left = dy.plain, .right = weight.plain};
  if (write == Write::kAdd) product.addend = dx;
  product.out = dx;
  products_.Run(product);
}

void LinearOps::BackwardWeight(const Factor& dy, const Factor& x, Write write, Tensor d_weight) {
  Tensor room = transposes_;
  Product product = dy.has_fp8() && x.has_fp8()
                        ? InFp8(Transposed(dy, room), dy, Transposed(x, room), x)
                        : Product{.left = dy.plain, .left_transposed = true, .right = x.plain};
  if (write == Write::kAdd) product.addend = d_weight;
  product.out = d_weight;
  products_.Run(product);
}

Tensor LinearOps::Transposed(const Factor& x, Tensor& room) const {
  if (!x.transposed.empty()) return x.transposed;
  const int64_t bytes = RoundUp(x.fp8.bytes(), kAlignment);
  Require(bytes <= room.cols, "OpsShape::fp8, and factors no larger than a layer's");
  const Tensor made = Tensor::Matrix(room.data, x.fp8.dtype, x.fp8.cols, x.fp8.rows);
  room = room.Cols(bytes, room.cols - bytes);
  kernels::fp8::Transpose(AsForms({{}, x.fp8, made, x.scale}, x.fp8.dtype), stream_);
  CheckLaunch();
  return made;
}

}  // namespace temper::cuda_ops

// Hopper's FP8 GEMMs need both operands stored with the summed index along their rows. The
// forward pass has them so; the backward pass needs transposes.
#include "engine/ops/cuda/linear.h"

#include <algorithm>

#include "engine/ops/cuda/arguments.h"
#include "kernels/block_diagonal.h"
#include "kernels/gemm/fp8.h"
#include "kernels/lora_backward.h"
#include "kernels/vectors.h"

namespace temper::engine::cuda_ops {
namespace {

constexpr int64_t kAlignment = 256;
// The head's rows are rounded up to this, and go at most so many at a time.
constexpr int64_t kHeadRowMultiple = 256;
constexpr int64_t kMostHeadRows = 8192;

Gemm InFp8(Tensor left, const Operand& of_left, Tensor right, const Operand& of_right) {
  return {.left = left,
          .right = right,
          .right_transposed = true,
          .left_scale = AsScale(of_left.scale),
          .right_scale = AsScale(of_right.scale)};
}

int64_t HeadBytes(int64_t rows, int64_t vocab) {
  return kernels::HeadScratchSize(rows, vocab) * SizeOf(DType::kF32);
}

void RequireSize(const Operand& x, int64_t rows, int64_t cols, Caller caller = Caller::current()) {
  Require(x.rows() == rows && x.cols() == cols, "matrices whose sizes agree", caller);
}

// TMA wants an aligned stride even of a single row.
bool TmaReads(const Tensor& t) {
  return t.empty() || (RowsAreAligned(t) && t.stride % kernels::kVector == 0);
}

kernels::LowRank BackwardTerm(const Tensor& d_low, const Tensor& a, const Tensor& dx) {
  if (d_low.empty()) return {};
  RequireSize(d_low, dx.rows, a.rows);
  RequireSize(a, d_low.cols, dx.cols);
  return {AsMatrix(d_low), AsMatrix(a)};
}

Tensor BlockDiagonalIn(const Tensor& workspace, const LoraTerm& lora, int64_t outputs) {
  return Tensor::Matrix(workspace.data, DType::kBF16, outputs,
                        RoundUp(lora.low.cols, kernels::kVector));
}

}  // namespace

int64_t LinearOps::WidestOutput(const OpsShape& shape) {
  return std::max({shape.hidden, 2 * shape.intermediate,
                   shape.gated_query_width() + 2 * shape.kv_width(),
                   shape.conv_channels() + shape.value_width()});
}

int64_t LinearOps::WorkspaceBytes(const OpsShape& shape) {
  // One side of every GEMM is the hidden size.
  const int64_t weight = WidestOutput(shape) * shape.hidden;
  const int64_t activations = (WidestOutput(shape) + shape.hidden) * shape.max_tokens;
  const int64_t transposes = shape.fp8 ? std::max(weight, activations) + 2 * kAlignment : 0;
  const int64_t head_rows = std::min(RoundUp(shape.max_tokens, kHeadRowMultiple), kMostHeadRows);
  return CublasLt::kWorkspaceBytes + std::max(transposes, HeadBytes(head_rows, shape.vocab));
}

LinearOps::LinearOps(Tensor workspace, Tensor bias, Tensor counter, Tensor search,
                     cudaStream_t stream)
    : workspace_(workspace),
      spare_(workspace.Cols(CublasLt::kWorkspaceBytes, workspace.cols - CublasLt::kWorkspaceBytes)),
      bias_(bias),
      search_(search),
      queue_{counter.as<uint32_t>(), stream},
      library_(workspace.data, stream) {
  if (!counter.empty()) Check(cudaMemsetAsync(counter.data, 0, counter.bytes(), stream));
}

void LinearOps::Forward(const Operand& x, const Operand& weight, Tensor bias, Tensor residual,
                        Tensor y) {
  if (bias.empty() && TryForward(x, weight, {}, residual, y)) return;
  Require(bias.size() <= bias_.size(), "a bias no wider than a layer's widest projection");
  kernels::RoundToBf16(AsFloats(bias), bias.size(), bias_.as<uint16_t>(), queue_.stream);
  CheckLaunch();
  Gemm gemm = x.has_fp8() && weight.has_fp8()
                  ? InFp8(x.fp8, x, weight.fp8, weight)
                  : Gemm{.left = x.plain, .right = weight.plain, .right_transposed = true};
  gemm.addend = residual;
  gemm.bias = bias.empty() ? nullptr : bias_.data;
  gemm.out = y;
  library_.Run(gemm);
}

void LinearOps::BackwardInput(const Operand& dy, const Operand& weight, Write write, Tensor dx) {
  if (TryBackwardInput(dy, weight, {}, {}, write, dx)) return;
  Tensor room = spare_;
  Gemm gemm = dy.has_fp8() && weight.has_fp8() ? InFp8(dy.fp8, dy, Transposed(weight, room), weight)
                                               : Gemm{.left = dy.plain, .right = weight.plain};
  if (write == Write::kAdd) gemm.addend = dx;
  gemm.out = dx;
  library_.Run(gemm);
}

void LinearOps::BackwardWeight(const Operand& dy, const Operand& x, Write write, Tensor d_weight) {
  Tensor room = spare_;
  Gemm gemm = dy.has_fp8() && x.has_fp8()
                  ? InFp8(Transposed(dy, room), dy, Transposed(x, room), x)
                  : Gemm{.left = dy.plain, .left_transposed = true, .right = x.plain};
  if (write == Write::kAdd) gemm.addend = d_weight;
  gemm.out = d_weight;
  library_.Run(gemm);
}

void LinearOps::TransposeWeights(const Operand& weight, int64_t first, Tensor y) {
  const Tensor& x = weight.fp8;
  Require(y.dtype == x.dtype && first >= 0 && first + y.size() <= x.size(),
          "a piece of an FP8 matrix");
  // The kernel takes whole blocks of columns.
  const int64_t begin = first / x.rows / kFp8Multiple * kFp8Multiple;
  const int64_t end = RoundUp(CeilDiv(first + y.size(), x.rows), kFp8Multiple);
  Tensor room = spare_;
  const Tensor made = Transposed({{}, x.Cols(begin, end - begin), {}, weight.scale}, room);
  Check(cudaMemcpyAsync(y.data, made.data + first - begin * x.rows, y.bytes(),
                        cudaMemcpyDeviceToDevice, queue_.stream));
}

bool LinearOps::TryForward(const Operand& x, const Operand& weight, const LoraTerm& lora,
                           Tensor residual, Tensor y) {
  const bool fp8 = OwnFp8KernelTakes(x, weight, y);
  if (!(fp8 || OwnKernelTakes(x, weight, y)) || !OwnKernelTakes(lora, y.cols) ||
      !RowsAreAligned(residual)) {
    return false;
  }
  RequireSize(weight, y.cols, x.cols());
  if (!residual.empty()) RequireSize(residual, y.rows, y.cols);
  const kernels::LowRank term = Joined(lora, y.rows, y.cols);
  if (fp8) {
    kernels::fp8::Linear(Activation(x), Activation(weight), term, AsMatrix(residual), AsMatrix(y),
                         queue_);
  } else {
    kernels::Linear(AsMatrix(x.plain), AsMatrix(weight.plain), term, AsMatrix(residual),
                    AsMatrix(y), queue_);
  }
  CheckLaunch();
  return true;
}

bool LinearOps::TryBackwardInput(const Operand& dy, const Operand& weight, Tensor d_low, Tensor a,
                                 Write write, Tensor dx) {
  // With nothing to fuse, cuBLASLt is quicker in FP8.
  const bool fp8 =
      !d_low.empty() && write == Write::kOverwrite && OwnFp8KernelTakes(dy, weight, dx);
  if (!(fp8 || OwnKernelTakes(dy, weight, dx)) || !TmaReads(d_low) || !TmaReads(a)) return false;
  RequireSize(weight, dy.cols(), dx.cols);
  const kernels::LowRank term = BackwardTerm(d_low, a, dx);
  if (fp8) {
    Tensor room = spare_;
    kernels::fp8::LinearBackwardInput(Gradient(dy),
                                      Activation({{}, {}, Transposed(weight, room), weight.scale}),
                                      term, AsMatrix(dx), queue_);
  } else {
    kernels::LinearBackwardInput(AsMatrix(dy.plain), AsMatrix(weight.plain), term,
                                 AsMatrix(write == Write::kAdd ? dx : Tensor{}), AsMatrix(dx),
                                 queue_);
  }
  CheckLaunch();
  return true;
}

bool LinearOps::TrySwiGlu(const Operand& x, const Operand& weight, const LoraTerm& lora,
                          const Operand& gate_up, const Operand& y) {
  const auto only_rows = [](const Operand& f) { return !f.fp8.empty() && f.transposed.empty(); };
  const bool fp8 =
      OwnFp8KernelTakes(x, weight, gate_up.plain) && only_rows(gate_up) && only_rows(y);
  if (!(fp8 || (OwnKernelTakes(x, weight, gate_up) && !y.has_fp8())) ||
      !OwnKernelTakes(lora, gate_up.cols())) {
    return false;
  }
  RequireSize(weight, 2 * y.cols(), x.cols());
  RequireSize(gate_up.plain, y.rows(), 2 * y.cols());
  const kernels::LowRank term = Joined(lora, y.rows(), gate_up.cols());
  if (fp8) {
    kernels::fp8::LinearSwiGlu(Activation(x), Activation(weight), term, Activation(gate_up),
                               Activation(y), search_.as<kernels::fp8::Search>(), queue_);
  } else {
    kernels::LinearSwiGlu(AsMatrix(x.plain), AsMatrix(weight.plain), term, AsMatrix(gate_up.plain),
                          AsMatrix(y.plain), queue_);
  }
  CheckLaunch();
  return true;
}

bool LinearOps::TrySwiGluBackward(const Operand& d_out, const Operand& weight, Tensor d_low,
                                  Tensor a, const Operand& y, const Operand& gate_up,
                                  const Operand& d_gate_up) {
  if (gate_up.has_fp8())
    return d_low.empty() && TryFp8SwiGluBackward(d_out, weight, y, gate_up, d_gate_up);
  if (!OwnKernelTakes(d_out, weight, y) || !TmaReads(d_low) || !TmaReads(a) ||
      d_gate_up.has_fp8()) {
    return false;
  }
  RequireSize(weight.plain, d_out.cols(), y.cols());
  RequireSize(gate_up.plain, y.rows(), 2 * y.cols());
  RequireSize(d_gate_up.plain, y.rows(), 2 * y.cols());
  kernels::LinearSwiGluBackward(AsMatrix(d_out.plain), AsMatrix(weight.plain),
                                BackwardTerm(d_low, a, y.plain), AsMatrix(y.plain),
                                AsMatrix(gate_up.plain), AsMatrix(d_gate_up.plain), queue_);
  CheckLaunch();
  return true;
}

bool LinearOps::TryFp8SwiGluBackward(const Operand& d_out, const Operand& weight, const Operand& y,
                                     const Operand& gate_up, const Operand& d_gate_up) {
  if (!OwnFp8KernelTakes(d_out, weight, y.plain) || gate_up.fp8.empty() || !y.fp8.empty() ||
      y.transposed.empty() || !d_gate_up.plain.empty() || d_gate_up.fp8.empty() ||
      d_gate_up.transposed.empty()) {
    return false;
  }
  RequireSize(weight, d_out.cols(), y.cols());
  RequireSize(gate_up, y.rows(), 2 * y.cols());
  RequireSize(d_gate_up, y.rows(), 2 * y.cols());
  Tensor room = spare_;
  kernels::fp8::LinearSwiGluBackward(
      Gradient(d_out), Activation({{}, {}, Transposed(weight, room), weight.scale}), Activation(y),
      Activation(gate_up), Gradient(d_gate_up), search_.as<kernels::fp8::Search>(), queue_);
  CheckLaunch();
  return true;
}

bool LinearOps::TryLoraBackward(Tensor dy, const LoraTerm& lora, float scale, Tensor d_low) {
  const int64_t rank = lora.parts.front().b.cols;
  if (lora.parts.size() > kernels::kMaxLoraParts || rank > kernels::kMaxFusedLoraRank ||
      rank % kernels::kVector != 0 || !RowsAreAligned(lora.low) || !RowsAreAligned(d_low)) {
    return false;
  }
  for (const Tensor& t : {lora.low, d_low}) RequireSize(t, dy.rows, std::ssize(lora.parts) * rank);
  kernels::LoraBackwardProblem problem = {.rank = static_cast<int>(rank),
                                          .scale = scale,
                                          .low = AsMatrix(lora.low),
                                          .d_low = AsMatrix(d_low)};
  for (const auto& [first_output, b, d_b] : lora.parts) {
    Require(b.cols == rank && first_output + b.rows <= dy.cols, "parts of one rank within dy");
    RequireSize(d_b, b.rows, rank);
    const Tensor own = dy.Cols(first_output, b.rows);
    if (b.rows % kernels::kVector != 0 || !RowsAreAligned(own) || !RowsAreAligned(d_b))
      return false;
    problem.parts[problem.count++] = {
        AsMatrix(own), {AsBf16(b), b.rows, b.cols, b.stride}, AsFloats(d_b)};
  }
  const kernels::Partials partials = {workspace_.as<float>(),
                                      CublasLt::kWorkspaceBytes / SizeOf(DType::kF32)};
  if (!kernels::TryLoraBackward(problem, partials, queue_.stream)) return false;
  CheckLaunch();
  return true;
}

bool LinearOps::TryHeadLoss(Tensor x, Tensor weight, const kernels::Targets& targets, Tensor logits,
                            Tensor losses, Write write, Tensor d_weight) {
  if (!OwnKernelTakes(x, weight, logits) || HeadBytes(x.rows, weight.rows) > spare_.bytes()) {
    return false;
  }
  RequireSize(weight, logits.cols, x.cols);
  RequireSize(losses, 1, x.rows);
  const kernels::HeadProblem problem = {AsMatrix(x), AsMatrix(weight), targets, spare_.as<float>()};
  kernels::HeadLoss(problem, AsMatrix(logits), AsFloats(losses), queue_);
  if (!d_weight.empty()) {
    kernels::ApplyHeadFactors(problem, queue_.stream);
    CheckLaunch();
    BackwardWeight(logits, x, write, d_weight);
  }
  BackwardInput(logits, weight, Write::kOverwrite, x);
  kernels::ApplyHeadFactors(problem, queue_.stream);
  CheckLaunch();
  return true;
}

bool LinearOps::OwnKernelTakes(const Operand& left, const Operand& weight,
                               const Operand& out) const {
  const auto whole_vectors = [](const Operand& f) {
    return f.plain.dtype == DType::kBF16 && RowsAreAligned(f.plain) &&
           f.cols() % kernels::kVector == 0;
  };
  return queue_.counter != nullptr && !(left.has_fp8() && weight.has_fp8()) && !out.has_fp8() &&
         left.rows() == out.rows() && whole_vectors(left) && whole_vectors(weight) &&
         whole_vectors(out) && kernels::GemmSuitsKernels(out.rows(), out.cols(), left.cols());
}

bool LinearOps::OwnFp8KernelTakes(const Operand& left, const Operand& weight,
                                  const Tensor& out) const {
  return queue_.counter != nullptr && !left.fp8.empty() && weight.has_fp8() &&
         left.rows() == out.rows && left.rows() % kFp8Multiple == 0 && out.dtype == DType::kBF16 &&
         RowsAreAligned(out) && kernels::GemmSuitsKernels(out.rows, out.cols, left.cols());
}

bool LinearOps::OwnKernelTakes(const LoraTerm& lora, int64_t outputs) const {
  return lora.parts.empty() ||
         (TmaReads(lora.low) && lora.parts.size() <= kernels::kMaxDiagonalBlocks &&
          BlockDiagonalIn(workspace_, lora, outputs).bytes() <= workspace_.bytes());
}

kernels::LowRank LinearOps::Joined(const LoraTerm& lora, int64_t rows, int64_t outputs) const {
  if (lora.parts.empty()) return {};
  const Tensor& first = lora.parts.front().b;
  RequireSize(lora.low, rows, std::ssize(lora.parts) * first.cols);
  if (first.rows == outputs && TmaReads(first)) return {AsMatrix(lora.low), AsMatrix(first)};
  kernels::DiagonalBlocks blocks;
  for (const auto& [first_output, b, d_b] : lora.parts) {
    Require(b.cols == first.cols && first_output + b.rows <= outputs,
            "parts of one rank within the result");
    blocks.first_rows[blocks.count] = first_output;
    blocks.matrices[blocks.count++] = {AsBf16(b), b.rows, b.cols, b.stride};
  }
  const Tensor joined = BlockDiagonalIn(workspace_, lora, outputs);
  kernels::BlockDiagonal(blocks, AsMatrix(joined), queue_.stream);
  CheckLaunch();
  return {AsMatrix(lora.low), AsMatrix(joined)};
}

Tensor LinearOps::Transposed(const Operand& x, Tensor& room) const {
  if (!x.transposed.empty()) return x.transposed;
  const int64_t bytes = RoundUp(x.fp8.bytes(), kAlignment);
  Require(bytes <= room.cols, "OpsShape::fp8, and operands no larger than a layer's");
  const Tensor made = Tensor::Matrix(room.data, x.fp8.dtype, x.fp8.cols, x.fp8.rows);
  room = room.Cols(bytes, room.cols - bytes);
  kernels::fp8::Transpose(AsForms({{}, x.fp8, made, x.scale}, x.fp8.dtype), queue_.stream);
  CheckLaunch();
  return made;
}

}  // namespace temper::engine::cuda_ops

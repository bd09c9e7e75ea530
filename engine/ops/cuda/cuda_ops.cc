#include "engine/ops/cuda/cuda_ops.h"

#include <algorithm>

#include "engine/ops/cuda/arguments.h"
#include "engine/ops/cuda/attention.h"
#include "engine/ops/cuda/cuda_experts.h"
#include "engine/ops/cuda/delta_shape.h"
#include "engine/ops/cuda/device_pack.h"
#include "engine/ops/cuda/gpu.h"
#include "engine/ops/cuda/layout.h"
#include "engine/ops/cuda/linear.h"
#include "kernels/adamw.h"
#include "kernels/column_sums.h"
#include "kernels/conv_silu.h"
#include "kernels/cross_entropy.h"
#include "kernels/dropout.h"
#include "kernels/gated_rms_norm.h"
#include "kernels/gates.h"
#include "kernels/qk_rotary.h"
#include "kernels/rms_norm.h"
#include "kernels/rows.h"
#include "kernels/vectors.h"

namespace temper::engine {
namespace cuda_ops {
namespace {

namespace fp8 = kernels::fp8;

class CudaOps final : public Ops {
 public:
  CudaOps(const OpsShape& shape, bool deterministic, const ScratchLayout& layout, Tensor scratch,
          cudaStream_t stream, CudaKernels choice)
      : shape_(shape),
        choice_(choice),
        stream_(stream),
        workspace_(layout.workspace.In(scratch)),
        partials_{workspace_.as<float>(), CublasLt::kWorkspaceBytes / SizeOf(DType::kF32)},
        frequencies_(layout.frequencies.In(scratch)),
        search_(layout.search.In(scratch)),
        uploader_(layout.tables.In(scratch), stream),
        linear_(workspace_, layout.bias.In(scratch),
                choice == CudaKernels::kSm90 ? layout.counter.In(scratch) : Tensor{}, search_,
                stream),
        attention_(UsesHopperAttention(shape, choice)
                       ? MakeHopperAttention(shape, workspace_.as<float>(), stream)
                       : MakeFlashAttention(shape, deterministic, stream)) {
    Check(cudaMemcpyAsync(frequencies_.data, shape_.rotary_frequencies.data(), frequencies_.bytes(),
                          cudaMemcpyHostToDevice, stream));
    Check(cudaMemsetAsync(search_.data, 0, search_.bytes(), stream));
    if (shape.experts.count > 0)
      experts_ = MakeCudaExperts(shape, pack_, workspace_, choice, stream);
  }

  void SetPack(const Pack& pack) override {
    CheckPack(shape_, pack);
    uploader_.Begin();
    pack_ = AddPack(shape_, pack, uploader_);
    attention_->SetBounds(pack.bounds, uploader_);
    uploader_.Send();
  }

  ExpertOps& experts() override {
    Require(experts_ != nullptr, "a shape with experts");
    return *experts_;
  }

  void Linear(const Operand& x, const Operand& weight, Tensor bias, Tensor residual,
              Tensor y) override {
    linear_.Forward(x, weight, bias, residual, y);
  }

  void LinearBackwardInput(const Operand& dy, const Operand& weight, Tensor dx) override {
    linear_.BackwardInput(dy, weight, Write::kOverwrite, dx);
  }

  void AddLinearBackwardInput(const Operand& dy, const Operand& weight, Tensor dx) override {
    linear_.BackwardInput(dy, weight, Write::kAdd, dx);
  }

  void LinearBackwardWeight(const Operand& dy, const Operand& x, Write write, Tensor d_weight,
                            Tensor d_bias) override {
    linear_.BackwardWeight(dy, x, write, d_weight);
    if (d_bias.empty()) return;
    Require(!dy.plain.empty(), "dy's plain form for a bias");
    Launch(kernels::AddColumnSums, AsMatrix(dy.plain), AsFloats(d_bias), partials_);
  }

  void Scale(Tensor x, float factor) override {
    Launch(kernels::ScaleRows, kernels::Matrix{AsBf16(x), x.rows, x.cols, x.stride}, factor);
  }

  void Copy(Tensor x, Tensor y) override {
    Require(x.rows == y.rows && x.cols == y.cols, "matrices of one size");
    if (y.cols % kernels::kVector == 0) return Launch(kernels::CopyRows, AsMatrix(x), AsMatrix(y));
    constexpr int64_t kSize = SizeOf(DType::kBF16);
    Check(cudaMemcpy2DAsync(AsBf16(y), y.stride * kSize, AsBf16(x), x.stride * kSize,
                            y.cols * kSize, y.rows, cudaMemcpyDeviceToDevice, stream_));
  }

  void Dropout(Tensor x, const DropoutMask& mask, Write write, Tensor y) override {
    Require(pack_.keys != nullptr && (mask.targets || mask.first_row + x.rows <= pack_.size),
            "a pack with a key for each row");
    Require(x.rows == y.rows && x.cols == y.cols && x.cols % kernels::kVector == 0,
            "matrices of one size, whose width is a multiple of 8");
    const kernels::DropoutRows rows = {.keys = pack_.keys,
                                       .tokens = mask.targets ? pack_.target_rows : nullptr,
                                       .first = mask.first_row,
                                       .count = mask.targets ? pack_.targets : pack_.size};
    Launch(kernels::Dropout, AsMatrix(x), rows, mask.rate, mask.seed, write == Write::kAdd,
           AsMatrix(y));
  }

  void Quantise(const Operand& x) override {
    if (!x.has_fp8()) return;
    Require(!x.plain.empty(), "a plain form");
    const bool gradient = x.fp8_type() == DType::kE5M2;
    LaunchFp8(fp8::Quantise, gradient ? Gradient(x) : Activation(x),
              gradient ? fp8::Format::kE5M2 : fp8::Format::kE4M3);
  }

  void Embed(Tensor table, Tensor y) override {
    Launch(kernels::GatherRows, AsMatrix(table), pack_.tokens.ids, pack_.size, ByToken(y));
  }

  void EmbedBackward(Tensor dy, int64_t first_id, Tensor d_table) override {
    Launch(kernels::AddRowsById, ByToken(dy), pack_.tokens, first_id, d_table.rows,
           AsAlignedFloats(d_table));
  }

  void RmsNorm(Tensor x, Tensor weight, const Operand& y) override {
    if (y.has_fp8()) {
      Require(!y.fp8.empty(), "an FP8 form beside its transpose");
      return LaunchFp8(fp8::RmsNorm, AsMatrix(x), NormScale(weight), Activation(y));
    }
    Launch(kernels::RmsNorm, AsMatrix(x), NormScale(weight), AsMatrix(y.plain));
  }

  void RmsNormBackward(Tensor dy, Tensor x, Tensor weight, Tensor d_residual, const Operand& dx,
                       Tensor d_weight) override {
    if (dx.has_fp8()) {
      Require(!dx.plain.empty() && !dx.fp8.empty(), "dx's plain and FP8 forms");
      return LaunchFp8(fp8::RmsNormBackward, AsMatrix(dy), AsMatrix(x), NormScale(weight),
                       AsMatrix(d_residual), Gradient(dx), AsFloats(d_weight), partials_);
    }
    Launch(kernels::RmsNormBackward, AsMatrix(dy), AsMatrix(x), NormScale(weight),
           AsMatrix(d_residual), AsMatrix(dx.plain), AsFloats(d_weight), partials_);
  }

  void SwiGlu(const Operand& gate_up, const Operand& y) override {
    if (gate_up.has_fp8() || y.has_fp8()) {
      return LaunchFp8(fp8::SwiGlu, Activation(gate_up), Activation(y));
    }
    Launch(kernels::SwiGlu, AsMatrix(gate_up.plain), AsMatrix(y.plain));
  }

  void SwiGluBackward(const Operand& dy, const Operand& gate_up,
                      const Operand& d_gate_up) override {
    if (gate_up.has_fp8()) {
      Require(!gate_up.fp8.empty() && d_gate_up.has_fp8(), "FP8 forms of gate_up and d_gate_up");
      Require(dy.has_fp8() || !d_gate_up.plain.empty(), "dy's FP8 form, or d_gate_up's plain form");
      return LaunchFp8(fp8::SwiGluBackward, Activation(dy), Activation(gate_up),
                       Gradient(d_gate_up));
    }
    Require(!d_gate_up.plain.empty(), "d_gate_up's plain form, or gate_up's FP8 form");
    Launch(kernels::SwiGluBackward, AsMatrix(dy.plain), AsMatrix(gate_up.plain),
           AsMatrix(d_gate_up.plain));
    Quantise(dy);
    Quantise(d_gate_up);
  }

  void LinearSwiGlu(const Operand& x, const Operand& weight, Tensor bias, const Operand& gate_up,
                    const Operand& y) override {
    if (bias.empty() && linear_.TrySwiGlu(x, weight, {}, gate_up, y)) return;
    Ops::LinearSwiGlu(x, weight, bias, gate_up, y);
  }

  void LinearSwiGluBackward(const Operand& d_out, const Operand& weight, const Operand& y,
                            const Operand& gate_up, const Operand& d_gate_up) override {
    if (linear_.TrySwiGluBackward(d_out, weight, {}, {}, y, gate_up, d_gate_up)) return;
    Ops::LinearSwiGluBackward(d_out, weight, y, gate_up, d_gate_up);
  }

  void LoraLinear(const Operand& x, const Operand& weight, Tensor bias, const LoraTerm& lora,
                  Tensor residual, Tensor y) override {
    if (bias.empty() && linear_.TryForward(x, weight, lora, residual, y)) return;
    Ops::LoraLinear(x, weight, bias, lora, residual, y);
  }

  void LoraLinearSwiGlu(const Operand& x, const Operand& weight, Tensor bias, const LoraTerm& lora,
                        const Operand& gate_up, const Operand& y) override {
    if (bias.empty() && linear_.TrySwiGlu(x, weight, lora, gate_up, y)) return;
    Ops::LoraLinearSwiGlu(x, weight, bias, lora, gate_up, y);
  }

  void LoraLinearBackwardInput(const Operand& dy, const Operand& weight, Tensor d_low, Tensor a,
                               Tensor dx) override {
    if (linear_.TryBackwardInput(dy, weight, d_low, a, Write::kOverwrite, dx)) return;
    Ops::LoraLinearBackwardInput(dy, weight, d_low, a, dx);
  }

  void LoraLinearSwiGluBackward(const Operand& d_out, const Operand& weight, Tensor d_low, Tensor a,
                                const Operand& y, const Operand& gate_up,
                                const Operand& d_gate_up) override {
    if (linear_.TrySwiGluBackward(d_out, weight, d_low, a, y, gate_up, d_gate_up)) return;
    Ops::LoraLinearSwiGluBackward(d_out, weight, d_low, a, y, gate_up, d_gate_up);
  }

  void LoraBackward(Tensor dy, const LoraTerm& lora, float scale, Tensor d_low) override {
    if (linear_.TryLoraBackward(dy, lora, scale, d_low)) return;
    Ops::LoraBackward(dy, lora, scale, d_low);
  }

  void QkRotary(Tensor projected, Tensor q_weight, Tensor k_weight, Tensor q, Tensor k) override {
    Require(q_weight.empty() == k_weight.empty(), "both weights or neither");
    Launch(kernels::QkRotary, Rotary(),
           kernels::RotaryHeads{Queries(projected), QueryStep(), NormScale(q_weight), ByToken(q)},
           kernels::RotaryHeads{Keys(projected), HeadDim(), NormScale(k_weight), ByToken(k)});
  }

  void QkRotaryBackward(Tensor dq, Tensor dk, Tensor projected, Tensor q_weight, Tensor k_weight,
                        Tensor d_projected, Tensor d_q_weight, Tensor d_k_weight) override {
    Require(q_weight.empty() == k_weight.empty() && d_q_weight.empty() == d_k_weight.empty(),
            "both weights or neither, and the same of their gradients");
    Launch(kernels::QkRotaryBackward, Rotary(),
           kernels::RotaryHeads{Queries(projected), QueryStep(), NormScale(q_weight), ByToken(dq),
                                Queries(d_projected), AsFloats(d_q_weight)},
           kernels::RotaryHeads{Keys(projected), HeadDim(), NormScale(k_weight), ByToken(dk),
                                Keys(d_projected), AsFloats(d_k_weight)},
           partials_);
  }

  void Attention(Tensor q, Tensor k, Tensor v, Tensor y, Tensor saved) override {
    for (const Tensor& t : {q, k, v, y}) ByToken(t);
    attention_->Forward({q, k, v}, y, saved.as<float>());
  }

  void AttentionBackward(Tensor dy, Tensor q, Tensor k, Tensor v, Tensor y, Tensor saved, Tensor dq,
                         Tensor dk, Tensor dv) override {
    for (const Tensor& t : {dy, q, k, v, y, dq, dk, dv}) ByToken(t);
    attention_->Backward(dy, {q, k, v}, y, saved.as<float>(), {dq, dk, dv});
  }

  void AttentionGate(Tensor x, Tensor projected, const Operand& y) override {
    if (y.has_fp8()) {
      return LaunchFp8(fp8::AttentionGate, AsMatrix(x), AsMatrix(projected), HeadDim(),
                       Activation(y));
    }
    Launch(kernels::AttentionGate, AsMatrix(x), AsMatrix(projected), HeadDim(), AsMatrix(y.plain));
  }

  void AttentionGateBackward(Tensor dy, Tensor x, Tensor projected, Tensor dx,
                             Tensor d_projected) override {
    Launch(kernels::AttentionGateBackward, AsMatrix(dy), AsMatrix(x), AsMatrix(projected),
           HeadDim(), AsMatrix(dx), AsMatrix(d_projected));
  }

  void ConvSilu(Tensor x, Tensor filter, Tensor y) override {
    Launch(kernels::ConvSilu, ByToken(x), Filter(filter), ByToken(y));
  }

  void ConvSiluBackward(Tensor dy, Tensor x, Tensor filter, Tensor dx, Tensor d_filter) override {
    Launch(kernels::ConvSiluBackward, ByToken(dy), ByToken(x), Filter(filter), ByToken(dx),
           AsFloats(d_filter), partials_);
  }

  void GatedDelta(const DeltaInputs& in, Tensor y, Tensor saved) override {
    kernels::GatedDeltaForward(DeltaContext(), AsDeltaInputs(in), Columns<void>(y),
                               DataOrNull(saved));
  }

  void GatedDeltaBackward(Tensor dy, const DeltaInputs& in, Tensor saved,
                          const DeltaInputs& d_in) override {
    kernels::GatedDeltaBackward(
        DeltaContext(), AsDeltaInputs(in), Columns(dy), DataOrNull(saved),
        {Columns<void>(d_in.qkv), Columns<void>(d_in.a), Columns<void>(d_in.b),
         AsFloats(d_in.a_log), AsFloats(d_in.dt_bias)});
  }

  void GatedRmsNorm(Tensor x, Tensor gate, Tensor weight, const Operand& y) override {
    if (y.has_fp8()) {
      return LaunchFp8(fp8::GatedRmsNorm, AsMatrix(x), AsMatrix(gate), GatedScale(weight),
                       Activation(y));
    }
    Launch(kernels::GatedRmsNorm, AsMatrix(x), AsMatrix(gate), shape_.value_dim, GatedScale(weight),
           AsMatrix(y.plain));
  }

  void GatedRmsNormBackward(Tensor dy, Tensor x, Tensor gate, Tensor weight, Tensor dx,
                            Tensor d_gate, Tensor d_weight) override {
    Launch(kernels::GatedRmsNormBackward, AsMatrix(dy), AsMatrix(x), AsMatrix(gate),
           shape_.value_dim, GatedScale(weight), AsMatrix(dx), AsMatrix(d_gate), AsFloats(d_weight),
           partials_);
  }

  void GatherTargets(Tensor x, Tensor y) override {
    Require(y.rows >= pack_.targets, "a row for each target");
    Launch(kernels::GatherRows, ByToken(x), pack_.target_rows, pack_.targets, AsMatrix(y));
  }

  void GatherTargetsBackward(Tensor dy, Tensor dx) override {
    Require(dy.rows >= pack_.targets, "a row for each target");
    Launch(kernels::GatherRows, AsMatrix(dy), pack_.target_of_row, pack_.size, ByToken(dx));
  }

  void CrossEntropy(Tensor logits, int64_t first, float scale, Tensor losses) override {
    Launch(kernels::CrossEntropy, AsMatrix(logits), TargetsOf(logits, first, scale),
           kernels::Teacher{}, AsFloats(losses));
  }

  void Distil(Tensor logits, int64_t first, float scale, float share, Tensor losses) override {
    Require(pack_.teacher_ids != nullptr, "a pack with a teacher's ids");
    const int64_t skipped = std::min(first, pack_.targets) * shape_.top_k;
    Launch(kernels::CrossEntropy, AsMatrix(logits), TargetsOf(logits, first, scale),
           kernels::Teacher{pack_.teacher_ids + skipped, pack_.teacher_probabilities + skipped,
                            static_cast<int>(shape_.top_k), share},
           AsFloats(losses));
  }

  void HeadLoss(Tensor x, Tensor weight, int64_t first, float scale, Tensor logits, Tensor losses,
                Write write, Tensor d_weight) override {
    const kernels::Targets targets = TargetsOf(logits, first, scale);
    if (linear_.TryHeadLoss(x, weight, targets, logits, losses, write, d_weight)) return;
    Ops::HeadLoss(x, weight, first, scale, logits, losses, write, d_weight);
  }

  void Score(Tensor logits, int64_t first, Tensor losses, Tensor hits) override {
    const kernels::Targets targets = TargetsOf(logits, first, 0);
    Require(logits.rows <= targets.count, "a target for each row");
    Launch(kernels::Score, AsMatrix(logits), targets.ids, AsFloats(losses), AsFloats(hits));
  }

  void TopK(Tensor logits, Tensor ids, Tensor probabilities) override {
    Require(ids.dtype == DType::kI32 && ids.rows == logits.rows && ids.stride == ids.cols &&
                ids.size() == probabilities.size() && ids.cols > 0 &&
                ids.cols <= std::min<int64_t>(kernels::kMaxTopK, logits.cols),
            "room for 1 to 1,024 of each row's ids, and for their probabilities");
    Launch(kernels::TopK, AsMatrix(logits), static_cast<int>(ids.cols), ids.as<int32_t>(),
           AsFloats(probabilities));
  }

  void SumByExample(Tensor losses, Tensor hits, Tensor sums) override {
    Launch(kernels::SumByExample, pack_.by_example, AsFloats(losses), AsFloats(hits), Sums(sums));
  }

  void WeighPairs(Tensor sums, const kernels::PairLoss& loss, double scale,
                  double chosen_weight) override {
    Require(pack_.reference_losses != nullptr && pack_.by_example.weights != nullptr &&
                sums.rows % 2 == 0,
            "a pack of pairs, with weights and a reference");
    Launch(kernels::WeighPairs, pack_.by_example, Sums(sums), pack_.reference_losses, loss, scale,
           chosen_weight);
  }

  void AddSquares(Tensor x, double scale, Tensor total) override {
    Launch(kernels::AddSquares, AsFloats(x), x.size(), scale, total.as<double>(), partials_);
  }

  void RaiseLargest(Tensor x, Tensor largest) override {
    Launch(fp8::RaiseLargest, AsBf16(x), x.size(), AsFloats(largest));
  }

  void QuantiseWeights(Tensor x, Tensor largest, Tensor values, Tensor scale) override {
    Require(values.size() == x.size() && (x.empty() || values.dtype == DType::kE4M3),
            "an E4M3 value for each weight");
    Launch(fp8::QuantiseWeights, AsBf16(x), x.size(), AsFloats(largest), values.as<uint8_t>(),
           AsScale(scale));
  }

  void TransposeWeights(const Operand& weight, int64_t first, Tensor y) override {
    linear_.TransposeWeights(weight, first, y);
  }

  void AdamW(const AdamState& state, const AdamStep& step, Tensor squared_norm) override {
    Launch(kernels::AdamW, AsAdamVectors(state), AsAdamFactors(step), squared_norm.as<double>());
  }

  void FillNormal(Tensor x, uint64_t seed, int64_t first, float deviation) override {
    Require(x.dtype == DType::kBF16 || x.dtype == DType::kF32, "bf16 or fp32");
    Launch(kernels::FillNormal, x.data, x.dtype == DType::kBF16, x.size(), seed, first, deviation);
  }

 private:
  void Launch(auto launcher, auto... arguments) const {
    launcher(arguments..., stream_);
    CheckLaunch();
  }

  void LaunchFp8(auto launcher, auto... arguments) const {
    Require(shape_.fp8, "OpsShape::fp8");
    launcher(arguments..., fp8::Queue{search_.as<fp8::Search>(), stream_});
    CheckLaunch();
  }

  // For a kernel that reads the pack's tables beside the rows.
  kernels::Matrix ByToken(const Tensor& t, Caller caller = Caller::current()) const {
    Require(pack_.positions != nullptr && t.rows == pack_.size,
            "a pack, and a row for each of its tokens", caller);
    return AsMatrix(t, caller);
  }

  kernels::Targets TargetsOf(const Tensor& logits, int64_t first, float scale) const {
    Require(logits.cols == shape_.vocab, "a logit for each id");
    first = std::min(first, pack_.targets);
    const float* weights = pack_.by_example.weights;
    return {pack_.target_ids + first, pack_.targets - first, scale,
            weights != nullptr ? weights + first : nullptr};
  }
  double* Sums(const Tensor& t) const {
    Require(t.dtype == DType::kF64 && t.rows == pack_.by_example.examples && t.stride == 2,
            "two fp64 for each example");
    return t.as<double>();
  }

  kernels::NormScale NormScale(const Tensor& weight) const {
    return {AsAlignedFloats(weight), shape_.norm_offset, shape_.norm_epsilon};
  }
  kernels::NormScale GatedScale(const Tensor& weight) const {
    return {AsAlignedFloats(weight), 0, shape_.norm_epsilon};
  }

  int HeadDim() const { return static_cast<int>(shape_.head_dim); }
  int QueryStep() const { return static_cast<int>(shape_.gated_query_width() / shape_.heads); }
  kernels::Matrix Queries(const Tensor& projected) const {
    return AsMatrix(projected.Cols(0, shape_.gated_query_width()));
  }
  kernels::Matrix Keys(const Tensor& projected) const {
    return AsMatrix(projected.Cols(shape_.gated_query_width(), shape_.kv_width()));
  }
  kernels::Rotary Rotary() const {
    return {pack_.positions, frequencies_.as<float>(), static_cast<int>(frequencies_.size()),
            HeadDim(), shape_.rotary_scale};
  }

  kernels::ConvFilter Filter(const Tensor& filter) const {
    return {AsFloats(filter), static_cast<int>(shape_.conv_width), pack_.positions};
  }

  kernels::GatedDeltaContext DeltaContext() const {
    return {.shape = DeltaShape(shape_, pack_.size, choice_ == CudaKernels::kSm90),
            .table = pack_.delta_table,
            .scratch = workspace_.data,
            .stream = stream_,
            .cut_examples = pack_.cut_examples};
  }

  OpsShape shape_;
  CudaKernels choice_;
  cudaStream_t stream_;
  Tensor workspace_;
  kernels::Partials partials_;
  Tensor frequencies_;
  Tensor search_;
  Uploader uploader_;
  LinearOps linear_;
  std::unique_ptr<PackedAttention> attention_;
  DevicePack pack_;
  std::unique_ptr<ExpertOps> experts_;
};

}  // namespace
}  // namespace cuda_ops

std::unique_ptr<Ops> MakeCudaOps(const OpsShape& shape, bool deterministic, Tensor scratch,
                                 cudaStream_t stream, CudaKernels choice) {
  cuda_ops::CheckShape(shape);
  if (shape.fp8) cuda_ops::RequireGpuWithFp8();
  const cuda_ops::ScratchLayout layout(shape, choice);
  cuda_ops::Require(
      scratch.bytes() >= layout.bytes && reinterpret_cast<uintptr_t>(scratch.data) % 256 == 0,
      "the planned scratch memory, aligned to 256 bytes");
  return std::make_unique<cuda_ops::CudaOps>(shape, deterministic, layout, scratch, stream, choice);
}

}  // namespace temper::engine

#include "engine/ops/portable/portable_ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "engine/ops/portable/formulas.h"
#include "engine/ops/portable/portable_experts.h"
#include "kernels/seeded_normal.h"

namespace temper::engine {
namespace {

using Tensors = std::vector<at::Tensor>;
using Formula = std::function<at::Tensor(const Tensors&)>;

// Long vectors are worked through in pieces that stay in the cache.
constexpr int64_t kPiece = 1 << 17;

at::ScalarType TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return at::kFloat;
    case DType::kBF16:
      return at::kBFloat16;
    case DType::kF64:
      return at::kDouble;
    case DType::kI32:
      return at::kInt;
    case DType::kI16:
      return at::kShort;
    case DType::kE4M3:
      return at::kFloat8_e4m3fn;
    case DType::kE5M2:
      return at::kFloat8_e5m2;
    case DType::kByte:
      break;
  }
  return at::kByte;
}

// An input of a formula, with the place for its gradient.
struct Argument {
  at::Tensor value;     // Undefined if absent.
  at::Tensor gradient;  // Undefined in the forward pass.
  bool parameter = false;
};
using Arguments = std::vector<Argument>;

class PortableOps final : public Ops {
 public:
  PortableOps(OpsShape shape, DType arithmetic, TensorPlace place)
      : shape_(std::move(shape)),
        type_(TypeOf(arithmetic)),
        device_(place == TensorPlace::kCuda ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU)),
        experts_(shape_.experts, type_, [this](Tensor x) { return View(x); }) {}

  void SetPack(const Pack& pack) override {
    experts_.SetPack(pack);
    bounds_ = pack.bounds;
    keys_ = pack.keys;
    target_keys_.clear();
    if (!keys_.empty()) {
      for (const int32_t row : pack.target_rows) target_keys_.push_back(keys_.at(row));
    }
    std::vector<int32_t> positions;
    for (size_t e = 0; e + 1 < bounds_.size(); ++e) {
      for (int32_t p = 0; p < bounds_[e + 1] - bounds_[e]; ++p) positions.push_back(p);
    }
    ids_ = Indices(pack.ids);
    target_rows_ = Indices(pack.target_rows);
    target_ids_ = Indices(pack.target_ids);
    target_starts_ = pack.TargetStarts();
    target_weights_ = pack.target_weights.empty()
                          ? target_ids_.new_ones(target_ids_.sizes(), type_)
                          : at::tensor(pack.target_weights).to(device_, type_);
    teacher_ids_ = Indices(pack.teacher_ids);
    teacher_probabilities_ = at::tensor(pack.teacher_probabilities).to(device_, type_);
    reference_losses_ = pack.reference_losses;
    // The product is rounded to fp32, as it was when the model was trained.
    const at::Tensor frequencies = at::tensor(shape_.rotary_frequencies).to(device_);
    angles_ = Indices(positions).to(at::kFloat).outer(frequencies).to(type_);
  }

  ExpertOps& experts() override { return experts_; }

  void Linear(const Operand& x, const Operand& weight, Tensor bias, Tensor residual,
              Tensor y) override {
    at::Tensor result = ReadFor(x, weight).mm(ReadFor(weight, x).t());
    if (!bias.empty()) result += Read(bias);
    if (!residual.empty()) result += Read(residual);
    View(y).copy_(result);
  }
  void LinearBackwardInput(const Operand& dy, const Operand& weight, Tensor dx) override {
    View(dx).copy_(ReadFor(dy, weight).mm(ReadFor(weight, dy)));
  }
  void AddLinearBackwardInput(const Operand& dy, const Operand& weight, Tensor dx) override {
    View(dx).copy_(Read(dx).addmm(ReadFor(dy, weight), ReadFor(weight, dy)));
  }
  void LinearBackwardWeight(const Operand& dy, const Operand& x, Write write, Tensor d_weight,
                            Tensor d_bias) override {
    at::Tensor sum = Read(d_weight);
    sum.addmm_(ReadFor(dy, x).t(), ReadFor(x, dy), /*beta=*/write == Write::kAdd ? 1 : 0);
    View(d_weight).copy_(sum);
    if (!d_bias.empty()) View(d_bias).add_(Read(dy.plain).sum(0));
  }
  void Scale(Tensor x, float factor) override { View(x).mul_(factor); }
  void Copy(Tensor x, Tensor y) override { View(y).copy_(View(x)); }
  void Dropout(Tensor x, const DropoutMask& mask, Write write, Tensor y) override {
    at::Tensor result = Read(x) * (Kept(mask, x.rows, x.cols) * (1 / (1 - mask.rate)));
    if (write == Write::kAdd) result += Read(y);
    View(y).copy_(result);
  }
  void Quantise(const Operand& x) override { WriteFp8(x, View(x.plain)); }

  void Embed(Tensor table, Tensor y) override { View(y).copy_(View(table).index_select(0, ids_)); }
  void EmbedBackward(Tensor dy, int64_t first_id, Tensor d_table) override {
    if (d_table.empty()) return;
    const at::Tensor inside = (ids_ >= first_id) & (ids_ < first_id + d_table.rows);
    const at::Tensor tokens = (inside & (ids_ != shape_.padding_id)).nonzero().squeeze(1);
    View(d_table).index_add_(0, ids_.index_select(0, tokens) - first_id,
                             View(dy).index_select(0, tokens).to(TypeOf(d_table.dtype)));
  }

  void RmsNorm(Tensor x, Tensor weight, const Operand& y) override {
    WriteFp8(y, Forward(NormFormula(), {Input(x), Parameter(weight)}, Plain(y, x)));
  }
  void RmsNormBackward(Tensor dy, Tensor x, Tensor weight, Tensor d_residual, const Operand& dx,
                       Tensor d_weight) override {
    const at::Tensor sum = Read(x).new_empty({x.rows, x.cols});
    Backward(NormFormula(), {{View(x), sum}, Parameter(weight, d_weight)}, View(dy));
    WriteFp8(dx, View(dx.plain).copy_(d_residual.empty() ? sum : sum + Read(d_residual)));
  }

  void SwiGlu(const Operand& gate_up, const Operand& y) override {
    Quantise(gate_up);
    WriteFp8(y, Plain(y, gate_up.plain).copy_(formulas::SwiGlu(Read(gate_up.plain))));
  }
  void SwiGluBackward(const Operand& dy, const Operand& gate_up,
                      const Operand& d_gate_up) override {
    const Formula formula = [](const Tensors& in) { return formulas::SwiGlu(in[0]); };
    const at::Tensor gradient = Plain(d_gate_up, dy.plain);
    const at::Tensor y = Backward(formula, {{ReadFor(gate_up, gate_up), gradient}}, View(dy.plain));
    WriteFp8(d_gate_up, gradient);
    const bool only_fp8 = gate_up.has_fp8() && dy.has_fp8();
    WriteFp8(dy, Plain(only_fp8 ? Operand({}, dy.fp8, dy.transposed, {}) : dy, dy.plain).copy_(y));
  }

  void QkRotary(Tensor projected, Tensor q_weight, Tensor k_weight, Tensor q, Tensor k) override {
    Forward(RotaryFormula(), {{Queries(projected)}, Parameter(q_weight)}, Heads(q));
    Forward(RotaryFormula(), {{Keys(projected)}, Parameter(k_weight)}, Heads(k));
  }
  void QkRotaryBackward(Tensor dq, Tensor dk, Tensor projected, Tensor q_weight, Tensor k_weight,
                        Tensor d_projected, Tensor d_q_weight, Tensor d_k_weight) override {
    Backward(RotaryFormula(),
             {{Queries(projected), Queries(d_projected)}, Parameter(q_weight, d_q_weight)},
             Heads(dq));
    Backward(RotaryFormula(),
             {{Keys(projected), Keys(d_projected)}, Parameter(k_weight, d_k_weight)}, Heads(dk));
  }

  void Attention(Tensor q, Tensor k, Tensor v, Tensor y, Tensor /*saved*/) override {
    EachExample(&PortableOps::Forward, AttentionFormula(), {Input(q), Input(k), Input(v)}, y);
  }
  void AttentionBackward(Tensor dy, Tensor q, Tensor k, Tensor v, Tensor /*y*/, Tensor /*saved*/,
                         Tensor dq, Tensor dk, Tensor dv) override {
    EachExample(&PortableOps::Backward, AttentionFormula(),
                {Input(q, dq), Input(k, dk), Input(v, dv)}, dy);
  }

  void AttentionGate(Tensor x, Tensor projected, const Operand& y) override {
    const at::Tensor heads = Plain(y, x).unflatten(1, {-1, shape_.head_dim});
    WriteFp8(y, Forward(GateFormula, {{Heads(x)}, {Gates(projected)}}, heads).flatten(1));
  }
  void AttentionGateBackward(Tensor dy, Tensor x, Tensor projected, Tensor dx,
                             Tensor d_projected) override {
    Backward(GateFormula, {{Heads(x), Heads(dx)}, {Gates(projected), Gates(d_projected)}},
             Heads(dy));
  }

  void ConvSilu(Tensor x, Tensor filter, Tensor y) override {
    EachExample(&PortableOps::Forward, ConvFormula, {Input(x), Parameter(filter)}, y);
  }
  void ConvSiluBackward(Tensor dy, Tensor x, Tensor filter, Tensor dx, Tensor d_filter) override {
    EachExample(&PortableOps::Backward, ConvFormula, {Input(x, dx), Parameter(filter, d_filter)},
                dy);
  }

  void GatedDelta(const DeltaInputs& in, Tensor y, Tensor /*saved*/) override {
    EachExample(&PortableOps::Forward, DeltaFormula(), DeltaArguments(in, {}), y);
  }
  void GatedDeltaBackward(Tensor dy, const DeltaInputs& in, Tensor /*saved*/,
                          const DeltaInputs& d_in) override {
    EachExample(&PortableOps::Backward, DeltaFormula(), DeltaArguments(in, d_in), dy);
  }

  void GatedRmsNorm(Tensor x, Tensor gate, Tensor weight, const Operand& y) override {
    WriteFp8(y,
             Forward(GatedNormFormula(), {Input(x), Input(gate), Parameter(weight)}, Plain(y, x)));
  }
  void GatedRmsNormBackward(Tensor dy, Tensor x, Tensor gate, Tensor weight, Tensor dx,
                            Tensor d_gate, Tensor d_weight) override {
    Backward(GatedNormFormula(), {Input(x, dx), Input(gate, d_gate), Parameter(weight, d_weight)},
             View(dy));
  }

  void GatherTargets(Tensor x, Tensor y) override {
    View(y).zero_().narrow(0, 0, target_rows_.size(0)).copy_(View(x).index_select(0, target_rows_));
  }
  void GatherTargetsBackward(Tensor dy, Tensor dx) override {
    View(dx).zero_().index_copy_(0, target_rows_, View(dy).narrow(0, 0, target_rows_.size(0)));
  }
  void CrossEntropy(Tensor logits, int64_t first, float scale, Tensor losses) override {
    Distil(logits, first, scale, 0, losses);
  }
  void Distil(Tensor logits, int64_t first, float scale, float share, Tensor losses) override {
    const int64_t rows = std::clamp<int64_t>(target_ids_.size(0) - first, 0, logits.rows);
    const auto own = [&](const at::Tensor& all, int64_t each) {
      return all.slice(0, first * each, (first + rows) * each).view({rows, each});
    };
    const at::Tensor targets = own(target_ids_, 1);
    const at::Tensor logs = Read(logits.Rows(0, rows)).log_softmax(1);
    at::Tensor loss = logs.gather(1, targets).squeeze(1) * (share - 1);
    if (share > 0) {
      const at::Tensor ids = own(teacher_ids_, shape_.top_k);
      const at::Tensor wanted = own(teacher_probabilities_, shape_.top_k);
      loss += share * (wanted.xlogy(wanted) - wanted * logs.gather(1, ids)).sum(1);
      logs.exp_().scatter_add_(1, ids, wanted * -share);
    } else {
      logs.exp_();
    }
    View(losses).zero_().view(-1).narrow(0, 0, rows).copy_(loss);
    logs.scatter_add_(1, targets, logs.new_full({rows, 1}, share - 1));
    View(logits).zero_().narrow(0, 0, rows).copy_(logs.mul_(own(target_weights_, 1) * scale));
  }

  void Score(Tensor logits, int64_t first, Tensor losses, Tensor hits) override {
    const at::Tensor targets = target_ids_.narrow(0, first, logits.rows);
    const at::Tensor x = Read(logits);
    View(losses).view(-1).copy_(-x.log_softmax(1).gather(1, targets.unsqueeze(1)).squeeze(1));
    View(hits).view(-1).copy_(x.argmax(1) == targets);
  }
  void TopK(Tensor logits, Tensor ids, Tensor probabilities) override {
    const auto [values, order] = Read(logits).sort(/*stable=*/true, 1, /*descending=*/true);
    View(ids).copy_(order.narrow(1, 0, ids.cols));
    View(probabilities).copy_(values.narrow(1, 0, ids.cols).softmax(1));
  }
  void SumByExample(Tensor losses, Tensor hits, Tensor sums) override {
    const at::Tensor all = View(sums).zero_();
    for (int64_t e = 0; e < sums.rows; ++e) {
      const auto own = [&](Tensor x) { return OfExample(View(x).view(-1), e).to(at::kDouble); };
      all[e][0].copy_((own(losses) * OfExample(target_weights_, e)).sum());
      if (!hits.empty()) all[e][1].copy_(own(hits).sum());
    }
  }
  void WeighPairs(Tensor sums, const kernels::PairLoss& loss, double scale,
                  double chosen_weight) override {
    const auto answer = [&](int64_t e) {
      return kernels::PairLoss::Answer{
          reference_losses_.at(e) - View(sums)[e][0].item<double>(),
          static_cast<double>(target_starts_[e + 1] - target_starts_[e])};
    };
    for (int64_t e = 0; e < sums.rows; e += 2) {
      const kernels::PairLoss::Value value = loss(answer(e), answer(e + 1));
      OfExample(target_weights_, e).fill_(scale * value.chosen_slope + chosen_weight);
      OfExample(target_weights_, e + 1).fill_(scale * value.rejected_slope);
    }
  }

  void AddSquares(Tensor x, double scale, Tensor total) override {
    for (const at::Tensor& piece : View(x).view(-1).split(kPiece)) {
      View(total).add_(piece.square().sum(at::kDouble), scale);
    }
  }

  void RaiseLargest(Tensor x, Tensor largest) override {
    if (!x.empty()) View(largest).copy_(View(largest).maximum(View(x).abs().max()));
  }
  void QuantiseWeights(Tensor x, Tensor largest, Tensor fp8, Tensor scale) override {
    const double right = formulas::Fp8Scale(View(largest).item<double>(), DType::kE4M3);
    View(scale).fill_(right);
    if (!x.empty()) View(fp8).copy_(Read(x) / right);
  }
  void TransposeWeights(const Operand& weight, int64_t first, Tensor y) override {
    View(y).copy_(Read(weight.fp8).t().flatten().narrow(0, first, y.cols));
  }

  void AdamW(const AdamState& state, const AdamStep& step, Tensor squared_norm) override {
    const double norm = std::sqrt(View(squared_norm).item<double>());
    if (!std::isfinite(norm)) return;
    const double clip =
        step.max_grad_norm > 0 ? std::min(1.0, step.max_grad_norm / (norm + 1e-6)) : 1.0;
    const double first_bias = 1 - std::pow(step.beta1, step.step);
    const double second_bias = 1 - std::pow(step.beta2, step.step);
    const int64_t size = state.weights.size();
    const bool narrow = state.first_moments.dtype == DType::kBF16;
    for (int64_t at = 0; at < size; at += kPiece) {
      const auto piece = [&](Tensor x) { return View(x).view(-1).slice(0, at, at + kPiece); };
      const at::Tensor weights = piece(state.weights);
      const bool split = !state.remainders.empty();
      const at::Tensor master = split ? Join(weights, piece(state.remainders)) : weights;
      const at::Tensor gradient = piece(state.gradients) * clip;
      const auto widened = [&](Tensor x) { return piece(x).to(gradient.scalar_type()); };
      const at::Tensor first = widened(state.first_moments).lerp_(gradient, 1 - step.beta1);
      const at::Tensor second = widened(state.second_moments)
                                    .mul_(step.beta2)
                                    .addcmul_(gradient, gradient, 1 - step.beta2);
      master.mul_(1 - step.learning_rate * step.weight_decay);
      master.addcdiv_(first, second.sqrt().div_(std::sqrt(second_bias)).add_(step.epsilon),
                      -step.learning_rate / first_bias);
      if (split) Split(master, weights, piece(state.remainders));
      if (narrow) {
        piece(state.first_moments).copy_(RoundMoments(first, step, at, 0));
        piece(state.second_moments).copy_(RoundMoments(second, step, at, 16));
      }
    }
  }

  void FillNormal(Tensor x, uint64_t seed, int64_t first, float deviation) override {
    std::vector<float> values;
    for (const at::Tensor& piece : View(x).view(-1).split(kPiece)) {
      values.resize(piece.numel());
      for (float& value : values) value = deviation * kernels::SeededNormal(seed, first++);
      piece.copy_(at::from_blob(values.data(), {piece.numel()}));
    }
  }

 private:
  at::Tensor View(Tensor x) const {
    if (x.data == nullptr) return {};
    return at::for_blob(x.data, {x.rows, x.cols})
        .strides({x.stride, 1})
        .options(at::TensorOptions(TypeOf(x.dtype)).device(device_))
        .target_device(device_)
        .make_tensor();
  }
  at::Tensor Read(Tensor x) const { return View(x).to(type_); }
  at::Tensor Indices(const std::vector<int32_t>& values) const {
    return at::tensor(values).to(device_, at::kLong);
  }

  // x as its GEMM with `other` sees it.
  at::Tensor ReadFor(const Operand& x, const Operand& other) const {
    if (!x.has_fp8() || !other.has_fp8()) return Read(x.plain);
    return (x.fp8.empty() ? Read(x.transposed).t() : Read(x.fp8)) * Read(x.scale);
  }
  // Where to write y's plain form: a temporary of the type of `like`, if y has none.
  at::Tensor Plain(const Operand& y, Tensor like) const {
    return y.plain.empty() ? View(like).new_empty({y.rows(), y.cols()}) : View(y.plain);
  }
  void WriteFp8(const Operand& y, const at::Tensor& plain) const {
    if (!y.has_fp8()) return;
    const double scale = formulas::Fp8Scale(plain.abs().max().item<double>(), y.fp8_type());
    const at::Tensor scaled = plain.to(type_) / scale;
    View(y.scale).fill_(scale);
    if (!y.fp8.empty()) View(y.fp8).copy_(scaled);
    if (!y.transposed.empty()) View(y.transposed).copy_(scaled.t());
  }

  Argument Input(Tensor x, Tensor dx = {}) const { return {View(x), View(dx)}; }
  Argument Parameter(Tensor x, Tensor dx = {}) const {
    return {View(x), dx.empty() ? at::Tensor() : View(dx), true};
  }

  // One example's part of a vector with an element a target.
  at::Tensor OfExample(const at::Tensor& x, int64_t example) const {
    return x.slice(0, target_starts_[example], target_starts_[example + 1]);
  }

  // Views of [tokens, heads, head_dim].
  at::Tensor Heads(Tensor x) const { return View(x).unflatten(1, {-1, shape_.head_dim}); }
  at::Tensor QueriesAndGates(Tensor projected) const {
    return View(projected.Cols(0, shape_.gated_query_width()))
        .unflatten(1, {shape_.heads, -1, shape_.head_dim});
  }
  at::Tensor Queries(Tensor projected) const { return QueriesAndGates(projected).select(2, 0); }
  at::Tensor Gates(Tensor projected) const { return QueriesAndGates(projected).select(2, 1); }
  at::Tensor Keys(Tensor projected) const {
    return Heads(projected.Cols(shape_.gated_query_width(), shape_.kv_width()));
  }

  static at::Tensor Join(const at::Tensor& weights, const at::Tensor& remainders) {
    return (weights.view(at::kShort).to(at::kInt) * 0x10000 + remainders).view(at::kFloat);
  }
  static void Split(const at::Tensor& master, const at::Tensor& weights,
                    const at::Tensor& remainders) {
    const at::Tensor bits = master.view(at::kInt);
    const at::Tensor high = (bits + 0x8000).bitwise_right_shift(16);
    weights.view(at::kShort).copy_(high);
    remainders.copy_(bits - high * 0x10000);
  }

  // Moments from element `first` of the state on, with each draw's random bits from `shift` up.
  static at::Tensor RoundMoments(const at::Tensor& moments, const AdamStep& step, int64_t first,
                                 int shift) {
    const at::Tensor wide = moments.to(at::kCPU, at::kFloat);
    const at::Tensor rounded = wide.new_empty(wide.sizes(), at::kBFloat16);
    const auto* from = wide.data_ptr<float>();
    auto* to = static_cast<uint16_t*>(rounded.data_ptr());
    const uint64_t seed = kernels::SeededBits(step.seed, step.step);
    for (int64_t i = 0, size = wide.numel(); i < size; ++i) {
      to[i] =
          kernels::RoundStochastically(std::bit_cast<uint32_t>(from[i]),
                                       kernels::SeededBits(seed, step.first + first + i) >> shift);
    }
    return rounded;
  }

  // Ones and zeros.
  at::Tensor Kept(const DropoutMask& mask, int64_t rows, int64_t cols) const {
    using kernels::DropoutDraws;
    if (keys_.empty() || (!mask.targets && mask.first_row + rows > std::ssize(keys_))) {
      throw std::invalid_argument("dropout needs a pack with a key for each row");
    }
    const std::vector<int32_t>& keys = mask.targets ? target_keys_ : keys_;
    const uint32_t threshold = DropoutDraws::Threshold(mask.rate);
    std::vector<uint8_t> kept;
    for (int64_t row = mask.first_row; row < mask.first_row + rows; ++row) {
      const DropoutDraws draws(mask.seed, row < std::ssize(keys) ? keys[row] : 0);
      for (int64_t col = 0; col < cols; ++col) {
        const auto [draw, i] = std::div(static_cast<int>(col), DropoutDraws::kColumnsADraw);
        kept.push_back(draws.Bits(draw, i) >= threshold ? 1 : 0);
      }
    }
    return at::from_blob(kept.data(), {rows, cols}, at::kByte).to(device_, type_);
  }

  Formula NormFormula() const {
    return [this](const Tensors& in) {
      return formulas::RmsNorm(in[0], in[1] + shape_.norm_offset, shape_.norm_epsilon);
    };
  }
  Formula RotaryFormula() const {
    return [this](const Tensors& in) {
      return formulas::NormAndRotate(shape_, in[0], in[1], angles_);
    };
  }
  Formula AttentionFormula() const {
    return [this](const Tensors& in) { return formulas::Attention(shape_, in[0], in[1], in[2]); };
  }
  Formula DeltaFormula() const {
    return [this](const Tensors& in) {
      return formulas::GatedDelta(shape_, in[0], in[1], in[2], in[3], in[4]);
    };
  }
  Formula GatedNormFormula() const {
    return
        [this](const Tensors& in) { return formulas::GatedRmsNorm(shape_, in[0], in[1], in[2]); };
  }
  static at::Tensor GateFormula(const Tensors& in) { return in[0] * in[1].sigmoid(); }
  static at::Tensor ConvFormula(const Tensors& in) { return formulas::ConvSilu(in[0], in[1]); }

  Arguments DeltaArguments(const DeltaInputs& in, const DeltaInputs& d_in) const {
    return {Input(in.qkv, d_in.qkv), Input(in.a, d_in.a), Input(in.b, d_in.b),
            Parameter(in.a_log, d_in.a_log), Parameter(in.dt_bias, d_in.dt_bias)};
  }

  Tensors Values(const Arguments& arguments, bool differentiable) const {
    Tensors values;
    for (const Argument& argument : arguments) {
      values.push_back(argument.value.defined()
                           ? argument.value.to(type_).detach().set_requires_grad(differentiable)
                           : at::Tensor());
    }
    return values;
  }

  // Both return the formula's value.
  at::Tensor Forward(const Formula& formula, const Arguments& arguments,
                     const at::Tensor& y) const {
    return y.copy_(formula(Values(arguments, false)));
  }
  at::Tensor Backward(const Formula& formula, const Arguments& arguments,
                      const at::Tensor& dy) const {
    const Tensors values = Values(arguments, true);
    const at::Tensor y = formula(values);
    torch::autograd::backward({y}, {dy.to(type_)});
    for (size_t i = 0; i < values.size(); ++i) {
      if (!arguments[i].gradient.defined()) continue;
      if (arguments[i].parameter) {
        arguments[i].gradient.add_(values[i].grad());
      } else {
        arguments[i].gradient.copy_(values[i].grad());
      }
    }
    return y.detach();
  }

  // Runs Forward or Backward on each example alone, so that nothing can cross a boundary.
  template <typename Pass>
  void EachExample(Pass pass, const Formula& formula, const Arguments& arguments,
                   Tensor output) const {
    for (size_t e = 0; e + 1 < bounds_.size(); ++e) {
      const auto cut = [&](const at::Tensor& x) {
        return x.defined() ? x.slice(0, bounds_[e], bounds_[e + 1]) : x;
      };
      Arguments example = arguments;
      for (Argument& argument : example) {
        if (!argument.parameter) argument = {cut(argument.value), cut(argument.gradient)};
      }
      (this->*pass)(formula, example, cut(View(output)));
    }
  }

  const OpsShape shape_;
  const at::ScalarType type_;
  const at::Device device_;
  PortableExperts experts_;
  std::vector<int32_t> bounds_, keys_, target_keys_, target_starts_;
  std::vector<double> reference_losses_;
  at::Tensor target_weights_, teacher_ids_, teacher_probabilities_;
  at::Tensor ids_, target_rows_, target_ids_, angles_;
};

}  // namespace

std::unique_ptr<Ops> MakePortableOps(const OpsShape& shape, DType arithmetic, TensorPlace place) {
  return std::make_unique<PortableOps>(shape, arithmetic, place);
}

}  // namespace temper::engine

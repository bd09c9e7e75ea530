// The operations that a model is written in. Each has a portable form, which is the CPU path and
// the reference, and a CUDA form.
#ifndef TEMPER_ENGINE_OPS_OPS_H_
#define TEMPER_ENGINE_OPS_OPS_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "engine/core/tensor.h"
#include "engine/ops/experts.h"
#include "kernels/pair_loss.h"

namespace temper::engine {

// The sizes and constants that stay the same for a whole job.
struct OpsShape {
  int64_t max_tokens = 0;  // The longest row.
  int64_t vocab = 0;
  int64_t padding_id = -1;  // As in torch.nn.Embedding, looking this id up gives it no gradient.
  int64_t hidden = 0;
  int64_t intermediate = 0;
  float norm_epsilon = 0;
  float norm_offset = 0;  // Ordinary norms scale by norm_offset + weight.

  // Attention.
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  bool attention_gate = false;
  // Rotary turns elements i and i + n of a head by position * frequency i, n being this size.
  std::vector<float> rotary_frequencies;
  float rotary_scale = 1;  // Multiplies the cosines and sines: YaRN's attention factor.

  // The gated delta network; all zero in a model without one.
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t conv_width = 0;

  ExpertShape experts;

  bool fp8 = false;   // Whether operands may have FP8 forms.
  int64_t top_k = 0;  // How many of a teacher's ids each target has.

  // A projected row of attention is [queries | keys | values]. With a gate, each query head is
  // followed by its gate.
  int64_t query_width() const { return heads * head_dim; }
  int64_t kv_width() const { return kv_heads * head_dim; }
  int64_t gated_query_width() const { return query_width() * (attention_gate ? 2 : 1); }
  // The convolved row of the delta network is [queries | keys | values].
  int64_t key_width() const { return key_heads * key_dim; }
  int64_t value_width() const { return value_heads * value_dim; }
  int64_t conv_channels() const { return 2 * key_width() + value_width(); }
};

// One micro-batch, in host memory: a row of tokens, cut into examples. Padding is one more
// example, without targets. The row has up to OpsShape::max_tokens tokens.
struct Pack {
  std::vector<int32_t> ids;
  std::vector<int32_t> bounds;  // Example e is tokens bounds[e] to bounds[e + 1]; none is empty.
  // The output at token target_rows[i] must predict target_ids[i]. Rows ascend.
  std::vector<int32_t> target_rows;
  std::vector<int32_t> target_ids;
  // What dropout knows each token by, wherever it is packed. Only Dropout needs them.
  std::vector<int32_t> keys;
  bool padded = false;  // Whether the last example is padding.

  std::vector<float> target_weights;  // Empty: all are 1.
  // For Distil: OpsShape::top_k different ids a target, with probabilities that add up to 1.
  std::vector<int32_t> teacher_ids;
  std::vector<float> teacher_probabilities;
  // For WeighPairs: the sum of each example's losses under DPO's reference.
  std::vector<double> reference_losses;

  // These two leave the padding out.
  int64_t examples() const { return std::ssize(bounds) - (padded ? 2 : 1); }
  // Example e has the targets from element e to element e + 1.
  std::vector<int32_t> TargetStarts() const {
    std::vector<int32_t> starts;
    for (int64_t e = 0; e <= examples(); ++e) {
      starts.push_back(static_cast<int32_t>(std::ranges::lower_bound(target_rows, bounds[e]) -
                                            target_rows.begin()));
    }
    return starts;
  }
};

enum class Write : uint8_t { kOverwrite, kAdd };

// An operand of GEMMs, in the forms that they need. A GEMM runs in FP8 if both its operands have
// an FP8 form, and otherwise on their plain forms. An operation whose result is an operand writes
// every form that it has, as if it wrote the plain one and then called Quantise.
//
// Weights and activations are E4M3, and gradients E5M2. The scale is the least power of 4 (E4M3) or
// of 256 (E5M2), from 2^-56 up, that brings the largest magnitude within the type's range, and NaN
// if that is not finite. A scale may hold anything before it is written, but the CUDA form is
// quickest if it is right already, so each operand should have a lasting one of its own.
struct Operand {
  Operand() = default;
  Operand(Tensor plain) : plain(plain) {}  // NOLINT(google-explicit-constructor)
  Operand(Tensor plain, Tensor fp8, Tensor transposed, Tensor scale)
      : plain(plain), fp8(fp8), transposed(transposed), scale(scale) {}

  Tensor plain;       // In the compute type.
  Tensor fp8;         // plain / scale
  Tensor transposed;  // fp8's transpose, which the backward GEMMs need, and make if it is absent.
  Tensor scale;       // One fp32, aligned to 16 bytes.

  bool has_fp8() const { return !fp8.empty() || !transposed.empty(); }
  DType fp8_type() const { return fp8.empty() ? transposed.dtype : fp8.dtype; }
  int64_t rows() const {
    return !plain.empty() ? plain.rows : !fp8.empty() ? fp8.rows : transposed.cols;
  }
  int64_t cols() const {
    return !plain.empty() ? plain.cols : !fp8.empty() ? fp8.cols : transposed.rows;
  }
};

// The gated delta rule's inputs, or their gradients.
struct DeltaInputs {
  Tensor qkv;      // [tokens, conv_channels], not yet normalised
  Tensor a;        // [tokens, value_heads]: log decay = -exp(a_log) * softplus(a + dt_bias)
  Tensor b;        // [tokens, value_heads]: beta = sigmoid(b)
  Tensor a_log;    // [value_heads]
  Tensor dt_bias;  // [value_heads]
};

// What LoRA adds to a linear layer's result: low_i b_i^T in each part's columns.
struct LoraTerm {
  struct Part {
    int64_t first_output = 0;
    Tensor b;    // [outputs, rank]
    Tensor d_b;  // Only for LoraBackward.
  };

  Tensor low;               // [tokens, parts * rank]: scale x A^T
  std::vector<Part> parts;  // Of one rank, and on different columns.
};

// Which elements dropout keeps. Row r is token first_row + r or, with `targets`, the token
// target_rows[first_row + r]. Whether an element is kept depends only on the seed, its token's key
// and its column.
struct DropoutMask {
  float rate = 0;  // From 0 to below 1.
  uint64_t seed = 0;
  int64_t first_row = 0;
  bool targets = false;  // Rows past the last target get any mask.
};

// A contiguous stretch of parameters with their optimiser state.
struct AdamState {
  Tensor weights;     // fp32, or bf16 as `(bits + 0x8000) >> 16` of the fp32 master
  Tensor remainders;  // int16, with bf16 weights only: master bits = (weight << 16) + remainder
  Tensor gradients;
  // Both fp32, or both bf16. Those are updated and used in fp32, and stored by stochastic rounding.
  Tensor first_moments;
  Tensor second_moments;
};

struct AdamStep {
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  double max_grad_norm = 0;  // 0: no clipping
  int64_t step = 0;          // From 1.
  // The random bits that round element i's bf16 moments depend only on (seed, step, first + i).
  uint64_t seed = 0;
  int64_t first = 0;
};

// Activations, their gradients and matrices of weights have the compute type, bf16 in the CUDA
// form. Small parameters (norms, biases, gates, filters) and all parameters' gradients are fp32.
// An activation has a row a token, and may be some columns of a wider matrix. Gradients of small
// parameters are added to, and an operation's may all be absent. Every other output is overwritten
// unless its operation says otherwise. An empty tensor stands for an optional argument that is
// absent.
//
// Operations are queued in order and wait for nothing. Not thread-safe.
class Ops {
 public:
  virtual ~Ops() = default;

  // Sets the ids, boundaries and targets that the following operations use. Keeps no reference.
  virtual void SetPack(const Pack& pack) = 0;

  // Only for a shape with experts.
  virtual ExpertOps& experts() = 0;

  // y = x weight^T + bias + residual, with weight [out, in]. Bias and residual are optional, and
  // the residual may be y. Plain operands may have any width and alignment.
  virtual void Linear(const Operand& x, const Operand& weight, Tensor bias, Tensor residual,
                      Tensor y) = 0;
  // dx = dy weight, or +=.
  virtual void LinearBackwardInput(const Operand& dy, const Operand& weight, Tensor dx) = 0;
  virtual void AddLinearBackwardInput(const Operand& dy, const Operand& weight, Tensor dx) = 0;
  // d_weight = dy^T x, or +=. d_bias is optional, and needs dy's plain form.
  virtual void LinearBackwardWeight(const Operand& dy, const Operand& x, Write write,
                                    Tensor d_weight, Tensor d_bias) = 0;
  // x *= factor, for a narrow matrix of any width and alignment.
  virtual void Scale(Tensor x, float factor) = 0;
  // y = x
  virtual void Copy(Tensor x, Tensor y) = 0;
  // y = x * kept / (1 - rate), or +=. y may be x.
  virtual void Dropout(Tensor x, const DropoutMask& mask, Write write, Tensor y) = 0;
  // Writes x's FP8 forms, if it has any, from its plain one.
  virtual void Quantise(const Operand& x) = 0;

  // y[t] = table[ids[t]]
  virtual void Embed(Tensor table, Tensor y) = 0;
  // d_table[ids[t] - first_id] += dy[t], except for OpsShape::padding_id and ids outside d_table.
  virtual void EmbedBackward(Tensor dy, int64_t first_id, Tensor d_table) = 0;

  // y = rms_norm(x)
  virtual void RmsNorm(Tensor x, Tensor weight, const Operand& y) = 0;
  // dx = the norm's gradient + d_residual, which is optional. dx needs a plain form, which may be
  // dy or d_residual.
  virtual void RmsNormBackward(Tensor dy, Tensor x, Tensor weight, Tensor d_residual,
                               const Operand& dx, Tensor d_weight) = 0;

  // y = silu(gate) * up, where gate_up is [gate | up]. Reads gate_up's plain form, and writes its
  // others.
  virtual void SwiGlu(const Operand& gate_up, const Operand& y) = 0;
  // Reads dy's plain form, and replaces dy by y, which is then never kept or rebuilt. d_gate_up may
  // be gate_up. But if gate_up has an FP8 form, this reads that, and needs d_gate_up to have FP8
  // forms of its own. Then y goes only to dy's FP8 forms; without any, d_gate_up needs a plain one.
  virtual void SwiGluBackward(const Operand& dy, const Operand& gate_up,
                              const Operand& d_gate_up) = 0;

  // Two pairs that a form may run as one kernel.
  virtual void LinearSwiGlu(const Operand& x, const Operand& weight, Tensor bias,
                            const Operand& gate_up, const Operand& y) {
    Linear(x, weight, bias, {}, gate_up.plain);
    SwiGlu(gate_up, y);
  }
  virtual void LinearSwiGluBackward(const Operand& d_out, const Operand& weight, const Operand& y,
                                    const Operand& gate_up, const Operand& d_gate_up) {
    LinearBackwardInput(d_out, weight, y.plain);
    SwiGluBackward(y, gate_up, d_gate_up);
  }

  // Linear, LinearSwiGlu and their inputs' gradients, each with LoRA's term, which a form may take
  // as more steps of the large GEMM's sums. Backward the term is d_low a, with `a` [parts * rank,
  // in]. Without parts, or with an empty d_low, they are the plain operations. They are quickest if
  // the rows of low and d_low are aligned to 16 bytes.
  virtual void LoraLinear(const Operand& x, const Operand& weight, Tensor bias,
                          const LoraTerm& lora, Tensor residual, Tensor y) {
    int64_t adapted = 0;
    for (const LoraTerm::Part& part : lora.parts) adapted += part.b.rows;
    // If the term covers y it goes first: the large GEMM then reads it in its epilogue, which saves
    // a pass over y.
    const bool term_first = adapted == y.cols;
    if (!term_first) Linear(x, weight, bias, residual, y);
    const Tensor addend = term_first ? residual : y;
    int64_t first_low = 0;
    for (const auto& [first, b, d_b] : lora.parts) {
      Linear(lora.low.Cols(first_low, b.cols), b, {},
             addend.empty() ? Tensor() : addend.Cols(first, b.rows), y.Cols(first, b.rows));
      first_low += b.cols;
    }
    if (term_first) Linear(x, weight, bias, y, y);
  }
  virtual void LoraLinearSwiGlu(const Operand& x, const Operand& weight, Tensor bias,
                                const LoraTerm& lora, const Operand& gate_up, const Operand& y) {
    if (lora.parts.empty()) return LinearSwiGlu(x, weight, bias, gate_up, y);
    LoraLinear(x, weight, bias, lora, {}, gate_up.plain);
    SwiGlu(gate_up, y);
  }
  virtual void LoraLinearBackwardInput(const Operand& dy, const Operand& weight, Tensor d_low,
                                       Tensor a, Tensor dx) {
    if (d_low.empty()) return LinearBackwardInput(dy, weight, dx);
    LinearBackwardInput(d_low, a, dx);
    AddLinearBackwardInput(dy, weight, dx);
  }
  virtual void LoraLinearSwiGluBackward(const Operand& d_out, const Operand& weight, Tensor d_low,
                                        Tensor a, const Operand& y, const Operand& gate_up,
                                        const Operand& d_gate_up) {
    if (d_low.empty()) return LinearSwiGluBackward(d_out, weight, y, gate_up, d_gate_up);
    LoraLinearBackwardInput(d_out, weight, d_low, a, y.plain);
    SwiGluBackward(y, gate_up, d_gate_up);
  }
  // Through each part's b: d_low = scale dy b, and d_b += dy^T low.
  virtual void LoraBackward(Tensor dy, const LoraTerm& lora, float scale, Tensor d_low) {
    int64_t first_low = 0;
    for (const auto& [first, b, d_b] : lora.parts) {
      const Tensor own = dy.Cols(first, b.rows);
      LinearBackwardInput(own, b, d_low.Cols(first_low, b.cols));
      LinearBackwardWeight(own, lora.low.Cols(first_low, b.cols), Write::kAdd, d_b, {});
      first_low += b.cols;
    }
    Scale(d_low, scale);
  }

  // Normalises each query and key head of `projected`, if there are weights [head_dim], and then
  // turns it by its position in its example. q is [tokens, query_width], k [tokens, kv_width].
  virtual void QkRotary(Tensor projected, Tensor q_weight, Tensor k_weight, Tensor q, Tensor k) = 0;
  // Writes only the query and key columns of d_projected.
  virtual void QkRotaryBackward(Tensor dq, Tensor dk, Tensor projected, Tensor q_weight,
                                Tensor k_weight, Tensor d_projected, Tensor d_q_weight,
                                Tensor d_k_weight) = 0;

  // Causal attention within each example. `saved` is OpsMemory::attention_saved bytes.
  virtual void Attention(Tensor q, Tensor k, Tensor v, Tensor y, Tensor saved) = 0;
  virtual void AttentionBackward(Tensor dy, Tensor q, Tensor k, Tensor v, Tensor y, Tensor saved,
                                 Tensor dq, Tensor dk, Tensor dv) = 0;

  // y = x * sigmoid(the gate columns of `projected`)
  virtual void AttentionGate(Tensor x, Tensor projected, const Operand& y) = 0;
  // Writes only the gate columns of d_projected. dx may be dy.
  virtual void AttentionGateBackward(Tensor dy, Tensor x, Tensor projected, Tensor dx,
                                     Tensor d_projected) = 0;

  // y = silu(depthwise causal convolution of x within each example); filter [channels, width].
  virtual void ConvSilu(Tensor x, Tensor filter, Tensor y) = 0;
  virtual void ConvSiluBackward(Tensor dy, Tensor x, Tensor filter, Tensor dx, Tensor d_filter) = 0;

  // The gated delta rule, from a zero state in each example. Queries and keys are L2-normalised
  // (x / sqrt(sum x^2 + 1e-6)), queries scaled by key_dim^-1/2, and consecutive value heads share
  // a key head. y is [tokens, value_width]; `saved` is OpsMemory::delta_saved bytes.
  virtual void GatedDelta(const DeltaInputs& in, Tensor y, Tensor saved) = 0;
  virtual void GatedDeltaBackward(Tensor dy, const DeltaInputs& in, Tensor saved,
                                  const DeltaInputs& d_in) = 0;

  // For each value head, y = x / rms(x) * weight * silu(gate); weight [value_dim].
  virtual void GatedRmsNorm(Tensor x, Tensor gate, Tensor weight, const Operand& y) = 0;
  // dx may be dy.
  virtual void GatedRmsNormBackward(Tensor dy, Tensor x, Tensor gate, Tensor weight, Tensor dx,
                                    Tensor d_gate, Tensor d_weight) = 0;

  // y[i] = x[target_rows[i]], and zero in any rows of y past the last target.
  virtual void GatherTargets(Tensor x, Tensor y) = 0;
  // dx[target_rows[i]] = dy[i], and zero in every other row of dx.
  virtual void GatherTargetsBackward(Tensor dy, Tensor dx) = 0;
  // Row i of `logits` belongs to target first + i. Writes its loss to losses[i], fp32, and
  // replaces it by scale * its weight * its gradient. Rows past the last target get zeros for both.
  virtual void CrossEntropy(Tensor logits, int64_t first, float scale, Tensor losses) = 0;
  // The same, where `share` of the loss is the Kullback-Leibler divergence from the teacher.
  virtual void Distil(Tensor logits, int64_t first, float scale, float share, Tensor losses) = 0;
  // The head on some targets: Linear, CrossEntropy and both backward GEMMs. x is replaced by its
  // gradient, and `logits` by anything. d_weight is optional.
  virtual void HeadLoss(Tensor x, Tensor weight, int64_t first, float scale, Tensor logits,
                        Tensor losses, Write write, Tensor d_weight) {
    Linear(x, weight, {}, {}, logits);
    CrossEntropy(logits, first, scale, losses);
    if (!d_weight.empty()) LinearBackwardWeight(logits, x, write, d_weight, {});
    LinearBackwardInput(logits, weight, x);
  }

  // These two leave the logits alone, and take no row past the last target. Of equal logits, the
  // one with the lower id counts as the larger.
  // losses[i] is as above, and hits[i] is 1 if the target has the largest logit, or else 0.
  virtual void Score(Tensor logits, int64_t first, Tensor losses, Tensor hits) = 0;
  // The ids of each row's largest logits, largest first, and their softmax. Both results are
  // contiguous, int32 and fp32, and may lie in Device::AllocateOnHost's memory.
  virtual void TopK(Tensor logits, Tensor ids, Tensor probabilities) = 0;
  // Row e of `sums`, contiguous fp64, becomes example e's sums of weight * loss and of the hits,
  // which are optional.
  virtual void SumByExample(Tensor losses, Tensor hits, Tensor sums) = 0;
  // Examples 2i and 2i + 1 are a chosen and a rejected answer, with these sums. Replaces each of
  // the pack's weights by scale * the slope of its pair's loss, plus `chosen_weight` in the first.
  virtual void WeighPairs(Tensor sums, const kernels::PairLoss& loss, double scale,
                          double chosen_weight) = 0;

  // The rest take contiguous vectors of any size and alignment, and need no pack.

  // total += scale * the sum of the squares of fp32 x. `total` is one fp64.
  virtual void AddSquares(Tensor x, double scale, Tensor total) = 0;
  // These two quantise a matrix of weights that is cut into pieces. `largest` is one fp32, which
  // starts at zero. It is raised to x's largest magnitude, and is not finite if x is not.
  virtual void RaiseLargest(Tensor x, Tensor largest) = 0;
  // Writes the Operand's scale for `largest`, even if x is empty, and fp8 = x / scale.
  virtual void QuantiseWeights(Tensor x, Tensor largest, Tensor fp8, Tensor scale) = 0;
  // y = the elements from `first` on of weight.fp8's transpose, taken row after row.
  virtual void TransposeWeights(const Operand& weight, int64_t first, Tensor y) = 0;
  // Clips as torch's clip_grad_norm_ by the square root of `squared_norm`, one fp64, and takes a
  // step of torch.optim.AdamW. Changes nothing if the norm is not finite.
  virtual void AdamW(const AdamState& state, const AdamStep& step, Tensor squared_norm) = 0;
  // x[i] = deviation * kernels::SeededNormal(seed, first + i), rounded to x's type.
  virtual void FillNormal(Tensor x, uint64_t seed, int64_t first, float deviation) = 0;
};

// The bytes that one form of the operations needs for a shape, whatever the pack.
struct OpsMemory {
  int64_t scratch = 0;  // Planned memory that is handed to the operations for good.
  int64_t library = 0;  // What a library allocates itself, all of it before the first step ends.
  int64_t attention_saved = 0;
  int64_t delta_saved = 0;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_OPS_OPS_H_

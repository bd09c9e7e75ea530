#include "engine/model/decoder.h"

#include <algorithm>

#include "engine/model/mixers.h"

namespace temper::engine {

struct Decoder::Layer {
  Mixer mixer;
  LayerTensors w;
  Tensor gates;
  LayerActivations x;
  Linear mixer_in, mixer_out, gate_up, down;
};

Decoder::Decoder(const ModelConfig& config, const ParameterLayout& layout,
                 const ActivationSettings& settings, const Activations& activations, Ops& ops,
                 const WholeUnits& weights, const WholeUnits& gradients)
    : config_(config),
      layout_(layout),
      settings_(settings),
      activations_(activations),
      ops_(ops),
      weights_(weights),
      gradients_(gradients) {}

Linear Decoder::Bind(const LinearSlots& slots, const Operand& unit, Tensor low_rank) const {
  return {ops_, slots, unit, weights_, config_.lora ? config_.lora->scale() : 0, low_rank};
}

Decoder::Layer Decoder::Bind(int n, const Operand& unit) const {
  const LayerSlots& slots = layout_.layers[n];
  const LayerActivations x = activations_.layers[n].FirstRows(tokens_);
  const auto linear = [&](Projection p) { return Bind(slots.linears[p], unit, x.low_ranks[p]); };
  return {config_.layers[n],
          BindLayer(slots.small, weights_.small),
          slots.gates.In(weights_.matrices),
          x,
          linear(kMixerIn),
          linear(kMixerOut),
          linear(kMlpIn),
          linear(kMlpOut)};
}

void Decoder::Embed(const Pack& pack, Tensor unit) {
  tokens_ = std::ssize(pack.ids);
  targets_ = std::ssize(pack.target_ids);
  ops_.SetPack(pack);
  ops_.Embed(layout_.head.weight.In(unit), activations_.layers.front().input.Rows(0, tokens_));
}

// middle = input + mixer(norm(input)), and its norm.
void Decoder::RunMixer(const Layer& layer, Stages stages, bool again) {
  const LayerActivations& x = layer.x;
  if (stages[kMixerNorm]) ops_.RmsNorm(x.input, layer.w.mixer_norm, x.mixer_norm);
  if (stages[kProjected]) {
    const int64_t fused = x.d_fused.cols();
    layer.mixer_in.Forward(x.mixer_norm, {}, x.projected.Cols(0, fused), again);
    if (!layer.gates.empty()) {
      ops_.Linear(x.mixer_norm.plain, layer.gates, {}, {},
                  x.projected.Cols(fused, layer.gates.rows));
    }
  }
  MixerForward(ops_, config_.shape, layer.mixer, layer.w, x, stages);
  if (stages[kMiddle]) layer.mixer_out.Forward(x.gated, x.input, x.middle, again);
  if (stages[kMlpNorm]) ops_.RmsNorm(x.middle, layer.w.mlp_norm, x.mlp_norm);
}

// output = middle + down(swiglu(gate_up(norm(middle))))
void Decoder::Forward(int n, const Operand& unit) {
  Layer layer = Bind(n, unit);
  // Nothing would read what is saved now.
  if (layer.mixer == Mixer::kDelta && settings_.recomputed[n][kMixed]) layer.x.mixer_saved = {};
  const LayerActivations& x = layer.x;
  RunMixer(layer, Stages().set(), /*again=*/false);
  layer.gate_up.ForwardSwiGlu(x.mlp_norm, x.gate_up, x.activated);
  layer.down.Forward(x.activated, x.middle, x.output);
}

Tensor Decoder::Head(Tensor unit, float scale, bool backward, Write write, Tensor d_unit) {
  const Tensor norm = layout_.final_norm.In(weights_.small);
  const LayerActivations last = activations_.layers.back().FirstRows(tokens_);
  const Tensor normed = activations_.normed.Rows(0, tokens_);
  const int64_t rows = RoundUp(std::max<int64_t>(targets_, 1), settings_.row_multiple);
  const Tensor picked = activations_.picked.Rows(0, rows);
  ops_.RmsNorm(last.output, norm, normed);
  ops_.GatherTargets(normed, picked);

  // Each chunk's logits become their gradient, and then so do its rows of `picked`.
  const Slot& slot = layout_.head.weight;
  for (int64_t first = 0; first < rows; first += settings_.logit_rows, write = Write::kAdd) {
    const int64_t count = std::min(settings_.logit_rows, rows - first);
    const Tensor chunk = picked.Rows(first, count);
    const Tensor logits = activations_.logits.Rows(0, count);
    const Tensor losses = activations_.losses.Cols(first, count);
    if (backward && layout_.head.parts.empty()) {
      ops_.HeadLoss(chunk, slot.In(unit), first, scale, logits, losses, write, slot.In(d_unit));
      continue;
    }
    const Linear head = Bind(layout_.head, unit, activations_.head_low_rank.Rows(0, count));
    head.Forward(chunk, {}, logits);
    ops_.CrossEntropy(logits, first, scale, losses);
    if (!backward) continue;
    const Linear::Backward back(head, logits, activations_.d_low_rank);
    back.ToWeights(chunk, write, d_unit, gradients_);
    back.ToInput(chunk);
  }
  if (backward) {
    ops_.GatherTargetsBackward(picked, normed);
    ops_.RmsNormBackward(normed, last.output, norm, {}, last.d_output,
                         layout_.final_norm.In(gradients_.small));
  }
  return activations_.losses.Cols(0, rows);
}

void Decoder::Recompute(int n, const Operand& unit) {
  const Layer layer = Bind(n, unit);
  RunMixer(layer, settings_.recomputed[n], /*again=*/true);
  if (!settings_.recomputed[n][kGateUp]) return;
  layer.gate_up.Forward(layer.x.mlp_norm, {}, layer.x.gate_up.plain, /*again=*/true);
  ops_.Quantise(layer.x.gate_up);
}

void Decoder::Backward(int n, const Operand& unit, Write write, Tensor d_unit) {
  const Layer layer = Bind(n, unit);
  const LayerTensors& w = layer.w;
  const LayerTensors dw = BindLayer(layout_.layers[n].small, gradients_.small);
  const LayerActivations& x = layer.x;
  const auto through = [&](const Linear& linear, const Operand& dy, const Operand& input,
                           Tensor d_input) {
    const Linear::Backward back(linear, dy, activations_.d_low_rank);
    back.ToWeights(input, write, d_unit, gradients_);
    back.ToInput(d_input);
  };

  // d_activated holds that gradient, and then the value itself.
  const Linear::Backward down(layer.down, x.d_output, activations_.d_low_rank);
  down.ToSwiGluInput(x.d_activated, x.gate_up, x.d_gate_up);
  down.ToWeights(x.d_activated, write, d_unit, gradients_);
  through(layer.gate_up, x.d_gate_up, x.mlp_norm, x.d_normed);
  ops_.RmsNormBackward(x.d_normed, x.middle, w.mlp_norm, x.d_output.plain, x.d_middle, dw.mlp_norm);

  through(layer.mixer_out, x.d_middle, x.gated, x.d_mixed);
  MixerBackward(ops_, config_.shape, layer.mixer, w, x, dw);
  ops_.Quantise(x.d_fused);
  through(layer.mixer_in, x.d_fused, x.mixer_norm, x.d_normed);
  if (!layer.gates.empty()) {
    const Tensor d_gates = x.d_projected.Cols(x.d_fused.cols(), layer.gates.rows);
    ops_.LinearBackwardWeight(d_gates, x.mixer_norm.plain, Write::kAdd,
                              layout_.layers[n].gates.In(gradients_.matrices), {});
    ops_.AddLinearBackwardInput(d_gates, layer.gates, x.d_normed);
  }
  ops_.RmsNormBackward(x.d_normed, x.input, w.mixer_norm, x.d_middle.plain, x.d_input,
                       dw.mixer_norm);
}

void Decoder::EmbedBackward(Tensor d_unit) {
  ops_.EmbedBackward(activations_.layers.front().d_input.plain.Rows(0, tokens_), 0,
                     layout_.head.weight.In(d_unit));
}

}  // namespace temper::engine

#include "engine/model/decoder.h"

#include <algorithm>

#include "engine/model/mixers.h"

namespace temper {

Decoder::Decoder(const ModelConfig& config, const ParameterLayout& layout,
                 const ActivationSettings& settings, const Activations& activations, Ops& ops,
                 Tensor small, Tensor d_small)
    : config_(config),
      layout_(layout),
      settings_(settings),
      activations_(activations),
      ops_(ops),
      small_(small),
      d_small_(d_small) {}

void Decoder::Embed(const Pack& pack, Tensor unit) {
  tokens_ = std::ssize(pack.ids);
  targets_ = std::ssize(pack.target_ids);
  ops_.SetPack(pack);
  ops_.Embed(layout_.table.In(unit), activations_.layers.front().input.Rows(0, tokens_));
}

// middle = input + mixer(norm(input));  output = middle + down(swiglu(gate_up(norm(middle))))
void Decoder::RunStages(int layer, const LayerTensors& w, const LayerActivations& x,
                        Stages stages) {
  const auto& at = x.stages;
  if (stages[kMixerNorm]) ops_.RmsNorm(x.input, {}, w.mixer_norm, at[kMixerNorm]);
  if (stages[kProjected]) {
    ops_.Linear(at[kMixerNorm], w.mixer_in, w.mixer_in_bias, {}, at[kProjected]);
  }
  MixerForward(ops_, config_.shape, config_.layers[layer], w, x, stages);
  if (stages[kMiddle]) ops_.Linear(at[kGated], w.mixer_out, w.mixer_out_bias, {}, at[kMiddle]);
  if (stages[kMiddle] || stages[kMlpNorm]) {
    ops_.RmsNorm(at[kMiddle], stages[kMiddle] ? x.input : Tensor(), w.mlp_norm, at[kMlpNorm]);
  }
  if (stages[kGateUp]) ops_.Linear(at[kMlpNorm], w.gate_up, w.gate_up_bias, {}, at[kGateUp]);
}

void Decoder::Forward(int layer, Tensor unit) {
  const LayerTensors w = BindLayer(layout_.layers[layer], unit, small_);
  const LayerActivations x = activations_.layers[layer].FirstRows(tokens_);
  RunStages(layer, w, x, Stages().set());
  ops_.SwiGlu(x.stages[kGateUp], x.activated);
  ops_.Linear(x.activated, w.down, w.down_bias, x.stages[kMiddle], x.output);
}

Tensor Decoder::Head(Tensor unit, float scale, Write write, Tensor d_unit) {
  const Tensor head = layout_.table.In(unit);
  const Tensor norm = layout_.final_norm.In(small_);
  const Tensor hidden = activations_.layers.back().output.Rows(0, tokens_);
  const Tensor normed = activations_.normed.Rows(0, tokens_);
  const int64_t rows = RoundUp(std::max<int64_t>(targets_, 1), settings_.row_multiple);
  const Tensor picked = activations_.picked.Rows(0, rows);
  ops_.RmsNorm(hidden, {}, norm, normed);
  ops_.GatherTargets(normed, picked);

  // Each chunk's logits become their gradient, and then so do its rows of `picked`.
  for (int64_t first = 0; first < rows; first += settings_.logit_rows) {
    const int64_t count = std::min(settings_.logit_rows, rows - first);
    const Tensor chunk = picked.Rows(first, count);
    const Tensor logits = activations_.logits.Rows(0, count);
    ops_.Linear(chunk, head, {}, {}, logits);
    ops_.CrossEntropy(logits, first, scale, activations_.losses.Cols(first, count));
    if (d_unit.empty()) continue;
    ops_.LinearBackwardWeight(logits, chunk, first == 0 ? write : Write::kAdd,
                              layout_.table.In(d_unit), {});
    ops_.LinearBackwardInput(logits, head, chunk);
  }
  if (!d_unit.empty()) {
    ops_.GatherTargetsBackward(picked, normed);
    ops_.RmsNormBackward(normed, hidden, norm, {}, activations_.d_hidden.Rows(0, tokens_),
                         layout_.final_norm.In(d_small_));
  }
  return activations_.losses.Cols(0, rows);
}

void Decoder::Backward(int layer, Tensor unit, Write write, Tensor d_unit) {
  const LayerTensors w = BindLayer(layout_.layers[layer], unit, small_);
  const LayerTensors dw = BindLayer(layout_.layers[layer], d_unit, d_small_);
  const LayerActivations x = activations_.layers[layer].FirstRows(tokens_);
  const auto& at = x.stages;
  const Tensor d_hidden = activations_.d_hidden.Rows(0, tokens_);
  RunStages(layer, w, x, settings_.recomputed[layer]);

  // `activated` holds its own gradient and then its value; gate_up turns into its gradient.
  ops_.LinearBackwardInput(d_hidden, w.down, x.activated);
  ops_.SwiGluBackward(x.activated, at[kGateUp], at[kGateUp]);
  ops_.LinearBackwardWeight(d_hidden, x.activated, write, dw.down, dw.down_bias);
  ops_.LinearBackwardWeight(at[kGateUp], at[kMlpNorm], write, dw.gate_up, dw.gate_up_bias);
  ops_.LinearBackwardInput(at[kGateUp], w.gate_up, x.d_normed);
  ops_.RmsNormBackward(x.d_normed, at[kMiddle], w.mlp_norm, d_hidden, d_hidden, dw.mlp_norm);

  ops_.LinearBackwardWeight(d_hidden, at[kGated], write, dw.mixer_out, dw.mixer_out_bias);
  ops_.LinearBackwardInput(d_hidden, w.mixer_out, x.d_mixed);
  MixerBackward(ops_, config_.shape, config_.layers[layer], w, x, dw);
  ops_.LinearBackwardWeight(x.d_projected, at[kMixerNorm], write, dw.mixer_in, dw.mixer_in_bias);
  ops_.LinearBackwardInput(x.d_projected, w.mixer_in, x.d_normed);
  ops_.RmsNormBackward(x.d_normed, x.input, w.mixer_norm, d_hidden, d_hidden, dw.mixer_norm);
}

void Decoder::EmbedBackward(Tensor d_unit) {
  ops_.EmbedBackward(activations_.d_hidden.Rows(0, tokens_), layout_.table.In(d_unit));
}

}  // namespace temper

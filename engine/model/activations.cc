#include "engine/model/activations.h"

#include <algorithm>
#include <utility>

namespace temper::engine {
namespace {

int64_t LowRankWidth(const ModelConfig& config, int parts) {
  return config.lora ? parts * config.lora->rank : 0;
}

// Lays out matrices that have a row a token. Without FP8, a factor has only its plain form.
struct TokenRows {
  const ModelConfig& config;
  const ActivationSettings& settings;
  Arena& kept;

  bool fp8() const { return config.shape.fp8; }
  Tensor Plain(Arena& arena, int64_t width) const {
    return arena.Matrix(settings.dtype, config.shape.max_tokens, width);
  }
  Operand WithFp8(Tensor plain, Arena& arena, DType type, int64_t width) const {
    if (!fp8()) return plain;
    return {plain, arena.Matrix(type, config.shape.max_tokens, width), {}, Scale()};
  }
  Operand WithTransposed(Operand factor, Arena& arena, DType type) const {
    if (!fp8()) return factor;
    factor.transposed = arena.Matrix(type, factor.cols(), config.shape.max_tokens);
    if (factor.scale.empty()) factor.scale = Scale();
    return factor;
  }
  // An activation that only products read.
  Operand Input(Arena& arena, int64_t width) const {
    return WithFp8(fp8() ? Tensor() : Plain(arena, width), arena, DType::kE4M3, width);
  }
  Tensor Scale() const { return kept.Vector(DType::kF32, 1); }
};

void LayOutMixer(const TokenRows& rows, int n, Arena& workspace, LayerActivations& layer) {
  const ModelConfig& config = rows.config;
  const Mixer mixer = config.layers[n];
  const bool delta = mixer == Mixer::kDelta;
  const int64_t hidden = config.shape.hidden;
  const int64_t mixed = config.MixedWidth(mixer);
  const auto arena = [&](Stage stage) -> Arena& {
    return rows.settings.recomputed[n][stage] ? workspace : rows.kept;
  };
  // The delta network's gates are projected from the plain form.
  layer.mixer_norm = delta ? rows.WithFp8(rows.Plain(arena(kMixerNorm), hidden), arena(kMixerNorm),
                                          DType::kE4M3, hidden)
                           : rows.Input(arena(kMixerNorm), hidden);
  layer.projected = rows.Plain(arena(kProjected), config.ProjectedWidth(mixer));
  layer.prepared = rows.Plain(arena(kPrepared), config.PreparedWidth(mixer));
  layer.mixed = rows.Plain(arena(kMixed), mixed);
  const OpsMemory& ops = rows.settings.ops;
  // The delta rule can do without. Between the passes, only small models have no better use for the
  // memory.
  const bool saves = rows.settings.recomputed[n][kMixed] || config.shape.value_heads <= 16;
  layer.mixer_saved = arena(kMixed).Vector(
      DType::kByte, delta ? (saves ? ops.delta_saved : 0) : ops.attention_saved);
  layer.gated = config.Gated(mixer) ? rows.Input(arena(kGated), mixed)
                                    : rows.WithFp8(layer.mixed, arena(kMixed), DType::kE4M3, mixed);
  layer.middle = rows.Plain(arena(kMiddle), hidden);
  layer.mlp_norm = rows.Input(arena(kMlpNorm), hidden);
}

// Leaves `workspace` as it found it, since only one layer works at a time.
LayerActivations LayOutLayer(const TokenRows& rows, int n, Arena& workspace) {
  const ModelConfig& config = rows.config;
  const Mixer mixer = config.layers[n];
  const int64_t inner = config.shape.intermediate;
  const int64_t start = workspace.Mark();
  LayerActivations layer;
  LayOutMixer(rows, n, workspace, layer);
  for (const auto& [projection, parts] : {std::pair(kMixerIn, kMaxParts), std::pair(kMixerOut, 1),
                                          std::pair(kMlpIn, 2), std::pair(kMlpOut, 1)}) {
    layer.low_ranks[projection] = rows.Plain(rows.kept, LowRankWidth(config, parts));
  }
  layer.d_normed = rows.Plain(workspace, config.shape.hidden);

  // The MLP's backward pass ends before the mixer's begins.
  const int64_t halves = workspace.Mark();
  Arena& saved = rows.settings.recomputed[n][kGateUp] ? workspace : rows.kept;
  layer.gate_up = rows.WithFp8(rows.Plain(rows.fp8() ? workspace : saved, 2 * inner), saved,
                               DType::kE4M3, 2 * inner);
  const int64_t passes = workspace.Mark();
  layer.activated = rows.Input(workspace, inner);
  workspace.Rewind(passes);
  layer.d_activated = rows.WithTransposed(rows.Plain(workspace, inner), workspace, DType::kE4M3);
  const Tensor d_plain = !rows.fp8() || config.mlp_bias ? layer.gate_up.plain : Tensor();
  layer.d_gate_up = rows.WithTransposed(rows.WithFp8(d_plain, workspace, DType::kE5M2, 2 * inner),
                                        workspace, DType::kE5M2);

  workspace.Rewind(halves);
  layer.d_mixed = rows.Plain(workspace, config.MixedWidth(mixer));
  layer.d_prepared = rows.Plain(workspace, config.PreparedWidth(mixer));
  layer.d_projected = rows.Plain(workspace, config.ProjectedWidth(mixer));
  const int64_t fused = config.ProjectedWidth(mixer) - config.ApartWidth(mixer);
  layer.d_fused = rows.WithTransposed(
      rows.WithFp8(layer.d_projected.Cols(0, fused), workspace, DType::kE5M2, fused), workspace,
      DType::kE5M2);
  workspace.Rewind(start);
  return layer;
}

}  // namespace

LayerActivations LayerActivations::FirstRows(int64_t rows) const {
  LayerActivations cut = *this;
  for (Tensor& low_rank : cut.low_ranks) low_rank.rows = rows;
  for (Tensor* matrix :
       {&cut.input, &cut.output, &cut.projected, &cut.prepared, &cut.mixed, &cut.middle,
        &cut.d_normed, &cut.d_mixed, &cut.d_prepared, &cut.d_projected}) {
    matrix->rows = rows;
  }
  for (Operand* factor :
       {&cut.mixer_norm, &cut.gated, &cut.mlp_norm, &cut.gate_up, &cut.activated, &cut.d_activated,
        &cut.d_gate_up, &cut.d_fused, &cut.d_output, &cut.d_middle, &cut.d_input}) {
    if (!factor->plain.empty()) factor->plain.rows = rows;
    if (!factor->fp8.empty()) factor->fp8.rows = rows;
    if (!factor->transposed.empty()) factor->transposed.cols = rows;
  }
  return cut;
}

Activations::Activations(const ModelConfig& config, const ActivationSettings& settings, Arena& kept,
                         Arena& workspace) {
  const OpsShape& shape = config.shape;
  const TokenRows rows{config, settings, kept};
  const int64_t head_rows = RoundUp(shape.max_tokens, settings.row_multiple);
  losses = workspace.Vector(DType::kF32, head_rows);
  d_low_rank = workspace.Matrix(settings.dtype, head_rows, LowRankWidth(config, kMaxParts));

  // One gradient of the residual stream is updated in place, with a scale for each use.
  const Operand d_stream =
      rows.WithFp8(rows.Plain(workspace, shape.hidden), workspace, DType::kE5M2, shape.hidden);
  const auto d_use = [&] {
    return Operand(d_stream.plain, d_stream.fp8, {}, shape.fp8 ? rows.Scale() : Tensor());
  };
  Tensor stream = rows.Plain(kept, shape.hidden);
  Operand d_before = d_stream.plain;
  for (int n = 0; n < config.layer_count(); ++n) {
    LayerActivations& layer = layers.emplace_back(LayOutLayer(rows, n, workspace));
    layer.input = stream;
    layer.output = stream = rows.Plain(kept, shape.hidden);
    layer.d_input = d_before;
    layer.d_middle = d_use();
    layer.d_output = d_before = d_use();
  }

  normed = rows.Plain(workspace, shape.hidden);
  picked = workspace.Matrix(settings.dtype, head_rows, shape.hidden);
  logits = workspace.Matrix(settings.dtype, settings.logit_rows, shape.vocab);
  head_low_rank = workspace.Matrix(settings.dtype, settings.logit_rows, LowRankWidth(config, 1));
  workspace.Rewind(workspace.bytes());
}

}  // namespace temper::engine

#include "engine/model/activations.h"

#include <algorithm>

namespace temper {
namespace {

int64_t StageWidth(const ModelConfig& config, Mixer mixer, int stage) {
  switch (stage) {
    case kProjected:
      return config.ProjectedWidth(mixer);
    case kPrepared:
      return config.PreparedWidth(mixer);
    case kMixed:
    case kGated:
      return config.MixedWidth(mixer);
    case kGateUp:
      return 2 * config.shape.intermediate;
    default:
      return config.shape.hidden;
  }
}

// Leaves `workspace` as it found it, since only one layer works at a time.
LayerActivations LayOutLayer(const ModelConfig& config, const ActivationSettings& settings, int n,
                             Arena& kept, Arena& workspace) {
  const Mixer mixer = config.layers[n];
  const auto rows_of = [&](Arena& arena, int64_t width) {
    return arena.Matrix(settings.dtype, config.shape.max_tokens, width);
  };
  const int64_t start = workspace.Mark();
  LayerActivations layer;
  for (int stage = 0; stage < kStageCount; ++stage) {
    Arena& arena = settings.recomputed[n][stage] ? workspace : kept;
    layer.stages[stage] = stage == kGated && !config.Gated(mixer)
                              ? layer.stages[kMixed]
                              : rows_of(arena, StageWidth(config, mixer, stage));
    if (stage == kMixed) {
      layer.mixer_saved =
          arena.Vector(DType::kByte, mixer == Mixer::kDelta ? settings.ops.delta_saved
                                                            : settings.ops.attention_saved);
    }
  }
  layer.d_normed = rows_of(workspace, config.shape.hidden);
  // The MLP's backward pass ends before the mixer's begins.
  const int64_t halves = workspace.Mark();
  layer.activated = rows_of(workspace, config.shape.intermediate);
  workspace.Rewind(halves);
  layer.d_mixed = rows_of(workspace, config.MixedWidth(mixer));
  layer.d_prepared = rows_of(workspace, config.PreparedWidth(mixer));
  layer.d_projected = rows_of(workspace, config.ProjectedWidth(mixer));
  workspace.Rewind(start);
  return layer;
}

}  // namespace

LayerActivations LayerActivations::FirstRows(int64_t rows) const {
  LayerActivations cut = *this;
  for (Tensor& stage : cut.stages) stage.rows = rows;
  for (Tensor* matrix : {&cut.input, &cut.output, &cut.activated, &cut.d_normed, &cut.d_mixed,
                         &cut.d_prepared, &cut.d_projected}) {
    matrix->rows = rows;
  }
  return cut;
}

Activations::Activations(const ModelConfig& config, const ActivationSettings& settings, Arena& kept,
                         Arena& workspace) {
  const OpsShape& shape = config.shape;
  const int64_t head_rows = RoundUp(shape.max_tokens, settings.row_multiple);
  d_hidden = workspace.Matrix(settings.dtype, shape.max_tokens, shape.hidden);
  losses = workspace.Vector(DType::kF32, head_rows);

  Tensor stream = kept.Matrix(settings.dtype, shape.max_tokens, shape.hidden);
  for (int n = 0; n < config.layer_count(); ++n) {
    LayerActivations& layer =
        layers.emplace_back(LayOutLayer(config, settings, n, kept, workspace));
    layer.input = stream;
    layer.output = stream = kept.Matrix(settings.dtype, shape.max_tokens, shape.hidden);
  }

  normed = workspace.Matrix(settings.dtype, shape.max_tokens, shape.hidden);
  picked = workspace.Matrix(settings.dtype, head_rows, shape.hidden);
  logits = workspace.Matrix(settings.dtype, settings.logit_rows, shape.vocab);
  workspace.Rewind(workspace.bytes());
}

}  // namespace temper

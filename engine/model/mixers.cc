#include "engine/model/mixers.h"

namespace temper::engine {
namespace {

// Attention's inputs, or their gradients. Values are used straight from the projection.
struct AttentionColumns {
  AttentionColumns(const OpsShape& shape, Tensor projected, Tensor prepared)
      : q(prepared.Cols(0, shape.query_width())),
        k(prepared.Cols(shape.query_width(), shape.kv_width())),
        v(projected.Cols(shape.gated_query_width() + shape.kv_width(), shape.kv_width())) {}

  Tensor q, k, v;
};

void AttentionForward(Ops& ops, const OpsShape& shape, const LayerTensors& w,
                      const LayerActivations& x, Stages stages) {
  const AttentionColumns in(shape, x.projected, x.prepared);
  if (stages[kPrepared]) ops.QkRotary(x.projected, w.q_norm, w.k_norm, in.q, in.k);
  if (stages[kMixed]) ops.Attention(in.q, in.k, in.v, x.mixed, x.mixer_saved);
  if (stages[kGated] && shape.attention_gate) {
    ops.AttentionGate(x.mixed, x.projected, x.gated);
  }
  if (stages[kMixed] && !shape.attention_gate) ops.Quantise(x.gated);
}

void AttentionBackward(Ops& ops, const OpsShape& shape, const LayerTensors& w,
                       const LayerActivations& x, const LayerTensors& dw) {
  const AttentionColumns in(shape, x.projected, x.prepared);
  const AttentionColumns d(shape, x.d_projected, x.d_prepared);
  if (shape.attention_gate) {
    ops.AttentionGateBackward(x.d_mixed, x.mixed, x.projected, x.d_mixed, x.d_projected);
  }
  ops.AttentionBackward(x.d_mixed, in.q, in.k, in.v, x.mixed, x.mixer_saved, d.q, d.k, d.v);
  ops.QkRotaryBackward(d.q, d.k, x.projected, w.q_norm, w.k_norm, x.d_projected, dw.q_norm,
                       dw.k_norm);
}

// The delta network's inputs, or their gradients, from a projection of [qkv | z | b | a].
struct DeltaColumns {
  DeltaColumns(const OpsShape& shape, Tensor projected, Tensor prepared, const LayerTensors& w)
      : qkv(projected.Cols(0, shape.conv_channels())),
        z(projected.Cols(shape.conv_channels(), shape.value_width())),
        rule{.qkv = prepared,
             .a = projected.Cols(qkv.cols + z.cols + shape.value_heads, shape.value_heads),
             .b = projected.Cols(qkv.cols + z.cols, shape.value_heads),
             .a_log = w.a_log,
             .dt_bias = w.dt_bias} {}

  Tensor qkv, z;
  DeltaInputs rule;
};

void DeltaForward(Ops& ops, const OpsShape& shape, const LayerTensors& w, const LayerActivations& x,
                  Stages stages) {
  const DeltaColumns in(shape, x.projected, x.prepared, w);
  if (stages[kPrepared]) ops.ConvSilu(in.qkv, w.filter, x.prepared);
  if (stages[kMixed]) ops.GatedDelta(in.rule, x.mixed, x.mixer_saved);
  if (stages[kGated]) ops.GatedRmsNorm(x.mixed, in.z, w.gated_norm, x.gated);
}

void DeltaBackward(Ops& ops, const OpsShape& shape, const LayerTensors& w,
                   const LayerActivations& x, const LayerTensors& dw) {
  const DeltaColumns in(shape, x.projected, x.prepared, w);
  const DeltaColumns d(shape, x.d_projected, x.d_prepared, dw);
  ops.GatedRmsNormBackward(x.d_mixed, x.mixed, in.z, w.gated_norm, x.d_mixed, d.z, dw.gated_norm);
  ops.GatedDeltaBackward(x.d_mixed, in.rule, x.mixer_saved, d.rule);
  ops.ConvSiluBackward(x.d_prepared, in.qkv, w.filter, d.qkv, dw.filter);
}

}  // namespace

void MixerForward(Ops& ops, const OpsShape& shape, Mixer mixer, const LayerTensors& weights,
                  const LayerActivations& x, Stages stages) {
  (mixer == Mixer::kDelta ? DeltaForward : AttentionForward)(ops, shape, weights, x, stages);
}

void MixerBackward(Ops& ops, const OpsShape& shape, Mixer mixer, const LayerTensors& weights,
                   const LayerActivations& x, const LayerTensors& gradients) {
  (mixer == Mixer::kDelta ? DeltaBackward : AttentionBackward)(ops, shape, weights, x, gradients);
}

}  // namespace temper::engine

// Each operation of a layer, but attention, against the portable form.
#include <cmath>
#include <utility>

#include "tests/engine/ops/twins.h"

namespace temper::engine::test {
namespace {

constexpr Twin kAbsent = {};
constexpr int kRows = 141;  // For operations that do not see examples.

class LayerTest : public GpuTest, public testing::WithParamInterface<Model> {
 protected:
  const OpsShape& s = GetParam().shape;
  const int64_t projected_width = s.gated_query_width() + 2 * s.kv_width();
};

TEST_P(LayerTest, LinearWithAndWithoutBiasAndResidual) {
  Twins t(s, {kRows});
  const int64_t out = s.kv_width();
  const Twin x = t.Input(s.hidden);
  const Twin weight = t.Dense(DType::kBF16, out, s.hidden, 0.02F);
  for (const Twin& bias : {kAbsent, t.Parameter(out)}) {
    t.Call(&Ops::Linear, x, weight, bias, kAbsent, t.Output(out));
    t.Call(&Ops::Linear, x, weight, bias, t.Input(out), t.Output(out));
  }
  const Twin in_place = t.Input(out);
  t.Call(&Ops::Linear, x, weight, kAbsent, in_place, in_place);
  t.ExpectAllClose(kOutput);
}

TEST_P(LayerTest, LinearBackwardAtAnyWidth) {
  Twins t(s, {kRows});
  const Twin x = t.Input(s.hidden);
  const Twin weight = t.Dense(DType::kBF16, s.vocab, s.hidden, 0.02F);
  const Twin dy = t.Input(s.vocab);
  const Twin written = t.Dense(DType::kF32, s.vocab, s.hidden, NAN);
  const Twin added = t.Dense(DType::kF32, s.vocab, s.hidden, 30);
  const Twin d_bias = t.Parameter(s.vocab, 30);
  t.Call(&Ops::Linear, x, weight, kAbsent, kAbsent, t.Output(s.vocab));
  t.Call(&Ops::LinearBackwardInput, dy, weight, t.Output(s.hidden));
  t.Call(&Ops::LinearBackwardWeight, dy, x, Write::kOverwrite, written, kAbsent);
  t.Call(&Ops::LinearBackwardWeight, dy, x, Write::kAdd, added, d_bias);
  t.ExpectAllClose(kOutput);
  t.ExpectClose("written", written, kFp32);
  t.ExpectClose("added", added, kFp32);
  t.ExpectClose("d_bias", d_bias, kFp32);
}

TEST_P(LayerTest, LowRankGemmsOnColumnsOfAnyAlignment) {
  Twins t(s, {kRows});
  const Twin x = t.Input(s.hidden);
  for (const int rank : {3, 16}) {
    const Twin down =
        t.Dense(DType::kBF16, 1, rank * (s.hidden + 1), 0.02F).Cols(rank, rank * s.hidden);
    const Twin a = {down.device.Reshaped(rank, s.hidden), down.host.Reshaped(rank, s.hidden)};
    const Twin b = t.Dense(DType::kBF16, s.hidden, rank, 0.3F);
    const Twin low = t.Input(3 * rank).Cols(rank, rank);
    const Twin y = t.Input(s.hidden);
    t.Call(&Ops::Linear, x, a, kAbsent, kAbsent, t.Output(3 * rank).Cols(rank, rank));
    t.Call(&Ops::Linear, low, b, kAbsent, y, y);
    t.Call(&Ops::LinearBackwardInput, x, b, t.Output(3 * rank).Cols(rank, rank));
    t.Call(&Ops::AddLinearBackwardInput, low, a, t.Input(s.hidden, 0.05F));
    t.Call(&Ops::LinearBackwardWeight, x, low, Write::kAdd,
           t.Dense(DType::kF32, s.hidden, rank, 30), kAbsent);
    t.Call(&Ops::LinearBackwardWeight, low, x, Write::kOverwrite,
           t.Dense(DType::kF32, rank, s.hidden, NAN), kAbsent);
    t.Call(&Ops::Scale, low, 0.3F);
  }
  t.ExpectAllClose(kOutput);
}

TEST_P(LayerTest, SwiGluWithItsGemms) {
  Twins t(s, {kRows});
  const int64_t n = s.intermediate;
  const int64_t in = 328;
  const Twin x = t.Input(in);
  const Twin weight = t.Dense(DType::kBF16, 2 * n, in, 0.1F);
  for (const Twin& bias : {kAbsent, t.Parameter(2 * n)}) {
    t.Call(&Ops::LinearSwiGlu, x, weight, bias, t.Output(2 * n), t.Output(n));
  }
  const Twin gate_up = t.Input(2 * n, 2);
  const Twin down = t.Dense(DType::kBF16, in, n, 0.1F);
  t.Call(&Ops::LinearSwiGluBackward, x, down, t.Output(n), gate_up, t.Output(2 * n));
  t.Call(&Ops::LinearSwiGluBackward, x, down, t.Output(n), gate_up, gate_up);
  t.ExpectAllClose(kOutput);
}

TEST_P(LayerTest, EmbeddingAddsUpRepeatedIds) {
  Twins t(s, {kRows});
  t.Call(&Ops::Embed, t.Dense(DType::kBF16, s.vocab, s.hidden, 1), t.Output(s.hidden));
  t.ExpectAllClose(kExact);
  t.Call(&Ops::EmbedBackward, t.Input(s.hidden), 0, t.Dense(DType::kF32, s.vocab, s.hidden, 1));
  t.ExpectAllClose(kFp32);
}

TEST_P(LayerTest, EmbeddingGradientInPiecesIsTheWholeTables) {
  Twins t(s, {kRows});
  const Twin dy = t.Input(s.hidden);
  const Twin whole = t.Dense(DType::kF32, s.vocab, s.hidden, 0);
  t.Call(&Ops::EmbedBackward, dy, 0, whole);
  for (const auto& [first, rows] : {std::pair<int64_t, int64_t>(0, 2), {2, 3}, {5, s.vocab - 5}}) {
    const Twin piece = t.Dense(DType::kF32, rows, s.hidden, 0);
    t.Call(&Ops::EmbedBackward, dy, first, piece);
    EXPECT_TRUE(t.Read(piece.device) == t.Read(whole.device.Rows(first, rows)));
  }
  t.ExpectAllClose(kFp32);
}

TEST_P(LayerTest, CopyAtAnyWidth) {
  Twins t(s, {kRows});
  for (const int64_t cols : {s.hidden, int64_t{3}}) {
    t.Call(&Ops::Copy, t.Input(cols), t.Output(cols + 64).Cols(8, cols));
  }
  t.ExpectAllClose(kExact);
}

TEST_P(LayerTest, DropoutKeepsTheSameElementsInBothForms) {
  Twins t(s, {kRows});
  const Twin x = t.Input(s.intermediate, 1, 100);
  // At this rate the scale is exact. The last rows are past the last target.
  for (const bool targets : {false, true}) {
    const DropoutMask mask = {.rate = 0.75F, .seed = 9, .first_row = 41, .targets = targets};
    t.Call(&Ops::Dropout, x, mask, Write::kOverwrite, t.Output(s.intermediate, 100));
  }
  t.ExpectAllClose(kExact);
  const DropoutMask mask = {.rate = 0.1F, .seed = 1ULL << 40};
  t.Call(&Ops::Dropout, x, mask, Write::kAdd, t.Input(s.intermediate, 1, 100));
  t.Call(&Ops::Dropout, x, mask, Write::kOverwrite, x);
  t.ExpectAllClose(kOutput);
}

TEST_P(LayerTest, RmsNormOfSmallAndLargeRows) {
  Twins t(s, {kRows});
  const Twin weight = t.Parameter(s.hidden);
  t.Call(&Ops::RmsNorm, t.Input(s.hidden, 0.01F), weight, t.Output(s.hidden));
  t.Call(&Ops::RmsNorm, t.Input(s.hidden, 3), weight, t.Output(s.hidden));
  t.ExpectAllClose(kOutput);
}

TEST_P(LayerTest, RmsNormBackwardAlsoInPlace) {
  Twins t(s, {kRows});
  const Twin x = t.Input(s.hidden, 2);
  const Twin weight = t.Parameter(s.hidden, 0.3F, 0.5F);
  const Twin dy = t.Input(s.hidden);
  // A gradient that is independent of x would hide the term along x.
  t.Fill(dy, [&](int64_t row, int64_t col) {
    return x.host.Rows(row, 1).as<double>()[col] + std::sin(row + 3 * col);
  });
  const Twin d_residual = t.Input(s.hidden, 0.5F);
  const Twin d_weight = t.Parameter(s.hidden, 1000);
  t.Call(&Ops::RmsNormBackward, dy, x, weight, kAbsent, t.Output(s.hidden), d_weight);
  t.Call(&Ops::RmsNormBackward, dy, x, weight, d_residual, d_residual, d_weight);
  t.Call(&Ops::RmsNormBackward, dy, x, weight, t.Input(s.hidden), dy, d_weight);
  t.ExpectAllClose(kGradient);
  t.ExpectClose("d_weight", d_weight, kFp32);
}

TEST_P(LayerTest, SwiGluAlsoWithSaturatedGates) {
  Twins t(s, {kRows});
  const int64_t n = s.intermediate;
  for (const float deviation : {2.0F, 100.0F}) {
    const Twin gate_up = t.Input(2 * n, deviation);
    t.Call(&Ops::SwiGlu, gate_up, t.Output(n));
    t.Call(&Ops::SwiGluBackward, t.Input(n), gate_up, t.Output(2 * n));
    t.Call(&Ops::SwiGluBackward, t.Input(n), gate_up, gate_up);
  }
  t.ExpectAllClose(kOutput);
}

TEST_P(LayerTest, RotaryRestartsInEachExampleAlsoWithAScale) {
  for (const float scale : {1.0F, 1.2F}) {
    OpsShape scaled = s;
    scaled.rotary_scale = scale;
    Twins t(scaled, RaggedLengths());
    const auto weight = [&] { return GetParam().qk_norm ? t.Parameter(s.head_dim) : kAbsent; };
    const Twin projected = t.Input(projected_width, 2);
    const Twin q_weight = weight();
    const Twin k_weight = weight();
    t.Call(&Ops::QkRotary, projected, q_weight, k_weight, t.Output(s.query_width()),
           t.Output(s.kv_width()));
    t.ExpectAllClose(kOutput);
    t.Call(&Ops::QkRotaryBackward, t.Input(s.query_width()), t.Input(s.kv_width()), projected,
           q_weight, k_weight, t.Output(projected_width), weight(), weight());
    t.ExpectAllClose(kOutput);
  }
}

TEST_P(LayerTest, TargetsAreGatheredAndScattered) {
  Twins t(s, {kRows});
  const int64_t rows = RoundUp(std::ssize(t.pack().target_rows), 256);
  t.Call(&Ops::GatherTargets, t.Input(s.hidden), t.Output(s.hidden, rows));
  t.Call(&Ops::GatherTargetsBackward, t.Input(s.hidden, 1, rows), t.Output(s.hidden));
  t.ExpectAllClose(kExact);
}

TEST_P(LayerTest, CrossEntropyInChunks) {
  Twins t(s, RaggedLengths());
  for (const int64_t first : {0, 256, 512, 768}) {
    const Twin losses = t.Dense(DType::kF32, 1, 256, NAN);
    t.Call(&Ops::CrossEntropy, t.Input(s.vocab, first == 0 ? 40 : 2, 256), first, 0.25F, losses);
    t.ExpectClose("losses", losses, kFp32);
  }
  t.ExpectAllClose(kOutput);
}

class HybridLayerTest : public LayerTest {};

TEST_P(HybridLayerTest, AttentionGate) {
  Twins t(s, {kRows});
  const Twin x = t.Input(s.query_width());
  const Twin projected = t.Input(projected_width, 2);
  const Twin dy = t.Input(s.query_width());
  t.Call(&Ops::AttentionGate, x, projected, t.Output(s.query_width()));
  t.Call(&Ops::AttentionGateBackward, dy, x, projected, dy, t.Output(projected_width));
  t.ExpectAllClose(kOutput);
}

TEST_P(HybridLayerTest, ConvolutionSeesOnlyItsExample) {
  for (const auto& lengths :
       {RaggedLengths(), std::vector<int>(300, 1), std::vector<int>(101, 3), std::vector<int>{2}}) {
    Twins t(s, lengths);
    const int64_t n = s.conv_channels();
    const Twin x = t.Input(n + 64).Cols(8, n);
    const Twin filter = t.Dense(DType::kF32, n, s.conv_width, 0.5F);
    const Twin d_filter = t.Dense(DType::kF32, n, s.conv_width, 10);
    t.Call(&Ops::ConvSilu, x, filter, t.Output(n));
    t.Call(&Ops::ConvSiluBackward, t.Input(n), x, filter, t.Output(n), d_filter);
    t.ExpectAllClose(kOutput);
    t.ExpectClose("d_filter", d_filter, kFp32);
  }
}

TEST_P(HybridLayerTest, GatedRmsNorm) {
  Twins t(s, {kRows});
  const int64_t n = s.value_width();
  const Twin x = t.Input(n, 0.3F);
  const Twin gate = t.Input(2 * n, 2).Cols(n, n);
  const Twin weight = t.Parameter(s.value_dim, 0.3F, 1);
  const Twin dy = t.Input(n);
  const Twin d_weight = t.Parameter(s.value_dim, 50);
  t.Call(&Ops::GatedRmsNorm, x, gate, weight, t.Output(n));
  t.Call(&Ops::GatedRmsNormBackward, dy, x, gate, weight, dy, t.Output(n), d_weight);
  t.ExpectAllClose(kOutput);
  t.ExpectClose("d_weight", d_weight, kFp32);
}

TEST_P(HybridLayerTest, GatedDeltaRule) {
  Twins t(s, RaggedLengths());
  const int64_t h = s.value_heads;
  const Twin qkv = t.Input(s.conv_channels());
  const Twin gates = t.Input(2 * h);
  const Twin a_log = t.Parameter(h, 1, -2.5F);
  const Twin dt_bias = t.Parameter(h);
  const Twin saved = t.Saved(CudaOpsMemory(t.shape(), false, BestCudaKernels()).delta_saved);
  const auto inputs = [&](Side side) {
    return DeltaInputs{qkv.*side, gates.Cols(0, h).*side, gates.Cols(h, h).*side, a_log.*side,
                       dt_bias.*side};
  };
  const Twin y = t.Output(s.value_width());
  t.Run([&](Ops& ops, Side side) { ops.GatedDelta(inputs(side), y.*side, saved.*side); });
  t.ExpectAllClose(kOutput);

  const Twin dy = t.Input(s.value_width());
  const Twin d_qkv = t.Output(s.conv_channels());
  const Twin da = t.Output(h);
  const Twin db = t.Output(2 * h).Cols(h, h);
  const Twin d_a_log = t.Parameter(h);
  const Twin d_dt_bias = t.Parameter(h);
  t.Run([&](Ops& ops, Side side) {
    ops.GatedDeltaBackward(dy.*side, inputs(side), saved.*side,
                           {d_qkv.*side, da.*side, db.*side, d_a_log.*side, d_dt_bias.*side});
  });
  t.ExpectAllClose(kGradient);
}

TEST_P(HybridLayerTest, FrozenParametersNeedNoGradients) {
  Twins t(s, {70, 71});
  const int64_t c = s.conv_channels(), h = s.value_heads, v = s.value_width();
  t.Call(&Ops::RmsNormBackward, t.Input(s.hidden), t.Input(s.hidden), t.Parameter(s.hidden),
         kAbsent, t.Output(s.hidden), kAbsent);
  t.Call(&Ops::QkRotaryBackward, t.Input(s.query_width()), t.Input(s.kv_width()),
         t.Input(projected_width), t.Parameter(s.head_dim), t.Parameter(s.head_dim),
         t.Output(projected_width), kAbsent, kAbsent);
  t.Call(&Ops::ConvSiluBackward, t.Input(c), t.Input(c),
         t.Dense(DType::kF32, c, s.conv_width, 0.5F), t.Output(c), kAbsent);
  t.Call(&Ops::GatedRmsNormBackward, t.Input(v), t.Input(v), t.Input(v), t.Parameter(s.value_dim),
         t.Output(v), t.Output(v), kAbsent);
  const Twin dy = t.Input(v), qkv = t.Input(c), a = t.Input(h), rates = t.Parameter(h, 1, -2.5F);
  const Twin d_qkv = t.Output(c), da = t.Output(h), db = t.Output(h);
  t.Run([&](Ops& ops, Side side) {
    ops.GatedDeltaBackward(dy.*side, {qkv.*side, a.*side, a.*side, rates.*side, rates.*side}, {},
                           {d_qkv.*side, da.*side, db.*side});
  });
  t.ExpectAllClose(kGradient);
}

INSTANTIATE_TEST_SUITE_P(, LayerTest, testing::Values(Llama(), Qwen3(), Qwen35(), Unusual()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, HybridLayerTest, testing::Values(Qwen35(), Unusual()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace temper::engine::test

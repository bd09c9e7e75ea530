// GEMMs that are large enough for Hopper's own kernels, with ragged edges on every side.
#include <cmath>
#include <utility>
#include <vector>

#include "tests/engine/ops/twins.h"

namespace temper::engine::test {
namespace {

constexpr Twin kAbsent = {};
constexpr int kRows = 521;
constexpr int64_t kDepth = 328;
constexpr int64_t kWidth = 6024;

class GemmTest : public GpuTest {
 protected:
  static OpsShape Shape() {
    OpsShape shape = Llama().shape;
    shape.vocab = kWidth;
    return shape;
  }
};

TEST_F(GemmTest, ForwardAndBackward) {
  Twins t(Shape(), {kRows});
  const Twin x = t.Input(kDepth);
  const Twin weight = t.Input(kDepth, 0.1F, kWidth);
  const Twin sum = t.Input(kWidth);
  t.Call(&Ops::Linear, x, weight, kAbsent, kAbsent, t.Output(kWidth));
  t.Call(&Ops::Linear, x, weight, kAbsent, sum, t.Output(kWidth));
  t.Call(&Ops::Linear, x, weight, kAbsent, sum, sum);
  t.Call(&Ops::LinearBackwardInput, x, t.Input(kWidth, 0.1F, kDepth), t.Output(kWidth));
  t.Call(&Ops::AddLinearBackwardInput, x, t.Input(kWidth, 0.1F, kDepth), t.Input(kWidth));
  t.ExpectAllClose(kOutput);
}

TEST_F(GemmTest, WithSwiGlu) {
  Twins t(Shape(), {kRows});
  const Twin x = t.Input(kDepth);
  t.Call(&Ops::LinearSwiGlu, x, t.Input(kDepth, 0.1F, 2 * kWidth), kAbsent, t.Output(2 * kWidth),
         t.Output(kWidth));
  const Twin gate_up = t.Input(2 * kWidth, 2);
  t.Call(&Ops::LinearSwiGluBackward, x, t.Input(kWidth, 0.1F, kDepth), t.Output(kWidth), gate_up,
         gate_up);
  t.ExpectAllClose(kOutput);
}

struct TwinLora {
  Twin low;
  std::vector<std::pair<int64_t, Twin>> parts;

  // Each part is a first output and a count.
  TwinLora(Twins& t, int rank, const std::vector<std::pair<int64_t, int64_t>>& outputs)
      : low(t.Input(rank * std::ssize(outputs))) {
    for (const auto& [first, count] : outputs) {
      parts.emplace_back(first, t.Dense(DType::kBF16, count, rank, 0.3F));
    }
  }

  LoraTerm On(Side side) const {
    LoraTerm term = {low.*side};
    for (const auto& [first, b] : parts) term.parts.push_back({first, b.*side});
    return term;
  }
};

TEST_F(GemmTest, LoraOnAllOrSomeColumnsAtAnyRank) {
  Twins t(Shape(), {kRows});
  const Twin x = t.Input(kDepth);
  const Twin weight = t.Input(kDepth, 0.1F, kWidth);
  TwinLora unaligned(t, 8, {{0, kWidth}});
  unaligned.low = t.Input(9).Cols(1, 8);
  for (const TwinLora& lora :
       {TwinLora(t, 16, {{0, kWidth}}), TwinLora(t, 3, {{8, 1000}, {3016, 3000}}), unaligned,
        TwinLora(t, 40, {{0, 24}, {24, 3000}, {3024, 3000}})}) {
    const Twin y = t.Output(kWidth);
    const Twin sum = t.Input(kWidth);
    t.Run([&](Ops& ops, Side side) {
      ops.LoraLinear(x.*side, weight.*side, {}, lora.On(side), {}, y.*side);
      ops.LoraLinear(x.*side, weight.*side, {}, lora.On(side), sum.*side, sum.*side);
    });
  }
  const Twin other_way = t.Input(kWidth, 0.1F, kDepth);
  for (const int ranks : {1, 32, 120}) {
    t.Call(&Ops::LoraLinearBackwardInput, x, other_way, t.Input(ranks),
           t.Dense(DType::kBF16, ranks, kWidth, 0.3F), t.Output(kWidth));
  }
  t.ExpectAllClose(kOutput);
}

TEST_F(GemmTest, LoraWithSwiGlu) {
  Twins t(Shape(), {kRows});
  const Twin x = t.Input(kDepth);
  const Twin weight = t.Input(kDepth, 0.1F, 2 * kWidth);
  for (const TwinLora& lora :
       {TwinLora(t, 16, {{0, kWidth}, {kWidth, kWidth}}), TwinLora(t, 4, {{kWidth, kWidth}})}) {
    const Twin gate_up = t.Output(2 * kWidth);
    const Twin y = t.Output(kWidth);
    t.Run([&](Ops& ops, Side side) {
      ops.LoraLinearSwiGlu(x.*side, weight.*side, {}, lora.On(side), gate_up.*side, y.*side);
    });
  }
  const Twin gate_up = t.Input(2 * kWidth, 2);
  t.Call(&Ops::LoraLinearSwiGluBackward, x, t.Input(kWidth, 0.1F, kDepth), t.Input(16),
         t.Dense(DType::kBF16, 16, kWidth, 0.3F), t.Output(kWidth), gate_up, gate_up);
  t.ExpectAllClose(kOutput);
}

TEST_F(GemmTest, LoraBackwardOnAnyPartsAtAnyRank) {
  struct Case {
    int rows, width, rank;
    std::vector<std::pair<int64_t, int64_t>> outputs;
  };
  // The third has more partial sums than there is room for, and the last three go to cuBLASLt.
  for (const Case& c : {Case{kRows, kWidth, 16, {{0, 1032}, {1032, 4896}, {5928, 48}, {5976, 48}}},
                        Case{5, kWidth, 8, {{8, 1000}, {3016, 3000}}},
                        Case{140'001, 32, 16, {{0, 8}, {8, 8}, {16, 8}, {24, 8}}},
                        Case{kRows, kWidth, 24, {{0, kWidth}}}, Case{kRows, kWidth, 3, {{8, 1000}}},
                        Case{kRows, kWidth, 16, {{4, 1001}}}}) {
    Twins t(Shape(), {c.rows});
    const TwinLora lora(t, c.rank, c.outputs);
    const Twin dy = t.Input(c.width);
    const Twin d_low = t.Output(lora.low.device.cols);
    std::vector<Twin> d_b;
    d_b.reserve(c.outputs.size());
    for (const auto& [first, count] : c.outputs) {
      d_b.push_back(t.Dense(DType::kF32, count, c.rank, 3));
    }
    t.Run([&](Ops& ops, Side side) {
      LoraTerm term = lora.On(side);
      for (size_t i = 0; i < d_b.size(); ++i) term.parts[i].d_b = d_b[i].*side;
      ops.LoraBackward(dy.*side, term, 0.7F, d_low.*side);
    });
    t.ExpectAllClose(kOutput);
  }
}

// So that it changes nothing to compute gate_up again.
TEST_F(GemmTest, SwiGluGivesTheSameBitsWithItsGemmAsAfterIt) {
  Twins t(Shape(), {kRows});
  const Tensor x = t.Input(kDepth).device;
  const Tensor weight = t.Input(kDepth, 0.1F, kWidth - 8).device;
  const auto results = [&](bool together) {
    const Tensor gate_up = t.Output(weight.rows).device;
    const Tensor y = t.Output(weight.rows / 2).device;
    together ? t.cuda().LinearSwiGlu(x, weight, {}, gate_up, y)
             : t.cuda().Ops::LinearSwiGlu(x, weight, {}, gate_up, y);
    return std::vector{t.Read(gate_up), t.Read(y)};
  };
  EXPECT_TRUE(results(true) == results(false));
}

TEST_F(GemmTest, HeadLossFromCertainToHopeless) {
  Twins t(Shape(), {kRows + 100});
  constexpr int kFirst = 7;
  const Twin weight = t.Dense(DType::kBF16, kWidth, kDepth, 0.06F);
  const Twin x = t.Input(kDepth, 1, kRows);
  // Column 0 moves only the last id's logit, in rows where it is the target, to give losses from
  // nearly 0 to 200.
  t.Fill(weight.Cols(0, 1), [](int64_t id, int64_t) { return id == kWidth - 1 ? 1 : 0; });
  t.Fill(x.Cols(0, 1), [&](int64_t row, int64_t) {
    return row < 300 && t.pack().target_ids[kFirst + row] == kWidth - 1 ? 15 - 0.7 * row : 0;
  });
  const Twin losses = t.Dense(DType::kF32, 1, kRows, NAN);
  const Twin d_weight = t.Dense(DType::kF32, kWidth, kDepth, 1e-6F);
  t.Call(&Ops::HeadLoss, x, weight, kFirst, 1e-4F, t.Output(kWidth, kRows), losses, Write::kAdd,
         d_weight);
  const auto by_row = [](const Tensor& v) { return v.Reshaped(kRows, 1); };
  t.ExpectClose("losses", {by_row(losses.device), by_row(losses.host)}, kOutput / 2);
  t.ExpectClose("dx", x, kOutput);
  t.ExpectClose("d_weight", d_weight, kOutput);
}

TEST_F(GemmTest, HeadLossOfValuesThatAreNotFiniteIsNotFinite) {
  for (const double bad : {NAN, INFINITY}) {
    Twins t(Shape(), {kRows});
    const Twin x = t.Input(kDepth);
    t.Fill(x.Rows(3, 1).Cols(5, 1), [&](int64_t, int64_t) { return bad; });
    const Tensor losses = t.Parameter(kRows).device;
    t.cuda().HeadLoss(x.device, t.Input(kDepth, 0.1F, kWidth).device, 0, 1, t.Output(kWidth).device,
                      losses, Write::kAdd, {});
    EXPECT_FALSE(std::isfinite(t.Read(losses)[3]));
    EXPECT_TRUE(std::isfinite(t.Read(losses)[4]));
  }
}

}  // namespace
}  // namespace temper::engine::test

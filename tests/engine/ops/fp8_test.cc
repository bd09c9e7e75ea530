// Quantising is checked against the definition of the two types, each fused kernel against its bf16
// twin followed by Quantise, and GEMMs against fp64.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "engine/core/error.h"
#include "engine/ops/portable/portable_ops.h"
#include "kernels/seeded_normal.h"
#include "tests/engine/ops/twins.h"

namespace temper::engine::test {
namespace {

constexpr DType kE4M3 = DType::kE4M3;
constexpr DType kE5M2 = DType::kE5M2;
// Rounding to E4M3 errs by about 2.7%, and to E5M2 by 5.3%. A GEMM has two such errors.
constexpr double kForwardGemm = 0.05;
constexpr double kBackwardGemm = 0.07;

// An Operand in both forms of the operations.
struct TwinOperand {
  Twin plain, fp8, transposed, scale;

  Operand On(Side side) const { return {plain.*side, fp8.*side, transposed.*side, scale.*side}; }
  Operand device() const { return On(&Twin::device); }
};

OpsShape Fp8Shape() {
  OpsShape shape = Qwen35().shape;
  shape.hidden = 592;
  shape.fp8 = true;
  return shape;
}

class Fp8Test : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    cudaDeviceProp gpu = {};
    if (IsSkipped()) return;
    ASSERT_EQ(cudaGetDeviceProperties(&gpu, 0), cudaSuccess);
    if (gpu.major < 9) GTEST_SKIP() << "no GPU with FP8";
    t = std::make_unique<Twins>(s, std::vector{kTokens});
  }

  TwinOperand With(const Twin& plain, DType type, int64_t rows, int64_t cols) {
    return {plain, t->Dense(type, rows, cols + 16, NAN).Cols(0, cols),
            t->Dense(type, cols, rows, NAN), t->Dense(DType::kF32, 1, 1, NAN)};
  }
  TwinOperand With(const Twin& plain, DType type) {
    return With(plain, type, plain.device.rows, plain.device.cols);
  }
  TwinOperand Quantised(const Twin& plain, DType type) {
    const TwinOperand x = With(plain, type);
    t->Run([&](Ops& ops, Side side) { ops.Quantise(x.On(side)); });
    return x;
  }

  void ExpectEqual(const Twin& a, const Twin& b) {
    EXPECT_TRUE(t->Read(a.device) == t->Read(b.device));
  }
  void ExpectQuantisedFrom(const Twin& plain, const TwinOperand& x) {
    const TwinOperand expected = With(plain, x.fp8.device.dtype);
    t->cuda().Quantise(expected.device());
    ExpectEqual(x.scale, expected.scale);
    ExpectEqual(x.fp8, expected.fp8);
    if (!x.transposed.device.empty()) ExpectEqual(x.transposed, expected.transposed);
    if (!x.plain.device.empty()) ExpectEqual(x.plain, plain);
  }

  // With a wrong guess, with a right one, and beside a plain form.
  void ExpectFusedMatches(int64_t cols, DType type, const std::function<void(const Operand&)>& run,
                          bool needs_plain = false) {
    const Twin plain = t->Output(cols);
    run(plain.device);
    const TwinOperand first = With(needs_plain ? t->Output(cols) : Twin{}, type, kTokens, cols);
    TwinOperand second = With(t->Output(cols), type);
    second.scale = first.scale;
    for (const TwinOperand& y : {first, second}) {
      run(y.device());
      ExpectQuantisedFrom(plain, y);
    }
  }

  // Against the same GEMMs in fp64: of the plain forms, and more closely of the FP8 ones.
  void ExpectGemmsMatch(const Twin& plain_x, const Twin& plain_dy) {
    const int64_t in = plain_x.device.cols;
    const int64_t out = plain_dy.device.cols;
    TwinOperand x = Quantised(plain_x, kE4M3);
    TwinOperand dy = Quantised(plain_dy, kE5M2);
    TwinOperand weight = Quantised(t->Dense(DType::kBF16, out, in, 0.02F), kE4M3);
    for (const bool exact : {true, false}) {
      const Twin y = t->Output(out);
      const Twin dx = t->Output(in);
      const Twin d_weight = t->Dense(DType::kF32, out, in, NAN);
      t->Run([&](Ops& ops, Side side) {
        const auto of = [&](const TwinOperand& f) {
          return exact && side == &Twin::host ? Operand(f.plain.host) : f.On(side);
        };
        ops.Linear(of(x), of(weight), {}, {}, y.*side);
        ops.LinearBackwardInput(of(dy), of(weight), dx.*side);
        ops.LinearBackwardWeight(of(dy), of(x), Write::kOverwrite, d_weight.*side, {});
        ops.LinearBackwardWeight(of(dy), of(x), Write::kAdd, d_weight.*side, {});
      });
      t->ExpectClose("y", y, exact ? kForwardGemm : kOutput);
      t->ExpectClose("dx", dx, exact ? kBackwardGemm : kOutput);
      t->ExpectClose("d_weight", d_weight, exact ? kBackwardGemm : kOutput);
      x.transposed = dy.transposed = weight.transposed = {};
    }
  }

  // Large enough for Hopper's own GEMMs, and ragged on every side.
  static constexpr int64_t kWide = 7696;
  static constexpr int kTokens = 336;
  const OpsShape s = Fp8Shape();
  std::unique_ptr<Twins> t;
};

TEST(PortableFp8Test, RoundsToTheNearestValueUnderTheLeastScaleThatFits) {
  const auto ops = MakePortableOps({});
  const auto quantise = [&](std::vector<float> x, DType type) {
    std::vector<uint8_t> bytes(x.size());
    float scale = 0;
    ops->Quantise({Tensor::Vector(x.data(), DType::kF32, std::ssize(x)),
                   Tensor::Vector(bytes.data(), type, std::ssize(x)),
                   {},
                   Tensor::Vector(&scale, DType::kF32, 1)});
    return std::pair(scale, bytes);
  };
  using testing::ElementsAre;
  using testing::Pair;
  EXPECT_THAT(quantise({448, -1, 1.07F}, kE4M3), Pair(1, ElementsAre(0x7E, 0xB8, 0x39)));
  EXPECT_THAT(quantise({449, 4}, kE4M3), Pair(4, ElementsAre(0x6E, 0x38)));
  EXPECT_THAT(quantise({-224, 1}, kE5M2), Pair(1.0F / 256, ElementsAre(0xFB, 0x5C)));
  EXPECT_THAT(quantise({0}, kE5M2), Pair(0x1p-56F, ElementsAre(0)));
  EXPECT_TRUE(std::isnan(quantise({1, INFINITY}, kE4M3).first));
}

TEST(CudaOpsMemoryTest, RefusesFp8ForSizesThatItsGemmsCannotTake) {
  OpsShape shape = Fp8Shape();
  shape.max_tokens = 1000;
  EXPECT_THAT(
      [&] { CudaOpsMemory(shape, false); },
      testing::ThrowsMessage<JobError>(testing::HasSubstr("FP8 GEMMs with token count 1000")));
}

TEST_F(Fp8Test, QuantiseMatchesThePortableFormWhateverTheGuess) {
  for (const DType type : {kE4M3, kE5M2}) {
    const TwinOperand x = With(t->Output(272), type);
    for (const double largest : {448.0, 450.0, 0.0, 224.0, 225.0, 1e-9, 1e-9, 1e30, 1e-30}) {
      t->Fill(x.plain, [&](int64_t row, int64_t col) {
        return largest *
               (row == 301 && col == 270 ? -1 : 0.9 * std::pow(std::sin(row + 7 * col), 5));
      });
      t->Run([&](Ops& ops, Side side) { ops.Quantise(x.On(side)); });
      t->ExpectAllClose(kExact);
    }
  }
}

TEST_F(Fp8Test, OneValueThatIsNotFiniteSpoilsTheGemm) {
  for (const double bad : {INFINITY, NAN}) {
    const Twin x = t->Input(64);
    t->Fill(x.Rows(7, 1).Cols(9, 1), [&](int64_t, int64_t) { return bad; });
    const Twin y = t->Output(64);
    t->Fill(y, [](int64_t, int64_t) { return 0; });
    t->cuda().Linear(Quantised(x, kE4M3).device(), Quantised(t->Input(64, 1, 64), kE4M3).device(),
                     {}, {}, y.device);
    EXPECT_TRUE(std::isnan(t->Read(y.device).back()));
  }
}

TEST_F(Fp8Test, WeightsInPiecesOfAnyAlignment) {
  const Twin weights = t->Dense(DType::kBF16, 1, 70'003, 0.02F);
  const Twin fp8 = t->Dense(kE4M3, 1, 70'003, NAN);
  const Twin largest = t->Parameter(1, 0);
  const std::vector<int> cuts = {0, 40'003, 40'003, 70'003};
  for (int i = 0; i < 3; ++i) {
    t->Call(&Ops::RaiseLargest, weights.Cols(cuts[i], cuts[i + 1] - cuts[i]), largest);
  }
  for (int i = 0; i < 3; ++i) {
    const int size = cuts[i + 1] - cuts[i];
    t->Call(&Ops::QuantiseWeights, weights.Cols(cuts[i], size), largest, fp8.Cols(cuts[i], size),
            t->Dense(DType::kF32, 1, 1, NAN));
  }
  t->ExpectAllClose(kExact);
}

TEST_F(Fp8Test, AnyPieceOfATransposeOfWeights) {
  const TwinOperand weight = Quantised(t->Dense(DType::kBF16, 272, 176, 0.02F), kE4M3);
  const std::vector<int> cuts = {0, 128, 256, 16 * 272, 17 * 272 + 128, 40'960, 176 * 272};
  const Twin pieces = t->Dense(kE4M3, 1, cuts.back(), NAN);
  for (size_t i = cuts.size() - 1; i > 0; --i) {
    t->Run([&](Ops& ops, Side side) {
      ops.TransposeWeights(weight.On(side), cuts[i - 1],
                           pieces.Cols(cuts[i - 1], cuts[i] - cuts[i - 1]).*side);
    });
  }
  ExpectEqual(pieces, weight.transposed);
  t->ExpectAllClose(kExact);
}

TEST_F(Fp8Test, NormsAndGatesQuantiseTheirOwnResults) {
  Ops& ops = t->cuda();
  const int64_t wide = s.query_width();
  const Tensor x = t->Input(wide).device;
  const Tensor other = t->Input(2 * wide).device;
  const Tensor second = other.Cols(0, wide);
  const Tensor weight = t->Parameter(wide).device;
  ExpectFusedMatches(wide, kE4M3, [&](const Operand& y) { ops.RmsNorm(x, weight, y); });
  ExpectFusedMatches(
      wide, kE5M2,
      [&](const Operand& dx) {
        ops.RmsNormBackward(second, x, weight, x, dx, t->Parameter(wide).device);
      },
      /*needs_plain=*/true);
  ExpectFusedMatches(wide, kE4M3, [&](const Operand& y) { ops.AttentionGate(x, other, y); });
  ExpectFusedMatches(wide, kE4M3, [&](const Operand& y) {
    ops.GatedRmsNorm(x, second, weight.Cols(0, s.value_dim), y);
  });
  ExpectFusedMatches(wide, kE4M3, [&](const Operand& y) { ops.SwiGlu(other, y); });
}

TEST_F(Fp8Test, SwiGluKeepsItsInputInFp8ForItsBackwardPass) {
  const int64_t n = s.intermediate;
  const TwinOperand gate_up = With(t->Input(2 * n, 2), kE4M3);
  t->cuda().SwiGlu(gate_up.device(), With({}, kE4M3, kTokens, n).device());
  ExpectQuantisedFrom(gate_up.plain, gate_up);

  TwinOperand y = With(t->Input(n), kE4M3);
  const TwinOperand d_gate_up = With({}, kE5M2, kTokens, 2 * n);
  t->cuda().SwiGluBackward(y.device(), gate_up.device(), d_gate_up.device());

  // bf16 holds every FP8 value exactly.
  const std::vector<double> kept = t->Read(gate_up.fp8.device);
  const double scale = t->Read(gate_up.scale.device)[0];
  t->Fill(gate_up.plain, [&](int64_t row, int64_t col) { return scale * kept[row * 2 * n + col]; });
  const Twin plain_y = std::exchange(y.plain, {});
  t->cuda().SwiGluBackward(plain_y.device, gate_up.plain.device, gate_up.plain.device);
  ExpectQuantisedFrom(plain_y, y);
  ExpectQuantisedFrom(gate_up.plain, d_gate_up);
}

TEST_F(Fp8Test, SwiGluBackwardLeavesPlainResultsForAdapters) {
  const int64_t n = s.intermediate;
  const TwinOperand gate_up = Quantised(t->Input(2 * n, 2), kE4M3);
  TwinOperand d_gate_up = With(t->Output(2 * n), kE5M2);
  // The first guess is wrong, and the second right.
  for (const Twin y = t->Input(n); const int guess : {0, 1}) {
    t->Fill(y, [&](int64_t row, int64_t col) { return std::sin(row + 7 * col + guess); });
    t->Run([&](Ops& ops, Side side) {
      ops.SwiGluBackward(y.*side, gate_up.On(side), d_gate_up.On(side));
    });
    t->ExpectClose("y", y, kOutput);
    t->ExpectClose("d_gate_up", d_gate_up.plain, kOutput);
    ExpectQuantisedFrom(d_gate_up.plain, d_gate_up);
  }
}

TEST_F(Fp8Test, LargeGemmsWithLoraAtAnyRank) {
  OpsShape wide = s;
  wide.intermediate = kWide;
  t = std::make_unique<Twins>(wide, std::vector{kTokens});
  for (const auto& [depth, rank] : {std::pair(272, 0), {272, 3}, {1168, 40}}) {
    const TwinOperand x = Quantised(t->Input(depth), kE4M3);
    const TwinOperand dy = Quantised(t->Input(depth, 1e-4F), kE5M2);
    TwinOperand weight = Quantised(t->Dense(DType::kBF16, kWide, depth, 0.05F), kE4M3);
    TwinOperand other_way = Quantised(t->Dense(DType::kBF16, depth, kWide, 0.05F), kE4M3);
    weight.plain = other_way.plain = other_way.transposed = {};
    const auto narrow = [&](int64_t rows, int64_t cols, float deviation) {
      return rank == 0 ? Twin{} : t->Input(cols, deviation, rows);
    };
    const Twin low = narrow(kTokens, 2 * rank, 1);
    const Twin d_low = narrow(kTokens, 2 * rank, 1e-4F);
    const Twin a = narrow(2 * rank, kWide, 0.3F);
    const Twin b = narrow(6000, rank, 0.3F);
    const Twin y = t->Output(kWide);
    const Twin sum = t->Input(kWide);
    const Twin dx = t->Output(kWide);
    const Twin d_sum = t->Input(kWide, 1e-4F);
    t->Run([&](Ops& ops, Side side) {
      LoraTerm lora = {low.*side};
      if (rank > 0) lora.parts = {{8, b.Rows(0, 1000).*side}, {2696, b.Rows(1000, 5000).*side}};
      ops.LoraLinear(x.On(side), weight.On(side), {}, lora, {}, y.*side);
      if (rank == 0) ops.AddLinearBackwardInput(dy.On(side), other_way.On(side), d_sum.*side);
      if (rank < 8) ops.LoraLinear(x.On(side), weight.On(side), {}, lora, sum.*side, sum.*side);
      ops.LoraLinearBackwardInput(dy.On(side), other_way.On(side), d_low.*side, a.*side, dx.*side);
    });
    for (const Twin& result : {y, sum, dx, d_sum}) t->ExpectClose("a result", result, kOutput);
  }
}

// Left in the tensor cores, these sums of squares come out 20% too small.
TEST_F(Fp8Test, LongSumsArePromoted) {
  constexpr int64_t kDepth = 17408;
  constexpr int64_t kCompared = 32;
  const auto drawn = [&](int64_t rows) {
    const Tensor plain = t->DeviceOnly(DType::kBF16, rows * kDepth);
    t->cuda().FillNormal(plain, rows, 0, 1);
    const Operand x = {plain.Reshaped(rows, kDepth),
                       t->DeviceOnly(kE4M3, rows * kDepth).Reshaped(rows, kDepth),
                       {},
                       t->DeviceOnly(DType::kF32, 1)};
    t->cuda().Quantise(x);
    return x;
  };
  const Operand weight = drawn(kWide);
  const Tensor y = t->Output(kWide).device;
  t->cuda().Linear({{}, weight.fp8.Rows(0, kTokens), {}, weight.scale}, weight, {}, {}, y);
  const std::vector<double> values = t->Read(weight.fp8.Rows(0, kCompared));
  const std::vector<double> sums = t->Read(y.Rows(0, kCompared));
  const double scale = t->Read(weight.scale)[0];
  double ratio = 0;
  for (int64_t row = 0; row < kCompared; ++row) {
    const auto first = values.begin() + row * kDepth;
    const double squares = std::inner_product(first, first + kDepth, first, 0.0) * scale * scale;
    ratio += sums[row * kWide + row] / squares / kCompared;
  }
  RecordProperty("ratio", std::to_string(ratio));
  EXPECT_NEAR(ratio, 1, kOutput);

  // Rounding to bf16 alone errs by 0.17%.
  double error = 0;
  double size = 0;
  for (int64_t row = 0; row < kCompared; ++row) {
    for (int64_t col = 0; col < row; ++col) {
      const auto first = values.begin() + row * kDepth;
      const double exact =
          std::inner_product(first, first + kDepth, values.begin() + col * kDepth, 0.0) * scale *
          scale;
      error += std::pow(sums[row * kWide + col] - exact, 2);
      size += exact * exact;
    }
  }
  RecordProperty("random_sums", std::to_string(std::sqrt(error / size)));
  EXPECT_LT(std::sqrt(error / size), 0.003);
}

// So that it changes nothing to compute gate_up again.
TEST_F(Fp8Test, SwiGluGivesTheSameBytesWithItsGemmAsAfterIt) {
  const TwinOperand x = Quantised(t->Input(1168), kE4M3);
  const TwinOperand weight = Quantised(t->Dense(DType::kBF16, kWide + 16, 1168, 0.05F), kE4M3);
  const int64_t n = weight.fp8.device.rows / 2;
  const Tensor b = t->Dense(DType::kBF16, n, 8, 0.3F).device;
  const LoraTerm lora = {t->Input(16).device, {{0, b}, {n, b}}};
  const Twin plain_gate_up = t->Output(2 * n);
  const Twin plain_y = t->Output(n);
  t->cuda().LoraLinear(x.device(), weight.device(), {}, lora, {}, plain_gate_up.device);
  t->cuda().SwiGlu(plain_gate_up.device, plain_y.device);
  std::vector<TwinOperand> last;
  // Each bit makes one scale's guess right.
  for (int right = 0; right < 4; ++right) {
    std::vector now = {With(t->Output(2 * n), kE4M3), With(t->Output(n), kE4M3)};
    for (size_t i = 0; i < now.size(); ++i) {
      now[i].transposed = {};
      if ((right >> i & 1) != 0) now[i].scale = last[i].scale;
    }
    t->cuda().LoraLinearSwiGlu(x.device(), weight.device(), {}, lora, now[0].device(),
                               now[1].device());
    ExpectQuantisedFrom(plain_gate_up, now[0]);
    ExpectQuantisedFrom(plain_y, now[1]);
    last = now;
  }
}

TEST_F(Fp8Test, SwiGluBackwardGivesTheSameBytesWithItsGemmAsAfterIt) {
  const TwinOperand d_out = Quantised(t->Input(1168, 1e-4F), kE5M2);
  const TwinOperand weight = Quantised(t->Dense(DType::kBF16, 1168, kWide, 0.05F), kE4M3);
  const TwinOperand gate_up = Quantised(t->Input(2 * kWide, 2), kE4M3);
  // A term of zeros takes the GEMM to the same kernel, whose sums cuBLASLt's differ from.
  const TwinOperand y = With(t->Output(kWide), kE4M3);
  t->cuda().LoraLinearBackwardInput(d_out.device(), weight.device(), t->Input(8, 0).device,
                                    t->Input(kWide, 0, 8).device, y.plain.device);
  const TwinOperand d_gate_up = With({}, kE5M2, kTokens, 2 * kWide);
  t->cuda().SwiGluBackward(y.device(), gate_up.device(), d_gate_up.device());

  std::vector<TwinOperand> last;
  // Each bit makes one scale's guess right.
  for (int right = 0; right < 4; ++right) {
    std::vector now = {With(t->Output(kWide), kE4M3), With({}, kE5M2, kTokens, 2 * kWide)};
    now[0].fp8 = {};
    for (size_t i = 0; i < last.size(); ++i) {
      if ((right >> i & 1) != 0) now[i].scale = last[i].scale;
    }
    t->cuda().LinearSwiGluBackward(d_out.device(), weight.device(), now[0].device(),
                                   gate_up.device(), now[1].device());
    ExpectEqual(now[0].scale, y.scale);
    ExpectEqual(now[0].transposed, y.transposed);
    ExpectEqual(now[1].scale, d_gate_up.scale);
    ExpectEqual(now[1].fp8, d_gate_up.fp8);
    ExpectEqual(now[1].transposed, d_gate_up.transposed);
    last = now;
  }
}

TEST_F(Fp8Test, Gemms) {
  ExpectGemmsMatch(t->Input(s.hidden), t->Input(2 * s.intermediate, 1e-6F));
}

TEST_F(Fp8Test, GemmWithBiasAndResidual) {
  const TwinOperand x = Quantised(t->Input(s.hidden), kE4M3);
  const TwinOperand weight = Quantised(t->Dense(DType::kBF16, 144, s.hidden, 0.02F), kE4M3);
  const Twin bias = t->Parameter(144);
  const Twin residual = t->Input(144);
  const Twin y = t->Output(144);
  t->Run([&](Ops& ops, Side side) {
    ops.Linear(x.On(side), weight.On(side), bias.*side, residual.*side, y.*side);
  });
  t->ExpectClose("y", y, kOutput);
}

TEST_F(Fp8Test, GemmsWithChannelsAThousandTimesLargerThanTheRest) {
  const auto make = [&](int64_t cols) {
    const Twin x = t->Output(cols);
    t->Fill(x, [&](int64_t row, int64_t col) {
      return kernels::SeededNormal(cols, row * cols + col) * (col % 32 == 31 ? 1000 : 1);
    });
    return x;
  };
  const Twin x = make(s.hidden);
  const Twin dy = make(256);
  ExpectGemmsMatch(x, dy);
  // The small channels alone, whose errors the large ones would hide.
  const Twin d_weight = t->Dense(DType::kF32, 256, s.hidden, NAN);
  t->Call(&Ops::LinearBackwardWeight, dy, x, Write::kOverwrite, d_weight, Twin{});
  t->cuda().LinearBackwardWeight(Quantised(dy, kE5M2).device(), Quantised(x, kE4M3).device(),
                                 Write::kOverwrite, d_weight.device, {});
  t->ExpectClose("small channels", d_weight.Rows(0, 31).Cols(0, 31), kBackwardGemm);
}

TEST_F(Fp8Test, GemmsOfZeros) { ExpectGemmsMatch(t->Input(s.hidden, 0), t->Input(256, 0)); }

TEST_F(Fp8Test, GemmsOfANearlyEmptyPack) {
  const Twin dy = t->Input(256);
  t->Fill(dy.Rows(3, kTokens - 3), [](int64_t, int64_t) { return 0; });
  ExpectGemmsMatch(t->Input(s.hidden), dy);
}

}  // namespace
}  // namespace temper::engine::test

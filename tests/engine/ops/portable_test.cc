// What the portable form promises beyond its formulas. None of these needs a GPU.
#include <ATen/Parallel.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "engine/ops/portable/portable_ops.h"

namespace temper::engine::test {
namespace {

Tensor Floats(std::vector<float>& values, int64_t rows = 1) {
  return Tensor::Matrix(values.data(), DType::kF32, rows, std::ssize(values) / rows);
}

class PortableTest : public testing::Test {
 protected:
  PortableTest() { at::set_num_threads(1); }

  const std::unique_ptr<Ops> ops = MakePortableOps({.rotary_frequencies = {1}});
};

template <typename Moment>
struct Adam {
  static constexpr DType kType = sizeof(Moment) == 2 ? DType::kBF16 : DType::kF32;

  explicit Adam(int64_t size) : weights(size, 1), gradients(size), first(size), second(size) {}

  void Step(Ops& ops, AdamStep step, int64_t from, int64_t size) {
    const auto part = [&](auto& values, DType dtype) {
      return Tensor::Vector(values.data() + from, dtype, size);
    };
    double squared_norm = 1;
    step.first = from;
    ops.AdamW({part(weights, DType::kF32),
               {},
               part(gradients, DType::kF32),
               part(first, kType),
               part(second, kType)},
              step, Tensor::Vector(&squared_norm, DType::kF64, 1));
  }

  bool operator==(const Adam&) const = default;

  std::vector<float> weights, gradients;
  std::vector<Moment> first, second;
};

double Value(float moment) { return moment; }
double Value(uint16_t moment) { return std::bit_cast<float>(uint32_t{moment} << 16); }

// Rounding to nearest would stick: a step takes a thousandth off, and bf16 holds 1 in 256.
TEST_F(PortableTest, Bf16MomentsFollowAGradientThatFalls) {
  constexpr int kSize = 1024;
  const auto mean_second_moment = [&](auto adam) {
    for (int step = 1; step <= 4000; ++step) {
      ops->FillNormal(Floats(adam.gradients), step, 0, step <= 1000 ? 1 : 0.1F);
      adam.Step(*ops, {.beta1 = 0.9, .beta2 = 0.999, .epsilon = 1, .step = step}, 0, kSize);
    }
    double sum = 0;
    for (const auto moment : adam.second) sum += Value(moment);
    return sum / kSize;
  };
  const double kept = std::pow(0.999, 3000);
  const double expected = (1 - std::pow(0.999, 1000)) * kept + 0.01 * (1 - kept);
  const double wide = mean_second_moment(Adam<float>(kSize));
  EXPECT_NEAR(wide / expected, 1, 0.01);
  EXPECT_NEAR(mean_second_moment(Adam<uint16_t>(kSize)) / wide, 1, 0.02);
}

TEST_F(PortableTest, AdamWDoesNotDependOnWhereItsVectorsAreCut) {
  constexpr int kCut = 1 << 17;
  constexpr int kSize = 2 * kCut + 1003;
  const auto expect_same = [&](auto whole) {
    ops->FillNormal(Floats(whole.gradients), 1, 0, 1);
    auto cut = whole;
    for (AdamStep step = {0.01, 0.9, 0.95, 1e-8, 0.1, 0.5, 1, 7}; step.step <= 2; ++step.step) {
      whole.Step(*ops, step, 0, kSize);
      cut.Step(*ops, step, kCut, kSize - kCut);
      cut.Step(*ops, step, 0, kCut);
    }
    EXPECT_TRUE(whole == cut);
  };
  expect_same(Adam<float>(kSize));
  expect_same(Adam<uint16_t>(kSize));
}

TEST_F(PortableTest, WeightsAreUpdatedByMomentsBeforeTheyAreRounded) {
  constexpr int kSize = 100;
  constexpr AdamStep kStep = {0.01, 0.9, 0.95, 1e-8, 0.1, 0, 1};
  Adam<float> wide(kSize);
  Adam<uint16_t> narrow(kSize);
  ops->FillNormal(Floats(wide.gradients), 1, 0, 1);
  narrow.gradients = wide.gradients;
  wide.Step(*ops, kStep, 0, kSize);
  narrow.Step(*ops, kStep, 0, kSize);
  EXPECT_EQ(narrow.weights, wide.weights);
}

TEST_F(PortableTest, DropoutFollowsATokensKeyWhereverItIsPacked) {
  constexpr int kCols = 20'000;
  const auto row = [&](const DropoutMask& mask) {
    std::vector<float> x(kCols, 3);
    ops->Dropout(Floats(x), mask, Write::kOverwrite, Floats(x));
    return x;
  };
  ops->SetPack({.ids = {0}, .bounds = {0, 1}});
  EXPECT_THROW(row({0.25F, 1}), std::invalid_argument);

  ops->SetPack({{0, 0, 0}, {0, 3}, {1, 2}, {0, 0}, /*keys=*/{7, 8, 7}});
  const std::vector<float> first = row({0.25F, 1, 0});
  const auto kept = std::ranges::count(first, 4.0F);
  EXPECT_EQ(kept + std::ranges::count(first, 0.0F), kCols);
  EXPECT_NEAR(1.0 * kept / kCols, 0.75, 0.01);
  EXPECT_TRUE(row({0.25F, 1, 2}) == first);
  EXPECT_TRUE(row({0.25F, 1, 1, /*targets=*/true}) == first);
  for (const std::vector<float>& other : {row({0.25F, 1, 1}), row({0.25F, 2, 0})}) {
    int agreeing = 0;
    for (int c = 0; c < kCols; ++c) agreeing += other[c] == first[c] ? 1 : 0;
    EXPECT_NEAR(1.0 * agreeing / kCols, 0.75 * 0.75 + 0.25 * 0.25, 0.015);
  }
}

TEST_F(PortableTest, EmbeddingGradientSkipsIdsOutsideItsRows) {
  ops->SetPack({.ids = {4, 5, 7, 5, 6}, .bounds = {0, 5}});
  std::vector<float> dy = {1, 2, 4, 8, 16};
  std::vector<float> d_table = {100, 200};
  ops->EmbedBackward(Floats(dy, 5), 5, Floats(d_table, 2));
  EXPECT_EQ(d_table, (std::vector<float>{110, 216}));
}

TEST_F(PortableTest, LoraAddsEachPartToItsOwnColumns) {
  std::vector<float> x = {2}, weight = {1, 2, 3}, low = {10, 100}, b = {1, 2, 3};
  const auto result = [&](int64_t first, int64_t count) {
    std::vector<float> y = {1000, 1000, 1000};
    const Tensor all = Floats(b, 3);
    ops->LoraLinear(Floats(x), Floats(weight, 3), {},
                    {Floats(low), {{0, all.Rows(0, 1)}, {first, all.Rows(first, count)}}},
                    Floats(y), Floats(y));
    return y;
  };
  EXPECT_EQ(result(1, 2), (std::vector<float>{1012, 1204, 1306}));
  EXPECT_EQ(result(2, 1), (std::vector<float>{1012, 1004, 1306}));
}

TEST_F(PortableTest, LoraBackwardTakesEachPartFromItsOwnColumns) {
  std::vector<float> dy = {1, 5, 2, 3}, low = {10, 100}, b = {7, 2, 4}, d_b(3, 1), d_low(2, NAN);
  const auto part = [&](int64_t first_output, int64_t first, int64_t count) {
    return LoraTerm::Part{first_output, Floats(b, 3).Rows(first, count),
                          Floats(d_b, 3).Rows(first, count)};
  };
  ops->LoraBackward(Floats(dy), {Floats(low), {part(0, 0, 1), part(2, 1, 2)}}, 0.5, Floats(d_low));
  EXPECT_EQ(d_low, (std::vector<float>{3.5, 8}));
  EXPECT_EQ(d_b, (std::vector<float>{11, 201, 301}));
}

TEST_F(PortableTest, FrozenNormGivesTheSameGradientOfItsInput) {
  std::vector<float> x = {1, 2, 3}, dy = {3, 1, -1}, weight = {1, 2, 1}, d_weight(3);
  const auto result = [&](Tensor gradient) {
    std::vector<float> dx(3, NAN);
    ops->RmsNormBackward(Floats(dy), Floats(x), Floats(weight), {}, Floats(dx), gradient);
    return dx;
  };
  EXPECT_EQ(result({}), result(Floats(d_weight)));
}

TEST(PortableRotaryTest, ScaleMultipliesOnlyTheTurnedElements) {
  const std::unique_ptr<Ops> ops = MakePortableOps(
      {.heads = 1, .kv_heads = 1, .head_dim = 3, .rotary_frequencies = {1}, .rotary_scale = 2});
  ops->SetPack({.ids = {0, 0}, .bounds = {0, 2}});
  std::vector<float> projected = {1, 0, 5, 0, 0, 0, 1, 0, 5, 0, 0, 0};
  std::vector<float> q(6);
  std::vector<float> k(6);
  ops->QkRotary(Floats(projected, 2), {}, {}, Floats(q, 2), Floats(k, 2));
  const std::vector<double> expected = {2, 0, 5, 2 * std::cos(1), 2 * std::sin(1), 5};
  for (size_t i = 0; i < q.size(); ++i) EXPECT_NEAR(q[i], expected[i], 1e-6) << i;
}

}  // namespace
}  // namespace temper::engine::test

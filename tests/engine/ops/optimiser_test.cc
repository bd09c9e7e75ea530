// The operations on flat vectors.
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "tests/engine/ops/twins.h"

namespace temper::engine::test {
namespace {

using OptimiserTest = GpuTest;

constexpr AdamStep kStep = {.learning_rate = 0.01,
                            .beta1 = 0.9,
                            .beta2 = 0.95,
                            .epsilon = 1e-3,
                            .weight_decay = 0.1,
                            .max_grad_norm = 1,
                            .step = 1};

// The device keeps bf16 weights with remainders, or fp32 weights, and the reference fp64 weights.
struct Adam {
  Twin weights, gradients, first, second, norm;
  Tensor remainders;

  // The gradients start `skew` elements further from alignment than the rest.
  Adam(Twins& t, DType dtype, int64_t size, int64_t offset = 0, int64_t skew = 0) {
    weights = t.Dense(dtype, 1, offset + size, 1).Cols(offset, size);
    gradients = t.Parameter(offset + skew + size).Cols(offset + skew, size);
    first = t.Parameter(offset + size, 0).Cols(offset, size);
    second = t.Parameter(offset + size, 0).Cols(offset, size);
    norm = t.Dense(DType::kF64, 1, 1, 0);
    if (dtype != DType::kBF16) return;
    remainders = t.DeviceOnly(DType::kI16, offset + size).Cols(offset, size);
    cuda_ops::Check(cudaMemsetAsync(remainders.data, 0, remainders.bytes(), t.stream()));
  }

  void Step(Ops& ops, Side side, const AdamStep& step) const {
    ops.AdamW({weights.*side, side == &Twin::device ? remainders : Tensor{}, gradients.*side,
               first.*side, second.*side},
              step, norm.*side);
  }

  std::vector<double> Masters(const Twins& t) const {
    std::vector<double> masters = t.Read(weights.device);
    if (remainders.empty()) return masters;
    const std::vector<double> low = t.Read(remainders);
    for (size_t i = 0; i < masters.size(); ++i) {
      const auto high = std::bit_cast<int32_t>(static_cast<float>(masters[i]));
      masters[i] = std::bit_cast<float>(high + static_cast<int32_t>(low[i]));
    }
    return masters;
  }
};

TEST_F(OptimiserTest, SumsAtAnySizeAndAlignment) {
  Twins t(Llama().shape, {1});
  for (const int64_t size : {1, 2, 7, 4096, 100'003}) {
    for (const int64_t offset : {0, 1, 3}) {
      const Twin x = t.Parameter(offset + size, 1, 2).Cols(offset, size);
      t.Call(&Ops::AddSquares, x, 0.25, t.Dense(DType::kF64, 1, 1, 1, 5));
    }
  }
  const Twin large = t.Parameter(6'000'001);
  t.Call(&Ops::AddSquares, large, 1.0, t.Dense(DType::kF64, 1, 1, 0));
  t.ExpectAllClose(kFp32);
}

TEST_F(OptimiserTest, AdamWAtAnySizeAndAlignment) {
  Twins t(Llama().shape, {1});
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (const auto& [size, offset, skew] :
         {std::tuple(2, 1, 0), {5003, 0, 0}, {5003, 3, 0}, {5003, 0, 1}}) {
      const Adam adam(t, dtype, size, offset, skew);
      for (AdamStep step = kStep; step.step <= 3; ++step.step) {
        // Clipped, under the limit, and without one.
        t.Fill(adam.norm, [&](int64_t, int64_t) { return step.step == 2 ? 0.25 : 9; });
        step.max_grad_norm = step.step < 3 ? 1 : 0;
        t.Run([&](Ops& ops, Side side) { adam.Step(ops, side, step); });
      }
      const std::vector<double> masters = adam.Masters(t);
      for (int64_t i = 0; i < size; ++i) {
        ASSERT_NEAR(masters[i], adam.weights.host.as<double>()[i], 2e-6) << i;
      }
      t.ExpectClose("first moments", adam.first, kFp32);
      t.ExpectClose("second moments", adam.second, kFp32);
    }
  }
  t.ExpectAllClose(kOutput);
}

TEST_F(OptimiserTest, AdamWHasTheSameBitsAtAnyAlignment) {
  Twins t(Llama().shape, {1});
  const auto results = [&](int64_t offset, int64_t skew) {
    const Adam adam(t, DType::kBF16, 5003, offset, skew);
    t.Fill(adam.weights, [](int64_t, int64_t i) { return std::sin(i); });
    for (AdamStep step = kStep; step.step <= 3; ++step.step) {
      t.Fill(adam.gradients, [&](int64_t, int64_t i) { return std::cos(i * step.step); });
      adam.Step(t.cuda(), &Twin::device, step);
    }
    return std::vector{adam.Masters(t), t.Read(adam.first.device), t.Read(adam.second.device)};
  };
  const auto aligned = results(0, 0);
  EXPECT_TRUE(results(3, 0) == aligned);
  EXPECT_TRUE(results(0, 1) == aligned);
}

// With these betas and gradients, the moments are exact in fp32 but not in bf16.
TEST_F(OptimiserTest, Bf16MomentsAreRoundedByTheSameBitsInBothForms) {
  constexpr int64_t kSize = 5003;
  constexpr AdamStep kExactStep = {.learning_rate = 0.01,
                                   .beta1 = 0.5,
                                   .beta2 = 0.75,
                                   .epsilon = 1e-3,
                                   .step = 3,
                                   .seed = 11,
                                   .first = 5'000'000'000};
  Twins t(Llama().shape, {1});
  for (const int64_t offset : {0, 3}) {
    Adam adam(t, DType::kF32, kSize, offset);
    t.Fill(adam.gradients, [](int64_t, int64_t i) { return (i % 4001 - 2000) / 1024.0; });
    std::vector<uint16_t> host(2 * kSize);
    const Tensor moments = Tensor::Matrix(host.data(), DType::kBF16, 2, kSize);
    const auto zeros = [&] {
      return t.Dense(DType::kBF16, 1, offset + kSize, 0).Cols(offset, kSize);
    };
    adam.first = {zeros().device, moments.Rows(0, 1)};
    adam.second = {zeros().device, moments.Rows(1, 1)};
    t.Run([&](Ops& ops, Side side) { adam.Step(ops, side, kExactStep); });
    t.ExpectClose("weights", adam.weights, kFp32);
    t.ExpectClose("first moments", adam.first, kExact);
    t.ExpectClose("second moments", adam.second, kExact);
  }
}

TEST_F(OptimiserTest, Bf16MomentsFollowAGradientThatFalls) {
  Twins t(Llama().shape, {1});
  const auto mean_second_moment = [&](DType dtype) {
    constexpr int64_t kSize = 4096;
    Adam adam(t, DType::kF32, kSize);
    adam.first = t.Dense(dtype, 1, kSize, 0);
    adam.second = t.Dense(dtype, 1, kSize, 0);
    for (int step = 1; step <= 4000; ++step) {
      t.cuda().FillNormal(adam.gradients.device, step, 0, step <= 1000 ? 1 : 0.1F);
      adam.Step(t.cuda(), &Twin::device,
                {.beta1 = 0.9, .beta2 = 0.999, .epsilon = 1, .step = step});
    }
    const std::vector<double> moments = t.Read(adam.second.device);
    return std::accumulate(moments.begin(), moments.end(), 0.0) / kSize;
  };
  EXPECT_NEAR(mean_second_moment(DType::kBF16) / mean_second_moment(DType::kF32), 1, 0.02);
}

TEST_F(OptimiserTest, NonFiniteNormChangesNothing) {
  Twins t(Llama().shape, {1});
  const Adam adam(t, DType::kBF16, 1001);
  for (const double norm :
       {std::numeric_limits<double>::infinity(), std::numeric_limits<double>::quiet_NaN()}) {
    t.Fill(adam.norm, [&](int64_t, int64_t) { return norm; });
    adam.Step(t.cuda(), &Twin::device, kStep);
  }
  t.ExpectAllClose(kExact);
}

TEST_F(OptimiserTest, Bf16SwallowsNoUpdate) {
  Twins t(Llama().shape, {1});
  const Adam adam(t, DType::kBF16, 4);
  t.Fill(adam.weights, [](int64_t, int64_t) { return 1; });
  t.Fill(adam.gradients, [](int64_t, int64_t) { return 0.5; });
  for (int step = 1; step <= 1000; ++step) {
    adam.Step(t.cuda(), &Twin::device,
              {.learning_rate = 1e-5, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8, .step = step});
  }
  for (const double master : adam.Masters(t)) EXPECT_NEAR(master, 0.99, 5e-5);
  // The bf16 number nearest to 0.99.
  for (const double weight : t.Read(adam.weights.device)) EXPECT_EQ(weight, 253.0 / 256);
}

TEST_F(OptimiserTest, RandomValuesAreTheHosts) {
  Twins t(Llama().shape, {1});
  constexpr int64_t kFirst = 5'000'000'000;
  t.Call(&Ops::FillNormal, t.Dense(DType::kF32, 1, 10'001, NAN), 7, kFirst, 0.02F);
  t.ExpectAllClose(kFp32);
  t.Call(&Ops::FillNormal, t.Dense(DType::kBF16, 1, 10'001, NAN).Cols(1, 9'999), 7, 3, 0.02F);
  t.ExpectAllClose(kOutput);
}

}  // namespace
}  // namespace temper::engine::test

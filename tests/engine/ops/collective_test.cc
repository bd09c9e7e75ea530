// The kernels of the communication stream.
#include "kernels/collective/collective.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <vector>

#include "tests/engine/ops/twins.h"

namespace temper::engine::test {
namespace {

using cuda_ops::Check;
using kernels::Pace;
using CollectiveTest = GpuTest;

// A paced kernel's threads then take several vectors each, but not all as many.
constexpr int64_t kSize = 128 * 2501;

TEST_F(CollectiveTest, SlicesAreSummedInOrderAtAnyPace) {
  Twins t(Llama().shape, {1});
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (const int slices : {1, 7}) {
      const Twin in = t.Dense(dtype, slices, kSize, 1);
      for (const auto& [pace, add] :
           {std::pair(Pace{}, false), {{}, true}, {{1e-6}, false}, {{1e-6}, true}}) {
        const Twin out = t.Parameter(kSize);
        auto* sums = out.device.as<float>();
        Check(
            dtype == DType::kF32
                ? SumSlices(in.device.as<float>(), slices, kSize, add, sums, pace, t.stream())
                : SumSlices(in.device.as<uint16_t>(), slices, kSize, add, sums, pace, t.stream()));
        for (int64_t i = 0; i < kSize; ++i) {
          auto sum = static_cast<float>(add ? out.host.as<double>()[i] : 0);
          for (int s = 0; s < slices; ++s) {
            sum += static_cast<float>(in.host.as<double>()[s * kSize + i]);
          }
          out.host.as<double>()[i] = sum;
        }
      }
    }
  }
  t.ExpectAllClose(kExact);
}

TEST_F(CollectiveTest, RepeatAlsoFromOneOfItsCopies) {
  Twins t(Llama().shape, {1});
  for (const Pace pace : {Pace{}, Pace{1e-6}}) {
    const Twin out = t.Dense(DType::kBF16, 3, kSize, 1);
    const Tensor in = out.device.Rows(1, 1);
    const std::vector<double> expected = t.Read(in);
    Check(Repeat(in.data, in.bytes(), 3, 0, out.device.data, pace, t.stream()));
    for (int copy = 0; copy < 3; ++copy) EXPECT_TRUE(t.Read(out.device.Rows(copy, 1)) == expected);
  }
}

TEST_F(CollectiveTest, RepeatTurnsEachCopyFurther) {
  Twins t(Llama().shape, {1});
  for (const auto& [pace, size] : {std::pair(Pace{}, int64_t{64}), {{}, kSize}, {{1e-6}, kSize}}) {
    const Twin in = t.Dense(DType::kBF16, 1, size, 1);
    const Twin out = t.Dense(DType::kBF16, 7, size, 1);
    Check(Repeat(in.device.data, in.device.bytes(), 7, 32, out.device.data, pace, t.stream()));
    std::vector<double> expected = t.Read(in.device);
    for (int copy = 0; copy < 7; ++copy) {
      std::ranges::rotate(expected, expected.end() - 16 * copy % size);
      EXPECT_TRUE(t.Read(out.device.Rows(copy, 1)) == expected);
    }
  }
}

TEST_F(CollectiveTest, PackedSlicesAreTheNearestBf16) {
  Twins t(Llama().shape, {1});
  const Twin in = t.Dense(DType::kF32, 3, 2304, 1).Cols(128, 2176);
  const Twin out = t.Dense(DType::kBF16, 3, 2176, NAN);
  Check(kernels::PackSlices(in.device.as<float>(), 3, 2304, 2176, out.device.as<uint16_t>(),
                            t.stream()));
  const std::vector<double> values = t.Read(in.device);
  for (size_t i = 0; i < values.size(); ++i) {
    const double unit = std::ldexp(1, std::ilogb(values[i]) - 7);
    out.host.as<double>()[i] = std::nearbyint(values[i] / unit) * unit;
  }
  t.ExpectAllClose(kExact);
}

TEST_F(CollectiveTest, PacedKernelLastsAtLeastItsTime) {
  Twins t(Llama().shape, {1});
  Check(kernels::Hold({1e-6}, t.stream()));
  Check(cudaStreamSynchronize(t.stream()));
  const auto start = std::chrono::steady_clock::now();
  Check(kernels::Hold({0.05}, t.stream()));
  Check(cudaStreamSynchronize(t.stream()));
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(49));
}

}  // namespace
}  // namespace temper::engine::test

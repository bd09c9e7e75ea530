#include <c10/cuda/CUDACachingAllocator.h>

#include <array>
#include <cmath>
#include <tuple>
#include <vector>

#include "tests/engine/ops/twins.h"

namespace temper::engine::test {
namespace {

struct Operands {
  Twin q, k, v, y, saved, dy, dq, dk, dv;

  explicit Operands(Twins& t, float deviation = 1.5F) {
    const int64_t wide = t.shape().query_width();
    const int64_t narrow = t.shape().kv_width();
    q = t.Input(wide, deviation);
    k = t.Input(narrow, deviation);
    v = t.Input(2 * narrow).Cols(narrow, narrow);
    y = t.Output(wide);
    saved = t.Saved(CudaOpsMemory(t.shape(), false).attention_saved);
    dy = t.Input(wide);
    dq = t.Output(wide);
    dk = t.Output(narrow);
    dv = t.Output(2 * narrow).Cols(narrow, narrow);
  }

  void Run(Ops& ops, Side side) const {
    ops.Attention(q.*side, k.*side, v.*side, y.*side, saved.*side);
    ops.AttentionBackward(dy.*side, q.*side, k.*side, v.*side, y.*side, saved.*side, dq.*side,
                          dk.*side, dv.*side);
  }
};

class AttentionTest : public GpuTest,
                      public testing::WithParamInterface<std::tuple<Model, CudaKernels>> {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!IsSkipped() && choice > BestCudaKernels()) GTEST_SKIP() << "no Hopper GPU";
  }

  void ExpectMatch(const std::vector<int>& lengths, float deviation = 1.5F) {
    Twins t(shape, lengths, choice);
    const Operands operands(t, deviation);
    t.Run([&](Ops& ops, Side side) { operands.Run(ops, side); });
    t.ExpectClose("y", operands.y, kOutput);
    t.ExpectAllClose(kGradient);
  }

  const OpsShape& shape = std::get<Model>(GetParam()).shape;
  const CudaKernels choice = std::get<CudaKernels>(GetParam());
};

TEST_P(AttentionTest, RaggedExamples) { ExpectMatch(RaggedLengths()); }
TEST_P(AttentionTest, LongExamples) { ExpectMatch({1100, 5, 640}); }
TEST_P(AttentionTest, ShortPack) { ExpectMatch({5}); }
TEST_P(AttentionTest, SharpScores) { ExpectMatch({200, 70}, 3); }

TEST_P(AttentionTest, HundredsOfExamples) {
  std::vector<int> lengths(100, 1);
  for (int i = 0; i < 200; ++i) lengths.push_back(1 + i % 16);
  ExpectMatch(lengths);
}

TEST_P(AttentionTest, ExampleIgnoresItsNeighbours) {
  Twins t(shape, {70, 5, 90}, choice, /*deterministic=*/true);
  const Operands o(t);
  const auto middle = [&] {
    o.Run(t.cuda(), &Twin::device);
    std::vector<std::vector<double>> results;
    for (const Twin& x : {o.y, o.dq, o.dk, o.dv}) results.push_back(t.Read(x.device.Rows(70, 5)));
    return results;
  };
  const auto before = middle();
  for (const Twin& x : {o.q, o.k, o.v, o.dy}) {
    t.Fill(x.Rows(0, 70), [](int64_t row, int64_t col) { return row - col; });
    t.Fill(x.Rows(75, 90), [](int64_t row, int64_t col) { return row + col; });
  }
  EXPECT_TRUE(middle() == before);
}

TEST_P(AttentionTest, DeterministicModeRepeatsEveryBit) {
  Twins t(shape, {1500, 3, 545}, choice, /*deterministic=*/true);
  const Operands o(t);
  const auto results = [&] {
    o.Run(t.cuda(), &Twin::device);
    return std::vector{t.Read(o.y.device), t.Read(o.dq.device), t.Read(o.dk.device),
                       t.Read(o.dv.device)};
  };
  const auto first = results();
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(results() == first);
}

TEST_P(AttentionTest, AllocatesWhatWasPlannedWhateverThePack) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  constexpr int kTokens = 8192;
  const auto reserved = [] {
    return allocator::get()->initialized() ? allocator::getDeviceStats(0).reserved_bytes[0].current
                                           : 0;
  };
  for (const bool deterministic : {false, true}) {
    allocator::emptyCache();
    const int64_t before = reserved();
    Twins t(shape, {kTokens}, choice, deterministic);
    const OpsMemory memory = CudaOpsMemory(t.shape(), deterministic, choice);
    // As the model lays them out. The values do not matter.
    const auto rows = [&](int64_t cols) {
      const int64_t stride = RoundUp(cols, 64);
      return t.DeviceOnly(DType::kBF16, kTokens * stride).Reshaped(kTokens, stride).Cols(0, cols);
    };
    const Tensor wide = rows(shape.query_width());
    const Tensor narrow = rows(shape.kv_width());
    const Tensor saved = t.DeviceOnly(DType::kByte, memory.attention_saved);
    for (const int length : {kTokens, 1, 16, 128, 512, 2048}) {
      t.cuda().SetPack(MakePack(std::vector<int>(kTokens / length, length), shape.vocab));
      t.cuda().Attention(wide, narrow, narrow, wide, saved);
      t.cuda().AttentionBackward(wide, wide, narrow, narrow, wide, saved, wide, narrow, narrow);
      EXPECT_EQ(reserved() - before, memory.library) << "examples of " << length;
    }
  }
}

using LongAttentionTest = GpuTest;

// fp64 would take minutes, so the reference is FlashAttention-2.
TEST_F(LongAttentionTest, HoppersKernelsAgreeWithTheLibrarysOn32768Tokens) {
  if (BestCudaKernels() != CudaKernels::kSm90) GTEST_SKIP() << "no Hopper GPU";
  constexpr int kTokens = 32'768;
  for (OpsShape shape : {Qwen3().shape, Qwen35().shape}) {
    shape.heads = shape.kv_heads = 1;
    const auto results = [&](CudaKernels choice) {
      Twins t(shape, {kTokens}, choice);
      std::array<Tensor, 8> all;
      for (int seed = 0; Tensor& x : all) {
        x = t.DeviceOnly(DType::kBF16, kTokens * shape.head_dim);
        if (++seed <= 4) t.cuda().FillNormal(x, seed, 0, 1.5F);
        x = x.Reshaped(kTokens, shape.head_dim);
      }
      const auto [q, k, v, dy, y, dq, dk, dv] = all;
      const Tensor saved = t.DeviceOnly(DType::kF32, kTokens);
      t.cuda().Attention(q, k, v, y, saved);
      t.cuda().AttentionBackward(dy, q, k, v, y, saved, dq, dk, dv);
      return std::vector{t.Read(y), t.Read(dq), t.Read(dk), t.Read(dv)};
    };
    const auto expected = results(CudaKernels::kSm80);
    const auto actual = results(CudaKernels::kSm90);
    // Stretch by stretch, since the first rows are far larger than the last.
    const int64_t stretch = 1024 * shape.head_dim;
    for (size_t n = 0; n < actual.size(); ++n) {
      for (int64_t first = 0; first < std::ssize(actual[n]); first += stretch) {
        double error = 0;
        double norm = 0;
        for (int64_t i = first; i < first + stretch; ++i) {
          error += std::pow(actual[n][i] - expected[n][i], 2);
          norm += std::pow(expected[n][i], 2);
        }
        ASSERT_LE(std::sqrt(error / norm), kOutput) << "result " << n << ", element " << first;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, AttentionTest,
                         testing::Combine(testing::Values(Llama(), Qwen3(), Qwen35(), Unusual()),
                                          testing::Values(CudaKernels::kSm80, CudaKernels::kSm90)),
                         [](const auto& info) {
                           const bool old = std::get<CudaKernels>(info.param) == CudaKernels::kSm80;
                           return std::get<Model>(info.param).name + (old ? "Sm80" : "Sm90");
                         });

}  // namespace
}  // namespace temper::engine::test

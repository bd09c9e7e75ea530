// The largest sizes, the sizes that are refused, and a host that runs far ahead.
#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>
#include <numeric>
#include <stdexcept>

#include "engine/core/error.h"
#include "tests/engine/ops/twins.h"

namespace temper::engine::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;
using LimitsTest = GpuTest;

constexpr int64_t kLargeVocab = 248'320;

TEST(CudaOpsMemoryTest, RefusesAShapeWithoutAKernelByName) {
  const auto expect_refused = [](void (*change)(OpsShape&), const char* name, const char* size) {
    OpsShape shape = Qwen35().shape;
    shape.max_tokens = 1024;
    change(shape);
    EXPECT_THAT([&] { CudaOpsMemory(shape, false); },
                ThrowsMessage<JobError>(AllOf(HasSubstr(name), HasSubstr(size))));
  };
  expect_refused([](OpsShape& s) { s.hidden = 16384; }, "RMS norm", "16384");
  expect_refused([](OpsShape& s) { s.intermediate = 1001; }, "SwiGLU", "1001");
  expect_refused([](OpsShape& s) { s.head_dim = 512; }, "attention", "512");
  expect_refused([](OpsShape& s) { s.kv_heads = 4; }, "attention", "head count 6");
  expect_refused([](OpsShape& s) { s.rotary_frequencies.resize(10); }, "rotary", "20");
  expect_refused([](OpsShape& s) { s.conv_width = 5; }, "convolution", "width 5");
  expect_refused([](OpsShape& s) { s.key_dim = 40; }, "delta", "40");
}

class KernelChoiceTest : public testing::Test {
 protected:
  // NOLINTBEGIN(concurrency-mt-unsafe)
  static void Force(const char* value) { setenv("TEMPER_KERNELS", value, 1); }
  void TearDown() override { Force(before_.c_str()); }

 private:
  const char* variable_ = std::getenv("TEMPER_KERNELS");
  // NOLINTEND(concurrency-mt-unsafe)
  std::string before_ = variable_ == nullptr ? "" : variable_;
};

TEST_F(KernelChoiceTest, UnknownValueIsRefusedByName) {
  Force("sm90");
  EXPECT_THAT(BestCudaKernels, ThrowsMessage<std::invalid_argument>(
                                   AllOf(HasSubstr("TEMPER_KERNELS"), HasSubstr("sm90"))));
}

TEST_F(KernelChoiceTest, FollowsTheGpuUnlessForced) {
  cudaDeviceProp gpu = {};
  if (cudaGetDeviceProperties(&gpu, 0) != cudaSuccess) GTEST_SKIP() << "no GPU";
  Force("");
  EXPECT_EQ(BestCudaKernels(), gpu.major == 9 ? CudaKernels::kSm90 : CudaKernels::kSm80);
  Force("sm80");
  EXPECT_EQ(BestCudaKernels(), CudaKernels::kSm80);
}

TEST_F(LimitsTest, PackThatLeadsOutOfBoundsIsRefused) {
  Twins t(Llama().shape, {5, 6});
  const auto expect_refused = [&](void (*change)(Pack&)) {
    Pack pack = t.pack();
    change(pack);
    EXPECT_THROW(t.cuda().SetPack(pack), std::invalid_argument);
  };
  expect_refused([](Pack& p) { p.ids.pop_back(); });
  expect_refused([](Pack& p) { p = MakePack({12}, 5); });
  expect_refused([](Pack& p) { p.keys.pop_back(); });
  expect_refused([](Pack& p) { p.ids[2] = 1001; });
  expect_refused([](Pack& p) { p.bounds = {0, 5, 5, 11}; });
  expect_refused([](Pack& p) { p.target_rows.back() = 11; });
  expect_refused([](Pack& p) { p.target_ids[0] = -100; });
}

TEST_F(LimitsTest, ShortPackHasTheBitsThatItHasAtItsOwnLength) {
  for (const CudaKernels choice : {CudaKernels::kSm80, BestCudaKernels()}) {
    const auto results = [&](int64_t max_tokens) {
      OpsShape s = Qwen35().shape;
      s.max_tokens = max_tokens;
      const std::vector<int> lengths = {130, 1, 253};
      Twins t(s, lengths, choice, /*deterministic=*/true);
      t.cuda().SetPack(MakePack({static_cast<int>(t.shape().max_tokens)}, s.vocab));
      t.SetPack(MakePack(lengths, s.vocab));
      const OpsMemory memory = CudaOpsMemory(t.shape(), true, choice);
      const Tensor x = t.Input(4096).device;
      const Tensor weight = t.Parameter(s.conv_channels() * s.conv_width).device;
      const Tensor by_head = weight.Cols(0, s.value_heads);
      std::vector<Tensor> outputs;
      const auto in = [&](int64_t cols) { return x.Cols(0, cols); };
      const auto out = [&](int64_t cols) { return outputs.emplace_back(t.Output(cols).device); };
      const auto sums = [&] { return outputs.emplace_back(t.Parameter(s.value_heads).device); };
      Ops& ops = t.cuda();

      ops.Embed(x.Rows(0, s.vocab), out(x.cols));
      ops.GatherTargetsBackward(x, out(x.cols));
      ops.ConvSilu(in(s.conv_channels()), weight, out(s.conv_channels()));
      const Tensor q = out(s.query_width()), k = out(s.kv_width()), y = out(s.query_width());
      const Tensor v = in(s.kv_width()), log_sums = t.Saved(memory.attention_saved).device;
      ops.QkRotary(x, {}, {}, q, k);
      ops.Attention(q, k, v, y, log_sums);
      ops.AttentionBackward(in(y.cols), q, k, v, y, log_sums, out(q.cols), out(k.cols),
                            out(v.cols));
      const DeltaInputs delta = {in(s.conv_channels()), in(s.value_heads), in(s.value_heads),
                                 by_head, by_head};
      const Tensor saved = t.Saved(memory.delta_saved).device;
      ops.GatedDelta(delta, out(s.value_width()), saved);
      ops.GatedDeltaBackward(
          in(s.value_width()), delta, saved,
          {out(s.conv_channels()), out(s.value_heads), out(s.value_heads), sums(), sums()});
      std::vector<std::vector<double>> values;
      values.reserve(outputs.size());
      for (const Tensor& output : outputs) values.push_back(t.Read(output));
      return values;
    };
    EXPECT_TRUE(results(0) == results(1000));
  }
}

TEST_F(LimitsTest, PacksQueuedFarAheadKeepTheirOrder) {
  constexpr int kPacks = 300;
  Twins t(Llama().shape, {4});
  const Twin table = t.Dense(DType::kBF16, t.shape().vocab, 8, 1);
  const Twin y = t.Output(8, 4 * kPacks);
  const Tensor delay = t.DeviceOnly(DType::kF32, 1 << 28);
  for (int i = 0; i < 20; ++i) t.cuda().FillNormal(delay, 0, 0, 1);
  for (int i = 0; i < kPacks; ++i) {
    t.SetPack({.ids = {i, i + 1, 2 * i, 3 * i}, .bounds = {0, 4}});
    t.Call(&Ops::Embed, table, y.Rows(4 * i, 4));
  }
  t.ExpectAllClose(kExact);
}

TEST_F(LimitsTest, RowByRowKernelsOnALongExample) {
  OpsShape s = Unusual().shape;
  s.heads = s.kv_heads = 1;
  Twins t(s, {32'768});
  const Twin x = t.Input(4 * s.head_dim);
  const Twin weight = t.Parameter(s.head_dim);
  const Twin dy = t.Input(128);
  const Twin d_head = dy.Cols(0, s.head_dim);
  t.Call(&Ops::QkRotary, x, weight, weight, t.Output(s.head_dim), t.Output(s.head_dim));
  t.Call(&Ops::QkRotaryBackward, d_head, d_head, x, weight, weight, t.Output(4 * s.head_dim),
         t.Parameter(s.head_dim), t.Parameter(s.head_dim));
  t.Call(&Ops::GatedRmsNormBackward, dy, x.Cols(0, 128), x.Cols(128, 128), t.Parameter(128),
         t.Output(128), t.Output(128), t.Parameter(128));
  t.Call(&Ops::RmsNormBackward, d_head, x.Cols(0, s.head_dim), weight, Twin{}, t.Output(s.head_dim),
         t.Parameter(s.head_dim));
  t.Call(&Ops::ConvSiluBackward, dy, x.Cols(0, 128), t.Dense(DType::kF32, 128, s.conv_width, 1),
         t.Output(128), t.Dense(DType::kF32, 128, s.conv_width, 1));
  t.ExpectAllClose(kOutput);
}

TEST_F(LimitsTest, CrossEntropyOnRowsLargerThanSharedMemory) {
  for (const int64_t vocab : {kLargeVocab, int64_t{151'665}, int64_t{32'768}}) {
    OpsShape shape = Llama().shape;
    shape.vocab = vocab;
    Twins t(shape, {20});
    const Twin logits = t.Input(vocab, 3, 20);
    const Twin losses = t.Dense(DType::kF32, 1, 20, NAN);
    t.Call(&Ops::CrossEntropy, logits, 0, 0.5F, losses);
    t.ExpectClose("losses", losses, kFp32);
    t.ExpectAllClose(kOutput);
  }
}

// The logits pass 2^31 elements at 8,649 rows, and 2^32 at 17,297.
TEST_F(LimitsTest, LastOfManyEqualRowsHasTheFirstsLossAndGradient) {
  constexpr int64_t kHidden = 64;
  OpsShape shape = Llama().shape;
  shape.vocab = kLargeVocab;
  for (const int rows : {8'649, 17'297}) {
    Twins t(shape, {rows});
    Pack pack = t.pack();
    pack.target_rows.resize(rows);
    std::iota(pack.target_rows.begin(), pack.target_rows.end(), 0);
    pack.target_ids.assign(rows, kLargeVocab - 2);
    t.SetPack(pack);
    const Twin x = t.Output(kHidden);
    t.Fill(x, [](int64_t, int64_t col) { return std::sin(col); });
    const Twin weight = t.Dense(DType::kBF16, kLargeVocab, kHidden, 0.3F);

    const Twin one_logits = t.Output(kLargeVocab, 1);
    const Twin one_loss = t.Dense(DType::kF32, 1, 1, NAN);
    const Twin one_dx = t.Output(kHidden, 1);
    t.Call(&Ops::Linear, x.Rows(0, 1), weight, Twin{}, Twin{}, one_logits);
    t.Call(&Ops::CrossEntropy, one_logits, 0, 1.0F, one_loss);
    t.Call(&Ops::LinearBackwardInput, one_logits, weight, one_dx);

    const Tensor logits =
        t.DeviceOnly(DType::kBF16, rows * kLargeVocab).Reshaped(rows, kLargeVocab);
    const Tensor losses = t.DeviceOnly(DType::kF32, rows);
    const Tensor dx = t.Output(kHidden).device;
    t.cuda().Linear(x.device, weight.device, {}, {}, logits);
    t.cuda().CrossEntropy(logits, 0, 1, losses);
    t.cuda().LinearBackwardInput(logits, weight.device, dx);
    for (const int row : {0, rows - 1}) {
      t.ExpectClose("loss", {losses.Cols(row, 1), one_loss.host}, kOutput);
      t.ExpectClose("d_logits", {logits.Rows(row, 1), one_logits.host}, kOutput);
      t.ExpectClose("dx", {dx.Rows(row, 1), one_dx.host}, kGradient);
    }
    EXPECT_EQ(t.Read(losses).front(), t.Read(losses).back());
    EXPECT_TRUE(t.Read(logits.Rows(0, 1)) == t.Read(logits.Rows(rows - 1, 1)));
  }
}

}  // namespace
}  // namespace temper::engine::test

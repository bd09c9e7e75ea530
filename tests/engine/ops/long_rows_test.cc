// No offset is 32 bits. Each operation runs on 262,144 tokens whose rows are 17,408 or more
// elements apart, which passes 2^32 elements. The inputs' last example equals their first, and
// differs from all between, so the results' must too.
#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "tests/engine/ops/twins.h"

namespace temper::engine::test {
namespace {

constexpr int kTokens = 262'144;
constexpr int kExample = 128;
constexpr int64_t kWide = 17'408;
constexpr int64_t kNarrow = 256;

class LongRowsTest : public GpuTest, public testing::WithParamInterface<CudaKernels> {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (IsSkipped()) return;
    if (GetParam() > BestCudaKernels()) GTEST_SKIP() << "no Hopper GPU";
    c10::cuda::CUDACachingAllocator::emptyCache();
    size_t free = 0;
    size_t total = 0;
    cuda_ops::Check(cudaMemGetInfo(&free, &total));
    if (free < size_t{60} << 30) GTEST_SKIP() << "less than 60 GiB of GPU memory";
  }

  // Every token is a target.
  Ops& Start() {
    const std::vector<int> lengths(kTokens / kExample, kExample);
    t = std::make_unique<Twins>(s, lengths, GetParam());
    Pack pack = t->pack();
    std::copy_n(pack.ids.begin(), kExample, pack.ids.end() - kExample);
    std::copy_n(pack.keys.begin(), kExample, pack.keys.end() - kExample);
    pack.target_rows.resize(kTokens);
    std::iota(pack.target_rows.begin(), pack.target_rows.end(), 0);
    pack.target_ids = pack.ids;
    t->cuda().SetPack(pack);
    return t->cuda();
  }

  // The 27B's heads.
  void UseAttention() {
    s.heads = 24;
    s.kv_heads = 4;
  }
  void UseDelta() {
    s.key_heads = 16;
    s.value_heads = 48;
  }

  Tensor Output(int64_t cols = kWide, DType dtype = DType::kBF16, int64_t rows = kTokens) {
    return t->DeviceOnly(dtype, rows * cols).Reshaped(rows, cols);
  }
  Tensor Random(DType dtype, int64_t rows, int64_t cols, float deviation = 1) {
    const Tensor x = Output(cols, dtype, rows);
    t->cuda().FillNormal(x.Reshaped(1, x.size()), ++seed_, 0, deviation);
    return x;
  }
  Tensor Input(int64_t cols = kWide) {
    const Tensor x = Random(DType::kBF16, kTokens, cols);
    cuda_ops::Check(cudaMemcpyAsync(Last(x).data, x.data, Last(x).bytes(), cudaMemcpyDeviceToDevice,
                                    t->stream()));
    return x;
  }
  Tensor Weight(int64_t rows, int64_t cols) { return Random(DType::kBF16, rows, cols, 0.05F); }
  Tensor Small(int64_t size) { return Random(DType::kF32, 1, size); }

  static Tensor Last(Tensor x) { return x.Rows(kTokens - kExample, kExample); }
  // NaN equals nothing. Poisons the rows again, for the next operation.
  void ExpectEndsEqual(const char* name, Tensor x) {
    const Tensor first = x.Rows(0, kExample);
    EXPECT_TRUE(t->Read(first) == t->Read(Last(x))) << name;
    for (const Tensor& rows : {first, Last(x)}) {
      const int64_t size = SizeOf(x.dtype);
      cuda_ops::Check(cudaMemset2DAsync(rows.data, x.stride * size, 0xFF, x.cols * size, kExample,
                                        t->stream()));
    }
  }

  OpsShape s = Qwen35().shape;
  std::unique_ptr<Twins> t;

 private:
  uint64_t seed_ = 0;
};

TEST_P(LongRowsTest, NormsGatesAndRows) {
  Ops& ops = Start();
  const Tensor x = Input(), y = Output();
  const auto in = [&](int64_t part) { return x.Cols(part * s.hidden, s.hidden); };
  const auto out = [&](int64_t part) { return y.Cols(part * s.hidden, s.hidden); };
  ops.Embed(Weight(s.vocab, kWide), y);
  ExpectEndsEqual("Embed", y);
  ops.Copy(x, y);
  ExpectEndsEqual("Copy", y);
  ops.GatherTargets(x, y);
  ExpectEndsEqual("GatherTargets", y);
  ops.GatherTargetsBackward(x, y);
  ExpectEndsEqual("GatherTargetsBackward", y);
  ops.Dropout(x, {.rate = 0.5F}, Write::kOverwrite, y);
  ops.Scale(y.Cols(0, 16), 3);
  ExpectEndsEqual("Dropout and Scale", y);
  ops.RmsNorm(in(0), Small(s.hidden), out(0));
  ExpectEndsEqual("RmsNorm", out(0));
  ops.RmsNormBackward(in(0), in(1), Small(s.hidden), in(2), out(0), Small(s.hidden));
  ExpectEndsEqual("RmsNormBackward", out(0));
  ops.GatedRmsNorm(in(0), in(1), Small(s.value_dim), out(0));
  ExpectEndsEqual("GatedRmsNorm", out(0));
  ops.GatedRmsNormBackward(in(0), in(1), in(2), Small(s.value_dim), out(0), out(1),
                           Small(s.value_dim));
  ExpectEndsEqual("GatedRmsNormBackward", y.Cols(0, 2 * s.hidden));
  ops.AttentionGate(in(0), x, out(0));
  ExpectEndsEqual("AttentionGate", out(0));
  ops.AttentionGateBackward(in(0), in(1), x, out(2), y);
  ExpectEndsEqual("AttentionGateBackward, dx", out(2));
  ExpectEndsEqual("AttentionGateBackward, a gate", y.Cols(s.head_dim, s.head_dim));
}

TEST_P(LongRowsTest, ConvolutionAndDeltaRule) {
  UseDelta();
  Ops& ops = Start();
  const int64_t c = s.conv_channels(), h = s.value_heads, v = s.value_width();
  const Tensor x = Input(c + v + 2 * h), y = Output(x.cols);
  const Tensor filter = Small(c * s.conv_width);
  ops.ConvSilu(x.Cols(0, c), filter, y.Cols(0, c));
  ExpectEndsEqual("ConvSilu", y.Cols(0, c));
  ops.ConvSiluBackward(x.Cols(v, c), x.Cols(0, c), filter, y.Cols(0, c), Small(filter.cols));
  ExpectEndsEqual("ConvSiluBackward", y.Cols(0, c));
  const auto inputs = [&](Tensor m) {
    return DeltaInputs{m.Cols(0, c), m.Cols(c + v, h), m.Cols(c + v + h, h), Small(h), Small(h)};
  };
  const DeltaInputs in = inputs(x);
  ops.GatedDelta(in, y.Cols(c, v), {});
  ops.GatedDeltaBackward(x.Cols(c, v), in, {}, inputs(y));
  ExpectEndsEqual("GatedDelta and its gradients", y);
}

TEST_P(LongRowsTest, RotaryAndAttention) {
  UseAttention();
  Ops& ops = Start();
  const int64_t wide = s.query_width(), narrow = s.kv_width();
  const Tensor x = Input(), out = Output(), weight = Small(s.head_dim);
  const Tensor q = x.Cols(0, wide), k = x.Cols(wide, narrow), v = x.Cols(wide + narrow, narrow);
  const Tensor dq = out.Cols(0, wide), dk = out.Cols(wide, narrow);
  const Tensor dv = out.Cols(wide + narrow, narrow), y = out.Cols(wide + 2 * narrow, wide);
  ops.QkRotary(x, weight, weight, dq, dk);
  ExpectEndsEqual("QkRotary", out.Cols(0, wide + narrow));
  ops.QkRotaryBackward(q, k, x, weight, weight, out, Small(s.head_dim), Small(s.head_dim));
  ExpectEndsEqual("QkRotaryBackward, a query", out.Cols(0, s.head_dim));
  ExpectEndsEqual("QkRotaryBackward, the keys", out.Cols(s.gated_query_width(), narrow));
  const Tensor saved = t->Saved(CudaOpsMemory(t->shape(), false).attention_saved).device;
  ops.Attention(q, k, v, y, saved);
  // With two blocks of keys, the order of FlashAttention-2's atomic sums changes no bit.
  ops.AttentionBackward(x.Cols(wide + 2 * narrow, wide), q, k, v, y, saved, dq, dk, dv);
  ExpectEndsEqual("Attention and its gradients", out.Cols(0, 2 * wide + 2 * narrow));
}

TEST_P(LongRowsTest, GemmsAndSwiGlu) {
  Ops& ops = Start();
  const Tensor x = Input(kNarrow), gate_up = Output(2 * kWide), y = Output();
  const Tensor weight = Weight(2 * kWide, kNarrow), down = Weight(kNarrow, kWide);
  ops.Linear(x, weight, {}, {}, gate_up);
  ops.Linear(x, weight, {}, gate_up, gate_up);
  ops.SwiGlu(gate_up, y);
  ops.SwiGluBackward(y, gate_up, gate_up);
  ExpectEndsEqual("Linear, SwiGlu and its gradient", gate_up);
  ExpectEndsEqual("SwiGlu", y);
  ops.LinearSwiGlu(x, weight, {}, gate_up, y);
  ExpectEndsEqual("LinearSwiGlu", y);
  ops.LinearSwiGluBackward(x, down, y, gate_up, gate_up);
  // Narrow results are cuBLASLt's, and wide ones Temper's.
  for (const int64_t cols : {kNarrow, int64_t{2304}}) {
    const Tensor dx = Output(cols);
    ops.LinearBackwardInput(gate_up.Cols(0, 4096), Weight(4096, cols), dx);
    ExpectEndsEqual("LinearBackwardInput", dx);
  }
  ExpectEndsEqual("LinearSwiGluBackward", gate_up);
}

TEST_P(LongRowsTest, SumsOverRowsReachTheLast) {
  Ops& ops = Start();
  const Tensor dy = Input();
  const std::vector<double> last = t->Read(dy.Rows(kTokens - 1, 1));
  const auto clear = [&](Tensor x) {
    cuda_ops::Check(cudaMemsetAsync(x.data, 0, x.bytes(), t->stream()));
    return x;
  };
  clear(dy.Rows(0, kTokens - 1));
  const Tensor x = clear(Output(kNarrow));
  ops.Copy(t->Dense(DType::kBF16, 1, kNarrow, 0, 1).device, x.Rows(kTokens - 1, 1));
  const Tensor d_weight = Output(kNarrow, DType::kF32, kWide);
  const Tensor d_bias = clear(Small(kWide));
  ops.LinearBackwardWeight(dy, x, Write::kOverwrite, d_weight, d_bias);
  EXPECT_TRUE(t->Read(d_weight.Cols(kNarrow - 1, 1)) == last);
  EXPECT_TRUE(t->Read(d_bias) == last);
  const Tensor d_table = clear(Output(kWide, DType::kF32, 1));
  ops.EmbedBackward(dy, t->pack().ids[kExample - 1], d_table);
  EXPECT_TRUE(t->Read(d_table) == last);
}

TEST_P(LongRowsTest, Head) {
  s.vocab = kWide;
  Ops& ops = Start();
  const Tensor losses = Output(1, DType::kF32);
  ops.HeadLoss(Input(kNarrow), Weight(kWide, kNarrow), 0, 1, Output(), losses.Reshaped(1, kTokens),
               Write::kAdd, {});
  ExpectEndsEqual("losses", losses);
}

TEST_P(LongRowsTest, Fp8) {
  if (GetParam() != CudaKernels::kSm90) GTEST_SKIP() << "FP8 has one set of kernels";
  s.fp8 = true;
  s.hidden = kNarrow;
  Ops& ops = Start();
  const Tensor x = Input(2 * kWide), bytes = Output(2 * kWide, DType::kE4M3);
  const Tensor turned = Output(kTokens, DType::kE4M3, kWide);
  const auto scale = [&] { return Small(1); };
  const auto expect_ends_equal = [&](const char* name, const Operand& y) {
    EXPECT_TRUE(t->Read(y.transposed.Cols(0, kExample)) ==
                t->Read(y.transposed.Cols(kTokens - kExample, kExample)))
        << name;
    ExpectEndsEqual(name, y.fp8);
  };
  const Operand part = {{}, bytes.Cols(0, 8192), turned.Rows(kWide - 8192, 8192), scale()};
  ops.RmsNorm(x.Cols(0, 8192), Small(8192), part);
  expect_ends_equal("RmsNorm", part);
  ops.GatedRmsNorm(x.Cols(0, 8192), x.Cols(8192, 8192), Small(s.value_dim), part);
  expect_ends_equal("GatedRmsNorm", part);
  ops.AttentionGate(x.Cols(0, 8192), x, part);
  expect_ends_equal("AttentionGate", part);

  const Operand y = {{}, Output(kWide, DType::kE4M3), turned, scale()};
  const Operand gate_up = {x, bytes, {}, scale()};
  ops.SwiGlu(gate_up, y);
  const Operand weight = {
      Weight(kNarrow, kWide), Output(kWide, DType::kE4M3, kNarrow), {}, scale()};
  const Tensor out = Output(kNarrow);
  ops.Quantise(weight);
  ops.Linear(y, weight, {}, {}, out);
  ExpectEndsEqual("Linear", out);
  expect_ends_equal("SwiGlu", y);
  const Operand d_gate_up = {{}, Output(2 * kWide, DType::kE5M2), {}, scale()};
  ops.SwiGluBackward({x.Cols(0, kWide), y.fp8, y.transposed, y.scale}, gate_up, d_gate_up);
  ExpectEndsEqual("SwiGluBackward", d_gate_up.fp8);
  expect_ends_equal("SwiGluBackward's y", y);
}

INSTANTIATE_TEST_SUITE_P(, LongRowsTest, testing::Values(CudaKernels::kSm80, CudaKernels::kSm90),
                         [](const auto& info) {
                           return info.param == CudaKernels::kSm80 ? "Sm80" : "Sm90";
                         });

}  // namespace
}  // namespace temper::engine::test

// Times each CUDA operation against its floor, at the shapes of the benchmark workloads.
//
//   ops_bench [PART_OF_A_NAME]
#include <cstdio>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bench/kernels/workloads.h"
#include "engine/ops/cuda/cuda_ops.h"
#include "kernels/seeded_normal.h"

namespace temper::engine::bench {
namespace {

struct Workload {
  const char* name;
  OpsShape shape;
};

std::vector<Workload> Workloads() {
  const auto hybrid = [](int hidden, int intermediate, int heads, int kv_heads, int value_heads) {
    return OpsShape{.max_tokens = kTokens,
                    .vocab = 248'320,
                    .hidden = hidden,
                    .intermediate = intermediate,
                    .norm_epsilon = 1e-6F,
                    .norm_offset = 1,
                    .heads = heads,
                    .kv_heads = kv_heads,
                    .head_dim = 256,
                    .attention_gate = true,
                    .rotary_frequencies = std::vector<float>(32, 0.1F),
                    .key_heads = 16,
                    .value_heads = value_heads,
                    .key_dim = 128,
                    .value_dim = 128,
                    .conv_width = 4};
  };
  return {{"qwen3-1.7b",
           {.max_tokens = kTokens,
            .vocab = 151'936,
            .hidden = 2048,
            .intermediate = 6144,
            .norm_epsilon = 1e-6F,
            .heads = 16,
            .kv_heads = 8,
            .head_dim = 128,
            .rotary_frequencies = std::vector<float>(64, 0.1F)}},
          {"qwen3.5-2b", hybrid(2048, 6144, 8, 2, 16)},
          {"qwen3.5-27b", hybrid(5120, 17'408, 24, 4, 48)}};
}

// Their squares add up as those of the workloads' packs do on average.
std::vector<int> TypicalLengths() { return {1342, 2310, 777, 1705, 957, 1101}; }

Pack MakePack(const std::vector<int>& lengths, int64_t vocab) {
  Pack pack = {.bounds = {0}};
  for (const int length : lengths) pack.bounds.push_back(pack.bounds.back() + length);
  for (int32_t t = 0; t < kTokens; ++t) {
    pack.ids.push_back(kernels::SeededBits(0, t) % vocab);
    pack.target_rows.push_back(t);
  }
  pack.keys = pack.target_ids = pack.ids;
  return pack;
}

// A projected row of attention, of which the operation touches `used` columns.
Tensor Projected(Operands& o, const OpsShape& s, int64_t used) {
  const int64_t width = s.gated_query_width() + 2 * s.kv_width();
  return Rows(o, width, 1.0 * used / width);
}

void TimeLayer(Timer& timer, Ops& ops, const OpsShape& s) {
  const int64_t h = s.hidden;
  const int64_t n = s.intermediate;
  const int64_t q = s.query_width();
  const int64_t k = s.kv_width();
  const int64_t d = s.head_dim;
  timer.Moving("RmsNorm", [&](Operands& o) { ops.RmsNorm(Rows(o, h), Small(o, h), Rows(o, h)); });
  timer.Moving("RmsNormBackward", [&](Operands& o) {
    ops.RmsNormBackward(Rows(o, h), Rows(o, h), Small(o, h), Rows(o, h), Rows(o, h), Small(o, h));
  });
  timer.Moving("Dropout", [&](Operands& o) {
    ops.Dropout(Rows(o, h), {.rate = 0.1F}, Write::kOverwrite, Rows(o, h));
  });
  timer.Moving("LoraBackward", [&](Operands& o) {
    constexpr int64_t kRank = 16;
    const auto part = [&](int64_t first) {
      return LoraTerm::Part{first, o.Take(kBf16, n, kRank), o.Take(kF32, n, kRank, 2)};
    };
    ops.LoraBackward(Rows(o, 2 * n), {Rows(o, 2 * kRank), {part(0), part(n)}}, 1,
                     Rows(o, 2 * kRank));
  });
  timer.Moving("SwiGlu", [&](Operands& o) { ops.SwiGlu(Rows(o, 2 * n), Rows(o, n)); });
  timer.Moving("SwiGluBackward", [&](Operands& o) {
    const Tensor gate_up = Rows(o, 2 * n, 2);
    ops.SwiGluBackward(Rows(o, n, 2), gate_up, gate_up);
  });
  timer.Randomise(ops);
  timer.Moving("QkRotary", [&](Operands& o) {
    ops.QkRotary(Projected(o, s, q + k), Small(o, d), Small(o, d), Rows(o, q), Rows(o, k));
  });
  timer.Moving("QkRotaryBackward", [&](Operands& o) {
    ops.QkRotaryBackward(Rows(o, q), Rows(o, k), Projected(o, s, q + k), Small(o, d), Small(o, d),
                         Projected(o, s, q + k), Small(o, d), Small(o, d));
  });
  if (!s.attention_gate) return;
  timer.Moving("AttentionGate",
               [&](Operands& o) { ops.AttentionGate(Rows(o, q), Projected(o, s, q), Rows(o, q)); });
  timer.Moving("AttentionGateBackward", [&](Operands& o) {
    ops.AttentionGateBackward(Rows(o, q), Rows(o, q), Projected(o, s, q), Rows(o, q),
                              Projected(o, s, q));
  });
  const int64_t c = s.conv_channels();
  const int64_t v = s.value_width();
  const auto filter = [&](Operands& o) { return o.Take(kF32, c, s.conv_width); };
  timer.Moving("ConvSilu", [&](Operands& o) { ops.ConvSilu(Rows(o, c), filter(o), Rows(o, c)); });
  timer.Moving("ConvSiluBackward", [&](Operands& o) {
    ops.ConvSiluBackward(Rows(o, c), Rows(o, c), filter(o), Rows(o, c), filter(o));
  });
  timer.Moving("GatedRmsNorm", [&](Operands& o) {
    ops.GatedRmsNorm(Rows(o, v), Rows(o, v), Small(o, s.value_dim), Rows(o, v));
  });
  timer.Moving("GatedRmsNormBackward", [&](Operands& o) {
    ops.GatedRmsNormBackward(Rows(o, v), Rows(o, v), Rows(o, v), Small(o, s.value_dim), Rows(o, v),
                             Rows(o, v), Small(o, s.value_dim));
  });
}

void TimeEnds(Timer& timer, Ops& ops, const OpsShape& s) {
  const int64_t h = s.hidden;
  const double used = 1.0 * kTokens / s.vocab;
  timer.Moving("Embed",
               [&](Operands& o) { ops.Embed(o.Take(kBf16, s.vocab, h, used), Rows(o, h)); });
  timer.Moving("EmbedBackward", [&](Operands& o) {
    ops.EmbedBackward(Rows(o, h), 0, o.Take(kF32, s.vocab, h, 2 * used));
  });
  timer.Moving("GatherTargets", [&](Operands& o) { ops.GatherTargets(Rows(o, h), Rows(o, h)); });
  timer.Moving("CrossEntropy", [&](Operands& o) {
    ops.CrossEntropy(o.Take(kBf16, kHeadRows, s.vocab, 2), 0, 1, Small(o, kHeadRows));
  });
}

void TimeOptimiser(Timer& timer, Ops& ops, const OpsShape& s) {
  const int64_t n = 3 * s.hidden * s.intermediate;
  const Tensor total = Tensor::Vector(timer.Allocate(8).data, DType::kF64, 1);
  timer.Moving("AddSquares", [&](Operands& o) { ops.AddSquares(Small(o, n), 1, total); });
  // Second moments must be positive, so the state is its own memory, which starts from zero.
  const Tensor state = timer.Allocate(12 * n);
  cuda_ops::Check(cudaMemset(state.data, 0, state.bytes()));
  cuda_ops::Check(cudaMemset(total.data, 0, total.bytes()));
  const auto part = [&](int64_t at, DType dtype) {
    return Tensor::Vector(state.data + at * n, dtype, n);
  };
  timer.Moving("AdamW", [&](Operands& o) {
    ops.AdamW(
        {part(0, kBf16), part(2, DType::kI16), o.Take(kF32, 1, n, 7), part(4, kF32), part(8, kF32)},
        {1e-5, 0.9, 0.95, 1e-8, 0.1, 1, 10}, total);
  });
  cuda_ops::Check(cudaMemset(state.data, 0, state.bytes()));
  timer.Moving("AdamW with bf16 moments", [&](Operands& o) {
    ops.AdamW({part(0, kBf16), part(2, DType::kI16), o.Take(kF32, 1, n, 5), part(4, kBf16),
               part(6, kBf16)},
              {1e-5, 0.9, 0.95, 1e-8, 0.1, 1, 10}, total);
  });
}

void TimeGemm(Timer& timer, Ops& ops, const std::string& name, int64_t rows, int64_t in,
              int64_t out) {
  const double flops = 2.0 * rows * in * out;
  const auto take = [](Operands& o, int64_t m, int64_t n) { return o.Take(kBf16, m, n); };
  // Results are not normal numbers, so they go where no later run reads them.
  const auto apart = [&](const std::string& title, DType dtype, int64_t m, int64_t n, auto call) {
    Tensor x, dy, weight, result;
    timer.Computing(title + " " + name, flops, [&](Operands& o) {
      if (result.empty()) {
        timer.Randomise(ops);
        x = take(o, rows, in), dy = take(o, rows, out), weight = take(o, out, in);
        result = o.Take(dtype, m, n);
      }
      call(x, dy, weight, result);
    });
  };
  apart("Linear", kBf16, rows, out,
        [&](Tensor x, Tensor, Tensor weight, Tensor y) { ops.Linear(x, weight, {}, {}, y); });
  apart("LinearBackwardInput", kBf16, rows, in, [&](Tensor, Tensor dy, Tensor weight, Tensor dx) {
    ops.LinearBackwardInput(dy, weight, dx);
  });
  apart("LinearBackwardWeight", kF32, out, in, [&](Tensor x, Tensor dy, Tensor, Tensor d_weight) {
    ops.LinearBackwardWeight(dy, x, Write::kAdd, d_weight, {});
  });
}

// Each against its GEMMs alone.
void TimeFused(Timer& timer, Ops& ops, const OpsShape& s) {
  const int64_t h = s.hidden;
  const int64_t n = s.intermediate;
  timer.Randomise(ops);
  Operands o = timer.operands();
  const Tensor x = Rows(o, h), gate_up = Rows(o, 2 * n), d_gate_up = Rows(o, 2 * n), y = Rows(o, n);
  const Tensor table = o.Take(kBf16, s.vocab, h);
  ops.FillNormal(table.Reshaped(1, table.size()), 2, 0, 0.02F);
  timer.Computing("LinearSwiGlu", 4.0 * kTokens * h * n,
                  [&](Operands&) { ops.LinearSwiGlu(x, table.Rows(0, 2 * n), {}, gate_up, y); });
  timer.Computing("LinearSwiGluBackward", 2.0 * kTokens * h * n, [&](Operands&) {
    ops.LinearSwiGluBackward(x, table.Rows(0, n).Reshaped(h, n), y, gate_up, d_gate_up);
  });
  constexpr int kRank = 16;
  const Tensor low = Rows(o, 2 * kRank), b = table.Rows(0, n).Reshaped(n * h / kRank, kRank);
  const LoraTerm lora = {low, {{0, b.Rows(0, n)}, {n, b.Rows(n, n)}}};
  timer.Computing("LoraLinearSwiGlu", 4.0 * kTokens * h * n, [&](Operands&) {
    ops.LoraLinearSwiGlu(x, table.Rows(0, 2 * n), {}, lora, gate_up, y);
  });
  timer.Computing("LoraLinearSwiGluBackward", 2.0 * kTokens * h * n, [&](Operands&) {
    const Tensor weight = table.Rows(0, n).Reshaped(h, n);
    ops.LoraLinearSwiGluBackward(x, weight, low.Cols(0, kRank), weight.Rows(0, kRank), y, gate_up,
                                 d_gate_up);
  });
  const Tensor logits = o.Take(kBf16, kHeadRows, s.vocab), losses = Small(o, kHeadRows);
  const Tensor d_table = o.Take(kF32, s.vocab, h), rows = x.Rows(0, kHeadRows);
  timer.Computing("HeadLoss", 6.0 * kHeadRows * h * s.vocab, [&](Operands&) {
    ops.FillNormal(rows.Reshaped(1, rows.size()), 3, 0, 1);
    ops.HeadLoss(rows, table, 0, 1, logits, losses, Write::kAdd, d_table);
  });
}

void TimeAttention(Timer& timer, Ops& ops, const OpsShape& s, const std::string& name,
                   const std::vector<int>& lengths) {
  ops.SetPack(MakePack(lengths, s.vocab));
  double flops = 0;  // Of the causal half of two GEMMs.
  for (const int length : lengths) flops += 2.0 * length * length * s.query_width();
  Tensor q, k, v, y, saved, dy, dq, dk, dv;
  const auto forward = [&](Operands& o) {
    if (q.empty()) {
      timer.Randomise(ops);
      for (Tensor* t : {&q, &y, &dy, &dq}) *t = Rows(o, s.query_width());
      for (Tensor* t : {&k, &v, &dk, &dv}) *t = Rows(o, s.kv_width());
      saved = o.Take(DType::kByte, 1, CudaOpsMemory(s, false).attention_saved);
    }
    ops.Attention(q, k, v, y, saved);
  };
  timer.Computing("Attention " + name, flops, forward);
  timer.Computing("AttentionBackward " + name, 2.5 * flops, [&](Operands& o) {
    if (q.empty()) forward(o);
    ops.AttentionBackward(dy, q, k, v, y, saved, dq, dk, dv);
  });
}

void TimeWorkloads(const std::string& filter) {
  Timer timer(filter);
  bool calibrated = false;
  for (auto& [name, s] : Workloads()) {
    s.fp8 = BestCudaKernels() == CudaKernels::kSm90;
    const Tensor scratch = timer.Allocate(CudaOpsMemory(s, false).scratch);
    std::unique_ptr<Ops> ops = MakeCudaOps(s, false, scratch, nullptr);
    if (!std::exchange(calibrated, true)) timer.Calibrate(*ops);
    std::printf("%s\n", name);
    ops->SetPack(MakePack(TypicalLengths(), s.vocab));
    for (const auto time : {TimeLayer, TimeEnds}) {
      timer.Randomise(*ops);
      time(timer, *ops, s);
    }
    timer.Randomise(*ops);
    TimeOptimiser(timer, *ops, s);
    TimeGemm(timer, *ops, "gate_up", kTokens, s.hidden, 2 * s.intermediate);
    TimeGemm(timer, *ops, "down", kTokens, s.intermediate, s.hidden);
    TimeGemm(timer, *ops, "head", kHeadRows, s.hidden, s.vocab);
    TimeFused(timer, *ops, s);
    if (s.fp8) TimeFp8(timer, *ops, s);
    for (const std::string prefix : {"", "sm_80 "}) {
      if (!prefix.empty()) ops = MakeCudaOps(s, false, scratch, nullptr, CudaKernels::kSm80);
      TimeAttention(timer, *ops, s, prefix + "typical", TypicalLengths());
      TimeAttention(timer, *ops, s, prefix + "1 x 8192", {kTokens});
      TimeAttention(timer, *ops, s, prefix + "512 x 16", std::vector<int>(512, 16));
    }
  }
}

}  // namespace
}  // namespace temper::engine::bench

int main(int argc, char** argv) {
  try {
    temper::engine::bench::TimeWorkloads(argc > 1 ? argv[1] : "");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

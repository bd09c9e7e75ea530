#include <string>
#include <utility>
#include <vector>

#include "bench/kernels/workloads.h"

namespace temper::engine::bench {
namespace {

constexpr DType kE4M3 = DType::kE4M3;
constexpr DType kE5M2 = DType::kE5M2;

Tensor Bytes(Operands& o, DType type, int64_t cols) { return o.TakeApart(type, kTokens, cols); }
Tensor Turned(Operands& o, DType type, int64_t cols) { return o.TakeApart(type, cols, kTokens); }

Tensor Floats(Timer& timer, int64_t size, float value) {
  const std::vector<float> values(size, value);
  const Tensor bytes = timer.Allocate(size * sizeof(float));
  cuda_ops::Check(cudaMemcpy(bytes.data, values.data(), bytes.bytes(), cudaMemcpyHostToDevice));
  return Tensor::Vector(bytes.data, kF32, size);
}

// As in training, each scale lasts, and so is nearly always a right guess. For that, no operand may
// hold another's result, and no result's largest value may lie where two scales meet.
Tensor Scale(Timer& timer) { return Floats(timer, 1, 1); }

void TimeProducers(Timer& timer, Ops& ops, const OpsShape& s) {
  const int64_t h = s.hidden;
  const int64_t n = s.intermediate;
  const int64_t q = s.query_width();
  const int64_t v = s.value_width();
  const Tensor scale = Scale(timer);
  const Tensor second = Scale(timer);
  const Tensor third = Scale(timer);
  const Tensor weight = Floats(timer, h, 1 - s.norm_offset);
  const Tensor gated_weight = Floats(timer, s.value_dim, 1);
  const Tensor d_weight = Floats(timer, h, 0);
  timer.Randomise(ops);
  const auto time = [&](const std::string& name, const Run& run) {
    timer.Moving("FP8 " + name, run);
  };
  const auto result = [&](Operands& o, int64_t cols) {
    return Operand({}, Bytes(o, kE4M3, cols), {}, scale);
  };
  time("Quantise", [&](Operands& o) {
    ops.Quantise({Rows(o, n), Bytes(o, kE5M2, n), Turned(o, kE5M2, n), scale});
  });
  time("RmsNorm", [&](Operands& o) { ops.RmsNorm(Rows(o, h), weight, result(o, h)); });
  time("RmsNormBackward", [&](Operands& o) {
    ops.RmsNormBackward(Rows(o, h), Rows(o, h), weight, Rows(o, h),
                        {o.TakeApart(kBf16, kTokens, h), Bytes(o, kE5M2, h), {}, scale}, d_weight);
  });
  time("SwiGlu", [&](Operands& o) {
    ops.SwiGlu({Rows(o, 2 * n), Bytes(o, kE4M3, 2 * n), {}, second}, result(o, n));
  });
  const Operand kept = {{}, timer.Allocate(kTokens * 2 * n).Reshaped(kTokens, 2 * n), {}, second};
  time("SwiGluBackward", [&, gate_up = kept, made = false](Operands& o) mutable {
    gate_up.fp8.dtype = kE4M3;
    gate_up.plain = Rows(o, 2 * n, 0.5);  // Counts for the FP8 form's bytes.
    if (!std::exchange(made, true)) ops.Quantise(gate_up);
    ops.SwiGluBackward({Rows(o, n), {}, Turned(o, kE4M3, n), scale}, gate_up,
                       {{}, Bytes(o, kE5M2, 2 * n), Turned(o, kE5M2, 2 * n), third});
  });
  if (!s.attention_gate) return;
  time("AttentionGate",
       [&](Operands& o) { ops.AttentionGate(Rows(o, q), Rows(o, 2 * q, 0.5), result(o, q)); });
  time("GatedRmsNorm",
       [&](Operands& o) { ops.GatedRmsNorm(Rows(o, v), Rows(o, v), gated_weight, result(o, v)); });
}

// With the transposes that the GEMMs make for themselves in training.
void TimeGemms(Timer& timer, Ops& ops, const OpsShape& s) {
  const int64_t in = s.hidden;
  const int64_t out = 2 * s.intermediate;
  timer.Randomise(ops);
  Operands o = timer.operands();
  const Operand x = {Rows(o, in), Bytes(o, kE4M3, in), {}, Scale(timer)};
  const Operand dy = {Rows(o, out), Bytes(o, kE5M2, out), Turned(o, kE5M2, out), Scale(timer)};
  const Operand weight = {o.Take(kBf16, out, in), o.Take(kE4M3, out, in), {}, Scale(timer)};
  for (const Operand& operand : {x, dy, weight}) ops.Quantise(operand);
  const Tensor d_weight = o.Take(kF32, out, in);
  const double flops = 2.0 * kTokens * in * out;
  timer.Computing("FP8 Linear gate_up", flops,
                  [&](Operands&) { ops.Linear(x, weight, {}, {}, dy.plain); });
  timer.Computing("FP8 LinearBackwardInput gate_up", flops,
                  [&](Operands&) { ops.LinearBackwardInput(dy, weight, x.plain); });
  timer.Computing("FP8 LinearBackwardWeight gate_up", flops,
                  [&](Operands&) { ops.LinearBackwardWeight(dy, x, Write::kAdd, d_weight, {}); });

  constexpr int64_t kRank = 16;
  const int64_t n = s.intermediate;
  const Tensor b = o.Take(kBf16, n, kRank);
  const LoraTerm lora = {Rows(o, 2 * kRank), {{0, b}, {n, b}}};
  const Operand gate_up = {dy.plain, Bytes(o, kE4M3, out), {}, Scale(timer)};
  const Operand y = {{}, Bytes(o, kE4M3, n), {}, Scale(timer)};
  timer.Computing("FP8 LoraLinear gate_up", flops,
                  [&](Operands&) { ops.LoraLinear(x, weight, {}, lora, {}, dy.plain); });
  timer.Computing("FP8 LinearSwiGlu", flops,
                  [&](Operands&) { ops.LinearSwiGlu(x, weight, {}, gate_up, y); });

  const Operand d_out = {x.plain, Bytes(o, kE5M2, in), {}, Scale(timer)};
  for (const Operand& operand : {d_out, gate_up}) ops.Quantise(operand);
  const Operand down = {{}, weight.fp8.Rows(0, n).Reshaped(in, n), {}, weight.scale};
  const Operand again = {Rows(o, n), {}, Turned(o, kE4M3, n), Scale(timer)};
  timer.Computing("FP8 LinearSwiGluBackward", flops / 2, [&](Operands&) {
    ops.LinearSwiGluBackward(d_out, down, again, gate_up, {{}, dy.fp8, dy.transposed, dy.scale});
  });
}

}  // namespace

void TimeFp8(Timer& timer, Ops& ops, const OpsShape& shape) {
  TimeProducers(timer, ops, shape);
  TimeGemms(timer, ops, shape);
}

}  // namespace temper::engine::bench

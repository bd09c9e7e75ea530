#include "engine/model/linear.h"

namespace temper::engine {
namespace {

Tensor OutputColumns(Tensor y, const LinearSlots::Part& part) {
  return y.Cols(part.first_output, part.b.rows);
}

}  // namespace

Linear::Linear(Ops& ops, const LinearSlots& slots, const Operand& unit, const WholeUnits& whole,
               float scale, Tensor low_rank)
    : ops_(ops),
      slots_(slots),
      weight_(slots.weight.In(unit.plain), slots.weight.In(unit.fp8), {}, unit.scale),
      whole_(whole),
      scale_(scale),
      low_rank_(low_rank.Cols(0, slots.a.rows)) {}

Tensor Linear::RankColumns(Tensor all, size_t i) const {
  const int64_t rank = slots_.parts[i].b.cols;
  return all.Cols(static_cast<int64_t>(i) * rank, rank);
}

void Linear::Forward(const Operand& x, Tensor residual, Tensor y, bool again) const {
  const Tensor bias = slots_.bias.In(whole_.small);
  if (!again && !slots_.parts.empty()) {
    ops_.Linear(x, slots_.a.In(whole_.matrices), {}, {}, low_rank_);
    ops_.Scale(low_rank_, scale_);
  }
  int64_t adapted = 0;
  for (const LinearSlots::Part& part : slots_.parts) adapted += part.b.rows;
  // If the update covers y it goes first: the large product then reads it in its epilogue, which
  // saves a pass over y.
  const bool update_first = adapted == y.cols;
  if (!update_first) ops_.Linear(x, weight_, bias, residual, y);
  const Tensor addend = update_first ? residual : y;
  for (size_t i = 0; i < slots_.parts.size(); ++i) {
    const LinearSlots::Part& part = slots_.parts[i];
    ops_.Linear(RankColumns(low_rank_, i), part.b.In(whole_.matrices), {},
                addend.empty() ? Tensor() : OutputColumns(addend, part), OutputColumns(y, part));
  }
  if (update_first) ops_.Linear(x, weight_, bias, y, y);
}

void Linear::ForwardSwiGlu(const Operand& x, const Operand& gate_up, const Operand& y) const {
  if (slots_.parts.empty()) {
    return ops_.LinearSwiGlu(x, weight_, slots_.bias.In(whole_.small), gate_up, y);
  }
  Forward(x, {}, gate_up.plain);
  ops_.SwiGlu(gate_up, y);
}

Linear::Backward::Backward(const Linear& linear, const Operand& dy, Tensor scratch)
    : linear_(linear),
      dy_(dy),
      d_low_rank_(scratch.Rows(0, dy.rows()).Cols(0, linear.slots_.a.rows)) {
  const std::vector<LinearSlots::Part>& parts = linear.slots_.parts;
  for (size_t i = 0; i < parts.size(); ++i) {
    linear.ops_.LinearBackwardInput(OutputColumns(dy.plain, parts[i]),
                                    parts[i].b.In(linear.whole_.matrices),
                                    linear.RankColumns(d_low_rank_, i));
  }
  if (!parts.empty()) linear.ops_.Scale(d_low_rank_, linear.scale_);
}

void Linear::Backward::ToInput(Tensor dx) const {
  const LinearSlots& slots = linear_.slots_;
  Ops& ops = linear_.ops_;
  const Operand& weight = linear_.weight_;
  if (slots.parts.empty()) return ops.LinearBackwardInput(dy_, weight, dx);
  ops.LinearBackwardInput(d_low_rank_, slots.a.In(linear_.whole_.matrices), dx);
  ops.AddLinearBackwardInput(dy_, weight, dx);
}

void Linear::Backward::ToSwiGluInput(const Operand& x, const Operand& gate_up,
                                     const Operand& d_gate_up) const {
  if (linear_.slots_.parts.empty()) {
    return linear_.ops_.LinearSwiGluBackward(dy_, linear_.weight_, x, gate_up, d_gate_up);
  }
  ToInput(x.plain);
  linear_.ops_.SwiGluBackward(x, gate_up, d_gate_up);
}

void Linear::Backward::ToWeights(const Operand& x, Write write, Tensor d_unit,
                                 const WholeUnits& d_whole) const {
  const LinearSlots& slots = linear_.slots_;
  Ops& ops = linear_.ops_;
  if (!d_unit.empty()) {
    ops.LinearBackwardWeight(dy_, x, write, slots.weight.In(d_unit), slots.bias.In(d_whole.small));
  }
  if (slots.parts.empty()) return;
  ops.LinearBackwardWeight(d_low_rank_, x, Write::kAdd, slots.a.In(d_whole.matrices), {});
  for (size_t i = 0; i < slots.parts.size(); ++i) {
    ops.LinearBackwardWeight(OutputColumns(dy_.plain, slots.parts[i]),
                             linear_.RankColumns(linear_.low_rank_, i), Write::kAdd,
                             slots.parts[i].b.In(d_whole.matrices), {});
  }
}

}  // namespace temper::engine

#include "engine/model/linear.h"

#include "kernels/seeded_normal.h"

namespace temper::engine {
namespace {

Operand WeightOf(const PassContext& pass, const LinearSlots& slots) {
  if (slots.narrow) return slots.weight.In(pass.weights.narrow);
  return {slots.weight.In(pass.unit.plain), slots.weight.In(pass.unit.fp8),
          slots.weight.Transposed().In(pass.unit.transposed), pass.unit.scale};
}

}  // namespace

PassContext PassContext::Tile(int64_t first, int64_t count) const {
  PassContext tile = *this;
  tile.tokens = count;
  tile.dropout.first_row += first;
  if (first > 0) tile.write = Write::kAdd;
  return tile;
}

Linear::Linear(const PassContext& pass, const LinearSlots& slots, const LoraBuffers& lora,
               int64_t first)
    : pass_(pass),
      slots_(slots),
      weight_(WeightOf(pass, slots)),
      lora_{lora.low_rank.Rows(first, pass.tokens), lora.d_low_rank.Rows(0, pass.tokens),
            lora.dropped.Rows(0, pass.tokens)},
      mask_(pass.dropout) {
  mask_.seed = kernels::SeededBits(mask_.seed, slots.a.offset);
}

Operand Linear::Dropped(const Operand& x) const {
  if (!drops()) return x;
  pass_.ops.Dropout(x.plain, mask_, Write::kOverwrite, lora_.dropped);
  return lora_.dropped;
}

LoraTerm Linear::Term(const Operand& x, bool again) const {
  if (!slots_.adapted()) return {};
  if (!again) {
    pass_.ops.Linear(Dropped(x), slots_.a.In(pass_.weights.narrow), {}, {}, lora_.low_rank);
    pass_.ops.Scale(lora_.low_rank, pass_.lora_scale);
  }
  LoraTerm term{.low = lora_.low_rank};
  for (const LinearSlots::Part& part : slots_.parts) {
    term.parts.push_back(
        {part.first_output, part.b.In(pass_.weights.narrow), part.b.In(pass_.gradients.narrow)});
  }
  return term;
}

void Linear::Forward(const Operand& x, Tensor residual, Tensor y, bool again) const {
  pass_.ops.LoraLinear(x, weight_, slots_.bias.In(pass_.weights.small), Term(x, again), residual,
                       y);
}

void Linear::ForwardSwiGlu(const Operand& x, const Operand& gate_up, const Operand& y) const {
  pass_.ops.LoraLinearSwiGlu(x, weight_, slots_.bias.In(pass_.weights.small), Term(x, false),
                             gate_up, y);
}

void Linear::Back(const Operand& dy, const Operand& x, Tensor dx) const {
  const Backward back(*this, dy);
  back.ToWeights(x);
  back.ToInput(dx);
}

void Linear::BackAdding(const Operand& dy, const Operand& x, Tensor dx) const {
  slots_.adapted() ? BackThroughTerm(dy, x, dx) : Backward(*this, dy).ToWeights(x);
  pass_.ops.AddLinearBackwardInput(dy, weight_, dx);
}

void Linear::ForwardTerm(const Operand& x, Tensor y) const {
  const LoraTerm term = Term(x, false);
  pass_.ops.Linear(term.low, term.parts.front().b, {}, {}, y);
}

void Linear::BackThroughTerm(const Operand& dy, const Operand& x, Tensor dx) const {
  Backward(*this, dy).ToWeights(x);
  const Tensor a = slots_.a.In(pass_.weights.narrow);
  if (!drops()) return pass_.ops.AddLinearBackwardInput(lora_.d_low_rank, a, dx);
  pass_.ops.LinearBackwardInput(lora_.d_low_rank, a, lora_.dropped);
  pass_.ops.Dropout(lora_.dropped, mask_, Write::kAdd, dx);
}

Linear::Backward::Backward(const Linear& linear, const Operand& dy) : linear_(linear), dy_(dy) {
  if (!linear.slots_.adapted()) return;
  linear.pass_.ops.LoraBackward(dy.plain, linear.Term({}, /*again=*/true), linear.pass_.lora_scale,
                                linear.lora_.d_low_rank);
}

void Linear::Backward::ToInput(Tensor dx) const {
  const LinearSlots& slots = linear_.slots_;
  Ops& ops = linear_.pass_.ops;
  if (!slots.adapted()) return ops.LinearBackwardInput(dy_, linear_.weight_, dx);
  const Tensor a = slots.a.In(linear_.pass_.weights.narrow);
  if (!linear_.drops()) {
    return ops.LoraLinearBackwardInput(dy_, linear_.weight_, linear_.lora_.d_low_rank, a, dx);
  }
  ops.LinearBackwardInput(linear_.lora_.d_low_rank, a, dx);
  ops.Dropout(dx, linear_.mask_, Write::kOverwrite, dx);
  ops.AddLinearBackwardInput(dy_, linear_.weight_, dx);
}

void Linear::Backward::ToSwiGluInput(const Operand& x, const Operand& gate_up,
                                     const Operand& d_gate_up) const {
  const LinearSlots& slots = linear_.slots_;
  Ops& ops = linear_.pass_.ops;
  if (!slots.adapted()) {
    return ops.LinearSwiGluBackward(dy_, linear_.weight_, x, gate_up, d_gate_up);
  }
  if (!linear_.drops()) {
    return ops.LoraLinearSwiGluBackward(dy_, linear_.weight_, linear_.lora_.d_low_rank,
                                        slots.a.In(linear_.pass_.weights.narrow), x, gate_up,
                                        d_gate_up);
  }
  ToInput(x.plain);
  ops.SwiGluBackward(x, gate_up, d_gate_up);
}

void Linear::Backward::ToWeights(const Operand& x) const {
  const LinearSlots& slots = linear_.slots_;
  const PassContext& pass = linear_.pass_;
  if (slots.trained) {
    pass.ops.LinearBackwardWeight(
        dy_, x, slots.narrow ? Write::kAdd : pass.write,
        slots.weight.In(slots.narrow ? pass.gradients.narrow : pass.d_unit),
        slots.bias.In(pass.gradients.small));
  }
  if (!slots.adapted()) return;
  pass.ops.LinearBackwardWeight(linear_.lora_.d_low_rank, linear_.Dropped(x), Write::kAdd,
                                slots.a.In(pass.gradients.narrow), {});
}

}  // namespace temper::engine

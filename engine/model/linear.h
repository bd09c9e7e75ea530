// y = x W^T + bias + scale (x A^T) B^T, where the last term is LoRA's.
#ifndef TEMPER_ENGINE_MODEL_LINEAR_H_
#define TEMPER_ENGINE_MODEL_LINEAR_H_

#include "engine/model/parameters.h"
#include "engine/ops/ops.h"

namespace temper::engine {

// The units that every rank holds whole, or their gradients.
struct WholeUnits {
  Tensor small;
  Tensor matrices;
};

class Linear {
 public:
  // `low_rank` has a row a token, and holds scale x A^T from the forward to the backward pass.
  Linear(Ops& ops, const LinearSlots& slots, const Operand& unit, const WholeUnits& whole,
         float scale, Tensor low_rank);

  // `residual` is optional. With `again`, x is what it was in the call before.
  void Forward(const Operand& x, Tensor residual, Tensor y, bool again = false) const;
  // Forward into gate_up, and y = swiglu(gate_up).
  void ForwardSwiGlu(const Operand& x, const Operand& gate_up, const Operand& y) const;

  // The two halves of the backward pass, to be called in either order.
  class Backward {
   public:
    // `scratch` is as large as `low_rank`.
    Backward(const Linear& linear, const Operand& dy, Tensor scratch);

    void ToInput(Tensor dx) const;
    // ToInput into `x`, and on through x = swiglu(gate_up) as Ops::SwiGluBackward does.
    void ToSwiGluInput(const Operand& x, const Operand& gate_up, const Operand& d_gate_up) const;
    // `write` is for `d_unit`, which is empty if the weight is frozen. `d_whole` is added to.
    void ToWeights(const Operand& x, Write write, Tensor d_unit, const WholeUnits& d_whole) const;

   private:
    const Linear& linear_;
    const Operand dy_;
    const Tensor d_low_rank_;
  };

 private:
  // Part i's columns of `low_rank` or of its gradient.
  Tensor RankColumns(Tensor all, size_t i) const;

  Ops& ops_;
  const LinearSlots& slots_;
  const Operand weight_;
  const WholeUnits whole_;
  const float scale_;
  const Tensor low_rank_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_LINEAR_H_

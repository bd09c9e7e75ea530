// y = x W^T + bias + scale (dropout(x) A^T) B^T, where the last term is LoRA's.
#ifndef TEMPER_ENGINE_MODEL_LINEAR_H_
#define TEMPER_ENGINE_MODEL_LINEAR_H_

#include <cstdint>

#include "engine/model/buffers.h"
#include "engine/model/parameters.h"
#include "engine/ops/ops.h"

namespace temper::engine {

// What a training step's rows have in common.
struct StepContext {
  int64_t tokens = 0;  // Over all ranks, without padding.
  Tensor tallies;      // fp64 sums that forward passes add to. Optional.
};

// What a piece of the model computes with, for one row of tokens.
struct PassContext {
  Ops& ops;
  int64_t tokens;
  Operand unit;   // The weights of the piece's own FSDP unit.
  Tensor d_unit;  // Empty if they are frozen.
  Write write;    // For `d_unit`. The replicated units' gradients are added to.
  ReplicatedUnits weights;
  ReplicatedUnits gradients;
  float lora_scale;
  DropoutMask dropout;  // For the row's first token, with a rate of 0 if there is none.
  StepContext step;

  // For some of the tokens, after those before them.
  PassContext Tile(int64_t first, int64_t count) const;
};

class Linear {
 public:
  // `first` is the row of `lora.low_rank` at which the pass's tokens begin.
  Linear(const PassContext& pass, const LinearSlots& slots, const LoraBuffers& lora,
         int64_t first = 0);

  // `residual` is optional. With `again`, x is what it was in the call before.
  void Forward(const Operand& x, Tensor residual, Tensor y, bool again = false) const;
  // Forward into gate_up, and y = swiglu(gate_up).
  void ForwardSwiGlu(const Operand& x, const Operand& gate_up, const Operand& y) const;
  // Both halves of Backward.
  void Back(const Operand& dy, const Operand& x, Tensor dx) const;
  // The same, but adds to dx.
  void BackAdding(const Operand& dy, const Operand& x, Tensor dx) const;
  // For a single projection whose own weight is applied elsewhere: y = LoRA's term alone, and its
  // backward pass, which adds to dx.
  void ForwardTerm(const Operand& x, Tensor y) const;
  void BackThroughTerm(const Operand& dy, const Operand& x, Tensor dx) const;

  // The two halves of the backward pass, to be called in either order. Making one takes dy through
  // LoRA's B, and adds to B's gradient.
  class Backward {
   public:
    Backward(const Linear& linear, const Operand& dy);

    void ToInput(Tensor dx) const;
    // ToInput into `x`, and on through x = swiglu(gate_up) as Ops::SwiGluBackward does.
    void ToSwiGluInput(const Operand& x, const Operand& gate_up, const Operand& d_gate_up) const;
    void ToWeights(const Operand& x) const;

   private:
    const Linear& linear_;
    const Operand dy_;
  };

 private:
  bool drops() const { return mask_.rate > 0; }
  // What A multiplies.
  Operand Dropped(const Operand& x) const;
  // Computes `low_rank`, unless it is there already.
  LoraTerm Term(const Operand& x, bool again) const;

  const PassContext pass_;
  const LinearSlots& slots_;
  const Operand weight_;
  const LoraBuffers lora_;
  DropoutMask mask_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_LINEAR_H_

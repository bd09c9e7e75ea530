#ifndef TEMPER_ENGINE_MODEL_DECODER_H_
#define TEMPER_ENGINE_MODEL_DECODER_H_

#include <cstdint>

#include "engine/model/activations.h"
#include "engine/model/config.h"
#include "engine/model/linear.h"
#include "engine/model/parameters.h"
#include "engine/ops/ops.h"

namespace temper::engine {

// The model's forward and backward passes, a piece at a time. Each piece is handed the flat unit
// that holds its weights, and one for their gradients, which is empty if they are frozen. For a
// pack, call Embed, Forward on each layer, Head, Recompute and Backward on each layer in reverse,
// and EmbedBackward.
class Decoder {
 public:
  // `gradients` are added to. The references must outlive this.
  Decoder(const ModelConfig& config, const ParameterLayout& layout,
          const ActivationSettings& settings, const Activations& activations, Ops& ops,
          const WholeUnits& weights, const WholeUnits& gradients);

  void Embed(const Pack& pack, Tensor unit);
  void Forward(int layer, const Operand& unit);
  // Returns each target's loss, then zeros. With `backward`, also starts the backward pass of
  // `scale` times their sum.
  Tensor Head(Tensor unit, float scale, bool backward, Write write, Tensor d_unit);
  void Recompute(int layer, const Operand& unit);
  void Backward(int layer, const Operand& unit, Write write, Tensor d_unit);
  // Adds to `d_unit`.
  void EmbedBackward(Tensor d_unit);

 private:
  struct Layer;

  Linear Bind(const LinearSlots& slots, const Operand& unit, Tensor low_rank) const;
  Layer Bind(int layer, const Operand& unit) const;
  void RunMixer(const Layer& layer, Stages stages, bool again);

  const ModelConfig& config_;
  const ParameterLayout& layout_;
  const ActivationSettings& settings_;
  const Activations& activations_;
  Ops& ops_;
  const WholeUnits weights_;
  const WholeUnits gradients_;
  int64_t tokens_ = 0;
  int64_t targets_ = 0;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_DECODER_H_

#ifndef TEMPER_ENGINE_MODEL_DECODER_H_
#define TEMPER_ENGINE_MODEL_DECODER_H_

#include <cstdint>

#include "engine/model/activations.h"
#include "engine/model/config.h"
#include "engine/model/parameters.h"
#include "engine/ops/ops.h"

namespace temper {

// The model's forward and backward passes, a piece at a time. Each piece is handed the flat unit
// that holds its weights, and one for their gradients. For a pack, call Embed, Forward on each
// layer, Head, Backward on each layer in reverse, and EmbedBackward.
class Decoder {
 public:
  // Gradients of the small parameters are added to `d_small`. The references must outlive this.
  Decoder(const ModelConfig& config, const ParameterLayout& layout,
          const ActivationSettings& settings, const Activations& activations, Ops& ops,
          Tensor small, Tensor d_small);

  void Embed(const Pack& pack, Tensor unit);
  void Forward(int layer, Tensor unit);
  // Returns each target's loss, then zeros. Unless `d_unit` is empty, also starts the backward
  // pass of `scale` times their sum.
  Tensor Head(Tensor unit, float scale, Write write, Tensor d_unit);
  void Backward(int layer, Tensor unit, Write write, Tensor d_unit);
  // Adds to `d_unit`.
  void EmbedBackward(Tensor d_unit);

 private:
  void RunStages(int layer, const LayerTensors& w, const LayerActivations& x, Stages stages);

  const ModelConfig& config_;
  const ParameterLayout& layout_;
  const ActivationSettings& settings_;
  const Activations& activations_;
  Ops& ops_;
  const Tensor small_;
  const Tensor d_small_;
  int64_t tokens_ = 0;
  int64_t targets_ = 0;
};

}  // namespace temper

#endif  // TEMPER_ENGINE_MODEL_DECODER_H_

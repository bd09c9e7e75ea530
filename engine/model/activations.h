// The buffers that a micro-batch passes through.
#ifndef TEMPER_ENGINE_MODEL_ACTIVATIONS_H_
#define TEMPER_ENGINE_MODEL_ACTIVATIONS_H_

#include <array>
#include <bitset>
#include <cstdint>
#include <string_view>
#include <vector>

#include "engine/core/arena.h"
#include "engine/model/config.h"

namespace temper {

// What a layer computes on the way from its input to its output, in order. The backward pass
// needs each of them, kept or computed again.
enum Stage : uint8_t {
  kMixerNorm,
  kProjected,
  kPrepared,  // After the convolution, or queries and keys after rotary.
  kMixed,     // After attention or the delta rule.
  kGated,
  kMiddle,  // The residual stream between the mixer and the MLP.
  kMlpNorm,
  kGateUp,
  kStageCount
};
using Stages = std::bitset<kStageCount>;

inline constexpr std::array<std::string_view, kStageCount> kStageNames = {
    "mixer_norm",        "mixer_projection", "convolution_or_rotary", "mixer", "mixer_gate",
    "output_projection", "mlp_norm",         "mlp_projection"};

// What decides the buffers' sizes besides the model.
struct ActivationSettings {
  DType dtype = DType::kF32;
  int64_t row_multiple = 1;  // Of the rows that go into the head.
  int64_t logit_rows = 1;    // How many of them go at a time.
  OpsMemory ops;
  std::vector<Stages> recomputed;  // For each layer.
};

// Every matrix has a row a token.
struct LayerActivations {
  Tensor input, output;
  std::array<Tensor, kStageCount> stages;
  Tensor mixer_saved;  // Bytes that go with kMixed.
  // These do not outlive the layer's forward or backward pass.
  Tensor activated, d_normed, d_mixed, d_prepared, d_projected;

  // The same buffers for a shorter row.
  LayerActivations FirstRows(int64_t rows) const;
};

struct Activations {
  // What lasts from the forward to the backward pass goes into `kept`, the rest into `workspace`.
  Activations(const ModelConfig& config, const ActivationSettings& settings, Arena& kept,
              Arena& workspace);

  std::vector<LayerActivations> layers;
  Tensor d_hidden;  // The gradient of the residual stream, updated in place layer by layer.
  Tensor losses;    // One for each target.
  // The head's, which share memory with the layers' workspace.
  Tensor normed, picked, logits;
};

}  // namespace temper

#endif  // TEMPER_ENGINE_MODEL_ACTIVATIONS_H_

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
#include "engine/model/parameters.h"

namespace temper::engine {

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
  // The stages.
  Operand mixer_norm;
  Tensor projected, prepared, mixed;
  Tensor mixer_saved;  // Bytes that go with `mixed`.
  Operand gated;
  Tensor middle;
  Operand mlp_norm;
  Operand gate_up;  // If it has an FP8 form, only that lasts.
  // What LoRA's A makes of each product's input. They are narrow, and always kept.
  std::array<Tensor, kProjectionCount> low_ranks;
  // These do not outlive the layer's forward or backward pass.
  Operand activated, d_activated, d_gate_up;
  Tensor d_normed, d_mixed, d_prepared, d_projected;
  Operand d_fused;  // d_projected without the columns of gates that are projected apart.
  Operand d_output, d_middle, d_input;  // All in one buffer.

  // The same buffers for a shorter row.
  LayerActivations FirstRows(int64_t rows) const;
};

struct Activations {
  // What lasts from the forward to the backward pass goes into `kept`, the rest into `workspace`.
  Activations(const ModelConfig& config, const ActivationSettings& settings, Arena& kept,
              Arena& workspace);

  std::vector<LayerActivations> layers;
  Tensor losses;  // One for each target.
  Tensor d_low_rank;
  // The head's, which share memory with the layers' workspace.
  Tensor normed, picked, logits, head_low_rank;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_ACTIVATIONS_H_

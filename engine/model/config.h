#ifndef TEMPER_ENGINE_MODEL_CONFIG_H_
#define TEMPER_ENGINE_MODEL_CONFIG_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "engine/ops/ops.h"

namespace temper {

enum class Mixer : uint8_t { kAttention, kDelta };

// One decoder for every family.
struct ModelConfig {
  OpsShape shape;  // All but max_tokens, which is the job's.
  std::vector<Mixer> layers;
  bool tied = false;
  bool qk_norm = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  float initializer_range = 0;
  // What the source's tensor names start with, the head's excepted.
  std::string prefix = "model.";
  std::string dtype;  // As config.json spells it, such as "bfloat16".

  int layer_count() const { return static_cast<int>(layers.size()); }

  // The width of a mixer's one input projection, of the part of it that is convolved or turned,
  // and of what goes into its output projection. The delta network projects to [qkv | z | b | a].
  int64_t ProjectedWidth(Mixer mixer) const {
    return mixer == Mixer::kDelta
               ? shape.conv_channels() + shape.value_width() + 2 * shape.value_heads
               : shape.gated_query_width() + 2 * shape.kv_width();
  }
  int64_t PreparedWidth(Mixer mixer) const {
    return mixer == Mixer::kDelta ? shape.conv_channels() : shape.query_width() + shape.kv_width();
  }
  int64_t MixedWidth(Mixer mixer) const {
    return mixer == Mixer::kDelta ? shape.value_width() : shape.query_width();
  }
  bool Gated(Mixer mixer) const { return mixer == Mixer::kDelta || shape.attention_gate; }
};

// Reads a Hugging Face config.json with transformers' defaults. Throws a JobError for whatever
// the engine would not compute as transformers does.
ModelConfig ParseModelConfig(std::string_view text);

// The forward and backward work on examples with these sums of lengths and of squared lengths.
// Recomputation and padding count for nothing.
double ModelFlops(const ModelConfig& config, int64_t tokens, int64_t squared_lengths);

}  // namespace temper

#endif  // TEMPER_ENGINE_MODEL_CONFIG_H_

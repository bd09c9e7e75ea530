#ifndef TEMPER_ENGINE_MODEL_CONFIG_H_
#define TEMPER_ENGINE_MODEL_CONFIG_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engine/ops/ops.h"

namespace temper::engine {

enum class Mixer : uint8_t { kAttention, kDelta };

struct LoraConfig {
  int64_t rank = 0;
  double alpha = 0;
  std::set<std::string> modules;

  float scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }
};

// One decoder for every family.
struct ModelConfig {
  OpsShape shape;  // All but max_tokens and fp8, which are the job's.
  std::vector<Mixer> layers;
  bool tied = false;
  bool qk_norm = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  float initializer_range = 0;
  // What the source's tensor names start with, the head's excepted.
  std::string prefix = "model.";
  // The same for the modules of the class that config.json describes, which can differ.
  std::string module_prefix = "model.";
  std::string dtype;               // As config.json spells it, such as "bfloat16".
  std::optional<LoraConfig> lora;  // The job's. With it, all else is frozen.

  bool multimodal() const { return module_prefix != "model."; }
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
  // The last columns of that projection, if they have a product of their own: b and a, which are
  // too sensitive for FP8.
  int64_t ApartWidth(Mixer mixer) const {
    return shape.fp8 && mixer == Mixer::kDelta ? 2 * shape.value_heads : 0;
  }
  bool Gated(Mixer mixer) const { return mixer == Mixer::kDelta || shape.attention_gate; }
};

// Reads a Hugging Face config.json with transformers' defaults. Throws a JobError for whatever
// the engine would not compute as transformers does.
ModelConfig ParseModelConfig(std::string_view text);

// The forward and backward work on examples with these sums of lengths and of squared lengths,
// and the linear layers' part of it. Recomputation, padding and adapters count for nothing.
double ProductFlops(const ModelConfig& config, int64_t tokens);
double ModelFlops(const ModelConfig& config, int64_t tokens, int64_t squared_lengths);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_CONFIG_H_

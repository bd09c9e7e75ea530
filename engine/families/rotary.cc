// The rotary table: each pair's frequency, under the config's scaling.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/families/family.h"

namespace temper::engine {
namespace {

// Llama 3 slows the long wavelengths by `factor`, keeps the short ones, and blends in between.
void ScaleAsLlama3(ConfigKeys& rope, std::vector<float>& frequencies) {
  const auto factor = rope.Get<float>("factor");
  const auto low = rope.Get<float>("low_freq_factor");
  const auto high = rope.Get<float>("high_freq_factor");
  const auto positions = rope.Get<float>("original_max_position_embeddings");
  for (float& frequency : frequencies) {
    const float turns = positions * frequency / (2 * std::numbers::pi_v<float>);
    const float kept = std::clamp((turns - low) / (high - low), 0.0F, 1.0F);
    frequency = (1 - kept) * frequency / factor + kept * frequency;
  }
}

}  // namespace

void ReadRotary(ConfigKeys& keys, const Defaults& defaults, ModelConfig& config) {
  // Configs written before transformers 5 have rope_scaling, with rope_theta beside it.
  keys.Harmless({"rope_parameters"});
  ConfigKeys rope = keys.Object(keys.Has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const auto setting = [&](const char* key, float fallback) {
    return rope.Get<float>(key, keys.Get<float>(key, fallback));
  };
  // Text has the same position on each of multimodal rotary's axes.
  rope.Harmless({"mrope_section", "mrope_interleaved"});
  keys.RequireOneOf("rope_interleaved", {false});

  OpsShape& shape = config.shape;
  const float part = setting("partial_rotary_factor", defaults.partial_rotary_factor.value_or(1));
  const auto turned = static_cast<int64_t>(static_cast<float>(shape.head_dim) * part);
  if ((!defaults.partial_rotary_factor && part != 1) || turned < 2 || turned > shape.head_dim ||
      turned % 2 != 0) {
    RefuseConfig(
        std::format("partial_rotary_factor {} does not suit heads of {}", part, shape.head_dim));
  }
  const float theta = setting("rope_theta", 10000);
  for (int64_t i = 0; i < turned; i += 2) {
    shape.rotary_frequencies.push_back(
        1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(turned)));
  }

  const auto type = rope.Get<std::string>("rope_type", rope.Get<std::string>("type", "default"));
  if (type == "llama3") {
    ScaleAsLlama3(rope, shape.rotary_frequencies);
  } else if (type != "default") {
    RefuseConfig(std::format("rope_type \"{}\" is not supported; default and llama3 are", type));
  }
  rope.WarnOfTheRest(config.warnings);
}

}  // namespace temper::engine

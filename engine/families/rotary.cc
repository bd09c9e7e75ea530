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

float Factor(ConfigKeys& rope, std::optional<float> fallback = std::nullopt) {
  const auto factor = rope.Get<float>("factor", fallback);
  if (!(factor > 0)) RefuseConfig(std::format("the rotary scaling's factor cannot be {}", factor));
  return factor;
}

void Lengthen(ModelConfig& config, double positions) {
  config.max_positions =
      std::max(config.max_positions, static_cast<int64_t>(std::min(positions, 1e9)));
}

void ScaleLinearly(ConfigKeys& rope, ModelConfig& config) {
  const float factor = Factor(rope);
  for (float& frequency : config.shape.rotary_frequencies) frequency /= factor;
  Lengthen(config, static_cast<double>(config.max_positions) * factor);
}

// YaRN keeps the pairs that turn more than beta_fast times over the original length, slows those
// that turn less than beta_slow times, blends in between by the pair's index, and sharpens
// attention.
void ScaleAsYarn(ConfigKeys& rope, double theta, ModelConfig& config) {
  const auto longest = static_cast<double>(config.max_positions);
  const auto original = rope.Get<double>("original_max_position_embeddings", longest);
  const float factor = Factor(rope, longest / original);
  std::vector<float>& frequencies = config.shape.rotary_frequencies;
  const auto pairs = static_cast<double>(frequencies.size());
  const auto pair_that_turns = [&](const char* key, double fallback) {
    const auto given = rope.Get<double>(key, 0);
    const double turns = given != 0 ? given : fallback;
    return pairs * std::log(original / (2 * std::numbers::pi * turns)) / std::log(theta);
  };
  const auto whole = rope.Get<bool>("truncate", true);
  const double fast = pair_that_turns("beta_fast", 32);
  const double slow = pair_that_turns("beta_slow", 1);
  const double first = std::max(whole ? std::floor(fast) : fast, 0.0);
  const double last = std::min(whole ? std::ceil(slow) : slow, 2 * pairs - 1);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double slowed = (static_cast<double>(i) - first) / (last == first ? 1e-3 : last - first);
    frequencies[i] = std::lerp(frequencies[i], frequencies[i] / factor,
                               std::clamp(static_cast<float>(slowed), 0.0F, 1.0F));
  }

  const auto sharpening = [&](float weight) {
    return 1 + 0.1F * weight * std::log(std::max(factor, 1.0F));
  };
  const auto above = rope.Get<float>("mscale", 0);
  const auto below = rope.Get<float>("mscale_all_dim", 0);
  config.shape.rotary_scale = rope.Get<float>(
      "attention_factor",
      above != 0 && below != 0 ? sharpening(above) / sharpening(below) : sharpening(1));
  rope.Harmless({"finetuned"});
  Lengthen(config, original * factor);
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
  } else if (type == "linear") {
    ScaleLinearly(rope, config);
  } else if (type == "yarn") {
    ScaleAsYarn(rope, theta, config);
  } else if (type != "default") {
    RefuseConfig(std::format(
        "rope_type \"{}\" is not supported; default, linear, yarn and llama3 are", type));
  }
  rope.WarnOfTheRest(config.warnings);
}

}  // namespace temper::engine

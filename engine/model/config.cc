#include "engine/model/config.h"

#include <cmath>
#include <format>
#include <nlohmann/json.hpp>
#include <numbers>
#include <optional>
#include <type_traits>

#include "engine/core/error.h"

namespace temper::engine {
namespace {

using nlohmann::json;

[[noreturn]] void Refuse(const std::string& reason) {
  throw JobError("model.source", "config.json: " + reason);
}

bool Has(const json& object, const char* key) {
  return object.contains(key) && !object[key].is_null();
}

template <typename T>
T Get(const json& object, const char* key, std::optional<T> fallback = std::nullopt) {
  if (!Has(object, key)) {
    if (!fallback) Refuse(std::format("{} is missing", key));
    return *fallback;
  }
  try {
    return object[key].get<T>();
  } catch (const json::type_error&) {
    Refuse(std::format("{} cannot be {}", key, object[key].dump()));
  }
}

int64_t Size(const json& object, const char* key, std::optional<int64_t> fallback = std::nullopt) {
  const auto size = Get<int64_t>(object, key, fallback);
  if (size < 1 || size > (1 << 24) || (Has(object, key) && !object[key].is_number_integer())) {
    Refuse(std::format("{} cannot be {}", key, object.value(key, json(size)).dump()));
  }
  return size;
}

// Llama 3 slows the long wavelengths by `factor`, keeps the short ones, and blends in between.
float Llama3Frequency(const json& rope, float frequency) {
  const auto factor = Get<float>(rope, "factor");
  const auto low = Get<float>(rope, "low_freq_factor");
  const auto high = Get<float>(rope, "high_freq_factor");
  const float turns = Get<float>(rope, "original_max_position_embeddings") * frequency /
                      (2 * std::numbers::pi_v<float>);
  const float kept = std::clamp((turns - low) / (high - low), 0.0F, 1.0F);
  return (1 - kept) * frequency / factor + kept * frequency;
}

std::vector<float> RotaryFrequencies(const json& text, int64_t head_dim, bool hybrid) {
  // Configs written before transformers 5 have rope_scaling, with rope_theta beside it.
  const json rope =
      Get<json>(text, "rope_scaling", Get<json>(text, "rope_parameters", json::object()));
  const auto setting = [&](const char* key, float fallback) {
    return Get<float>(rope, key, Get<float>(text, key, fallback));
  };
  const auto type = Get<std::string>(rope, "rope_type", Get<std::string>(rope, "type", "default"));
  if (type != "default" && type != "llama3") {
    Refuse(std::format("rope_type \"{}\" is not supported; \"default\" and \"llama3\" are", type));
  }
  const float part = setting("partial_rotary_factor", hybrid ? 0.25F : 1.0F);
  const auto turned = static_cast<int64_t>(static_cast<float>(head_dim) * part);
  if ((!hybrid && part != 1) || turned < 2 || turned > head_dim || turned % 2 != 0) {
    Refuse(std::format("partial_rotary_factor {} does not suit heads of {}", part, head_dim));
  }
  const float theta = setting("rope_theta", 10000);
  std::vector<float> frequencies;
  for (int64_t i = 0; i < turned; i += 2) {
    const float frequency = 1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(turned));
    frequencies.push_back(type == "llama3" ? Llama3Frequency(rope, frequency) : frequency);
  }
  return frequencies;
}

std::vector<Mixer> Layers(const json& text, bool hybrid) {
  const int64_t count = Size(text, "num_hidden_layers");
  std::vector<Mixer> layers;
  if (!Has(text, "layer_types")) {
    if (Get<bool>(text, "use_sliding_window", false) &&
        Get<int64_t>(text, "max_window_layers", 28) < count) {
      Refuse("use_sliding_window is on, and sliding-window attention is not supported");
    }
    const int64_t interval = hybrid ? Size(text, "full_attention_interval", 4) : 1;
    for (int64_t i = 1; i <= count; ++i) {
      layers.push_back(i % interval == 0 ? Mixer::kAttention : Mixer::kDelta);
    }
    return layers;
  }
  for (const auto& type : Get<std::vector<std::string>>(text, "layer_types")) {
    if (type != "full_attention" && !(hybrid && type == "linear_attention")) {
      Refuse(std::format("layers of type \"{}\" are not supported in this architecture", type));
    }
    layers.push_back(type == "full_attention" ? Mixer::kAttention : Mixer::kDelta);
  }
  if (std::ssize(layers) != count) {
    Refuse(std::format("layer_types has {} entries for {} layers", layers.size(), count));
  }
  return layers;
}

void ReadDeltaShape(const json& text, OpsShape& shape) {
  shape.key_heads = Size(text, "linear_num_key_heads", 16);
  shape.value_heads = Size(text, "linear_num_value_heads", 32);
  shape.key_dim = Size(text, "linear_key_head_dim", 128);
  shape.value_dim = Size(text, "linear_value_head_dim", 128);
  shape.conv_width = Size(text, "linear_conv_kernel_dim", 4);
  if (shape.value_heads % shape.key_heads != 0) {
    Refuse("linear_num_value_heads is not a multiple of linear_num_key_heads");
  }
}

void RefuseUnsupportedSettings(const json& root, const json& text) {
  for (const json* object : {&root, &text}) {
    if (!Has(*object, "quantization_config")) continue;
    Refuse(std::format(
        "the checkpoint is quantised ({}); train the unquantised model",
        Get<std::string>((*object)["quantization_config"], "quant_method", "unknown method")));
  }
  for (const auto& name :
       Get<std::vector<std::string>>(root, "architectures", std::vector<std::string>())) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("ForConditionalGeneration")) {
      Refuse(std::format("architecture {} has no language-model head", name));
    }
  }
  const auto activation = Get<std::string>(text, "hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    Refuse(std::format("hidden_act \"{}\" is not supported; \"silu\" is", activation));
  }
  if (Get<double>(text, "attention_dropout", 0) != 0) {
    Refuse("attention_dropout is not supported; set it to 0");
  }
}

}  // namespace

ModelConfig ParseModelConfig(std::string_view source) {
  const json root = json::parse(source, nullptr, /*allow_exceptions=*/false);
  if (!root.is_object()) Refuse("the file is not a JSON object");
  const auto type = Get<std::string>(root, "model_type");
  const bool multimodal = type == "qwen3_5" && Has(root, "text_config");
  const bool hybrid = type == "qwen3_5" || type == "qwen3_5_text";
  if (!hybrid && type != "qwen3" && type != "qwen2" && type != "llama") {
    Refuse(std::format(
        "model_type \"{}\" is not supported; Temper trains qwen3_5, qwen3, qwen2 and llama", type));
  }
  const json& text = multimodal ? root["text_config"] : root;
  RefuseUnsupportedSettings(root, text);

  ModelConfig config;
  OpsShape& shape = config.shape;
  shape.vocab = Size(text, "vocab_size");
  shape.hidden = Size(text, "hidden_size");
  shape.intermediate = Size(text, "intermediate_size");
  shape.norm_epsilon = Get<float>(text, "rms_norm_eps", 1e-6F);
  shape.norm_offset = hybrid ? 1 : 0;
  if (Has(text, "pad_token_id")) {
    const auto id = Get<int64_t>(text, "pad_token_id");
    shape.padding_id = id < 0 ? id + shape.vocab : id;
  }
  shape.heads = Size(text, "num_attention_heads");
  shape.kv_heads = Size(text, "num_key_value_heads", hybrid ? 4 : shape.heads);
  if (shape.heads % shape.kv_heads != 0) {
    Refuse("num_attention_heads is not a multiple of num_key_value_heads");
  }
  const int64_t plain_head_dim = type == "qwen3" ? 128 : shape.hidden / shape.heads;
  shape.head_dim = Size(text, "head_dim", hybrid ? 256 : plain_head_dim);
  shape.attention_gate = hybrid;
  shape.rotary_frequencies = RotaryFrequencies(text, shape.head_dim, hybrid);
  if (hybrid) ReadDeltaShape(text, shape);

  config.layers = Layers(text, hybrid);
  config.tied =
      Get<bool>(root, "tie_word_embeddings", Get<bool>(text, "tie_word_embeddings", false));
  config.qk_norm = hybrid || type == "qwen3";
  config.output_bias = type != "qwen2" && Get<bool>(text, "attention_bias", false);
  config.qkv_bias = type == "qwen2" || config.output_bias;
  config.mlp_bias = type == "llama" && Get<bool>(text, "mlp_bias", false);
  config.initializer_range = Get<float>(text, "initializer_range", 0.02F);
  config.dtype = Get<std::string>(text, "dtype", Get<std::string>(text, "torch_dtype", "float32"));
  if (multimodal) config.prefix = config.module_prefix = "model.language_model.";
  return config;
}

double ProductFlops(const ModelConfig& config, int64_t tokens) {
  const OpsShape& shape = config.shape;
  int64_t widths = shape.vocab;
  for (const Mixer mixer : config.layers) {
    widths += config.ProjectedWidth(mixer) + config.MixedWidth(mixer) + 3 * shape.intermediate;
  }
  // A frozen weight takes part in two products, and a trained one in three.
  return (config.lora ? 4 : 6) * static_cast<double>(widths * shape.hidden) *
         static_cast<double>(tokens);
}

double ModelFlops(const ModelConfig& config, int64_t tokens, int64_t squared_lengths) {
  const OpsShape& shape = config.shape;
  int64_t per_token = 0;
  int64_t per_pair = 0;
  for (const Mixer mixer : config.layers) {
    if (mixer == Mixer::kDelta) {
      per_token += 18 * shape.value_width() * shape.key_dim;
    } else {
      per_pair += 6 * shape.query_width();
    }
  }
  return ProductFlops(config, tokens) +
         static_cast<double>(per_token) * static_cast<double>(tokens) +
         static_cast<double>(per_pair) * static_cast<double>(squared_lengths);
}

}  // namespace temper::engine

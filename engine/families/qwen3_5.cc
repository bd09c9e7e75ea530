// Qwen3.5, 3.6 and 3.8: gated delta networks with gated attention among them, with or without a
// vision tower around the language model.
#include "engine/families/family.h"

namespace temper::engine {
namespace {

void ReadDeltaShape(ConfigKeys& keys, OpsShape& shape) {
  shape.key_heads = keys.Size("linear_num_key_heads", 16);
  shape.value_heads = keys.Size("linear_num_value_heads", 32);
  shape.key_dim = keys.Size("linear_key_head_dim", 128);
  shape.value_dim = keys.Size("linear_value_head_dim", 128);
  shape.conv_width = keys.Size("linear_conv_kernel_dim", 4);
  if (shape.value_heads % shape.key_heads != 0) {
    RefuseConfig("linear_num_value_heads is not a multiple of linear_num_key_heads");
  }
}

ModelConfig ReadText(ConfigKeys& keys) {
  ModelConfig config =
      ReadDecoder(keys, {.kv_heads = 4, .head_dim = 256, .partial_rotary_factor = 0.25F});
  config.shape.norm_offset = 1;
  config.shape.attention_gate = true;
  ReadDeltaShape(keys, config.shape);
  keys.RequireOneOf("output_gate_type", {"swish", "silu"});
  keys.RequireOneOf("attn_output_gate", {true});
  // The layers for multi-token prediction pass through untrained.
  keys.Harmless({"mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype",
                 "mlp_only_layers"});

  const auto types = ReadLayerTypes(keys, config, {"full_attention", "linear_attention"});
  const int64_t interval = keys.Size("full_attention_interval", 4);
  const auto bias = keys.Get<bool>("attention_bias", false);
  for (int n = 0; n < config.layer_count(); ++n) {
    const bool attends = types.empty() ? (n + 1) % interval == 0 : types[n] == "full_attention";
    config.layers[n] =
        attends ? AttentionLayer({.qk_norm = true, .qkv_bias = bias, .output_bias = bias})
                : LayerSpec{DeltaNetworkSublayer(kMixerNorm, "linear_attn"), Mlp()};
  }
  return config;
}

}  // namespace

ModelConfig ReadQwen35(ConfigKeys& keys) {
  if (keys.Get<std::string>("model_type") != "qwen3_5" || !keys.Has("text_config")) {
    return ReadText(keys);
  }
  RefuseQuantised(keys);
  ConfigKeys text = keys.Object("text_config");
  ModelConfig config = ReadText(text);
  text.WarnOfTheRest(config.warnings);
  keys.Harmless({"vision_config", "transformers_version", "dtype", "torch_dtype", "use_cache",
                 "language_model_only"});
  config.tied = keys.Get<bool>("tie_word_embeddings", config.tied);
  config.prefix = config.module_prefix = kMultimodalPrefix;
  config.multimodal_class = "Qwen3_5ForConditionalGeneration";
  return config;
}

}  // namespace temper::engine

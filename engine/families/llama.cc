#include <algorithm>

#include "engine/families/family.h"

namespace temper::engine {

ModelConfig ReadLlama(ConfigKeys& keys) {
  ModelConfig config = ReadDecoder(keys, {.max_positions = 2048});
  keys.Harmless({"pretraining_tp", "is_llama_config"});
  ReadLayerTypes(keys, config, {"full_attention"});
  const auto bias = keys.Get<bool>("attention_bias", false);
  std::ranges::fill(config.layers, AttentionLayer({.qkv_bias = bias, .output_bias = bias},
                                                  keys.Get<bool>("mlp_bias", false)));
  return config;
}

}  // namespace temper::engine

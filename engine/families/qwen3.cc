#include <algorithm>

#include "engine/families/family.h"

namespace temper::engine {

ModelConfig ReadQwen3(ConfigKeys& keys) {
  ModelConfig config = ReadDecoder(keys, {.head_dim = 128});
  ReadLayerTypes(keys, config, {"full_attention"});
  const auto bias = keys.Get<bool>("attention_bias", false);
  std::ranges::fill(config.layers,
                    AttentionLayer({.qk_norm = true, .qkv_bias = bias, .output_bias = bias}));
  return config;
}

}  // namespace temper::engine

#include <algorithm>

#include "engine/families/family.h"

namespace temper::engine {

ModelConfig ReadQwen2(ConfigKeys& keys) {
  ModelConfig config = ReadDecoder(keys, {});
  keys.Harmless({"use_mrope"});
  ReadLayerTypes(keys, config, {"full_attention"});
  std::ranges::fill(config.layers, AttentionLayer({.qkv_bias = true}));
  return config;
}

}  // namespace temper::engine

// Llama's layers without biases. Attention has a sliding window, which changes nothing for an
// example that is no longer than it.
#include <algorithm>

#include "engine/families/family.h"

namespace temper::engine {

ModelConfig ReadMistral(ConfigKeys& keys) {
  constexpr char kWindow[] = "sliding_window";
  ModelConfig config = ReadDecoder(keys, {.kv_heads = 8, .max_positions = 131072});
  std::ranges::fill(config.layers, AttentionLayer({}));
  // Only a null turns the window off.
  if (keys.Has(kWindow) || !keys.Mentions(kWindow)) {
    config.longest_example = keys.Size(kWindow, 4096);
    config.longest_example_key = kWindow;
  }
  // With these, transformers loads another model, whose layers differ.
  if (keys.Has("layer_types")) RefuseConfig("layer_types is not supported for mistral");
  return config;
}

}  // namespace temper::engine

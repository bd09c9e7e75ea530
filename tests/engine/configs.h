#ifndef TEMPER_TESTS_ENGINE_CONFIGS_H_
#define TEMPER_TESTS_ENGINE_CONFIGS_H_

#include <string>

namespace temper::engine {

// Qwen3.5-27B's shape.
inline constexpr char kQwen27b[] = R"({
  "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 5120,
  "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24,
  "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 48})";

inline constexpr char kTinyHybrid[] = R"({
  "model_type": "qwen3_5_text", "vocab_size": 50, "hidden_size": 16, "intermediate_size": 24,
  "num_hidden_layers": 3, "full_attention_interval": 2, "num_attention_heads": 2,
  "num_key_value_heads": 1, "head_dim": 8, "linear_num_key_heads": 1,
  "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8})";

// Adds members to a JSON object; later ones win.
inline std::string With(std::string config, const std::string& members) {
  return config.insert(config.rfind('}'), ", " + members);
}

}  // namespace temper::engine

#endif  // TEMPER_TESTS_ENGINE_CONFIGS_H_

// Which linear layers get an adapter, and what PEFT calls them.
#ifndef TEMPER_ENGINE_MODEL_LORA_H_
#define TEMPER_ENGINE_MODEL_LORA_H_

#include <string>
#include <vector>

#include "engine/model/config.h"

namespace temper::engine {

inline constexpr char kHeadModule[] = "lm_head";
inline constexpr char kPeftPrefix[] = "base_model.model.";
inline constexpr char kLoraASuffix[] = ".lora_A.weight";
inline constexpr char kLoraBSuffix[] = ".lora_B.weight";

inline std::string LoraAName(const std::string& module) {
  return kPeftPrefix + module + kLoraASuffix;
}
inline std::string LoraBName(const std::string& module) {
  return kPeftPrefix + module + kLoraBSuffix;
}

// The module that holds the source's tensor NAME.weight once transformers has loaded it.
std::string ModuleOf(const ModelConfig& config, const std::string& name);

// Every linear layer, the head last.
std::vector<std::string> LinearModules(const ModelConfig& config);

// Matches the ends of module names, as PEFT does. No targets mean all but the head. Throws a
// JobError, with the valid choices, for a target that matches nothing or a setting out of range.
LoraConfig ResolveLora(const ModelConfig& config, int64_t rank, double alpha,
                       const std::vector<std::string>& targets);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_LORA_H_

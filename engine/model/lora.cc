#include "engine/model/lora.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "engine/core/error.h"
#include "engine/model/parameters.h"

namespace temper::engine {
namespace {

constexpr int64_t kMaxRank = 1024;

bool Matches(const std::string& module, const std::string& target) {
  if (target == "all-linear") return module != kHeadModule;
  return module == target || module.ends_with("." + target);
}

std::string Choices(const std::vector<std::string>& modules) {
  std::vector<std::string> leaves;
  std::string list;
  for (const std::string& module : modules) {
    const std::string leaf = module.substr(module.rfind('.') + 1);
    if (std::ranges::find(leaves, leaf) != leaves.end()) continue;
    list += (leaves.empty() ? "" : ", ") + leaf;
    leaves.push_back(leaf);
  }
  return std::format("{}, or a longer end of a name such as {}", list, modules.front());
}

}  // namespace

std::string ModuleOf(const ModelConfig& config, const std::string& name) {
  return name.starts_with(config.prefix) ? config.module_prefix + name.substr(config.prefix.size())
                                         : name;
}

std::vector<std::string> LinearModules(const ModelConfig& config) {
  const ParameterLayout layout(config);
  std::vector<std::string> modules;
  for (int n = 0; n < config.layer_count(); ++n) {
    for (const Parameter& weight : layout.units[n].parameters) {
      modules.push_back(ModuleOf(config, weight.name.substr(0, weight.name.rfind('.'))));
    }
  }
  modules.emplace_back(kHeadModule);
  return modules;
}

LoraConfig ResolveLora(const ModelConfig& config, int64_t rank, double alpha,
                       const std::vector<std::string>& targets) {
  if (rank < 1 || rank > kMaxRank) {
    throw JobError("lora.rank", std::format("lora.rank is {}; use 1 to {}", rank, kMaxRank));
  }
  if (!std::isfinite(alpha) || alpha <= 0) {
    throw JobError("lora.alpha", std::format("lora.alpha is {}; use a number above 0", alpha));
  }
  const std::vector<std::string> modules = LinearModules(config);
  LoraConfig lora{rank, alpha};
  for (const std::string& target :
       targets.empty() ? std::vector<std::string>{"all-linear"} : targets) {
    bool found = false;
    for (const std::string& module : modules) {
      if (!Matches(module, target)) continue;
      lora.modules.insert(module);
      found = true;
    }
    if (!found) {
      throw JobError("lora.targets",
                     std::format("lora.targets: \"{}\" matches no linear layer; use {}", target,
                                 Choices(modules)));
    }
  }
  return lora;
}

}  // namespace temper::engine

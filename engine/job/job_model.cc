#include "engine/job/job_model.h"

#include <format>
#include <utility>

#include "engine/core/checksum.h"
#include "engine/core/error.h"
#include "engine/model/lora.h"

namespace temper::engine {
namespace {

constexpr int64_t kDefaultRank = 16;
constexpr double kDefaultAlpha = 32;

LoraConfig Continued(const ModelConfig& config, const LoraSettings& given, const LoraConfig& has) {
  const auto require = [](bool same, const std::string& field, const std::string& value) {
    if (same) return;
    throw JobError(
        field, std::format("{0} differs from model.adapter's, which has {1}; leave {0} out", field,
                           value));
  };
  require(given.rank.value_or(has.rank) == has.rank, "lora.rank", std::format("{}", has.rank));
  require(given.alpha.value_or(has.alpha) == has.alpha, "lora.alpha", std::format("{}", has.alpha));
  require(given.targets.empty() ||
              ResolveLora(config, has.rank, has.alpha, given.targets).modules == has.modules,
          "lora.targets",
          std::format("{} modules, such as {}", has.modules.size(), *has.modules.begin()));
  return has;
}

ModelConfig ConfigOf(const ModelSettings& settings, const SourceModel& source,
                     const std::optional<SourceAdapter>& adapter, int64_t tokens) {
  ModelConfig config = source.config();
  config.shape.max_tokens = tokens;
  config.shape.fp8 = settings.fp8;
  if (!settings.lora) return config;
  if (settings.fp8) {
    throw JobError("training.precision",
                   "FP8 is for full fine-tuning; with LoRA, use training.precision: bf16");
  }
  const LoraSettings& given = *settings.lora;
  config.lora = adapter ? Continued(config, given, adapter->lora())
                        : ResolveLora(config, given.rank.value_or(kDefaultRank),
                                      given.alpha.value_or(kDefaultAlpha), given.targets);
  if (given.merge && source.random_init()) {
    throw JobError("lora.merge",
                   "lora.merge needs the source's weights, and model.random_init has none");
  }
  if (given.merge && config.tied && config.lora->modules.contains(kHeadModule)) {
    throw JobError("lora.merge",
                   "this model's head is its embedding too, so an adapter on lm_head cannot be "
                   "merged; leave lm_head out of lora.targets, or lora.merge off");
  }
  return config;
}

}  // namespace

JobModel::JobModel(ModelSettings given, int64_t tokens_per_micro_batch)
    : settings(std::move(given)),
      source(settings.dir, settings.random_init),
      adapter(settings.adapter_dir.empty()
                  ? std::nullopt
                  : std::make_optional<SourceAdapter>(settings.adapter_dir, source, settings.name)),
      config(ConfigOf(settings, source, adapter, tokens_per_micro_batch)),
      layout(config) {}

JobIdentity JobModel::Identity() const {
  std::string lora = "absent";
  if (config.lora) {
    Checksum modules;
    for (const std::string& module : config.lora->modules) modules.Add(module);
    lora = std::format("rank {} and alpha {} on {} modules with the hash {}", config.lora->rank,
                       config.lora->alpha, config.lora->modules.size(), modules.Hex());
  }
  return {
      {"model.source", "a model with the hash " + source.Fingerprint()},
      {"model.random_init", std::format("{}", source.random_init())},
      {"model.adapter", adapter ? "an adapter with the hash " + adapter->Fingerprint() : "absent"},
      {"lora", lora}};
}

}  // namespace temper::engine

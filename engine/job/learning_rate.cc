#include "engine/job/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <numbers>

#include "engine/core/error.h"

namespace temper::engine {
namespace {

int WarmupSteps(const OptimizerSettings& settings, int steps) {
  return settings.warmup_ratio > 0 ? static_cast<int>(std::ceil(steps * settings.warmup_ratio))
                                   : settings.warmup_steps;
}

}  // namespace

AdamStep OptimizerSettings::AtStep(int step, int steps) const {
  const int warmup = WarmupSteps(*this, steps);
  const double done = step - 1;
  const double progress = (done - warmup) / std::max(1, steps - warmup);
  const double left = schedule == Schedule::kCosine
                          ? 0.5 * (1 + std::cos(std::numbers::pi * progress))
                      : schedule == Schedule::kLinear ? 1 - progress
                                                      : 1;
  AdamStep result = adam;
  result.step = step;
  result.learning_rate *= done < warmup
                              ? done / warmup
                              : left * (1 - min_learning_rate_ratio) + min_learning_rate_ratio;
  return result;
}

std::optional<std::string> OptimizerSettings::Check(int steps) const {
  if (adam.learning_rate == 0) return "optimizer.learning_rate is 0, so the job will learn nothing";
  const int warmup = WarmupSteps(*this, steps);
  if (warmup < steps) return std::nullopt;
  const std::string field = warmup_ratio > 0 ? "optimizer.warmup_ratio" : "optimizer.warmup_steps";
  if (steps == 1) {
    throw JobError(field, std::format("the job has one step, and a warm-up's first step has a "
                                      "learning rate of 0; set {} to 0, or train for more steps",
                                      field));
  }
  return std::format(
      "the warm-up takes {} steps and the job has {}, so the learning rate ends at {:.3g}, short "
      "of "
      "optimizer.learning_rate; lower {}",
      warmup, steps, AtStep(steps, steps).learning_rate, field);
}

}  // namespace temper::engine

#ifndef TEMPER_ENGINE_JOB_LEARNING_RATE_H_
#define TEMPER_ENGINE_JOB_LEARNING_RATE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "engine/ops/ops.h"

namespace temper::engine {

enum class Schedule : uint8_t { kCosine, kLinear, kConstant };

// spec.proto's OptimizerSpec says what these mean.
struct OptimizerSettings {
  AdamStep adam;  // With the peak learning rate.
  Schedule schedule = Schedule::kCosine;
  int warmup_steps = 0;
  double warmup_ratio = 0;
  double min_learning_rate_ratio = 0;

  // Step `step`, from 1, of `steps`. As in transformers, the first step of a warm-up has rate 0.
  AdamStep AtStep(int step, int steps) const;
  // Throws a JobError if the warm-up leaves no step that learns. Returns any warning.
  std::optional<std::string> Check(int steps) const;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_JOB_LEARNING_RATE_H_

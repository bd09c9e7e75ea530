#ifndef TEMPER_ENGINE_JOB_LEARNING_RATE_H_
#define TEMPER_ENGINE_JOB_LEARNING_RATE_H_

#include <cstdint>

#include "engine/ops/ops.h"

namespace temper::engine {

enum class Schedule : uint8_t { kCosine, kLinear, kConstant };

struct OptimizerSettings {
  AdamStep adam;  // With the peak learning rate.
  Schedule schedule = Schedule::kCosine;
  int warmup_steps = 0;

  // Step `step`, from 1, of `steps`. As in transformers, the first step of a warm-up has rate 0.
  AdamStep AtStep(int step, int steps) const;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_JOB_LEARNING_RATE_H_

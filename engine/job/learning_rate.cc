#include "engine/job/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace temper::engine {

AdamStep OptimizerSettings::AtStep(int step, int steps) const {
  const double done = step - 1;
  const double progress = (done - warmup_steps) / std::max(1, steps - warmup_steps);
  AdamStep result = adam;
  result.step = step;
  if (done < warmup_steps) {
    result.learning_rate *= done / warmup_steps;
  } else if (schedule == Schedule::kCosine) {
    result.learning_rate *= 0.5 * (1 + std::cos(std::numbers::pi * progress));
  } else if (schedule == Schedule::kLinear) {
    result.learning_rate *= 1 - progress;
  }
  return result;
}

}  // namespace temper::engine

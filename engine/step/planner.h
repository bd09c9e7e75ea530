// Decides where every byte lives, and how a step's examples become rows. Pure functions, which need
// no device.
#ifndef TEMPER_ENGINE_STEP_PLANNER_H_
#define TEMPER_ENGINE_STEP_PLANNER_H_

#include <cstdint>

#include "engine/step/plan.h"

namespace temper::engine {

// The plan that fits and is predicted to be fastest; of two that are nearly as fast, the plainer.
// If none fits, throws a JobError that says what would.
Plan MakePlan(const PlanRequest& request);

// plan.proto's TrainingPlan says what these mean.
struct MemoryNeeds {
  int64_t least = 0;
  int64_t least_on_host = 0;
  int64_t least_in_all = 0;
  int64_t to_be_fast = 0;
};
// For a request that MakePlan accepts.
MemoryNeeds NeedsOf(const PlanRequest& request);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STEP_PLANNER_H_

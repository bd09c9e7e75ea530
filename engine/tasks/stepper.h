#ifndef TEMPER_ENGINE_TASKS_STEPPER_H_
#define TEMPER_ENGINE_TASKS_STEPPER_H_

#include <chrono>
#include <map>
#include <string>

#include "engine/tasks/supervisor.h"
#include "engine/tasks/task.h"

namespace temper::engine {

// Deals a batch's packs out to the ranks, runs this rank's, and measures the step.
class Stepper {
 public:
  // This is rank `rank` of the `ranks` that share each batch. References must outlive this.
  Stepper(const JobInputs& inputs, const Diagnostics& diagnostics, Engine& engine,
          Supervisor& supervisor, int rank, int ranks);

  struct Outcome {
    StepRecord record;
    Votes votes;
    WaitSeconds waits;  // In this step.
  };
  // Throws a JobError if the loss or the gradient is not finite.
  Outcome Train(const Batch& batch, const AdamStep& adam, bool wants_save);

  // The means over all of the job's evaluation targets, after `step` steps. Throws as Train does.
  StepMetrics Evaluate(int step);

  // What a trace of that step does not show, but for the other ranks' times.
  ProfileFacts FactsOf(const Batch& batch, const Outcome& outcome) const;

  // A step's time and waits run from the end of the one before, or from here.
  void RestartClock();

 private:
  StepWork Deal(const Dataset& data, const Batch& batch) const;
  void ReportMemory();

  const JobInputs& inputs_;
  const Diagnostics& diagnostics_;
  Engine& engine_;
  Supervisor& supervisor_;
  const int rank_;
  const int ranks_;
  int steps_run_ = 0;
  std::chrono::steady_clock::time_point last_end_;
  WaitSeconds last_waits_{};
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_STEPPER_H_

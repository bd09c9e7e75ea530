#ifndef TEMPER_ENGINE_TASKS_STEPPER_H_
#define TEMPER_ENGINE_TASKS_STEPPER_H_

#include <chrono>
#include <functional>
#include <vector>

#include "engine/formats/row_losses.h"
#include "engine/tasks/dealer.h"
#include "engine/tasks/supervisor.h"
#include "engine/tasks/task.h"

namespace temper::engine {

// Runs this rank's share of a step, and measures it.
class Stepper {
 public:
  // This is rank `rank` of the `ranks` that share each batch. `scores` are null unless the
  // objective needs them. References must outlive this.
  Stepper(const JobInputs& inputs, const Scores* scores, const Diagnostics& diagnostics,
          Engine& engine, Supervisor& supervisor, int rank, int ranks);

  struct Outcome {
    StepRecord record;
    Votes votes;
    WaitSeconds waits;  // In this step.
    BatchSums sums;

    // Throws a JobError if the loss or the gradient is not finite.
    void RequireFinite() const;
  };
  Outcome Train(const Batch& batch, const AdamStep& adam, bool wants_save);

  // By file and row. A row may have become several of the step's examples.
  std::vector<RowLoss> RowLossesOf(const BatchSums& sums) const;

  // What a trace of that step does not show, but for the other ranks' times.
  ProfileFacts FactsOf(const Batch& batch, const Outcome& outcome) const;

  // A step's time and waits run from the end of the one before, but for what `work` takes. That
  // finds the device idle.
  void OffTheClock(const std::function<void()>& work);

 private:
  void RestartWaits();
  void ReportMemory();

  const JobInputs& inputs_;
  const Scores* const scores_;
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

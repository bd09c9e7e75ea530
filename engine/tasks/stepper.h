#ifndef TEMPER_ENGINE_TASKS_STEPPER_H_
#define TEMPER_ENGINE_TASKS_STEPPER_H_

#include <chrono>
#include <memory>

#include "engine/job/job.h"
#include "engine/tasks/supervisor.h"

namespace temper::engine {

// `sharers` ranks run on this host.
std::unique_ptr<Device> OpenDevice(const Job& job, int gpu_index, int sharers);

// Deals a batch's packs out to the ranks, runs this rank's, and measures the step.
class Stepper {
 public:
  // This is rank `rank` of the `ranks` that share each batch. References must outlive this.
  Stepper(const JobInputs& inputs, const MemoryPlan& plan, Engine& engine, Supervisor& supervisor,
          int rank, int ranks);

  struct Outcome {
    StepRecord record;
    Votes votes;
    WaitSeconds waits;  // In this step.
  };
  // Throws a JobError if the loss or the gradient is not finite.
  Outcome Train(const Batch& batch, const AdamStep& adam, bool wants_save);

  // The mean loss over all of the job's evaluation targets, after `step` steps. Throws as Train
  // does.
  double Evaluate(int step);

  // A step's time and waits run from the end of the one before, or from here.
  void RestartClock();

 private:
  StepWork Deal(const Dataset& data, const Batch& batch) const;
  void ReportMemory();

  const JobInputs& inputs_;
  const MemoryPlan& plan_;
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

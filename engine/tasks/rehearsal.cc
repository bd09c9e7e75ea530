#include "engine/tasks/rehearsal.h"

#include <algorithm>
#include <memory>
#include <span>

#include "engine/tasks/load.h"
#include "engine/tasks/stepper.h"

namespace temper::engine {

Rehearsal Rehearse(const JobInputs& inputs, int timed_steps, Supervisor& supervisor) {
  constexpr int kWarmUpSteps = 2;
  const Job& job = inputs.job;
  const int steps = kWarmUpSteps + timed_steps;

  supervisor.Entered(Phase::kLoading);
  const std::unique_ptr<Device> device = OpenDevice(job, 0, 1);
  Rehearsal result{.device_name = device->Name(),
                   .memory = PlanMemory(inputs.Request(device->MemoryLimit(), 0, device.get())),
                   .timed_steps = timed_steps};
  const auto communicator = job.ranks > 1 ? MakeRehearsalCommunicator(*device) : nullptr;
  Engine engine(inputs.model.config, inputs.model.layout, result.memory,
                {0, job.ranks, result.memory.group}, job.engine, *device, communicator.get());
  LoadState(inputs.model, job.batches.seed, nullptr, engine);
  supervisor.Started({.device_name = result.device_name, .memory = result.memory, .steps = steps});

  // Each batch is one rank's share of a step, and the data repeats if it is short.
  BatchSettings settings = job.batches;
  settings.micro_batches_per_step =
      static_cast<int>(CeilDiv(settings.micro_batches_per_step, job.ranks));
  settings.epochs = settings.max_steps = steps;
  Batches batches(inputs.train, settings);

  supervisor.Entered(Phase::kTraining);
  Stepper stepper(inputs, result.memory, engine, supervisor, 0, 1);
  for (int step = 1; step <= steps; ++step) {
    const AdamStep adam = job.optimizer.AtStep(step, std::max(steps, inputs.batches.steps()));
    result.steps.push_back(stepper.Train(batches.Step(step), adam, false).record);
    supervisor.Stepped(result.steps.back());
  }
  // Nothing is ever freed, so the latest reading is the highest.
  result.peak_memory_bytes = device->MemoryInUse();

  const auto timed = std::span(result.steps).subspan(kWarmUpSteps);
  double seconds = 0;
  for (const StepRecord& step : timed) seconds += step.seconds;
  for (const StepRecord& step : timed) {
    result.tokens_per_second += static_cast<double>(step.tokens) / seconds;
    if (step.mfu) result.mfu = result.mfu.value_or(0) + *step.mfu * step.seconds / seconds;
  }
  return result;
}

}  // namespace temper::engine

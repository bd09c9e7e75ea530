#include "engine/tasks/rehearsal.h"

#include <algorithm>
#include <memory>
#include <span>

#include "engine/core/error.h"
#include "engine/device/host_memory.h"
#include "engine/device/trace.h"
#include "engine/step/planner.h"
#include "engine/tasks/load.h"
#include "engine/tasks/stepper.h"

namespace temper::engine {
namespace {

constexpr int kUsualSteps = 10;
// Where a step takes longer than this, one warms up, and two that last the next are enough.
constexpr double kLongStepSeconds = 3;
constexpr double kEnoughSeconds = 20;

double SecondsOf(std::span<const StepRecord> steps) {
  double seconds = 0;
  for (const StepRecord& step : steps) seconds += step.seconds;
  return seconds;
}

double TokensPerSecond(std::span<const StepRecord> steps) {
  double tokens = 0;
  for (const StepRecord& step : steps) tokens += static_cast<double>(step.tokens);
  return tokens / SecondsOf(steps);
}

// The steps on the clock, once there are enough of them.
std::span<const StepRecord> Timed(std::span<const StepRecord> steps, int wanted) {
  if (wanted == 0 && steps.size() >= 3 && steps[1].seconds > kLongStepSeconds) {
    return SecondsOf(steps.subspan(1)) >= kEnoughSeconds ? steps.subspan(1) : steps.first(0);
  }
  const size_t count = wanted > 0 ? wanted : kUsualSteps;
  return steps.size() >= count + 2 ? steps.subspan(2) : steps.first(0);
}

}  // namespace

Rates WithLinkRate(Rates rates, double bytes_per_second, int ranks, int per_host) {
  if (bytes_per_second > 0) {
    (ranks > per_host ? rates.between_hosts_bytes : rates.within_host_bytes) = bytes_per_second;
  }
  return rates;
}

Rehearsal Rehearse(const JobInputs& inputs, const Rehearsing& rehearsing,
                   const Diagnostics& diagnostics, Supervisor& supervisor) {
  const Job& job = inputs.job;
  if (job.evaluated_step) throw JobError("evaluate", "a job that only evaluates has no rehearsal");
  supervisor.Entered(Phase::kLoading);
  const std::unique_ptr<Device> device = OpenDevice(job.gpu, 0, 1);
  const int per_host = job.gpu ? UsualRanksPerHost(job.ranks) : job.ranks;
  const Rates rates =
      WithLinkRate(device->MeasureRates(), rehearsing.link_bytes_per_second, job.ranks, per_host);
  PlanRequest request =
      RequestOf(inputs, {device->MemoryLimit(), HostShare(1), per_host, rates, true}, diagnostics);
  request.saves = false;
  Rehearsal result{.device_name = device->Name(), .plan = MakePlan(request)};
  const Plan& plan = result.plan;
  // Stands in for what NCCL would take.
  if (job.gpu) device->Allocate(plan.pools[kRuntime] - kCudaRuntimeBytes);
  const auto paced = rehearsing.link_bytes_per_second > 0 ? std::optional(rates) : std::nullopt;
  const auto communicator =
      job.ranks > 1 ? MakeRehearsalCommunicator(*device, plan.topology, paced) : nullptr;
  const std::unique_ptr<Objective> objective = ObjectiveOf(job);
  Engine engine(
      {request.config, inputs.model.layout, *objective, plan, *device, communicator.get()}, 0,
      diagnostics.engine);
  LoadState(inputs.model, job.batches.seed, nullptr, false, engine);
  const int usual = 2 + (rehearsing.steps > 0 ? rehearsing.steps : kUsualSteps);
  supervisor.Started({.device_name = result.device_name,
                      .plan = plan,
                      .layout = &inputs.model.layout,
                      .steps = usual});

  // Each batch is one rank's share of a step, and the data repeats if it is short.
  BatchSettings settings = job.batches;
  settings.micro_batches_per_step = request.micro_batches;
  settings.epochs = settings.max_steps = usual + 3;
  Batches batches(inputs.train, settings);
  const std::unique_ptr<Scores> made_up = MakeScores(inputs, inputs.train);
  Stepper stepper(inputs, made_up.get(), diagnostics, engine, supervisor, 0, 1);
  int done = 0;
  const auto step = [&] {
    ++done;
    const int steps = std::max(settings.max_steps, inputs.batches.steps());
    auto outcome = stepper.Train(batches.Step(done), job.optimizer.AtStep(done, steps), false);
    outcome.RequireFinite();
    return outcome;
  };

  supervisor.Entered(Phase::kTraining);
  while (Timed(result.steps, rehearsing.steps).empty() && done < usual) {
    supervisor.Stepped(result.steps.emplace_back(step().record));
  }
  std::span<const StepRecord> timed = Timed(result.steps, rehearsing.steps);
  if (timed.empty()) timed = std::span(result.steps).subspan(1);
  result.timed_steps = static_cast<int>(timed.size());
  result.tokens_per_second = TokensPerSecond(timed);
  for (const StepRecord& each : timed) {
    if (each.mfu) result.mfu = result.mfu.value_or(0) + *each.mfu * each.seconds / SecondsOf(timed);
  }
  // Nothing is ever freed, so the latest reading is the highest.
  result.peak_memory_bytes = device->MemoryInUse();
  result.peak_host_memory_bytes = PeakResidentBytes();

  if (!diagnostics.trace_path.empty() && diagnostics.first_traced_step == 0) {
    stepper.OffTheClock([&] { StartTrace(job.gpu); });
    const Stepper::Outcome outcome = step();
    stepper.OffTheClock([&] {
      FinishTrace(diagnostics.trace_path);
      result.profile = AnalyseTrace(ReadFile(diagnostics.trace_path),
                                    stepper.FactsOf(batches.Step(done), outcome));
    });
  }
  if (job.gpu && job.ranks > 1 && plan.UsesHostLink()) {
    engine.streams().options().half_host_link = true;
    const StepRecord halved = step().record;
    result.tokens_per_second_at_half_host_link = halved.tokens_per_second();
  }
  engine.AwaitUpdate();
  return result;
}

}  // namespace temper::engine

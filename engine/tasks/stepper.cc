#include "engine/tasks/stepper.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <functional>
#include <utility>

#include "engine/core/error.h"
#include "engine/device/cuda_device.h"
#include "engine/device/trace.h"

namespace temper::engine {
namespace {

[[noreturn]] void ThrowNotFinite(bool untrained, const std::string& what) {
  if (untrained) throw JobError("model.source", what + "; check the source model's weights");
  throw JobError("optimizer.learning_rate", what + "; try a lower optimizer.learning_rate");
}

}  // namespace

std::unique_ptr<Device> OpenDevice(const Job& job, int gpu_index, int sharers) {
  if (job.gpu) return std::make_unique<CudaDevice>(gpu_index);
  return MakeCpuDevice(sharers);
}

Stepper::Stepper(const JobInputs& inputs, const MemoryPlan& plan, Engine& engine,
                 Supervisor& supervisor, int rank, int ranks)
    : inputs_(inputs),
      plan_(plan),
      engine_(engine),
      supervisor_(supervisor),
      rank_(rank),
      ranks_(ranks) {
  engine_.device().Synchronize();
  ReportMemory();
  RestartClock();
}

void Stepper::RestartClock() {
  last_end_ = std::chrono::steady_clock::now();
  engine_.waits().IdleOn(kOnHost);
  last_waits_ = engine_.waits().totals();
}

StepWork Stepper::Deal(const Dataset& data, const Batch& batch) const {
  const OpsShape& shape = inputs_.model.config.shape;
  // A GPU's rows have one length, for which its products are planned. A CPU skips most padding.
  const int64_t multiple = inputs_.job.gpu ? shape.max_tokens : 8;
  return {.rounds = static_cast<int>(CeilDiv(std::ssize(batch.packs), ranks_)),
          .pack = [&, multiple](int round) -> std::optional<Pack> {
            const int64_t index = int64_t{round} * ranks_ + rank_;
            if (index >= std::ssize(batch.packs)) return std::nullopt;
            return data.MakePack(batch.packs[index], shape, multiple);
          },
          .targets = batch.targets};
}

Stepper::Outcome Stepper::Train(const Batch& batch, const AdamStep& adam, bool wants_save) {
  const Job& job = inputs_.job;
  StepWork work = Deal(inputs_.train, batch);
  work.votes = [&] {
    return Votes{supervisor_.PauseRequested(), wants_save, supervisor_.TakeTraceRequest()};
  };
  if (adam.step == job.first_traced_step) StartTrace(job.gpu);
  const StepResult result = engine_.Train(work, adam);
  if (adam.step == job.last_traced_step) FinishTrace(job.trace_path);
  const auto start = std::exchange(last_end_, std::chrono::steady_clock::now());

  if (!std::isfinite(result.loss) || !std::isfinite(result.grad_norm)) {
    ThrowNotFinite(adam.step == 1,
                   std::format("step {} is not finite: the loss is {} and the gradient norm {}",
                               adam.step, result.loss, result.grad_norm));
  }
  StepRecord record{
      .step = static_cast<int>(adam.step),
      .epoch = batch.epoch,
      .loss = result.loss,
      .grad_norm = result.grad_norm,
      .learning_rate = adam.learning_rate,
      .tokens = batch.tokens,
      .supervised_tokens = batch.targets,
      .fill = static_cast<double>(batch.tokens) /
              static_cast<double>(std::ssize(batch.packs) * job.batches.tokens_per_micro_batch),
      .seconds = std::chrono::duration<double>(last_end_ - start).count()};
  if (const auto peak = engine_.device().PeakFlops()) {
    record.mfu = ModelFlops(inputs_.model.config, batch.tokens, batch.squared_lengths) /
                 (record.seconds * *peak * ranks_);
  }
  // Libraries take their memory in the first step, and asking the driver is slow.
  if (steps_run_++ % 100 == 0) ReportMemory();
  WaitSeconds waits = engine_.waits().totals();
  supervisor_.Waited(waits);
  std::ranges::transform(waits, std::exchange(last_waits_, waits), waits.begin(), std::minus());
  return {record, result.votes, waits};
}

double Stepper::Evaluate(int step) {
  const Dataset& data = *inputs_.eval;
  const Packs packs = PackEpoch(data.lengths(), inputs_.model.config.shape.max_tokens, 0, 0);
  // A few rounds at a time keep the schedule short.
  const int64_t most = int64_t{8} * ranks_;
  double sum = 0;
  int64_t targets = 0;
  for (int64_t first = 0; first < std::ssize(packs); first += most) {
    const Batch batch(
        data, {packs.begin() + first, packs.begin() + std::min(first + most, std::ssize(packs))});
    sum += engine_.Evaluate(Deal(data, batch)) * static_cast<double>(batch.targets);
    targets += batch.targets;
  }
  if (!std::isfinite(sum)) {
    ThrowNotFinite(step == 0, std::format("the evaluation loss at step {} is not finite", step));
  }
  return sum / static_cast<double>(targets);
}

void Stepper::ReportMemory() {
  PoolBytes memory = plan_.pools;
  if (inputs_.job.gpu) {
    const int64_t planned = plan_.Total() - memory[kRuntime];
    memory[kRuntime] = std::max<int64_t>(0, engine_.device().MemoryInUse() - planned);
  }
  supervisor_.Measured(memory);
}

}  // namespace temper::engine

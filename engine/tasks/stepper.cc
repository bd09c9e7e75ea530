#include "engine/tasks/stepper.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <functional>
#include <map>
#include <utility>

#include "engine/device/host_memory.h"
#include "engine/device/trace.h"

namespace temper::engine {

Stepper::Stepper(const JobInputs& inputs, const Scores* scores, const Diagnostics& diagnostics,
                 Engine& engine, Supervisor& supervisor, int rank, int ranks)
    : inputs_(inputs),
      scores_(scores),
      diagnostics_(diagnostics),
      engine_(engine),
      supervisor_(supervisor),
      rank_(rank),
      ranks_(ranks) {
  engine_.device().Synchronize();
  ReportMemory();
  RestartWaits();
  last_end_ = std::chrono::steady_clock::now();
}

void Stepper::OffTheClock(const std::function<void()>& work) {
  engine_.AwaitUpdate();
  const auto start = std::chrono::steady_clock::now();
  work();
  RestartWaits();
  last_end_ += std::chrono::steady_clock::now() - start;
}

void Stepper::RestartWaits() {
  engine_.streams().waits().IdleOn(kOnHost);
  last_waits_ = engine_.streams().waits().totals();
}

void Stepper::Outcome::RequireFinite() const {
  if (std::isfinite(record.loss) && std::isfinite(record.grad_norm)) return;
  ThrowNotFinite(record.step == 1,
                 std::format("step {} is not finite: the loss is {} and the gradient norm {}",
                             record.step, record.loss, record.grad_norm));
}

Stepper::Outcome Stepper::Train(const Batch& batch, const AdamStep& adam, bool wants_save) {
  const Job& job = inputs_.job;
  const Deal deal({engine_, job.gpu, rank_, ranks_}, inputs_.train, batch, scores_);
  StepWork work = deal.Work();
  work.votes = [&] {
    return Votes{supervisor_.PauseRequested(), wants_save, supervisor_.TakeTraceRequest()};
  };
  if (adam.step == diagnostics_.first_traced_step) OffTheClock([&] { StartTrace(job.gpu); });
  const StepResult result = engine_.Train(work, adam);
  if (adam.step == diagnostics_.last_traced_step) {
    engine_.AwaitUpdate();
    FinishTrace(diagnostics_.trace_path);
  }
  const auto start = std::exchange(last_end_, std::chrono::steady_clock::now());

  BatchSums sums = deal.Collect(result);
  StepMetrics metrics = engine_.objective().Summarise(sums.sequences);
  metrics.named.insert(result.named.begin(), result.named.end());
  StepRecord record{
      .step = static_cast<int>(adam.step),
      .epoch = batch.epoch,
      .loss = metrics.loss,
      .grad_norm = result.grad_norm,
      .learning_rate = adam.learning_rate,
      .tokens = batch.tokens,
      .supervised_tokens = batch.targets,
      .fill = static_cast<double>(batch.tokens) /
              static_cast<double>(std::ssize(batch.packs) * job.batches.tokens_per_micro_batch),
      .seconds = std::chrono::duration<double>(last_end_ - start).count(),
      .named = std::move(metrics.named)};
  if (const auto peak = engine_.device().PeakFlops()) {
    record.mfu = inputs_.model.layout.ModelFlops(batch.tokens, batch.squared_lengths) /
                 (record.seconds * *peak * ranks_);
  }
  // Libraries take their memory in the first step, and asking the driver is slow.
  if (steps_run_++ % 100 == 0) ReportMemory();
  WaitSeconds waits = engine_.streams().waits().totals();
  supervisor_.Waited(waits);
  std::ranges::transform(waits, std::exchange(last_waits_, waits), waits.begin(), std::minus());
  return {record, result.votes, waits, std::move(sums)};
}

std::vector<RowLoss> Stepper::RowLossesOf(const BatchSums& sums) const {
  std::map<std::pair<int32_t, int64_t>, std::vector<SequenceSums>> by_row;
  for (size_t i = 0; i < sums.examples.size(); ++i) {
    const Dataset::Origin origin = inputs_.train.OriginOf(sums.examples[i]);
    std::ranges::copy(sums.Of(i), std::back_inserter(by_row[{origin.file, origin.row}]));
  }
  std::vector<RowLoss> rows;
  for (const auto& [origin, sequences] : by_row) {
    RowLoss& row = rows.emplace_back(origin.first, origin.second,
                                     engine_.objective().Summarise(sequences).loss);
    for (const SequenceSums& each : sequences) row.targets += std::llround(each.targets);
  }
  return rows;
}

ProfileFacts Stepper::FactsOf(const Batch& batch, const Outcome& outcome) const {
  const Job& job = inputs_.job;
  const Deal deal({engine_, job.gpu, rank_, ranks_}, inputs_.train, batch, scores_);
  ProfileFacts facts{.step = outcome.record.step,
                     .seconds = outcome.record.seconds,
                     .fill = deal.Fill(),
                     .waits = outcome.waits,
                     .tokens_per_micro_batch = job.batches.tokens_per_micro_batch,
                     .recomputes_all = job.recompute == Policy::kAlways};
  if (const auto peak = engine_.device().PeakFlops()) {
    facts.peak_gemm_seconds =
        inputs_.model.layout.GemmFlops(batch.tokens) / (*peak * (job.model.fp8 ? 2 : 1) * ranks_);
  }
  return facts;
}

void Stepper::ReportMemory() {
  PoolBytes memory = engine_.plan().pools;
  PoolBytes host = engine_.plan().host_pools;
  if (inputs_.job.gpu) {
    memory[kRuntime] = host[kRuntime] = 0;
    memory[kRuntime] = std::max<int64_t>(0, engine_.device().MemoryInUse() - Total(memory));
    host[kRuntime] = std::max<int64_t>(0, ResidentBytes() - Total(host) + host[kCheckpoint]);
  }
  supervisor_.Measured(memory, host);
}

}  // namespace temper::engine

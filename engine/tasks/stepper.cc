#include "engine/tasks/stepper.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <functional>
#include <utility>

#include "engine/core/error.h"
#include "engine/device/host_memory.h"
#include "engine/device/trace.h"
#include "engine/job/rows.h"

namespace temper::engine {
namespace {

[[noreturn]] void ThrowNotFinite(bool untrained, const std::string& what) {
  if (untrained) throw JobError("model.source", what + "; check the source model's weights");
  throw JobError("optimizer.learning_rate", what + "; try a lower optimizer.learning_rate");
}

}  // namespace

Stepper::Stepper(const JobInputs& inputs, const Diagnostics& diagnostics, Engine& engine,
                 Supervisor& supervisor, int rank, int ranks)
    : inputs_(inputs),
      diagnostics_(diagnostics),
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
  engine_.streams().waits().IdleOn(kOnHost);
  last_waits_ = engine_.streams().waits().totals();
}

StepWork Stepper::Deal(const Dataset& data, const Batch& batch) const {
  const ModelConfig& config = inputs_.model.config;
  const int64_t pack_tokens = config.shape.max_tokens;
  const int64_t row_tokens = engine_.plan().rows.tokens;
  // A GPU's rows have few lengths, since its GEMMs are planned for each. A CPU skips most padding.
  const Dataset::RowShape shape{.vocab = config.shape.vocab,
                                .multiple = !inputs_.job.gpu           ? 8
                                            : row_tokens < pack_tokens ? 128
                                                                       : pack_tokens,
                                .most = row_tokens,
                                .keyed = config.lora && config.lora->dropout > 0};
  DealtRows dealt = DealRows(batch.packs, data.lengths(), pack_tokens, row_tokens, rank_, ranks_);
  return {.passes = dealt.passes,
          .pack = [&data, shape, rows = std::move(dealt.rows)](int pass) -> std::optional<Pack> {
            if (pass >= std::ssize(rows)) return std::nullopt;
            return data.MakePack(rows[pass], shape);
          },
          .counts = {batch.targets}};
}

Stepper::Outcome Stepper::Train(const Batch& batch, const AdamStep& adam, bool wants_save) {
  const Job& job = inputs_.job;
  StepWork work = Deal(inputs_.train, batch);
  work.votes = [&] {
    return Votes{supervisor_.PauseRequested(), wants_save, supervisor_.TakeTraceRequest()};
  };
  if (adam.step == diagnostics_.first_traced_step) StartTrace(job.gpu);
  const StepResult result = engine_.Train(work, adam);
  if (adam.step == diagnostics_.last_traced_step) FinishTrace(diagnostics_.trace_path);
  const auto start = std::exchange(last_end_, std::chrono::steady_clock::now());

  if (!std::isfinite(result.metrics.loss) || !std::isfinite(result.grad_norm)) {
    ThrowNotFinite(adam.step == 1,
                   std::format("step {} is not finite: the loss is {} and the gradient norm {}",
                               adam.step, result.metrics.loss, result.grad_norm));
  }
  StepRecord record{
      .step = static_cast<int>(adam.step),
      .epoch = batch.epoch,
      .loss = result.metrics.loss,
      .grad_norm = result.grad_norm,
      .learning_rate = adam.learning_rate,
      .tokens = batch.tokens,
      .supervised_tokens = batch.targets,
      .fill = static_cast<double>(batch.tokens) /
              static_cast<double>(std::ssize(batch.packs) * job.batches.tokens_per_micro_batch),
      .seconds = std::chrono::duration<double>(last_end_ - start).count(),
      .named = result.metrics.named};
  if (const auto peak = engine_.device().PeakFlops()) {
    record.mfu = inputs_.model.layout.ModelFlops(batch.tokens, batch.squared_lengths) /
                 (record.seconds * *peak * ranks_);
  }
  // Libraries take their memory in the first step, and asking the driver is slow.
  if (steps_run_++ % 100 == 0) ReportMemory();
  WaitSeconds waits = engine_.streams().waits().totals();
  supervisor_.Waited(waits);
  std::ranges::transform(waits, std::exchange(last_waits_, waits), waits.begin(), std::minus());
  return {record, result.votes, waits};
}

StepMetrics Stepper::Evaluate(int step) {
  const Dataset& data = *inputs_.eval;
  const Packs packs = PackEpoch(data.lengths(), inputs_.model.config.shape.max_tokens, 0, 0);
  // A few passes at a time keep the schedule short.
  const int64_t most = int64_t{8} * ranks_;
  StepMetrics all;
  double targets = 0;
  for (int64_t first = 0; first < std::ssize(packs); first += most) {
    const Batch batch(
        data, {packs.begin() + first, packs.begin() + std::min(first + most, std::ssize(packs))});
    const StepMetrics some = engine_.Evaluate(Deal(data, batch));
    const auto weight = static_cast<double>(batch.targets);
    all.loss += some.loss * weight;
    for (const auto& [name, value] : some.named) all.named[name] += value * weight;
    targets += weight;
  }
  if (!std::isfinite(all.loss)) {
    ThrowNotFinite(step == 0, std::format("the evaluation loss at step {} is not finite", step));
  }
  all.loss /= targets;
  for (auto& [name, value] : all.named) value /= targets;
  return all;
}

ProfileFacts Stepper::FactsOf(const Batch& batch, const Outcome& outcome) const {
  const Job& job = inputs_.job;
  const int64_t pack_tokens = job.batches.tokens_per_micro_batch;
  const int64_t row_tokens = engine_.plan().rows.tokens;
  ProfileFacts facts{.step = outcome.record.step,
                     .seconds = outcome.record.seconds,
                     // Rows that are split have no slots to spare.
                     .fill = row_tokens < pack_tokens ? 1 : outcome.record.fill,
                     .waits = outcome.waits,
                     .tokens_per_micro_batch = pack_tokens,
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

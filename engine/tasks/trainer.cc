#include "engine/tasks/trainer.h"

#include <algorithm>
#include <chrono>
#include <format>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/core/error.h"
#include "engine/device/cuda_device.h"
#include "engine/device/trace.h"
#include "engine/formats/export.h"
#include "engine/tasks/export_checkpoint.h"
#include "engine/tasks/job_plan.h"
#include "engine/tasks/load.h"

namespace temper::engine {
namespace {

constexpr auto kSaveInterval = std::chrono::minutes(30);

// 0 if the hosts differ in that.
int RanksPerHost(const std::vector<std::string>& hosts) {
  const auto first = std::ranges::count(hosts, hosts.front());
  const bool alike = std::ranges::all_of(
      hosts, [&](const std::string& host) { return std::ranges::count(hosts, host) == first; });
  return alike ? static_cast<int>(first) : 0;
}

std::string MetricsLine(const StepRecord& step) {
  nlohmann::ordered_json line = {
      {"step", step.step},
      {"epoch", step.epoch},
      {"loss", step.loss},
      {"grad_norm", step.grad_norm},
      {"learning_rate", step.learning_rate},
      {"tokens", step.tokens},
      {"supervised_tokens", step.supervised_tokens},
      {"fill", step.fill},
      {"seconds", step.seconds},
      {"tokens_per_second", step.tokens_per_second()},
      {"mfu", nullptr},
  };
  if (step.mfu) line["mfu"] = *step.mfu;
  if (step.eval_loss) line["eval_loss"] = *step.eval_loss;
  return line.dump();
}

}  // namespace

Trainer::Trainer(Job job, Placement placement, Supervisor& supervisor)
    : inputs_(std::move(job)),
      job_(inputs_.job),
      placement_(std::move(placement)),
      supervisor_(supervisor),
      folder_(job_.output_dir),
      record_{job_.id, placement_.attempt, inputs_.identity} {}

TrainingResult Trainer::Run() {
  const JobModel& model = inputs_.model;
  Join();
  Claim();
  const bool complete = !FromLeader(HoldsAllResults(folder_, model) ? "yes" : "").empty();
  if (complete) {
    done_ = inputs_.batches.steps();
    if (leads()) {
      supervisor_.Warn(folder_.dir().string() +
                       " already holds this job's model; nothing was trained");
    }
  } else {
    Allocate();
    Load();
    Announce();
    Train();
    if (Finished()) Export();
  }
  Leave();
  if (!Finished()) return {.step = done_, .paused = true};
  return {.step = done_,
          .stopped_early = done_ < inputs_.batches.steps(),
          .exported_step = complete ? 0 : ExportedStep(),
          .model_dir = model.ExportsModel() ? folder_.ModelDir() : fs::path(),
          .adapter_dir = model.config.lora ? folder_.AdapterDir() : fs::path()};
}

bool Trainer::OutOfPatience() const {
  return job_.early_stop_patience > 0 && evals_.since_best >= job_.early_stop_patience;
}

void Trainer::Abandon() {
  saver_.reset();
  if (attempt_) attempt_->Release();
}

std::vector<std::string> Trainer::FromAll(const std::string& value) {
  if (!store_) return {value};
  return store_->Exchange(std::format("all/{}", exchanges_++), placement_.rank, job_.ranks, value);
}

void Trainer::Join() {
  supervisor_.Entered(Phase::kJoining);
  const std::vector<std::string>& hosts = placement_.hosts;
  device_ = OpenDevice(job_, placement_.gpu_index,
                       static_cast<int>(std::ranges::count(hosts, hosts[placement_.rank])));
  if (job_.ranks > 1) {
    store_ =
        leads() ? Store::Serve(placement_.listen_host) : Store::Connect(supervisor_.AwaitAddress());
    if (leads()) supervisor_.Listening(store_->address());
  }
  // All ranks plan for the smallest device, so that they agree on the groups.
  int64_t limit = device_->MemoryLimit();
  for (const std::string& other : FromAll(std::to_string(limit))) {
    limit = std::min<int64_t>(limit, std::stoll(other));
  }
  plan_ = PlanMemory(inputs_.Request(limit, RanksPerHost(hosts), device_.get()));
}

void Trainer::Claim() {
  if (!leads()) return;
  attempt_.emplace(folder_, record_);
  const DiskPlan disk = PlanDisk(inputs_);
  if (!disk.fits()) throw JobError("output.dir", *disk.warning);
  if (disk.warning) supervisor_.Warn(*disk.warning);
}

void Trainer::Allocate() {
  const Topology topology{placement_.rank, job_.ranks, plan_.group};
  if (store_) {
    communicator_ =
        job_.gpu ? MakeNcclCommunicator(topology, *store_, static_cast<CudaDevice&>(*device_))
                 : MakeStoreCommunicator(topology, *store_);
  }
  supervisor_.Entered(Phase::kLoading);
  engine_.emplace(inputs_.model.config, inputs_.model.layout, plan_, topology, job_.engine,
                  *device_, communicator_.get());
  saver_.emplace(*engine_, Saver::Options{.job = inputs_.identity,
                                          .keep = job_.keep_checkpoints,
                                          .keep_best = job_.keep_best,
                                          .attempt_dir = folder_.AttemptDir(record_),
                                          .attempt = attempt_ ? &*attempt_ : nullptr,
                                          .store_address = store_ ? store_->address() : "",
                                          .published = [this](int step, int64_t bytes) {
                                            supervisor_.Saved(step, folder_.CheckpointDir(step),
                                                              bytes);
                                          }});
}

// The ranks share the reading.
std::optional<std::string> Trainer::DamageOf(const fs::path& checkpoint) {
  std::string damage;
  try {
    const Manifest manifest = ReadManifest(checkpoint);
    RequireSameJob(inputs_.identity, manifest.job, checkpoint);
    for (size_t i = placement_.rank; i < manifest.parts.size(); i += job_.ranks) {
      VerifyPart(checkpoint, manifest.parts[i]);
    }
  } catch (const JobError&) {
    throw;
  } catch (const std::exception& error) {
    damage = error.what();
  }
  for (std::string& found : FromAll(damage)) {
    if (!found.empty()) return std::move(found);
  }
  return std::nullopt;
}

void Trainer::Load() {
  const auto steps =
      nlohmann::json::parse(FromLeader(nlohmann::json(folder_.CheckpointSteps()).dump()));
  for (const int step : steps) {
    const fs::path dir = folder_.CheckpointDir(step);
    if (const auto damage = DamageOf(dir)) {
      if (!leads()) continue;
      supervisor_.Warn(std::format("skipping the damaged checkpoint of step {}, now at {}: {}",
                                   step, attempt_->SetAside(step).string(), *damage));
      continue;
    }
    CheckpointReader reader(dir);
    done_ = reader.manifest().step;
    evals_ = reader.manifest().evals;
    return LoadState(inputs_.model, job_.batches.seed, &reader, *engine_);
  }
  LoadState(inputs_.model, job_.batches.seed, nullptr, *engine_);
}

void Trainer::Announce() {
  StartRecord start{.device_name = device_->Name(),
                    .memory = plan_,
                    .resumed_step = done_,
                    .steps = inputs_.batches.steps()};
  if (communicator_) {
    start.gather_bytes_per_second = engine_->MeasureGather();
    start.transport = communicator_->Transport();
    // A rank sees only its own links.
    const auto links = FromAll(start.transport);
    if (leads() && std::ranges::any_of(links, [](const std::string& link) {
          return link.find("NET/Socket") != std::string::npos;
        })) {
      supervisor_.Warn(
          "NCCL joins some ranks by plain sockets, which is many times slower than InfiniBand or "
          "RoCE; check the workers' RDMA devices and NCCL_* settings");
    }
  }
  if (leads()) attempt_->StartMetricsAfter(done_);
  supervisor_.Started(start);
}

void Trainer::Train() {
  const int steps = inputs_.batches.steps();
  Stepper stepper(inputs_, plan_, *engine_, supervisor_, placement_.rank, job_.ranks);
  const auto evaluate = [&] {
    supervisor_.Entered(Phase::kEvaluating);
    const double loss = stepper.Evaluate(done_);
    stepper.RestartClock();
    return loss;
  };
  if (inputs_.eval && done_ == 0) {
    const double loss = evaluate();
    if (leads()) {
      attempt_->AppendMetrics(nlohmann::ordered_json{{"step", 0}, {"eval_loss", loss}}.dump());
      supervisor_.EvaluatedAtStart(loss);
    }
  }
  auto last_save = std::chrono::steady_clock::now();
  for (Votes votes; !Finished() && !votes.stop;) {
    supervisor_.Entered(Phase::kTraining);
    const int step = ++done_;
    const auto every = [&](int period) { return period > 0 && step % period == 0; };
    const Batch batch = inputs_.batches.Step(step);
    const bool overdue = job_.checkpoint_every_steps == 0 &&
                         std::chrono::steady_clock::now() - last_save >= kSaveInterval;
    Stepper::Outcome outcome =
        votes.trace ? TracedStep(stepper, batch, overdue)
                    : stepper.Train(batch, job_.optimizer.AtStep(step, steps), overdue);
    votes = outcome.votes;

    bool best = false;
    if (inputs_.eval && (step == steps || every(job_.eval_every_steps) ||
                         (job_.eval_every_steps == 0 && batch.ends_epoch))) {
      best = evals_.Add(step, outcome.record.eval_loss.emplace(evaluate()));
    }
    if (leads()) {
      attempt_->AppendMetrics(MetricsLine(outcome.record));
      supervisor_.Stepped(outcome.record);
    }
    saver_->Check();
    if (votes.stop || votes.save || Finished() || every(job_.checkpoint_every_steps) ||
        (best && job_.keep_best)) {
      supervisor_.Entered(Phase::kSaving);
      engine_->waits().IdleOn(kOnCheckpoint);
      saver_->Start(step, evals_);
      last_save = std::chrono::steady_clock::now();
      stepper.RestartClock();
    }
  }
  saver_->Wait();
}

// Only rank 0 traces. Starting and ending that takes a while, which the step's time leaves out.
Stepper::Outcome Trainer::TracedStep(Stepper& stepper, const Batch& batch, bool wants_save) {
  if (leads()) StartTrace(job_.gpu);
  FromAll("tracing");
  stepper.RestartClock();
  const Stepper::Outcome outcome =
      stepper.Train(batch, job_.optimizer.AtStep(done_, inputs_.batches.steps()), wants_save);
  ProfileFacts facts{.step = done_,
                     .seconds = outcome.record.seconds,
                     .fill = outcome.record.fill,
                     .waits = outcome.waits,
                     .tokens_per_micro_batch = job_.batches.tokens_per_micro_batch,
                     .recomputes_all = job_.recompute == Recompute::kAll};
  const double worked = facts.seconds - facts.waits[kOnGather] - facts.waits[kOnReduce];
  for (const std::string& seconds : FromAll(std::to_string(worked))) {
    facts.rank_seconds.push_back(std::stod(seconds));
  }
  if (const auto peak = device_->PeakFlops()) {
    facts.peak_product_seconds = ProductFlops(inputs_.model.config, batch.tokens) /
                                 (*peak * (job_.model.fp8 ? 2 : 1) * job_.ranks);
  }
  // A profile is not worth failing the job for.
  try {
    if (leads()) {
      const std::string name = std::format("step-{}.json", done_);
      FinishTrace(attempt_->dir() / name);
      Profile profile = AnalyseTrace(ReadFile(attempt_->dir() / name), facts);
      profile.trace_path = attempt_->PublishResult(name, "profiles");
      supervisor_.Profiled(profile);
    }
  } catch (const std::exception& error) {
    supervisor_.Warn(std::format("cannot profile step {}: {}", done_, error.what()));
  }
  FromAll("traced");
  stepper.RestartClock();
  return outcome;
}

// From a checkpoint, so that no rank needs another's memory.
void Trainer::Export() {
  const JobModel& model = inputs_.model;
  const int step = ExportedStep();
  const fs::path staging = folder_.AttemptDir(record_);
  if (leads()) fs::create_directory(staging / "model");
  const bool with_model =
      !FromLeader(model.ExportsModel() && !fs::exists(folder_.ModelDir()) ? "yes" : "").empty();
  supervisor_.Entered(Phase::kExporting);
  if (const auto damage = step == done_ ? std::nullopt : DamageOf(folder_.CheckpointDir(step))) {
    throw JobError(
        "output.keep_best",
        std::format(
            "the best checkpoint, of step {}, is damaged: {}; `temper export` can write another",
            step, *damage));
  }
  CheckpointReader checkpoint(folder_.CheckpointDir(step));
  if (leads() && model.config.lora && !fs::exists(folder_.AdapterDir())) {
    fs::create_directory(staging / "adapter");
    StageAdapter(job_, model, checkpoint, staging / "adapter", folder_.AdapterDir());
    attempt_->PublishResult("adapter");
  }
  if (!with_model) return;
  ExportWeights(model.source, model.config, checkpoint, staging / "model", placement_.rank,
                job_.ranks);
  FromAll("exported");
  if (!leads()) return;
  ExportOtherFiles(model.source, job_.export_overlay_dir,
                   job_.readme(folder_.ModelDir(), step, false), staging / "model");
  attempt_->PublishResult("model");
}

void Trainer::Leave() {
  if (leads()) attempt_->Release();
  if (!store_) return;
  FromAll("leaving");
  // Rank 0 serves the store, so it goes last.
  store_->Set(std::format("left/{}", placement_.rank), "");
  for (int rank = 1; leads() && rank < job_.ranks; ++rank)
    store_->Get(std::format("left/{}", rank));
}

}  // namespace temper::engine

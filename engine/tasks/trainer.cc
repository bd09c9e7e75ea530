#include "engine/tasks/trainer.h"

#include <algorithm>
#include <chrono>
#include <format>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/core/error.h"
#include "engine/device/trace.h"
#include "engine/tasks/export.h"
#include "engine/tasks/load.h"
#include "engine/tasks/plan.h"

namespace temper::engine {
namespace {

constexpr auto kSaveInterval = std::chrono::minutes(30);

void AddEvaluation(const StepMetrics& evaluation, StepRecord& step) {
  step.eval_loss = evaluation.loss;
  for (const auto& [name, value] : evaluation.named) step.named["eval_" + name] = value;
}

std::string MetricsLine(const StepRecord& step) {
  nlohmann::ordered_json line = {{"step", step.step}};
  if (step.step > 0) {
    line.update({{"epoch", step.epoch},
                 {"loss", step.loss},
                 {"grad_norm", step.grad_norm},
                 {"learning_rate", step.learning_rate},
                 {"tokens", step.tokens},
                 {"supervised_tokens", step.supervised_tokens},
                 {"fill", step.fill},
                 {"seconds", step.seconds},
                 {"tokens_per_second", step.tokens_per_second()},
                 {"mfu", nullptr}});
  }
  if (step.mfu) line["mfu"] = *step.mfu;
  if (step.eval_loss) line["eval_loss"] = *step.eval_loss;
  for (const auto& [name, value] : step.named) line[name] = value;
  return line.dump();
}

}  // namespace

Trainer::Trainer(Job job, Seat seat, Diagnostics diagnostics, Supervisor& supervisor)
    : inputs_(std::move(job)),
      job_(inputs_.job),
      seat_(std::move(seat)),
      diagnostics_(std::move(diagnostics)),
      supervisor_(supervisor),
      folder_(job_.output_dir),
      objective_(ObjectiveOf(job_)) {}

TrainingResult Trainer::Run() {
  supervisor_.Entered(Phase::kJoining);
  team_.emplace(seat_, job_.gpu, supervisor_);
  // Each rank has mapped the files for itself, and the cache may have changed in between.
  inputs_.VerifyTokens();
  if (leads()) Claim();
  const auto complete = leads() ? FinalExports(inputs_) : std::nullopt;
  const auto steps = nlohmann::json::parse(team_->FromLeader(
      complete ? std::format("[{}, {}]", complete->last_step, complete->step) : "[]"));
  if (steps.empty()) {
    Allocate();
    Load();
    Announce();
    Train();
    if (Finished()) Export();
  } else {
    done_ = steps[0];
    exported_step_ = steps[1];
    if (leads()) {
      supervisor_.Warn(folder_.dir().string() +
                       " already holds this job's model; nothing was trained");
    }
  }
  if (leads()) attempt_->Release();
  team_->Leave();
  return Result();
}

TrainingResult Trainer::Result() const {
  TrainingResult result{
      .step = done_, .paused = exported_step_ == 0, .checkpoints = folder_.Checkpoints()};
  if (result.paused) return result;
  result.stopped_early = done_ < inputs_.batches.steps();
  result.exported_step = exported_step_;
  for (const OutputFolder::MetricsLine& line : folder_.Metrics()) {
    if (line.step == exported_step_) result.exported_eval_loss = line.eval_loss;
  }
  if (inputs_.model.ExportsModel()) result.model_dir = folder_.dir() / kModelName;
  if (inputs_.model.config.lora) result.adapter_dir = folder_.dir() / kAdapterName;
  return result;
}

bool Trainer::OutOfPatience() const {
  return job_.early_stop_patience > 0 && evals_.since_best >= job_.early_stop_patience;
}

void Trainer::Abandon() {
  saver_.reset();
  if (attempt_) attempt_->Release();
}

void Trainer::Claim() {
  inputs_.VerifyOverlay(job_.overlay_dir);
  folder_.RequireUsableBy(inputs_.Record(seat_.attempt));
  RequireCheckpointToContinue(inputs_);
  attempt_.emplace(folder_, inputs_.Record(seat_.attempt));
  if (!attempt_->locked()) {
    supervisor_.Warn(
        "the file system of output.dir has no locks, so nothing keeps a second job "
        "from using the folder at the same time");
  }
  attempt_->KeepOverlay(job_.overlay_dir,
                        [&](const fs::path& copy) { inputs_.VerifyOverlay(copy); });
  for (const std::string name : {kModelName, kAdapterName}) {
    const fs::path path = folder_.dir() / name;
    if (!fs::exists(fs::symlink_status(path)) || folder_.Export(name)) continue;
    supervisor_.Warn(std::format("{} is not whole, or this job did not write it; it is now at {}",
                                 path.string(), attempt_->SetAside(path, "stray").string()));
  }
  const DiskPlan disk = PlanDisk(inputs_);
  if (!disk.fits()) throw JobError("output.dir", *disk.warning);
  if (disk.warning) supervisor_.Warn(*disk.warning);
}

void Trainer::Allocate() {
  plan_ = team_->Connect(inputs_, diagnostics_);
  supervisor_.Entered(Phase::kLoading);
  engine_.emplace(Engine::Parts{inputs_.model.config, inputs_.model.layout, *objective_, plan_,
                                team_->device(), team_->communicator()},
                  seat_.rank, diagnostics_.engine);
  saver_.emplace(*engine_,
                 Saver::Options{.job = inputs_.identity,
                                .keep = job_.keep_checkpoints,
                                .keep_best = job_.keep_best,
                                .attempt_dir = folder_.AttemptDir(inputs_.Record(seat_.attempt)),
                                .attempt = attempt_ ? &*attempt_ : nullptr,
                                .store_address = team_->store_address(),
                                .published = [this](int step, int64_t bytes) {
                                  supervisor_.Saved({step, folder_.CheckpointDir(step), bytes});
                                }});
}

// The ranks share the reading. A read that fails says nothing of the checkpoint, and is thrown.
std::variant<CheckpointReader, std::string> Trainer::Verified(const fs::path& checkpoint) {
  std::optional<CheckpointReader> reader;
  std::string damage;
  try {
    Exists(checkpoint);
    reader.emplace(checkpoint).Verify(seat_.rank, job_.ranks);
  } catch (const std::exception& error) {
    if (!ShowsDamage(error)) throw;
    damage = error.what();
  }
  for (std::string& found : team_->FromAll(damage)) {
    if (!found.empty()) return std::move(found);
  }
  return *std::move(reader);
}

void Trainer::Load() {
  const auto load = [&](CheckpointReader* checkpoint, bool resumes) {
    LoadState(inputs_.model, job_.batches.seed, checkpoint, resumes, *engine_);
  };
  const std::string& eval_data = job_.eval.fingerprint;
  evals_ = {.data = eval_data};
  const auto steps =
      nlohmann::json::parse(team_->FromLeader(nlohmann::json(folder_.CheckpointSteps()).dump()));
  for (const int step : steps) {
    const fs::path dir = folder_.CheckpointDir(step);
    auto found = Verified(dir);
    if (const auto* damage = std::get_if<std::string>(&found)) {
      if (!leads()) continue;
      supervisor_.Warn(std::format("skipping the damaged checkpoint of step {}, now at {}: {}",
                                   step, attempt_->SetAside(dir, "damaged").string(), *damage));
      continue;
    }
    auto& reader = std::get<CheckpointReader>(found);
    const Manifest& manifest = reader.manifest();
    RequireSameJob(inputs_.identity, manifest.job, dir);
    done_ = manifest.step;
    // Losses on other examples cannot be compared with those to come.
    if (manifest.evals.data.empty() || manifest.evals.data == eval_data) evals_ = manifest.evals;
    evals_.data = eval_data;
    return load(&reader, true);
  }
  if (job_.start_checkpoint.empty()) return load(nullptr, false);
  auto start = Verified(job_.start_checkpoint);
  if (const auto* damage = std::get_if<std::string>(&start)) {
    throw JobError("model.checkpoint", "model.checkpoint is damaged: " + *damage);
  }
  load(&std::get<CheckpointReader>(start), false);
}

void Trainer::Announce() {
  StartRecord start{.device_name = team_->device().Name(),
                    .plan = plan_,
                    .layout = &inputs_.model.layout,
                    .resumed_step = done_,
                    .steps = inputs_.batches.steps()};
  if (Communicator* communicator = team_->communicator()) {
    start.gather_bytes_per_second = team_->gather_bytes_per_second();
    start.transport = communicator->Transport();
    // A rank sees only its own links.
    std::set<std::string> warnings;
    for (const std::string& some :
         team_->FromAll(nlohmann::json(communicator->Warnings()).dump())) {
      warnings.merge(nlohmann::json::parse(some).get<std::set<std::string>>());
    }
    for (const std::string& warning : warnings) {
      if (leads()) supervisor_.Warn(warning);
    }
  }
  if (leads()) {
    attempt_->StartMetricsAfter(done_);
    start.checkpoints = folder_.Checkpoints();
  }
  supervisor_.Started(start);
}

void Trainer::Train() {
  const int steps = inputs_.batches.steps();
  Stepper stepper(inputs_, diagnostics_, *engine_, supervisor_, seat_.rank, job_.ranks);
  const auto evaluate = [&](StepRecord& record) {
    supervisor_.Entered(Phase::kEvaluating);
    AddEvaluation(stepper.Evaluate(done_), record);
    stepper.RestartClock();
    return *record.eval_loss;
  };
  if (inputs_.eval && done_ == 0) {
    StepRecord opening;
    evaluate(opening);
    if (leads()) {
      attempt_->AppendMetrics(MetricsLine(opening));
      supervisor_.EvaluatedAtStart(*opening.eval_loss);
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
      best = evals_.Add(step, evaluate(outcome.record));
    }
    if (leads()) {
      attempt_->AppendMetrics(MetricsLine(outcome.record));
      supervisor_.Stepped(outcome.record);
    }
    saver_->Check();
    if (votes.stop || votes.save || Finished() || every(job_.checkpoint_every_steps) ||
        (best && job_.keep_best)) {
      supervisor_.Entered(Phase::kSaving);
      engine_->streams().waits().IdleOn(kOnCheckpoint);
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
  team_->FromAll("tracing");
  stepper.RestartClock();
  Stepper::Outcome outcome =
      stepper.Train(batch, job_.optimizer.AtStep(done_, inputs_.batches.steps()), wants_save);
  ProfileFacts facts = stepper.FactsOf(batch, outcome);
  const double worked = facts.seconds - facts.waits[kOnGather] - facts.waits[kOnReduce];
  for (const std::string& seconds : team_->FromAll(std::to_string(worked))) {
    facts.rank_seconds.push_back(std::stod(seconds));
  }
  // A profile is not worth failing the job for.
  try {
    if (leads()) {
      const std::string name = std::format("step-{}.json", done_);
      FinishTrace(attempt_->dir() / name);
      Profile profile = AnalyseTrace(ReadFile(attempt_->dir() / name), facts);
      profile.trace_path = attempt_->PublishFile(name, "profiles");
      supervisor_.Profiled(profile);
    }
  } catch (const std::exception& error) {
    supervisor_.Warn(std::format("cannot profile step {}: {}", done_, error.what()));
  }
  team_->FromAll("traced");
  stepper.RestartClock();
  return outcome;
}

// From a checkpoint, so that no rank needs another's memory.
void Trainer::Export() {
  const int step = job_.keep_best ? evals_.best_step : done_;
  const fs::path checkpoint = folder_.CheckpointDir(step);
  const fs::path staging = folder_.AttemptDir(inputs_.Record(seat_.attempt));
  team_->FromAll("saved");
  supervisor_.Entered(Phase::kExporting);
  Exists(checkpoint);
  auto found = step == done_ ? CheckpointReader(checkpoint) : Verified(checkpoint);
  if (const auto* damage = std::get_if<std::string>(&found)) {
    throw JobError(
        "output.keep_best",
        std::format(
            "the best checkpoint, of step {}, is damaged: {}; `temper export` can write another",
            step, *damage));
  }
  Exporter exporter(job_, inputs_.model, std::get<CheckpointReader>(std::move(found)),
                    folder_.dir() / kOverlayName);
  for (const std::string& name : ExportNames(inputs_.model)) {
    const bool wanted = leads() && !FinalExport(inputs_, name);
    if (wanted) fs::create_directory(staging / name);
    if (team_->FromLeader(wanted ? "wanted" : "").empty()) continue;
    if (name == kModelName) {
      exporter.WriteWeights(staging / name, seat_.rank, job_.ranks);
      team_->FromAll("exported");
    }
    if (!leads()) continue;
    name == kModelName ? exporter.WriteRestOfModel(staging / name, folder_.dir() / name)
                       : exporter.WriteAdapter(staging / name, folder_.dir() / name);
    attempt_->PublishExport(name, {done_, step, done_ < inputs_.batches.steps()});
  }
  exported_step_ = step;
}

}  // namespace temper::engine

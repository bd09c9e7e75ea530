#include "engine/tasks/trainer.h"

#include <algorithm>
#include <chrono>
#include <format>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/core/error.h"
#include "engine/device/trace.h"
#include "engine/tasks/evaluation.h"
#include "engine/tasks/plan.h"

namespace temper::engine {
namespace {

constexpr auto kSaveInterval = std::chrono::minutes(30);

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
  if (step.evaluation) line["eval_loss"] = step.evaluation->metrics.loss;
  for (const auto& [name, value] : step.named) line[name] = value;
  if (!step.evaluation || step.evaluation->datasets.size() < 2) return line.dump();
  for (const Evaluation::Part& part : step.evaluation->datasets) {
    nlohmann::ordered_json entry = {{"name", part.name},
                                    {"loss", part.metrics.loss},
                                    {"token_accuracy", part.metrics.token_accuracy}};
    entry.update(nlohmann::ordered_json(part.metrics.named));
    line["eval_datasets"].push_back(std::move(entry));
  }
  return line.dump();
}

}  // namespace

Trainer::Trainer(Runner& runner)
    : runner_(runner),
      inputs_(runner.inputs()),
      job_(inputs_.job),
      supervisor_(runner.supervisor()),
      folder_(job_.output_dir) {}

TrainingResult Trainer::Run() {
  if (leads()) Claim();
  const auto complete = leads() ? FinalExports(inputs_) : std::nullopt;
  const auto steps = nlohmann::json::parse(runner_.team().FromLeader(
      complete ? std::format("[{}, {}]", complete->last_step, complete->step) : "[]"));
  if (steps.empty()) {
    runner_.Connect();
    if (ScoreAndLoad()) {
      Announce();
      Train();
      End();
    }
  } else {
    done_ = steps[0];
    exported_step_ = steps[1];
    if (leads()) {
      supervisor_.Warn(folder_.dir().string() +
                       " already holds this job's model; nothing was trained");
    }
  }
  if (leads()) attempt_->Release();
  return Result();
}

TrainingResult Trainer::Result() const {
  TrainingResult result{.step = done_, .paused = exported_step_ == 0};
  // Another rank may get here while rank 0 still publishes and deletes checkpoints.
  if (leads()) result.checkpoints = folder_.Checkpoints();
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
  folder_.RequireUsableBy(inputs_.Record(runner_.seat().attempt));
  RequireCheckpointToContinue(inputs_);
  attempt_.emplace(folder_, inputs_.Record(runner_.seat().attempt));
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

std::optional<CheckpointReader> Trainer::FindCheckpoint() {
  const std::string& eval_data = job_.eval.fingerprint;
  evals_ = {.data = eval_data};
  const auto steps = nlohmann::json::parse(
      runner_.team().FromLeader(nlohmann::json(folder_.CheckpointSteps()).dump()));
  for (const int step : steps) {
    const fs::path dir = folder_.CheckpointDir(step);
    auto found = runner_.Verified(dir);
    if (const auto* damage = std::get_if<std::string>(&found)) {
      if (!leads()) continue;
      supervisor_.Warn(std::format("skipping the damaged checkpoint of step {}, now at {}: {}",
                                   step, attempt_->SetAside(dir, "damaged").string(), *damage));
      continue;
    }
    const Manifest& manifest = std::get<CheckpointReader>(found).manifest();
    RequireSameJob(inputs_.identity, manifest.job, dir);
    done_ = manifest.step;
    // Losses on other examples cannot be compared with those to come.
    if (manifest.evals.data.empty() || manifest.evals.data == eval_data) evals_ = manifest.evals;
    evals_.data = eval_data;
    return std::get<CheckpointReader>(std::move(found));
  }
  return std::nullopt;
}

bool Trainer::ScoreAndLoad() {
  if (auto found = FindCheckpoint()) resumed_.emplace(*std::move(found));
  scorer_.emplace(runner_, attempt_ ? &*attempt_ : nullptr, done_);
  const bool scores = !scorer_->complete();
  if (scores) {
    job_.HasReference() ? runner_.LoadStart() : runner_.LoadTeacher();
    if (!scorer_->Run()) return false;
  }
  if (resumed_) {
    runner_.Load(*resumed_, /*resumes=*/true);
  } else if (!scores || !job_.HasReference()) {
    runner_.LoadStart();
  }
  saver_.emplace(
      runner_.engine(),
      Saver::Options{
          .job = inputs_.identity,
          .keep = job_.keep_checkpoints,
          .keep_best = job_.keep_best,
          .attempt_dir = AttemptDir(),
          .attempt = attempt_ ? &*attempt_ : nullptr,
          .store_address = runner_.team().store_address(),
          .spare_host_bytes = runner_.engine().plan().host_limit - runner_.HostBytes(),
          .await_room =
              [this](int64_t bytes) { supervisor_.AwaitHostMemory(runner_.HostBytes() + bytes); },
          .published =
              [this](int step, int64_t bytes) {
                supervisor_.Saved({step, folder_.CheckpointDir(step), bytes});
              }});
  return true;
}

void Trainer::Announce() {
  StartRecord start = runner_.Describe();
  start.resumed_step = done_;
  start.steps = inputs_.batches.steps();
  if (leads()) {
    attempt_->StartMetricsAfter(done_);
    attempt_->StartRowLossesAfter(done_, job_.train.files);
    start.checkpoints = folder_.Checkpoints();
  }
  supervisor_.Started(start);
}

void Trainer::Train() {
  const int steps = inputs_.batches.steps();
  Stepper stepper(inputs_, scorer_->train(), runner_.diagnostics(), runner_.engine(), supervisor_,
                  runner_.seat().rank, job_.ranks);
  const auto evaluate = [&](StepRecord& record) {
    supervisor_.Entered(Phase::kEvaluating);
    stepper.OffTheClock([&] { record.evaluation = Evaluate(runner_, scorer_->eval(), done_); });
    const StepMetrics& metrics = record.evaluation.value().metrics;
    record.named["eval_token_accuracy"] = metrics.token_accuracy;
    for (const auto& [name, value] : metrics.named) record.named["eval_" + name] = value;
    return metrics.loss;
  };
  if (inputs_.eval && done_ == 0) {
    StepRecord opening;
    evaluate(opening);
    if (leads()) {
      attempt_->AppendMetrics(MetricsLine(opening));
      supervisor_.EvaluatedAtStart(opening.evaluation->metrics.loss);
      supervisor_.Evaluated(*opening.evaluation);
    }
  }
  auto last_save = std::chrono::steady_clock::now();
  for (Votes votes; !Finished();) {
    supervisor_.Entered(Phase::kTraining);
    const int step = ++done_;
    const auto every = [&](int period) { return period > 0 && step % period == 0; };
    const Batch batch = inputs_.batches.Step(step);
    const bool overdue = job_.checkpoint_every_steps == 0 &&
                         std::chrono::steady_clock::now() - last_save >= kSaveInterval;
    Stepper::Outcome outcome =
        votes.trace ? TracedStep(stepper, batch, overdue)
                    : stepper.Train(batch, job_.optimizer.AtStep(step, steps), overdue);
    if (leads()) attempt_->AppendRowLosses(step, stepper.RowLossesOf(outcome.sums));
    outcome.RequireFinite();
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
    if (votes.stop || Finished()) break;
    if (votes.save || every(job_.checkpoint_every_steps) || (best && job_.keep_best)) {
      supervisor_.Entered(Phase::kSaving);
      stepper.OffTheClock([&] {
        runner_.engine().streams().waits().IdleOn(kOnCheckpoint);
        saver_->Start(step, evals_, {});
      });
      last_save = std::chrono::steady_clock::now();
    }
  }
  runner_.engine().AwaitUpdate();
}

void Trainer::End() {
  const Saver::Purpose purpose{.checkpoint = !Finished() || job_.final_checkpoint,
                               .exports = Finished() && StepToExport() == done_};
  supervisor_.Entered(Phase::kSaving);
  if (Trained() && (purpose.checkpoint || purpose.exports)) saver_->Start(done_, evals_, purpose);
  runner_.Release(saver_->held_bytes());
  saver_->Wait();
  if (Finished()) Export();
  runner_.AwaitRelease();
}

// Only rank 0 traces. Starting and ending that takes a while, which the step's time leaves out.
Stepper::Outcome Trainer::TracedStep(Stepper& stepper, const Batch& batch, bool wants_save) {
  stepper.OffTheClock([&] {
    if (leads()) StartTrace(job_.gpu);
    runner_.team().FromAll("tracing");
  });
  Stepper::Outcome outcome =
      stepper.Train(batch, job_.optimizer.AtStep(done_, inputs_.batches.steps()), wants_save);
  stepper.OffTheClock([&] { PublishProfile(stepper.FactsOf(batch, outcome)); });
  return outcome;
}

void Trainer::PublishProfile(ProfileFacts facts) {
  const double worked = facts.seconds - facts.waits[kOnGather] - facts.waits[kOnReduce];
  for (const std::string& seconds : runner_.team().FromAll(std::to_string(worked))) {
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
  runner_.team().FromAll("traced");
}

// From this rank's snapshot if that has them all, and else from files, so that no rank needs
// another's memory.
TrainedWeights Trainer::WeightsToExport(int step) {
  if (const SavedState* state = saver_->whole_weights()) {
    return {step, [state](const std::string& tensor, int64_t first, std::span<float> out) {
              state->Read(kMasterWeights, tensor, first, out);
            }};
  }
  if (resumed_ && resumed_->manifest().step == step && !Trained()) return WeightsIn(*resumed_);
  const bool staged = step == done_ && !job_.final_checkpoint;
  auto found = runner_.Verified(staged ? saver_->Staged(step) : folder_.CheckpointDir(step));
  const auto* damage = std::get_if<std::string>(&found);
  if (damage == nullptr) return WeightsIn(std::get<CheckpointReader>(std::move(found)));
  if (step == done_) {
    throw Error(Owner::kPassing, Cause::kSave,
                std::format("step {} does not read back as it was saved: {}", step, *damage));
  }
  throw JobError(
      "output.keep_best",
      std::format(
          "the best checkpoint, of step {}, is damaged: {}; `temper export` can write another",
          step, *damage));
}

void Trainer::Export() {
  const int step = StepToExport();
  const fs::path staging = AttemptDir();
  if (leads()) attempt_->SyncMetrics();
  runner_.team().FromAll("saved");
  supervisor_.Entered(Phase::kExporting);
  Exporter exporter(job_, inputs_.model, WeightsToExport(step), folder_.dir() / kOverlayName);
  for (const std::string& name : ExportNames(inputs_.model)) {
    // Steps that were made again may have rounded otherwise, and the exports must agree.
    const bool wanted = leads() && (Trained() || !FinalExport(inputs_, name));
    if (wanted) fs::create_directory(staging / name);
    if (runner_.team().FromLeader(wanted ? "wanted" : "").empty()) continue;
    if (name == kModelName) {
      exporter.WriteWeights(staging / name, runner_.seat().rank, job_.ranks);
      runner_.team().FromAll("exported");
    }
    if (!leads()) continue;
    name == kModelName ? exporter.WriteRestOfModel(staging / name, folder_.dir() / name)
                       : exporter.WriteAdapter(staging / name, folder_.dir() / name);
    attempt_->PublishExport(name, {done_, step, done_ < inputs_.batches.steps()});
  }
  exported_step_ = step;
}

}  // namespace temper::engine

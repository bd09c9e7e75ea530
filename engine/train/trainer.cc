#include "engine/train/trainer.h"

#include <algorithm>
#include <chrono>
#include <format>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/checkpoint/export.h"
#include "engine/core/error.h"
#include "engine/device/cuda_device.h"
#include "engine/train/job_plan.h"
#include "engine/train/load.h"
#include "engine/train/stepper.h"

namespace temper {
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
  const int steps = inputs_.batches.steps();
  Join();
  Claim();
  int done = steps;
  if (FromLeader(fs::exists(folder_.ModelDir()) ? "done" : "").empty()) {
    Allocate();
    done = Load();
    Announce(done);
    done = Train(done);
    if (done == steps) Export(done);
  } else if (leads()) {
    supervisor_.Warn(folder_.dir().string() +
                     " already holds this job's model; nothing was trained");
  }
  Leave();
  return {done, done == steps ? folder_.ModelDir() : fs::path()};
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
  engine_.emplace(inputs_.config, inputs_.source.layout(), plan_, topology, job_.engine, *device_,
                  communicator_.get());
  saver_.emplace(*engine_, Saver::Options{.job = inputs_.identity,
                                          .keep = job_.keep_checkpoints,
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

int Trainer::Load() {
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
    LoadCheckpoint(reader, *engine_);
    return reader.manifest().step;
  }
  LoadSource(inputs_.source, job_.batches.seed, *engine_);
  return 0;
}

void Trainer::Announce(int done) {
  StartRecord start{.device_name = device_->Name(),
                    .memory = plan_,
                    .resumed_step = done,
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
  if (leads()) attempt_->StartMetricsAfter(done);
  supervisor_.Started(start);
}

int Trainer::Train(int done) {
  const int steps = inputs_.batches.steps();
  Stepper stepper(inputs_, plan_, *engine_, supervisor_, placement_.rank, job_.ranks);
  auto last_save = std::chrono::steady_clock::now();
  for (bool stop = false; done < steps && !stop;) {
    supervisor_.Entered(Phase::kTraining);
    const int step = ++done;
    const auto every = [&](int period) { return period > 0 && step % period == 0; };
    const Batch batch = inputs_.batches.Step(step);
    const bool overdue = job_.checkpoint_every_steps == 0 &&
                         std::chrono::steady_clock::now() - last_save >= kSaveInterval;
    Stepper::Outcome outcome = stepper.Train(batch, job_.optimizer.AtStep(step, steps), overdue);
    stop = outcome.stop;

    if (inputs_.eval && (step == steps || every(job_.eval_every_steps) ||
                         (job_.eval_every_steps == 0 && batch.ends_epoch))) {
      supervisor_.Entered(Phase::kEvaluating);
      outcome.record.eval_loss = stepper.Evaluate();
      stepper.RestartClock();
    }
    if (leads()) {
      attempt_->AppendMetrics(MetricsLine(outcome.record));
      supervisor_.Stepped(outcome.record);
    }
    saver_->Check();
    if (stop || step == steps || outcome.save || every(job_.checkpoint_every_steps)) {
      supervisor_.Entered(Phase::kSaving);
      saver_->Start(step);
      last_save = std::chrono::steady_clock::now();
      stepper.RestartClock();
    }
  }
  saver_->Wait();
  return done;
}

// From the last checkpoint, so that no rank needs another's memory.
void Trainer::Export(int step) {
  const fs::path staged = folder_.AttemptDir(record_) / "model";
  if (leads()) fs::create_directory(staged);
  FromAll("saved");
  supervisor_.Entered(Phase::kExporting);
  CheckpointReader checkpoint(folder_.CheckpointDir(step));
  ExportWeights(inputs_.source, checkpoint, staged, placement_.rank, job_.ranks);
  FromAll("exported");
  if (!leads()) return;
  ExportOtherFiles(inputs_.source, job_.export_overlay_dir, job_.readme(folder_.ModelDir(), step),
                   staged);
  attempt_->PublishModel(staged);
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

}  // namespace temper

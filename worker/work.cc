#include "worker/work.h"

#include <csignal>

#include "absl/strings/str_join.h"
#include "common/job.h"

namespace temper {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMaxPreviewBytes = 32 << 20;
constexpr int kMaxLinkDepth = 4;
// How long a rank has to exit after its last message, and to explain itself after another's
// failure.
constexpr std::chrono::seconds kExitPatience(10);
constexpr std::chrono::seconds kPeerPatience(5);

absl::Status CheckLinks(const fs::path& dir, const std::vector<std::string>& folders,
                        const std::string& field) {
  std::error_code error;
  fs::recursive_directory_iterator next(dir, fs::directory_options::follow_directory_symlink,
                                        error);
  for (; !error && next != fs::end(next); next.increment(error)) {
    if (next.depth() >= kMaxLinkDepth) next.disable_recursion_pending();
    if (std::error_code gone; !next->is_symlink(gone) || IsUnder(next->path(), folders)) continue;
    return WithField(
        absl::PermissionDeniedError(absl::StrCat(
            next->path().string(), " is a link that leads outside the team's folders")),
        field);
  }
  return absl::OkStatus();
}

// Keeps the task to its team's folders, cache and hub token. Paths are checked again for each task,
// since links can change while a job waits.
absl::Status Confine(const v1::Task& task, StageOptions& options) {
  const v1::Task::Confinement& team = task.confinement();
  options.allowed_roots.assign(team.folders().begin(), team.folders().end());
  ABSL_RETURN_IF_ERROR(CheckPaths(task.spec(), options.allowed_roots));
  ABSL_RETURN_IF_ERROR(CheckLinks(task.spec().output().dir(), options.allowed_roots, "output.dir"));
  const v1::ModelSpec& model = task.spec().model();
  for (const auto& [field, dir] :
       {std::pair("model.source", model.source()), std::pair("model.adapter", model.adapter())}) {
    if (!dir.starts_with('/')) continue;
    ABSL_RETURN_IF_ERROR(CheckLinks(dir, options.allowed_roots, field));
  }
  options.cache_dir = fs::absolute(options.cache_dir) / "teams" / team.team();
  Environment& environment = options.prepare_environment;
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE",
                           "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "HF_ASSETS_CACHE"}) {
    environment[name] = std::nullopt;
  }
  environment["HF_HOME"] = (options.cache_dir / "huggingface").string();
  if (!team.hub_token().empty()) environment["HF_TOKEN"] = team.hub_token();
  return absl::OkStatus();
}

absl::Status RunPreparing(Task& task, const StageOptions& options) {
  int64_t preview_bytes = 0;
  const StageListener listener{
      .cancelled = [&] { return task.killed() || preview_bytes > kMaxPreviewBytes; },
      .log = [&](const std::string& line) { task.Log(0, line); },
      .progress =
          [&](const v1::PrepareProgress& progress) {
            task.Update([&](v1::TaskReport& report) { *report.mutable_progress() = progress; });
          },
      .example =
          [&](const v1::PreviewExample& example) {
            preview_bytes += static_cast<int64_t>(example.ByteSizeLong());
            v1::TaskEvent event;
            *event.mutable_example() = example;
            task.Emit(std::move(event));
          },
      .warning = [&](const std::string& warning) { task.Warn(warning); }};
  const v1::Task& spec = task.spec();
  absl::StatusOr<v1::PreparedJob> job =
      spec.has_preview() ? Prepare(spec.spec(), &spec.preview(), options, listener)
                         : PrepareAndPlan(spec.spec(), spec.plan(), options, listener);
  if (preview_bytes > kMaxPreviewBytes) {
    return BadField("rows", "asks for more than the 32 MiB that a cluster previews at once");
  }
  ABSL_RETURN_IF_ERROR(job.status());
  for (std::string& warning : *job->mutable_inputs()->mutable_warnings()) {
    warning = task.Clean(warning);
  }
  task.Update([&](v1::TaskReport& report) { *report.mutable_prepared() = *job; });
  return absl::OkStatus();
}

// This host's ranks of one attempt.
class Ranks {
 public:
  explicit Ranks(Task& task) : task_(task) {}

  absl::Status Start(Placement& placement) {
    const v1::Task::Train& train = task_.spec().train();
    Environment& environment = placement.stages.rank_environment;
    // Each rank sees all the job's GPUs on this host, or NCCL could not use the links between them.
    environment["CUDA_VISIBLE_DEVICES"] = absl::StrJoin(placement.gpus, ",");
    environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID";
    if (GetEnv("OMP_NUM_THREADS").empty()) {
      environment["OMP_NUM_THREADS"] = absl::StrCat(placement.threads);
    }

    v1::RankTask start;
    *start.mutable_spec() = task_.spec().spec();
    *start.mutable_inputs() = train.inputs();
    start.set_job_id(task_.spec().job_id());
    v1::RankTask::Training& training = *start.mutable_train();
    training.set_attempt(train.attempt());
    training.set_listen_host(placement.address);
    for (const v1::Attempt::Host& host : train.hosts()) {
      for (int i = 0; i < host.devices_size(); ++i) training.add_hosts(host.worker());
    }
    const v1::Attempt::Host& here = train.hosts(train.host());
    for (int i = 0; i < here.devices_size(); ++i) {
      training.set_rank(here.first_rank() + i);
      training.set_gpu_index(placement.gpus.empty() ? 0 : i);
      ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Child> child, StartRank(start, placement.stages));
      ranks_.push_back({.number = training.rank(), .child = std::move(child)});
      task_.Heard(training.rank(), nullptr);
    }
    return absl::OkStatus();
  }

  void Supervise() {
    std::vector<Child*> children;
    children.reserve(ranks_.size());
    for (const Rank& rank : ranks_) children.push_back(rank.child.get());
    while (!std::ranges::all_of(children, &Child::ended)) {
      Child::Poll(children);
      for (Rank& rank : ranks_) Read(rank);
      for (Rank& rank : ranks_) Command(rank);
    }
  }

 private:
  struct Rank {
    int number = 0;
    std::unique_ptr<Child> child;
    std::string last_line;
    bool knows_rendezvous = false;
    bool knows_pause = false;
    int traces = 0;
    // It has sent its last message, or we have killed it: its end needs no explaining.
    bool done = false;
  };

  void KillAllAfter(Clock::duration patience) {
    kill_time_ = std::min(kill_time_, Clock::now() + patience);
  }

  void Fail(Rank& rank, const v1::Failure& failure) {
    rank.done = true;
    task_.Fail(failure, rank.number);
    KillAllAfter(failure.kind() == v1::FAILURE_KIND_PEER ? kPeerPatience : Clock::duration(0));
  }

  void Read(Rank& rank) {
    while (std::optional<std::string> line = rank.child->NextLogLine()) {
      task_.Log(rank.number, *line);
      if (!line->empty()) rank.last_line = *std::move(line);
    }
    while (const std::optional<std::string> frame = rank.child->NextFrame()) {
      v1::RankEvent event;
      if (!event.ParseFromString(*frame)) {
        *event.mutable_failure() = ToFailure(absl::InternalError("a rank sent a bad message"));
      }
      if (!rank.done) Handle(rank, event);
    }
    if (rank.child->ended() && !rank.done) {
      const std::string who = absl::StrCat("rank ", rank.number);
      Fail(rank, ToFailure(UnexplainedEnd(who, *rank.child, rank.last_line)));
    }
    if (rank.done) task_.RankEnded(rank.number);
  }

  void Handle(Rank& rank, const v1::RankEvent& event) {
    task_.Heard(rank.number, event.has_status() ? &event.status() : nullptr);
    if (event.has_warning()) task_.Warn(event.warning());
    if (event.has_failure()) Fail(rank, event.failure());
    if (event.has_finished()) rank.done = true;
    if (std::ranges::all_of(ranks_, &Rank::done)) KillAllAfter(kExitPatience);
    if (rank.number != 0 || event.has_status()) return;

    v1::TaskEvent forwarded;
    if (event.has_step()) *forwarded.mutable_step() = event.step();
    if (event.has_checkpoint()) *forwarded.mutable_checkpoint() = event.checkpoint();
    if (event.has_profile()) *forwarded.mutable_profile() = event.profile();
    if (event.has_initial_eval_loss()) forwarded.set_initial_eval_loss(event.initial_eval_loss());
    if (forwarded.event_case() != v1::TaskEvent::EVENT_NOT_SET) {
      return task_.Emit(std::move(forwarded));
    }
    task_.Update([&](v1::TaskReport& report) {
      if (event.has_rendezvous()) report.set_rendezvous(event.rendezvous());
      if (event.has_started()) *report.mutable_started() = event.started();
      if (event.has_finished()) *report.mutable_finished() = event.finished();
    });
  }

  void Command(Rank& rank) {
    if (task_.killed() || Clock::now() >= kill_time_) {
      rank.done = true;
      return rank.child->Signal(SIGKILL);
    }
    v1::RankCommand command;
    if (rank.number != 0 && !rank.knows_rendezvous && !task_.rendezvous().empty()) {
      rank.knows_rendezvous = true;
      command.set_rendezvous(task_.rendezvous());
      rank.child->SendFrame(command.SerializeAsString());
    }
    if (task_.paused() && !std::exchange(rank.knows_pause, true)) {
      command.mutable_pause();
      rank.child->SendFrame(command.SerializeAsString());
    }
    if (const int traces = task_.traces(); rank.number == 0 && traces > rank.traces) {
      rank.traces = traces;
      command.mutable_trace();
      rank.child->SendFrame(command.SerializeAsString());
    }
  }

  Task& task_;
  std::vector<Rank> ranks_;
  Clock::time_point kill_time_ = Clock::time_point::max();
};

absl::Status TryWork(Task& task, Placement& placement) {
  if (task.spec().has_confinement()) {
    ABSL_RETURN_IF_ERROR(Confine(task.spec(), placement.stages));
  }
  if (!task.spec().has_train()) return RunPreparing(task, placement.stages);
  Ranks ranks(task);
  ABSL_RETURN_IF_ERROR(ranks.Start(placement));
  ranks.Supervise();
  return absl::OkStatus();
}

}  // namespace

void DoWork(Task& task, Placement placement) {
  if (task.killed()) return;
  const absl::Status status = TryWork(task, placement);
  if (!status.ok() && !absl::IsCancelled(status)) task.Fail(ToFailure(status));
}

}  // namespace temper

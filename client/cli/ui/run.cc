#include "client/cli/ui/run.h"

#include <sys/stat.h>

#include <future>

#include "absl/time/clock.h"
#include "common/text.h"
#include "curves/report_record.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/struct.pb.h"

namespace temper {
namespace {

constexpr size_t kLargestRecord = 1 << 20;

std::map<std::string, std::string> ReadIdentity(const fs::path& dir) {
  google::protobuf::Struct record;
  std::map<std::string, std::string> identity;
  const std::string json = ReadAt(OpenPlainFile(dir / "temper.json"), 0, kLargestRecord);
  if (!google::protobuf::json::JsonStringToMessage(json, &record).ok()) return identity;
  for (const auto& [field, value] :
       (*record.mutable_fields())["identity"].struct_value().fields()) {
    identity[field] = value.string_value();
  }
  return identity;
}

class FolderRun : public Run {
 public:
  explicit FolderRun(const fs::path& dir) : dir_(dir), metrics_(dir) {}

 private:
  absl::Status Refresh(RunView& view) override {
    if (!IsOutputFolder(dir_)) {
      return absl::NotFoundError(
          dir_.string() + " is no job's output folder: it has no metrics.jsonl or temper.json");
    }
    view.job = JobInFolder(dir_);
    view.identity = ReadIdentity(dir_);
    return metrics_.Read([&] { Forget(); }, [&](Step step) { Add(std::move(step)); });
  }

  const fs::path dir_;
  MetricsFile metrics_;
};

class ClusterRun : public Run {
 public:
  ClusterRun(Client client, std::string id) : client_(std::move(client)), id_(std::move(id)) {}

 private:
  absl::Status Refresh(RunView& view) override {
    ABSL_ASSIGN_OR_RETURN(view.job, client_.GetJob(id_));
    const v1::JobProgress& progress = view.job.progress();
    if (progress.has_initial_eval_loss() && !std::exchange(has_step_zero_, true)) {
      Add({.number = 0, .metrics = {{"eval_loss", progress.initial_eval_loss()}}});
      sequence_ = 0;
    }
    for (bool more = true; more;) {
      ABSL_ASSIGN_OR_RETURN(const v1::ListJobStepsResponse page,
                            client_.ListJobSteps(id_, sequence_));
      for (const v1::StepMetrics& step : page.steps()) Add(reader_.FromMessage(step));
      sequence_ = page.sequence();
      more = page.more();
    }
    return absl::OkStatus();
  }

  const Client client_;
  const std::string id_;
  StepReader reader_;
  int64_t sequence_ = 0;
  bool has_step_zero_ = false;
};

}  // namespace

std::unique_ptr<Run> Run::InFolder(const fs::path& dir) { return std::make_unique<FolderRun>(dir); }

std::unique_ptr<Run> Run::OnCluster(const Client& client, const std::string& id) {
  return std::make_unique<ClusterRun>(client, id);
}

void Run::Add(Step step) {
  while (!steps_.empty() && steps_.back().number >= step.number) steps_.pop_back();
  if (steps_.size() < folded_) {
    history_ = {};
    folded_ = 0;
  }
  steps_.push_back(std::move(step));
}

void Run::Forget() {
  steps_.clear();
  history_ = {};
  folded_ = 0;
}

absl::StatusOr<RunView> Run::View(std::optional<StepRange> range) {
  const absl::MutexLock lock(mutex_);
  RunView view;
  ABSL_RETURN_IF_ERROR(Refresh(view));
  if (range) {
    auto next = std::ranges::lower_bound(steps_, range->first, {}, &Step::number);
    for (; next != steps_.end() && next->number <= range->last; ++next) view.history.Add(*next);
    return view;
  }
  for (; folded_ < steps_.size(); ++folded_) history_.Add(steps_[folded_]);
  view.history = history_;
  return view;
}

absl::StatusOr<std::vector<RunView>> ViewAll(const std::vector<std::shared_ptr<Run>>& runs,
                                             std::optional<StepRange> range) {
  std::vector<std::future<absl::StatusOr<RunView>>> reading;
  reading.reserve(runs.size());
  for (const auto& run : runs) {
    reading.push_back(std::async(std::launch::async, &Run::View, run, range));
  }
  std::vector<RunView> views;
  for (auto& read : reading) {
    ABSL_ASSIGN_OR_RETURN(views.emplace_back(), read.get());
  }
  return views;
}

bool IsOutputFolder(const fs::path& dir) {
  std::error_code ignored;
  return fs::exists(dir / "metrics.jsonl", ignored) || fs::exists(dir / "temper.json", ignored);
}

v1::Job JobInFolder(const fs::path& dir) {
  v1::Job job = ReadRecord(dir).value_or(v1::Job());
  job.set_id(ToValidUtf8(dir.string()));
  std::error_code ignored;
  if (!job.state() &&
      (fs::exists(dir / "model", ignored) || fs::exists(dir / "adapter", ignored))) {
    job.set_state(v1::JOB_STATE_SUCCEEDED);
  }
  MetricsFile metrics(dir);
  if (const std::optional<Step> last = metrics.Last()) {
    v1::JobProgress& progress = *job.mutable_progress();
    progress.set_step(static_cast<int32_t>(last->number));
    if (const auto loss = last->Find("eval_loss")) progress.set_eval_loss(*loss);
    if (const auto loss = last->Find("loss")) {
      progress.mutable_last_step()->set_loss(*loss);
      progress.mutable_last_step()->set_tokens_per_second(
          last->Find("tokens_per_second").value_or(0));
    }
  }
  struct stat file{};
  if (stat((dir / "metrics.jsonl").c_str(), &file) != 0) return job;
  job.mutable_end_time()->set_seconds(file.st_mtime);
  // Nothing in a folder tells a live job from one that was killed.
  if (job.state() == v1::JOB_STATE_RUNNING) {
    const absl::Duration age = absl::Now() - absl::FromTimeT(file.st_mtime);
    job.set_status("its last step was " + FormatSeconds(absl::ToDoubleSeconds(age)) + " ago");
  }
  return job;
}

}  // namespace temper

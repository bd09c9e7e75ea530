#include "server/job_table.h"

#include "absl/log/absl_log.h"
#include "absl/time/clock.h"
#include "common/job.h"
#include "common/text.h"

namespace temper {
namespace {

constexpr int64_t kMaxLogLines = 200'000;

std::string Demand(const v1::Job& job) {
  const bool gpu = job.spec().resources().device() == v1::DEVICE_CUDA;
  return Plural(job.spec().resources().ranks(), gpu ? "GPU" : "CPU rank");
}

std::string WhyQueued(const JobEntry& entry) {
  const v1::Job& job = entry.job();
  switch (entry.wait) {
    case scheduler::Wait::kFleetTooSmall:
      return absl::StrCat(
          "cannot run on this fleet: it needs ", Demand(job),
          job.spec().resources().device() == v1::DEVICE_CUDA
              ? absl::StrCat(" of one model with ", FormatBytes(job.plan().min_memory_bytes()),
                             " or more each")
              : "",
          ", and the workers in service do not have that many");
    case scheduler::Wait::kQuotaTooSmall:
      return absl::StrCat("cannot run: it needs ", Demand(job), ", more than team ", job.team(),
                          "'s whole quota");
    case scheduler::Wait::kQuotaInUse:
      return absl::StrCat("waiting for team ", job.team(), "'s quota, which earlier jobs hold");
    case scheduler::Wait::kOthersYielding:
      return "waiting for other jobs to save and give way";
    default:
      return absl::StrCat("waiting for ", Demand(job));
  }
}

std::string WhatRuns(const JobEntry& entry) {
  const v1::JobRecord::Run& run = entry.record.run();
  if (run.has_failure()) return "stopping: " + run.failure().message();
  if (run.pause_requested()) return "saving, to pause";
  if (!run.yield_reason().empty()) return "saving, " + run.yield_reason();
  if (!entry.watch.ranks.empty()) {
    const v1::RankPhase phase = entry.watch.ranks.begin()->second.status().phase();
    // Phases come once a second, so one may be older than the news that the ranks have started.
    const v1::RankPhase stale = run.started() ? v1::RANK_PHASE_LOADING : v1::RANK_PHASE_UNSPECIFIED;
    if (phase > stale) return ShortName(phase);
  }
  return run.started() ? "training" : "starting";
}

std::string Success(const v1::Job& job) {
  std::string text = DescribeResults(job.model_dir(), job.adapter_dir());
  if (job.stopped_early()) {
    absl::StrAppend(&text, "; training stopped early, at step ", job.progress().step());
  }
  if (job.exported_step() != 0 && job.exported_step() != job.progress().step()) {
    absl::StrAppend(&text, "; it is from step ", job.exported_step(), ", which evaluated best");
  }
  return text;
}

std::string Status(const JobEntry& entry) {
  const v1::Job& job = entry.job();
  if (IsActive(job.state()) && entry.record.has_retry_time()) {
    return absl::StrCat("waiting to try again after ", Plural(entry.record.failures(), "failure"));
  }
  switch (job.state()) {
    case v1::JOB_STATE_PREPARING:
      return entry.record.has_run() ? Describe(entry.watch.progress)
                                    : "waiting for a worker to prepare it";
    case v1::JOB_STATE_QUEUED:
      return WhyQueued(entry);
    case v1::JOB_STATE_RUNNING:
      return WhatRuns(entry);
    case v1::JOB_STATE_FAILED:
      return job.failure().message();
    case v1::JOB_STATE_SUCCEEDED:
      return Success(job);
    default:
      return absl::StrCat(ShortName(job.state()), " at step ", job.progress().step());
  }
}

v1::JobProgress Progress(const JobEntry& entry) {
  v1::JobProgress progress = entry.job().progress();
  if (entry.job().state() == v1::JOB_STATE_RUNNING && entry.record.step_seconds() > 0) {
    progress.set_seconds_left((progress.steps() - progress.step()) * entry.record.step_seconds());
  }
  return progress;
}

}  // namespace

google::protobuf::Timestamp ToTimestamp(absl::Time time) {
  google::protobuf::Timestamp stamp;
  const int64_t milliseconds = absl::ToUnixMillis(time);
  stamp.set_seconds(milliseconds / 1000);
  stamp.set_nanos(static_cast<int>(milliseconds % 1000) * 1'000'000);
  return stamp;
}

absl::Time FromTimestamp(const google::protobuf::Timestamp& time) {
  return absl::FromUnixSeconds(time.seconds()) + absl::Nanoseconds(time.nanos());
}

v1::Job View(const JobEntry& entry) {
  v1::Job job = entry.job();
  job.set_status(Status(entry));
  *job.mutable_progress() = Progress(entry);
  return job;
}

v1::JobEvent StatusEvent(const JobEntry& entry) {
  v1::JobEvent event;
  event.set_sequence(entry.record.events());
  *event.mutable_time() = ToTimestamp(absl::Now());
  event.set_state(entry.job().state());
  event.set_status(Status(entry));
  *event.mutable_progress() = Progress(entry);
  return event;
}

absl::Status JobTable::Load(Store& store) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Store::Row> rows, store.ReadAll(Store::Table::kJobs));
  for (const Store::Row& row : rows) {
    v1::JobRecord record;
    if (!record.ParseFromString(row.data)) {
      return absl::DataLossError(absl::StrCat("the record of ", row.key, " is corrupt"));
    }
    Add(std::move(record));
  }
  changed_.clear();
  return absl::OkStatus();
}

absl::Status JobTable::Commit(Store& store, Store::Batch batch) {
  for (const JobEntry* entry : changed_) {
    batch.puts.push_back(
        {Store::Table::kJobs, {entry->job().id(), entry->record.SerializeAsString()}});
  }
  batch.appends = appended_;
  for (const std::string& id : removed_) batch.erasures.emplace_back(Store::Table::kJobs, id);
  ABSL_RETURN_IF_ERROR(store.Write(batch));
  changed_.clear();
  appended_.clear();
  removed_.clear();
  return absl::OkStatus();
}

void JobTable::Index(JobEntry& entry, bool present) {
  const v1::Job& job = entry.job();
  if (present) {
    by_state_[job.state()][entry.record.ticket()] = &entry;
  } else {
    by_state_[job.state()].erase(entry.record.ticket());
  }
  if (IsActive(job.state())) active_[job.team()] += present ? 1 : -1;
}

JobEntry& JobTable::Add(v1::JobRecord record, std::optional<Query> query) {
  if (record.ticket() == 0) record.set_ticket(last_ticket_ + 1);
  last_ticket_ = std::max(last_ticket_, record.ticket());
  JobEntry& entry = *(by_id_[record.job().id()] = std::make_unique<JobEntry>());
  entry.record = std::move(record);
  entry.query = std::move(query);
  Index(entry, true);
  if (entry.query) return entry;
  all_[entry.record.ticket()] = &entry;
  by_output_.emplace(entry.record.output_path(), &entry);
  if (!entry.record.request_id().empty()) {
    by_request_[{entry.job().team(), entry.record.request_id()}] = &entry;
  }
  Touch(entry);
  return entry;
}

void JobTable::Remove(JobEntry& entry) {
  const std::string id = entry.job().id();
  if (!entry.query) removed_.push_back(id);
  Index(entry, false);
  all_.erase(entry.record.ticket());
  by_output_.erase({entry.record.output_path(), &entry});
  by_request_.erase({entry.job().team(), entry.record.request_id()});
  changed_.erase(&entry);
  by_id_.erase(id);
}

void JobTable::Touch(JobEntry& entry) {
  if (!entry.query) changed_.insert(&entry);
}

void JobTable::SetState(JobEntry& entry, v1::JobState state) {
  v1::Job& job = entry.mutable_job();
  v1::JobEvent event;
  event.set_previous_state(job.state());
  Index(entry, false);
  job.set_state(state);
  Index(entry, true);
  job.clear_end_time();
  if (!IsActive(state) && state != v1::JOB_STATE_PAUSED) {
    *job.mutable_end_time() = ToTimestamp(absl::Now());
  }
  if (state == v1::JOB_STATE_QUEUED) {
    *entry.record.mutable_queue_time() = ToTimestamp(absl::Now());
    entry.wait = scheduler::Wait::kDevicesInUse;
  }
  AddEvent(entry, event);
  ABSL_LOG(INFO) << job.id() << " is " << ShortName(state) << ": " << Status(entry);
}

void JobTable::AddEvent(JobEntry& entry, const v1::JobEvent& detail) {
  if (entry.query) return;
  entry.record.set_events(entry.record.events() + 1);
  v1::JobEvent event = StatusEvent(entry);
  event.MergeFrom(detail);
  appended_.push_back(
      {entry.job().id(), Store::Journal::kEvents, event.sequence(), event.SerializeAsString()});
  Touch(entry);
}

void JobTable::AddLog(JobEntry& entry, v1::LogLine line) {
  if (entry.query || entry.record.log_lines() >= kMaxLogLines) return;
  entry.record.set_log_lines(entry.record.log_lines() + 1);
  line.set_sequence(entry.record.log_lines());
  if (line.sequence() == kMaxLogLines) line.set_text("the log is full; no more lines are kept");
  appended_.push_back(
      {entry.job().id(), Store::Journal::kLogs, line.sequence(), line.SerializeAsString()});
  Touch(entry);
}

JobEntry* JobTable::Find(const std::string& id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second.get();
}

JobEntry* JobTable::FindRequest(const std::string& team, const std::string& request_id) const {
  const auto found = by_request_.find({team, request_id});
  return found == by_request_.end() ? nullptr : found->second;
}

std::vector<JobEntry*> JobTable::Writers(const std::string& path, bool nested) const {
  const std::string start = nested ? path + "/" : path;
  std::vector<JobEntry*> writers;
  for (auto next = by_output_.lower_bound({start, nullptr}); next != by_output_.end(); ++next) {
    if (nested ? !next->first.starts_with(start) : next->first != start) break;
    writers.push_back(next->second);
  }
  return writers;
}

}  // namespace temper

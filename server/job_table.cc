#include "server/job_table.h"

#include "absl/log/absl_log.h"
#include "common/job.h"
#include "common/text.h"
#include "server/job_view.h"

namespace temper {
namespace {

constexpr int64_t kMaxLogLines = 200'000;
constexpr size_t kMaxLogLineBytes = 8192;

std::pair<v1::JobState, bool> IndexKey(const v1::JobRecord& record) {
  return {record.job().state(), IsLive(record)};
}

}  // namespace

absl::Status JobTable::Load() {
  ABSL_RETURN_IF_ERROR(IndexOldJobs(store_));
  ABSL_ASSIGN_OR_RETURN(totals_, CountJobs(store_));
  return VisitJobs(store_, {"live"}, [&](v1::JobRecord& record) {
    KeepStored(std::move(record));
    return absl::OkStatus();
  });
}

absl::Status JobTable::Commit(Store::Batch more) {
  const size_t kept = pending_.size();
  for (const JobEntry* entry : changed_) {
    pending_.push_back(
        Store::Put(Store::Table::kJobs, entry->job().id(), entry->record.SerializeAsString()));
    if (entry->indexed != IndexKey(entry->record)) IndexJob(entry->record, pending_);
  }
  std::ranges::move(more, std::back_inserter(pending_));
  absl::Status status = store_.Write(pending_);
  pending_.resize(status.ok() ? 0 : kept);
  if (!status.ok()) return status;
  for (JobEntry* entry : changed_) entry->indexed = IndexKey(entry->record);
  changed_.clear();
  return status;
}

void JobTable::Evict() {
  for (auto& [state, entries] : by_state_) {
    for (auto next = entries.begin(); !IsActive(state) && next != entries.end();) {
      JobEntry& entry = *(next++)->second;
      if (!entry.query && !IsLive(entry.record) && !changed_.contains(&entry)) Forget(entry);
    }
  }
}

absl::StatusOr<JobEntry*> JobTable::Create(v1::JobRecord record) {
  const size_t kept = pending_.size();
  JobEntry& entry = Add(std::move(record));
  SetState(entry, v1::JOB_STATE_PREPARING);
  absl::Status status = Commit();
  if (status.ok()) return &entry;
  pending_.resize(kept);
  Remove(entry);
  return status;
}

absl::Status JobTable::Change(JobEntry& entry, absl::FunctionRef<void()> change) {
  const size_t kept = pending_.size();
  v1::JobRecord before = entry.record;
  change();
  Touch(entry);
  absl::Status status = Commit();
  if (status.ok()) return status;
  pending_.resize(kept);
  Index(entry, -1);
  Tally(entry, -1);
  entry.record = std::move(before);
  Index(entry, 1);
  Tally(entry, 1);
  return status;
}

absl::Status JobTable::Delete(const std::vector<JobEntry*>& entries, Store::Batch more) {
  for (const JobEntry* entry : entries) EraseJob(entry->job().id(), more);
  ABSL_RETURN_IF_ERROR(Commit(std::move(more)));
  for (JobEntry* entry : entries) Remove(*entry);
  return absl::OkStatus();
}

void JobTable::Index(JobEntry& entry, int sign) {
  const v1::Job& job = entry.job();
  if (sign > 0) {
    by_state_[job.state()][entry.record.ticket()] = &entry;
  } else {
    by_state_[job.state()].erase(entry.record.ticket());
  }
  if (IsActive(job.state())) active_[job.team()] += sign;
}

void JobTable::Tally(const JobEntry& entry, int sign) {
  if (!entry.query) totals_.by_state[entry.job().state()] += sign;
}

JobEntry& JobTable::Keep(v1::JobRecord record, std::optional<Query> query) {
  JobEntry& entry = *(by_id_[record.job().id()] = std::make_unique<JobEntry>());
  entry.record = std::move(record);
  entry.query = std::move(query);
  Index(entry, 1);
  if (entry.query) return entry;
  all_[entry.record.ticket()] = &entry;
  by_output_.emplace(entry.record.output_path(), &entry);
  return entry;
}

JobEntry& JobTable::KeepStored(v1::JobRecord record) {
  JobEntry& entry = Keep(std::move(record), std::nullopt);
  entry.indexed = IndexKey(entry.record);
  return entry;
}

void JobTable::Forget(JobEntry& entry) {
  const std::string id = entry.job().id();
  Index(entry, -1);
  all_.erase(entry.record.ticket());
  by_output_.erase({entry.record.output_path(), &entry});
  changed_.erase(&entry);
  by_id_.erase(id);
}

JobEntry& JobTable::Add(v1::JobRecord record, std::optional<Query> query) {
  record.set_ticket(++totals_.last_ticket);
  JobEntry& entry = Keep(std::move(record), std::move(query));
  Tally(entry, 1);
  Touch(entry);
  return entry;
}

void JobTable::Remove(JobEntry& entry) {
  Tally(entry, -1);
  Forget(entry);
}

void JobTable::Touch(JobEntry& entry) {
  if (!entry.query) changed_.insert(&entry);
}

void JobTable::SetState(JobEntry& entry, v1::JobState state) {
  v1::Job& job = entry.mutable_job();
  v1::JobEvent detail;
  detail.set_previous_state(job.state());
  Index(entry, -1);
  Tally(entry, -1);
  job.set_state(state);
  Index(entry, 1);
  Tally(entry, 1);
  job.clear_end_time();
  if (!IsActive(state) && state != v1::JOB_STATE_PAUSED) {
    *job.mutable_end_time() = ToTimestamp(absl::Now());
  }
  if (state == v1::JOB_STATE_PAUSED) job.mutable_progress()->set_step(SavedStep(job));
  if (state == v1::JOB_STATE_QUEUED) {
    *entry.record.mutable_queue_time() = ToTimestamp(absl::Now());
    entry.wait = v1::WAIT_REASON_DEVICES;
    entry.position = 0;
  }
  if (entry.query) return;
  const v1::JobEvent event = AddEvent(entry, detail);
  if (listener_) listener_(entry, event, pending_);
  ABSL_LOG(INFO) << job.id() << " is " << ShortName(state) << ": " << Printable(event.status());
}

v1::JobEvent JobTable::AddEvent(JobEntry& entry, const v1::JobEvent& detail) {
  if (entry.query) return detail;
  entry.record.set_events(entry.record.events() + 1);
  v1::JobEvent event = StatusEvent(entry);
  event.MergeFrom(detail);
  pending_.push_back(Store::Append(entry.job().id(), Store::Journal::kEvents, event.sequence(),
                                   event.SerializeAsString()));
  Touch(entry);
  return event;
}

void JobTable::AddLog(JobEntry& entry, v1::LogLine line) {
  if (entry.query || entry.record.log_lines() >= kMaxLogLines) return;
  entry.record.set_log_lines(entry.record.log_lines() + 1);
  line.set_sequence(entry.record.log_lines());
  line.set_text(line.sequence() == kMaxLogLines ? "the log is full; no more lines are kept"
                                                : Abbreviate(line.text(), kMaxLogLineBytes));
  pending_.push_back(Store::Append(entry.job().id(), Store::Journal::kLogs, line.sequence(),
                                   line.SerializeAsString()));
  Touch(entry);
}

JobEntry* JobTable::Find(const std::string& id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second.get();
}

absl::StatusOr<JobEntry*> JobTable::Fetch(const JobFilter& filter) {
  ABSL_ASSIGN_OR_RETURN(std::optional<v1::JobRecord> record, ReadJob(store_, filter));
  if (!record) return nullptr;
  JobEntry* known = Find(record->job().id());
  return known != nullptr ? known : &KeepStored(*std::move(record));
}

absl::StatusOr<JobEntry*> JobTable::Fetch(const std::string& id) {
  if (JobEntry* known = Find(id)) return known;
  return Fetch(JobFilter{"job = ?", {id}});
}

absl::StatusOr<JobEntry*> JobTable::FetchRequest(const std::string& team,
                                                 const std::string& request_id) {
  if (request_id.empty()) return nullptr;
  return Fetch(JobFilter{"team = ? AND request_id = ?", {team, request_id}});
}

const JobEntry* JobTable::Writer(const std::string& path, const std::string& except) const {
  for (auto next = by_output_.lower_bound({path, nullptr});
       next != by_output_.end() && next->first == path; ++next) {
    const JobEntry& entry = *next->second;
    if (entry.job().id() == except) continue;
    if (IsActive(entry.job().state()) || entry.record.has_run()) return &entry;
  }
  return nullptr;
}

}  // namespace temper

#include "server/runs.h"

#include "absl/log/absl_log.h"
#include "absl/time/clock.h"
#include "common/job.h"
#include "common/text.h"

namespace temper {
namespace {

using Run = v1::JobRecord::Run;

constexpr int kKeptAttempts = 100;
constexpr int kKeptWarnings = 50;
// When a rank only blames a peer, the peer has this long to give the real cause.
constexpr double kPeerGraceSeconds = 3;

v1::Failure SystemFailure(std::string_view message) {
  return ToFailure(absl::InternalError(message));
}

void KeepLast(auto& list, int count) {
  if (list.size() > count) list.DeleteSubrange(0, list.size() - count);
}

v1::AttemptOutcome OutcomeOf(const Run& run) {
  if (run.cancelled()) return v1::ATTEMPT_OUTCOME_CANCELLED;
  // Rank 0 has published, so whatever befell the others afterwards costs nothing.
  if (!run.has_finished()) return v1::ATTEMPT_OUTCOME_FAILED;
  if (!run.finished().paused()) return v1::ATTEMPT_OUTCOME_SUCCEEDED;
  return run.pause_requested() ? v1::ATTEMPT_OUTCOME_PAUSED : v1::ATTEMPT_OUTCOME_PREEMPTED;
}

}  // namespace

void Runs::Adopt() {
  for (const auto& [ticket, entry] : jobs_.all()) {
    if (!entry->record.has_run()) continue;
    open_.insert(entry);
    for (const v1::JobRecord::Part& part : entry->record.run().parts()) {
      WorkerEntry& worker = fleet_[part.worker()];
      worker.report.set_name(part.worker());
      if (part.ended()) continue;
      worker.report.set_instance(part.instance());
      worker.tasks[entry->record.run().task_id()] = entry;
    }
  }
}

void Runs::Open(JobEntry& entry, const std::vector<WorkerEntry*>& workers) {
  Run& run = *entry.record.mutable_run();
  run.set_task_id(absl::StrCat(entry.job().id(), "/", RandomHex(6)));
  for (WorkerEntry* worker : workers) {
    v1::JobRecord::Part& part = *run.add_parts();
    part.set_worker(worker->name());
    part.set_instance(worker->report.instance());
    worker->tasks[run.task_id()] = &entry;
  }
  entry.watch = {.progress_time = now_};
  open_.insert(&entry);
  Changed(entry);
}

void Runs::StartPreparing(JobEntry& entry, WorkerEntry& worker) { Open(entry, {&worker}); }

void Runs::StartAttempt(JobEntry& entry, std::vector<v1::Attempt::Host> hosts, bool backfill) {
  const int number = entry.job().attempts().empty() ? 1 : entry.attempt().number() + 1;
  v1::Attempt& attempt = *entry.mutable_job().add_attempts();
  attempt.set_number(number);
  *attempt.mutable_start_time() = ToTimestamp(absl::Now());
  std::vector<WorkerEntry*> workers;
  for (v1::Attempt::Host& host : hosts) {
    workers.push_back(&fleet_.at(host.worker()));
    *attempt.add_hosts() = std::move(host);
  }
  KeepLast(*entry.mutable_job().mutable_attempts(), kKeptAttempts);
  entry.record.mutable_run()->set_training(true);
  entry.record.mutable_run()->set_backfill(backfill);
  entry.record.clear_step_seconds();
  Open(entry, workers);
  jobs_.SetState(entry, v1::JOB_STATE_RUNNING);
}

void Runs::Changed(JobEntry& entry) {
  jobs_.Touch(entry);
  for (const auto& part : entry.record.run().parts()) {
    if (!part.ended()) fleet_.at(part.worker()).needs_orders = true;
  }
}

void Runs::RequestPause(JobEntry& entry) {
  entry.record.mutable_run()->set_pause_requested(true);
  Changed(entry);
}

void Runs::RequestYield(JobEntry& entry, const std::string& reason) {
  if (!entry.record.run().yield_reason().empty()) return;
  entry.record.mutable_run()->set_yield_reason(reason);
  Changed(entry);
}

void Runs::RequestTrace(JobEntry& entry) {
  entry.record.mutable_run()->set_traces(entry.record.run().traces() + 1);
  Changed(entry);
}

void Runs::Cancel(JobEntry& entry) {
  if (!entry.record.has_run()) return;
  entry.record.mutable_run()->set_cancelled(true);
  jobs_.Touch(entry);
  Kill(entry);
}

void Runs::Kill(JobEntry& entry) {
  if (entry.record.run().killing()) return;
  entry.record.mutable_run()->set_killing(true);
  entry.watch.kill_time = now_;
  Changed(entry);
}

void Runs::Fail(JobEntry& entry, const v1::Failure& failure, std::optional<int> rank) {
  Run& run = *entry.record.mutable_run();
  const bool blames_peer = failure.kind() == v1::FAILURE_KIND_PEER;
  if (!run.has_failure() || (run.failure().kind() == v1::FAILURE_KIND_PEER && !blames_peer)) {
    *run.mutable_failure() = failure;
    rank ? run.set_failed_rank(*rank) : run.clear_failed_rank();
    entry.watch.failure_time = now_;
    jobs_.Touch(entry);
  }
  if (!blames_peer) Kill(entry);
}

void Runs::Warn(JobEntry& entry, const std::string& warning) {
  auto& warnings = *entry.mutable_job().mutable_warnings();
  if (std::ranges::find(warnings, warning) != warnings.end()) return;
  *warnings.Add() = warning;
  KeepLast(warnings, kKeptWarnings);
  v1::JobEvent event;
  event.set_warning(warning);
  jobs_.AddEvent(entry, event);
}

void Runs::ApplyEvent(JobEntry& entry, const v1::TaskEvent& event) {
  v1::Job& job = entry.mutable_job();
  v1::JobEvent detail;
  if (event.has_log()) jobs_.AddLog(entry, event.log());
  if (event.has_example() && entry.query) entry.query->examples.push_back(event.example());
  if (entry.record.run().cancelled()) return;  // The event that says so stays the job's last.
  if (event.has_warning()) Warn(entry, event.warning());
  if (event.has_profile()) entry.profile = std::make_shared<const v1::Profile>(event.profile());
  if (event.has_initial_eval_loss()) {
    job.mutable_progress()->set_initial_eval_loss(event.initial_eval_loss());
    job.mutable_progress()->set_eval_loss(event.initial_eval_loss());
    detail.set_initial_eval_loss(event.initial_eval_loss());
    jobs_.AddEvent(entry, detail);
  }
  if (event.has_step()) {
    // The first step also pays for warm-up, so the second replaces it.
    const bool early =
        !entry.record.run().training() || event.step().step() <= entry.attempt().resumed_step() + 2;
    const double seconds = event.step().seconds();
    entry.record.set_step_seconds(early ? seconds
                                        : 0.9 * entry.record.step_seconds() + 0.1 * seconds);
    job.mutable_progress()->set_step(event.step().step());
    *job.mutable_progress()->mutable_last_step() = event.step();
    if (event.step().has_eval_loss()) {
      job.mutable_progress()->set_eval_loss(event.step().eval_loss());
    }
    *detail.mutable_step() = event.step();
    jobs_.AddEvent(entry, detail);
  }
  if (event.has_checkpoint()) {
    auto& checkpoints = *job.mutable_checkpoints();
    while (!checkpoints.empty() && checkpoints.rbegin()->step() >= event.checkpoint().step()) {
      checkpoints.RemoveLast();
    }
    *checkpoints.Add() = event.checkpoint();
    KeepLast(checkpoints, job.spec().output().keep_checkpoints());
    entry.record.clear_failures();
    *detail.mutable_checkpoint() = event.checkpoint();
    jobs_.AddEvent(entry, detail);
  }
}

void Runs::ClaimOutput(JobEntry& entry) {
  for (JobEntry* writer : jobs_.Writers(entry.record.output_path())) {
    writer->record.set_owns_output(writer == &entry);
    jobs_.Touch(*writer);
  }
}

void Runs::ApplyStarted(JobEntry& entry, const v1::RankEvent::Started& started) {
  entry.record.mutable_run()->set_started(true);
  ClaimOutput(entry);
  v1::Attempt& attempt = entry.attempt();
  attempt.set_device_name(started.device_name());
  attempt.set_resumed_step(started.resumed_step());
  *attempt.mutable_memory() = started.memory();
  if (started.has_transport()) *attempt.mutable_transport() = started.transport();
  if (entry.record.run().cancelled()) return;
  entry.mutable_job().mutable_progress()->set_step(started.resumed_step());
  entry.mutable_job().mutable_progress()->set_steps(started.steps());
  v1::JobEvent event;
  *event.mutable_attempt() = attempt;
  jobs_.AddEvent(entry, event);
}

void Runs::Apply(WorkerEntry& worker, const v1::TaskReport& report) {
  const auto found = worker.tasks.find(report.id());
  if (found == worker.tasks.end()) return;
  JobEntry& entry = *found->second;
  Run& run = *entry.record.mutable_run();
  v1::JobRecord::Part& part = *run.mutable_parts(PartIndex(entry, worker));

  if (run.training() && report.has_started() && !run.started()) {
    ApplyStarted(entry, report.started());
  }
  for (const v1::TaskEvent& event : report.events()) {
    if (event.sequence() <= part.stored_sequence()) continue;
    part.set_stored_sequence(event.sequence());
    ApplyEvent(entry, event);
    jobs_.Touch(entry);
  }
  if (run.rendezvous().empty() && !report.rendezvous().empty()) {
    run.set_rendezvous(report.rendezvous());
    Changed(entry);
  }
  if (report.has_finished() && !run.has_finished()) {
    *run.mutable_finished() = report.finished();
    jobs_.Touch(entry);
  }
  entry.watch.progress = report.progress();
  if (report.has_prepared()) entry.watch.prepared = report.prepared();
  for (const v1::TaskReport::Rank& rank : report.ranks()) {
    v1::TaskReport::Rank& known = entry.watch.ranks[rank.rank()];
    if (rank.status().progress() != known.status().progress() ||
        rank.status().phase() != known.status().phase()) {
      entry.watch.progress_time = now_;
    }
    known = rank;
  }
  if (report.has_failure()) {
    Fail(entry, report.failure(),
         report.has_failed_rank() ? std::optional(report.failed_rank()) : std::nullopt);
  }
  if (report.ended()) EndPart(entry, worker);
}

void Runs::LoseParts(WorkerEntry& worker, const std::string& what) {
  while (!worker.tasks.empty()) {
    JobEntry& entry = *worker.tasks.begin()->second;
    std::optional<int> rank;
    if (entry.record.run().training()) {
      rank = entry.attempt().hosts(PartIndex(entry, worker)).first_rank();
    }
    Fail(entry, SystemFailure(absl::StrCat("worker ", worker.name(), " ", what)), rank);
    EndPart(entry, worker);
  }
}

void Runs::CheckDeadlines(JobEntry& entry) {
  const Run& run = entry.record.run();
  if (run.killing()) {
    // A process that is stuck in a driver keeps its device, but must not keep the job.
    if (now_ - entry.watch.kill_time <= policy_.worker_timeout) return;
    const auto part = std::ranges::find(run.parts(), false, &v1::JobRecord::Part::ended);
    return EndPart(entry, fleet_.at(part->worker()));
  }
  if (!run.training()) return;
  if (run.has_failure()) {
    if (now_ - entry.watch.failure_time > kPeerGraceSeconds) Kill(entry);
    return;
  }
  const v1::TaskReport::Rank* laggard = nullptr;
  for (const auto& [number, rank] : entry.watch.ranks) {
    if (rank.silent_seconds() > policy_.rank_timeout) {
      return Fail(entry,
                  SystemFailure(absl::StrCat("rank ", number, " has not answered for ",
                                             FormatSeconds(rank.silent_seconds()))),
                  number);
    }
    if (laggard == nullptr || rank.status().progress() < laggard->status().progress()) {
      laggard = &rank;
    }
  }
  // Silence from a worker says nothing about its ranks, and has a deadline of its own.
  for (const auto& part : run.parts()) {
    const WorkerEntry* worker = part.ended() ? nullptr : &fleet_.at(part.worker());
    if (worker != nullptr && worker->link == nullptr) entry.watch.progress_time = now_;
  }
  if (now_ - entry.watch.progress_time <= policy_.stall_timeout) return;
  std::string message = "no rank has made progress for " + FormatSeconds(policy_.stall_timeout);
  if (laggard == nullptr) return Fail(entry, SystemFailure(message), std::nullopt);
  absl::StrAppend(&message, "; rank ", laggard->rank(), " has done the least, and is ",
                  ShortName(laggard->status().phase()));
  Fail(entry, SystemFailure(message), laggard->rank());
}

void Runs::Advance(double seconds) {
  now_ += seconds;
  for (auto& [name, worker] : fleet_) {
    if (worker.lost || now_ - worker.heard_time <= policy_.worker_timeout) continue;
    const std::string what = "has not reported for " + FormatSeconds(policy_.worker_timeout);
    ABSL_LOG(WARNING) << "worker " << name << " " << what;
    worker.lost = freed_ = true;
    if (worker.link != nullptr) std::exchange(worker.link, nullptr)->Close();
    LoseParts(worker, what);
  }
  for (auto next = open_.begin(); next != open_.end();) CheckDeadlines(**next++);  // It may close.
}

void Runs::EndPart(JobEntry& entry, WorkerEntry& worker) {
  Run& run = *entry.record.mutable_run();
  run.mutable_parts(PartIndex(entry, worker))->set_ended(true);
  worker.tasks.erase(run.task_id());
  worker.needs_orders = freed_ = true;
  jobs_.Touch(entry);
  if (!std::ranges::all_of(run.parts(), &v1::JobRecord::Part::ended)) {
    if (run.has_finished()) Kill(entry);
    return;
  }
  const Run closed = std::move(run);
  entry.record.clear_run();
  open_.erase(&entry);
  closed.training() ? CloseAttempt(entry, closed) : ClosePreparing(entry, closed);
  entry.watch = {};
  if (entry.query && entry.query->abandoned) jobs_.Remove(entry);
}

bool Runs::Retry(JobEntry& entry, const v1::Failure& failure) {
  const int failures = entry.record.failures() + 1;
  entry.record.set_failures(failures);
  if (failure.kind() == v1::FAILURE_KIND_JOB || failures > policy_.max_retries || entry.query) {
    *entry.mutable_job().mutable_failure() = failure;
    jobs_.SetState(entry, v1::JOB_STATE_FAILED);
    return false;
  }
  const double delay = policy_.retry_backoff * (1 << std::min(failures - 1, 6));
  *entry.record.mutable_retry_time() = ToTimestamp(absl::Now() + absl::Seconds(delay));
  return true;
}

void Runs::ClosePreparing(JobEntry& entry, const Run& run) {
  if (run.cancelled()) return;
  if (!entry.watch.prepared) {
    // With no failure either, its worker was shutting down, and another takes over.
    if (run.has_failure() && Retry(entry, run.failure())) {
      Warn(entry, "preparing failed, and will be tried again: " + run.failure().message());
    }
    return;
  }
  const v1::PreparedJob& prepared = *entry.watch.prepared;
  v1::Job& job = entry.mutable_job();
  *job.mutable_spec() = prepared.spec();
  *job.mutable_plan() = SummarisePlan(prepared);
  job.mutable_plan()->clear_spec();
  job.mutable_progress()->set_step(prepared.plan().resume_step());
  job.mutable_progress()->set_steps(prepared.plan().steps());
  *entry.record.mutable_inputs() = prepared.inputs();
  entry.record.clear_failures();
  for (const std::string& warning : job.plan().warnings()) Warn(entry, warning);
  for (const v1::DataSummary::RowNote& note : job.plan().notes()) {
    if (!note.dropped() && note.reason() != "truncated") continue;
    Warn(entry, absl::StrCat(Plural(note.rows(), "row"), note.dropped() ? " dropped, " : " ",
                             note.reason(), note.examples().empty() ? "" : "; the first: ",
                             note.examples().empty() ? "" : note.examples(0)));
  }
  jobs_.SetState(entry, entry.query ? v1::JOB_STATE_SUCCEEDED : v1::JOB_STATE_QUEUED);
}

void Runs::CloseAttempt(JobEntry& entry, const Run& run) {
  v1::Attempt& attempt = entry.attempt();
  attempt.set_outcome(OutcomeOf(run));
  *attempt.mutable_end_time() = ToTimestamp(absl::Now());
  if (run.cancelled()) return;
  if (attempt.outcome() == v1::ATTEMPT_OUTCOME_FAILED) {
    *attempt.mutable_failure() =
        run.has_failure() ? run.failure() : SystemFailure("the ranks ended without a result");
    if (run.has_failed_rank()) attempt.set_failed_rank(run.failed_rank());
  }
  v1::JobEvent event;
  *event.mutable_attempt() = attempt;
  jobs_.AddEvent(entry, event);

  if (attempt.outcome() == v1::ATTEMPT_OUTCOME_SUCCEEDED) {
    ClaimOutput(entry);  // An attempt that finds the results already there never starts.
    v1::Job& job = entry.mutable_job();
    job.set_model_dir(run.finished().model_dir());
    job.set_adapter_dir(run.finished().adapter_dir());
    job.set_exported_step(run.finished().exported_step());
    job.set_stopped_early(run.finished().stopped_early());
    job.mutable_progress()->set_step(run.finished().step());
    jobs_.SetState(entry, v1::JOB_STATE_SUCCEEDED);
  } else if (!attempt.has_failure() || Retry(entry, attempt.failure())) {
    jobs_.SetState(entry, run.pause_requested() ? v1::JOB_STATE_PAUSED : v1::JOB_STATE_QUEUED);
  }
}

}  // namespace temper

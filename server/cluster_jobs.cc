// The calls that users make of a Cluster.
#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/job.h"
#include "common/text.h"
#include "server/cluster.h"

namespace temper {
namespace {

constexpr int kDefaultPageSize = 50;
constexpr int kMaxPageSize = 500;
// Leaves a page under the 4 MiB that clients accept by default.
constexpr size_t kMaxPageBytes = 2 << 20;
constexpr size_t kMaxRequestId = 128;
constexpr absl::Duration kCancelPatience = absl::Seconds(5);
constexpr absl::Duration kCancelledCheck = absl::Milliseconds(200);

absl::Status WrongState(const v1::Job& job, std::string_view advice) {
  return absl::FailedPreconditionError(
      absl::StrCat(job.id(), " is ", ShortName(job.state()), "; ", advice));
}

std::vector<std::string> FoldersOf(const Config& config, const std::string& name) {
  const auto* team = config.FindTeam(name);
  if (team == nullptr) return {};
  return {team->folders().begin(), team->folders().end()};
}

}  // namespace

absl::StatusOr<v1::Team> Cluster::GetTeam(const Caller& caller) const {
  const std::shared_ptr<const Config> config = access_.config();
  v1::Team team;
  team.set_name(caller.team);
  team.set_max_upload_bytes(
      static_cast<int64_t>(config->file.limits().max_upload_gib() * (1 << 30)));
  if (config->open()) {
    team.set_home(home_.string());
    return team;
  }
  const auto* configured = config->FindTeam(caller.team);
  if (configured == nullptr) {
    return absl::PermissionDeniedError(absl::StrCat(
        "token ", caller.name, " belongs to no team; make one with `temper token create --team`"));
  }
  if (configured->has_quota()) team.set_quota(configured->quota());
  team.set_max_priority(configured->max_priority());
  *team.mutable_folders() = configured->folders();
  team.set_home(configured->folders(0));
  return team;
}

absl::StatusOr<v1::JobRecord> Cluster::Admit(const Caller& caller, v1::JobSpec spec) const {
  ABSL_ASSIGN_OR_RETURN(const v1::Team team, GetTeam(caller));
  ABSL_RETURN_IF_ERROR(CompleteSpec(spec));
  if (const v1::ResourcesSpec& asked = spec.resources();
      !asked.gpu_models().empty() || asked.min_ranks() != 0 || asked.max_hours() != 0) {
    return BadField("resources", "has gpu_models, min_ranks or max_hours, which are not supported");
  }
  if (team.has_max_priority() && spec.resources().priority() > team.max_priority()) {
    return WithField(absl::PermissionDeniedError(absl::StrCat(
                         "resources.priority is ", spec.resources().priority(), ", and team ",
                         team.name(), " may use at most ", team.max_priority())),
                     "resources.priority");
  }
  if (!team.folders().empty()) {
    ABSL_RETURN_IF_ERROR(CheckPaths(spec, {team.folders().begin(), team.folders().end()}));
  }
  std::error_code error;
  const fs::path output = fs::weakly_canonical(spec.output().dir(), error);
  for (const std::string& folder : team.folders()) {
    if (std::error_code ignored; fs::equivalent(output, folder, ignored)) {
      return BadField("output.dir", "is the team's own folder; name a folder inside it");
    }
  }
  v1::JobRecord record;
  record.set_output_path(error ? spec.output().dir() : ToValidUtf8(output.string()));
  v1::Job& job = *record.mutable_job();
  job.set_id("job-" + RandomHex(6));
  job.set_team(team.name());
  job.set_creator(caller.name);
  *job.mutable_create_time() = ToTimestamp(absl::Now());
  *job.mutable_spec() = std::move(spec);
  return record;
}

absl::Status Cluster::CheckRoom(const v1::JobRecord& record, bool writes) {
  const v1::Job& job = record.job();
  const int limit = access_.config()->file.limits().max_active_jobs();
  if (jobs_.ActiveJobs(job.team()) >= limit) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "team ", job.team(), " already has its limit of ", Plural(limit, "active job")));
  }
  if (!writes) return absl::OkStatus();
  for (const JobEntry* other : jobs_.Writers(record.output_path())) {
    if (other->job().id() == job.id()) continue;
    if (!IsActive(other->job().state()) && !other->record.has_run()) continue;
    const std::string who = other->job().team() == job.team() ? other->job().id() : "another job";
    return WithField(absl::FailedPreconditionError(absl::StrCat(
                         "output.dir ", job.spec().output().dir(), " is in use by ", who)),
                     "output.dir");
  }
  return absl::OkStatus();
}

absl::StatusOr<JobEntry*> Cluster::Find(const Caller& caller, const std::string& id) {
  JobEntry* entry = jobs_.Find(id);
  if (entry != nullptr && !entry->query && caller.MaySee(entry->job())) return entry;
  return WithField(absl::NotFoundError(absl::StrCat("no job has the id \"", id, "\"")), "id");
}

absl::StatusOr<v1::Job> Cluster::Publish(const JobEntry& entry) {
  needs_dispatch_ = true;
  Wake();
  ABSL_RETURN_IF_ERROR(Commit());
  return View(entry);
}

absl::StatusOr<v1::Job> Cluster::CreateJob(const Caller& caller,
                                           const v1::CreateJobRequest& request) {
  if (request.request_id().size() > kMaxRequestId) {
    return BadField("request_id", "is longer than 128 bytes");
  }
  absl::StatusOr<v1::JobRecord> record = Admit(caller, request.spec());
  const absl::MutexLock lock(mutex_);
  if (const JobEntry* first = jobs_.FindRequest(caller.team, request.request_id())) {
    return View(*first);
  }
  ABSL_RETURN_IF_ERROR(record.status());
  ABSL_RETURN_IF_ERROR(CheckRoom(*record, /*writes=*/true));
  record->set_request_id(request.request_id());
  JobEntry& entry = jobs_.Add(*std::move(record));
  jobs_.SetState(entry, v1::JOB_STATE_PREPARING);
  absl::StatusOr<v1::Job> job = Publish(entry);
  if (!job.ok()) jobs_.Remove(entry);
  return job;
}

absl::StatusOr<v1::Job> Cluster::GetJob(const Caller& caller, const std::string& id) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const JobEntry* entry, Find(caller, id));
  Commit().IgnoreError();  // The loop reports a store that fails, and jobs stay visible meanwhile.
  return View(*entry);
}

absl::StatusOr<Cluster::Position> Cluster::GetPosition(const Caller& caller,
                                                       const std::string& id) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const JobEntry* entry, Find(caller, id));
  return Position{StatusEvent(*entry), entry->record.log_lines(), entry->record.has_run()};
}

absl::StatusOr<v1::ListJobsResponse> Cluster::ListJobs(const Caller& caller,
                                                       const v1::ListJobsRequest& request) {
  if (request.page_size() < 0) return BadField("page_size", "must be 0 or more");
  if (!v1::JobState_IsValid(request.state())) return BadField("state", "is not a job state");
  const int size =
      request.page_size() == 0 ? kDefaultPageSize : std::min(request.page_size(), kMaxPageSize);
  // A token is the ticket of the last job listed, after the filter that it was listed with.
  const std::string prefix = absl::StrCat("p", request.state(), "-");
  int64_t before = std::numeric_limits<int64_t>::max();
  if (std::string_view token = request.page_token();
      !token.empty() &&
      !(absl::ConsumePrefix(&token, prefix) && absl::SimpleHexAtoi(token, &before))) {
    return BadField("page_token", "did not come from a call with these arguments");
  }

  const absl::MutexLock lock(mutex_);
  Commit().IgnoreError();
  const JobTable::ByTicket& jobs = request.state() ? jobs_.InState(request.state()) : jobs_.all();
  v1::ListJobsResponse response;
  size_t bytes = 0;
  for (auto next = std::reverse_iterator(jobs.lower_bound(before)); next != jobs.rend(); ++next) {
    const JobEntry& entry = *next->second;
    if (entry.query || !caller.MaySee(entry.job())) continue;
    if (response.jobs_size() == size || bytes > kMaxPageBytes) {
      response.set_next_page_token(absl::StrCat(prefix, absl::Hex(before)));
      break;
    }
    v1::Job& job = *response.add_jobs() = View(entry);
    job.clear_plan();
    job.mutable_attempts()->DeleteSubrange(0, std::max(0, job.attempts_size() - 1));
    bytes += job.ByteSizeLong();
    before = next->first;
  }
  return response;
}

absl::StatusOr<v1::Job> Cluster::CancelJob(const Caller& caller, const std::string& id) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(JobEntry * entry, Find(caller, id));
  const v1::JobState state = entry->job().state();
  if (state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_FAILED) {
    return WrongState(entry->job(), "there is nothing to cancel");
  }
  runs_.Cancel(*entry);
  if (state != v1::JOB_STATE_CANCELLED) jobs_.SetState(*entry, v1::JOB_STATE_CANCELLED);
  ABSL_RETURN_IF_ERROR(Publish(*entry).status());

  auto gone = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const JobEntry* now = jobs_.Find(id);
    return now == nullptr || !now->record.has_run();
  };
  mutex_.AwaitWithTimeout(absl::Condition(&gone), kCancelPatience);
  ABSL_ASSIGN_OR_RETURN(entry, Find(caller, id));
  return View(*entry);
}

absl::StatusOr<v1::Job> Cluster::PauseJob(const Caller& caller, const std::string& id) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(JobEntry * entry, Find(caller, id));
  const v1::JobState state = entry->job().state();
  if (state == v1::JOB_STATE_RUNNING) {
    runs_.RequestPause(*entry);
  } else if (IsActive(state)) {
    runs_.Cancel(*entry);
    jobs_.SetState(*entry, v1::JOB_STATE_PAUSED);
  } else if (state != v1::JOB_STATE_PAUSED) {
    return WrongState(entry->job(), "there is nothing to pause");
  }
  return Publish(*entry);
}

absl::StatusOr<v1::Job> Cluster::ResumeJob(const Caller& caller, const std::string& id, int ranks) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(JobEntry * entry, Find(caller, id));
  v1::Job& job = entry->mutable_job();
  if (job.state() == v1::JOB_STATE_RUNNING && entry->record.run().pause_requested()) {
    return WrongState(job, "it is saving, and can be resumed once it is paused");
  }
  if (IsActive(job.state()) || job.state() == v1::JOB_STATE_SUCCEEDED) {
    return WrongState(job, "only a paused, failed or cancelled job can be resumed");
  }
  v1::JobSpec spec = job.spec();
  if (ranks != 0) spec.mutable_resources()->set_ranks(ranks);
  ABSL_RETURN_IF_ERROR(CompleteSpec(spec));
  ABSL_RETURN_IF_ERROR(CheckRoom(entry->record, /*writes=*/true));
  *job.mutable_spec() = std::move(spec);
  job.clear_failure();
  entry->record.clear_failures();
  entry->record.clear_retry_time();
  jobs_.SetState(*entry, v1::JOB_STATE_PREPARING);
  return Publish(*entry);
}

absl::StatusOr<v1::Profile> Cluster::ProfileJob(const Caller& caller, const std::string& id,
                                                const std::function<bool()>& cancelled) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(JobEntry * entry, Find(caller, id));
  if (entry->job().state() != v1::JOB_STATE_RUNNING) {
    return WrongState(entry->job(), "only a running job can be profiled");
  }
  const std::shared_ptr<const v1::Profile> earlier = entry->profile;
  const std::string task = entry->record.run().task_id();
  runs_.RequestTrace(*entry);
  Wake();

  auto settled = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const JobEntry* now = jobs_.Find(id);
    return now == nullptr || now->profile != earlier || now->record.run().task_id() != task;
  };
  while (!mutex_.AwaitWithTimeout(absl::Condition(&settled), kCancelledCheck)) {
    if (cancelled()) return absl::CancelledError("the call was cancelled");
  }
  ABSL_ASSIGN_OR_RETURN(entry, Find(caller, id));
  if (entry->profile != earlier) return *entry->profile;
  return WrongState(entry->job(), "its attempt ended before a step was traced");
}

absl::StatusOr<fs::path> Cluster::OutputOf(const Caller& caller, const std::string& id) {
  v1::JobRecord record;
  {
    const absl::MutexLock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(const JobEntry* entry, Find(caller, id));
    record = entry->record;
  }
  if (!record.owns_output()) {
    return absl::FailedPreconditionError(absl::StrCat(id, " has no files in its output.dir"));
  }
  const std::shared_ptr<const Config> config = access_.config();
  std::error_code error;
  // Whatever a link has since been pointed at is not this job's.
  if (fs::weakly_canonical(record.output_path(), error) != record.output_path() ||
      (!config->open() &&
       !IsUnder(record.output_path(), FoldersOf(*config, record.job().team())))) {
    return absl::PermissionDeniedError(
        absl::StrCat(record.output_path(), " now leads elsewhere, or outside the team's folders"));
  }
  return record.output_path();
}

absl::Status Cluster::DeleteJob(const Caller& caller, const std::string& id, bool files) {
  const absl::StatusOr<fs::path> output = OutputOf(caller, id);
  fs::path doomed;
  {
    const absl::MutexLock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(JobEntry * entry, Find(caller, id));
    if (IsActive(entry->job().state())) return WrongState(entry->job(), "cancel it first");
    if (entry->record.has_run()) {
      return WrongState(entry->job(), "its processes are still stopping");
    }
    if (files && entry->record.owns_output()) {
      ABSL_RETURN_IF_ERROR(output.status());
      if (!jobs_.Writers(*output, /*nested=*/true).empty() ||
          std::ranges::any_of(jobs_.Writers(*output),
                              [](JobEntry* other) { return IsActive(other->job().state()); })) {
        return absl::FailedPreconditionError(
            absl::StrCat("another job uses ", output->string(), " or a folder in it"));
      }
      // Moved aside under the lock, so that a new job may have the name while this is removed.
      doomed = absl::StrCat(output->string(), ".deleted-", id);
      if (rename(output->c_str(), doomed.c_str()) != 0 && errno != ENOENT) {
        return absl::ErrnoToStatus(errno, "cannot remove the job's output.dir");
      }
    }
    jobs_.Remove(*entry);
    ABSL_RETURN_IF_ERROR(Commit());
  }
  std::error_code error;
  if (!doomed.empty()) fs::remove_all(doomed, error);
  return absl::ErrnoToStatus(error.value(),
                             "the job is deleted, but not all of " + doomed.string());
}

absl::StatusOr<v1::JobPlan> Cluster::Ask(const Caller& caller, v1::JobSpec spec, Query& query,
                                         const std::function<bool()>& cancelled) {
  ABSL_ASSIGN_OR_RETURN(v1::JobRecord record, Admit(caller, std::move(spec)));
  record.mutable_job()->set_id("query-" + RandomHex(6));
  record.mutable_job()->set_state(v1::JOB_STATE_PREPARING);
  const absl::MutexLock lock(mutex_);
  if (std::ranges::none_of(fleet_, [](const auto& worker) {
        return worker.second.in_service() && worker.second.report.prepare_slots() > 0;
      })) {
    return absl::FailedPreconditionError("no worker is in service to prepare the data");
  }
  ABSL_RETURN_IF_ERROR(CheckRoom(record, /*writes=*/false));
  JobEntry& entry = jobs_.Add(std::move(record), query);
  needs_dispatch_ = true;
  Wake();
  const absl::Cleanup forget = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    entry.query->abandoned = true;
    entry.record.has_run() ? runs_.Cancel(entry) : jobs_.Remove(entry);
  };

  auto answered = [&] { return !IsActive(entry.job().state()); };
  while (!mutex_.AwaitWithTimeout(absl::Condition(&answered), kCancelledCheck)) {
    if (cancelled()) return absl::CancelledError("the call was cancelled");
  }
  if (entry.job().has_failure()) return FromFailure(entry.job().failure());
  query.examples = std::move(entry.query->examples);
  v1::JobPlan plan = entry.job().plan();
  *plan.mutable_spec() = entry.job().spec();
  return plan;
}

}  // namespace temper

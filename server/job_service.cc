#include "server/job_service.h"

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/job.h"
#include "common/rpc.h"
#include "server/files.h"
#include "temper/v1/job_service.grpc.pb.h"

namespace temper {
namespace {

using google::protobuf::Empty;
using grpc::ServerContext;
using grpc::ServerWriter;
using grpc::Status;

// Each holds a thread.
constexpr int kMaxLongCallsPerToken = 256;
constexpr absl::Duration kPollInterval = absl::Milliseconds(50);

template <typename Message>
absl::Status Into(Message* response, absl::StatusOr<Message> result) {
  if (result.ok()) response->Swap(&*result);
  return result.status();
}

class JobService final : public v1::JobService::Service {
 public:
  JobService(Cluster& cluster, Access& access, Store& store)
      : cluster_(cluster), access_(access), store_(store) {}

  Status CreateJob(ServerContext* context, const v1::CreateJobRequest* request,
                   v1::Job* job) override {
    return AsUser(context, [&](auto& who) { return Into(job, cluster_.CreateJob(who, *request)); });
  }

  Status GetJob(ServerContext* context, const v1::GetJobRequest* request, v1::Job* job) override {
    return AsUser(context,
                  [&](auto& who) { return Into(job, cluster_.GetJob(who, request->id())); });
  }

  Status ListJobs(ServerContext* context, const v1::ListJobsRequest* request,
                  v1::ListJobsResponse* page) override {
    return AsUser(context, [&](auto& who) { return Into(page, cluster_.ListJobs(who, *request)); });
  }

  Status CancelJob(ServerContext* context, const v1::CancelJobRequest* request,
                   v1::Job* job) override {
    return AsUser(context,
                  [&](auto& who) { return Into(job, cluster_.CancelJob(who, request->id())); });
  }

  Status PauseJob(ServerContext* context, const v1::PauseJobRequest* request,
                  v1::Job* job) override {
    return AsUser(context,
                  [&](auto& who) { return Into(job, cluster_.PauseJob(who, request->id())); });
  }

  Status ResumeJob(ServerContext* context, const v1::ResumeJobRequest* request,
                   v1::Job* job) override {
    return AsUser(context, [&](auto& who) {
      return Into(job, cluster_.ResumeJob(who, request->id(), request->ranks()));
    });
  }

  Status DeleteJob(ServerContext* context, const v1::DeleteJobRequest* request, Empty*) override {
    return AsUser(context, [&](auto& who) {
      return cluster_.DeleteJob(who, request->id(), request->files());
    });
  }

  Status WatchJob(ServerContext* context, const v1::WatchJobRequest* request,
                  ServerWriter<v1::JobEvent>* writer) override {
    return AsLongCall(context, [&](auto&) { return Watch(*context, *request, *writer); });
  }

  Status StreamLogs(ServerContext* context, const v1::StreamLogsRequest* request,
                    ServerWriter<v1::LogLine>* writer) override {
    return AsLongCall(context, [&](auto&) { return Logs(*context, *request, *writer); });
  }

  Status ProfileJob(ServerContext* context, const v1::ProfileJobRequest* request,
                    v1::Profile* profile) override {
    return AsLongCall(context, [&](auto& who) {
      return Into(profile, cluster_.ProfileJob(who, request->id(), Cancelled(context)));
    });
  }

  Status PlanJob(ServerContext* context, const v1::PlanJobRequest* request,
                 v1::JobPlan* plan) override {
    return AsLongCall(context, [&](auto& who) {
      if (request->device_memory_bytes() < 0) return BadField("device_memory_bytes", "is negative");
      if (request->ranks_per_host() < 0) return BadField("ranks_per_host", "is negative");
      Query query;
      query.planning.set_device_memory_bytes(request->device_memory_bytes());
      query.planning.set_ranks_per_host(request->ranks_per_host());
      return Into(plan, cluster_.Ask(who, request->spec(), query, Cancelled(context)));
    });
  }

  Status PreviewJob(ServerContext* context, const v1::PreviewJobRequest* request,
                    ServerWriter<v1::PreviewExample>* writer) override {
    return AsLongCall(context, [&](auto& who) {
      if (request->rows() < 0) return BadField("rows", "must be 0 or more");
      Query query;
      query.preview.emplace().set_rows(request->rows());
      absl::Status status = cluster_.Ask(who, request->spec(), query, Cancelled(context)).status();
      for (const v1::PreviewExample& example : query.examples) writer->Write(example);
      return status;
    });
  }

  Status GetTeam(ServerContext* context, const v1::GetTeamRequest*, v1::Team* team) override {
    return AsUser(context, [&](auto& who) { return Into(team, cluster_.GetTeam(who)); });
  }

  Status UploadFiles(ServerContext* context, grpc::ServerReader<v1::UploadFilesRequest>* reader,
                     v1::UploadFilesResponse* response) override {
    return AsLongCall(context, [&](auto& who) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const v1::Team team, cluster_.GetTeam(who));
      auto read = [&](v1::UploadFilesRequest* request) { return reader->Read(request); };
      ABSL_ASSIGN_OR_RETURN(const fs::path dir, ReceiveUpload(team, read, Cancelled(context)));
      response->set_dir(dir.string());
      return absl::OkStatus();
    });
  }

  Status DownloadJob(ServerContext* context, const v1::DownloadJobRequest* request,
                     ServerWriter<v1::FileChunk>* writer) override {
    return AsLongCall(context, [&](auto& who) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const fs::path output, cluster_.OutputOf(who, request->id()));
      auto write = [&](const v1::FileChunk& chunk) { return writer->Write(chunk); };
      return SendResults(output, request->file(), write);
    });
  }

  Status ListWorkers(ServerContext* context, const v1::ListWorkersRequest*,
                     v1::ListWorkersResponse* response) override {
    return AsOperator(context, [&](auto&) {
      *response = cluster_.ListWorkers();
      return absl::OkStatus();
    });
  }

  Status DrainWorker(ServerContext* context, const v1::DrainWorkerRequest* request,
                     v1::Worker* worker) override {
    return AsOperator(
        context, [&](auto&) { return Into(worker, cluster_.SetDrained(request->name(), true)); });
  }

  Status UndrainWorker(ServerContext* context, const v1::UndrainWorkerRequest* request,
                       v1::Worker* worker) override {
    return AsOperator(
        context, [&](auto&) { return Into(worker, cluster_.SetDrained(request->name(), false)); });
  }

  Status CreateToken(ServerContext* context, const v1::CreateTokenRequest* request,
                     v1::Token* token) override {
    return AsOperator(context,
                      [&](auto&) { return Into(token, access_.CreateToken(request->token())); });
  }

  Status ListTokens(ServerContext* context, const v1::ListTokensRequest*,
                    v1::ListTokensResponse* response) override {
    return AsOperator(context, [&](auto&) {
      for (v1::Token& token : access_.ListTokens()) *response->add_tokens() = std::move(token);
      return absl::OkStatus();
    });
  }

  Status RevokeToken(ServerContext* context, const v1::RevokeTokenRequest* request,
                     Empty*) override {
    return AsOperator(context, [&](auto&) { return access_.RevokeToken(request->name()); });
  }

 private:
  using Handler = absl::FunctionRef<absl::Status(const Caller&)>;

  static std::function<bool()> Cancelled(ServerContext* context) {
    return [context] { return context->IsCancelled(); };
  }

  Status As(v1::Role role, const ServerContext& context, Handler handler) {
    const absl::StatusOr<Caller> caller = access_.Authenticate(AuthorizationOf(context), role);
    const absl::Status admitted = caller.ok() ? access_.Admit(*caller) : caller.status();
    return ToGrpc(admitted.ok() ? handler(*caller) : admitted);
  }

  Status AsUser(ServerContext* context, Handler handler) {
    return As(v1::ROLE_USER, *context, handler);
  }

  Status AsOperator(ServerContext* context, Handler handler) {
    return As(v1::ROLE_OPERATOR, *context, handler);
  }

  Status AsLongCall(ServerContext* context, Handler handler) {
    return AsUser(context, [&](const Caller& caller) {
      auto count = [&](int change) {
        const absl::MutexLock lock(mutex_);
        return long_calls_[caller.name] += change;
      };
      const absl::Cleanup done = [&] { count(-1); };
      if (count(1) <= kMaxLongCallsPerToken) return handler(caller);
      return absl::ResourceExhaustedError(
          absl::StrCat("a token may have at most ", kMaxLongCallsPerToken, " streams open"));
    });
  }

  // Checks the token each time, so that revoking it ends its streams.
  absl::StatusOr<Cluster::Position> Locate(const ServerContext& context, const std::string& id) {
    if (context.IsCancelled()) return absl::UnavailableError("the call was cut off");
    ABSL_ASSIGN_OR_RETURN(const Caller caller,
                          access_.Authenticate(AuthorizationOf(context), v1::ROLE_USER));
    return cluster_.GetPosition(caller, id);
  }

  // Sends the next entries of a journal, and leaves the last of them in `entry`. A caller that
  // stops reading blocks here, holding nothing but its own thread.
  template <typename Entry>
  absl::Status SendNext(const std::string& id, Store::Journal journal, Entry& entry,
                        ServerWriter<Entry>& writer) {
    ABSL_ASSIGN_OR_RETURN(const auto rows, store_.ReadAfter(id, journal, entry.sequence()));
    if (rows.empty()) absl::SleepFor(kPollInterval);  // They are not committed yet.
    for (const Store::Row& row : rows) {
      if (!entry.ParseFromString(row.data)) return absl::DataLossError("an entry is corrupt");
      if (!writer.Write(entry)) return absl::UnavailableError("the call was cut off");
    }
    return absl::OkStatus();
  }

  absl::Status Watch(const ServerContext& context, const v1::WatchJobRequest& request,
                     ServerWriter<v1::JobEvent>& writer) {
    v1::JobEvent last;
    last.set_sequence(request.after_sequence());
    while (true) {
      ABSL_ASSIGN_OR_RETURN(const Cluster::Position now, Locate(context, request.id()));
      if (last.sequence() < now.status.sequence()) {
        ABSL_RETURN_IF_ERROR(SendNext(request.id(), Store::Journal::kEvents, last, writer));
        continue;
      }
      if (now.status.status() != last.status()) writer.Write(last = now.status);
      if (!IsActive(now.status.state())) return absl::OkStatus();
      absl::SleepFor(kPollInterval);
    }
  }

  absl::Status Logs(const ServerContext& context, const v1::StreamLogsRequest& request,
                    ServerWriter<v1::LogLine>& writer) {
    v1::LogLine last;
    last.set_sequence(std::max<int64_t>(request.after_sequence(), 0));
    while (true) {
      ABSL_ASSIGN_OR_RETURN(const Cluster::Position now, Locate(context, request.id()));
      if (last.sequence() < now.log_lines) {
        ABSL_RETURN_IF_ERROR(SendNext(request.id(), Store::Journal::kLogs, last, writer));
      } else if (request.follow() && (IsActive(now.status.state()) || now.has_processes)) {
        absl::SleepFor(kPollInterval);
      } else {
        return absl::OkStatus();
      }
    }
  }

  Cluster& cluster_;
  Access& access_;
  Store& store_;
  absl::Mutex mutex_;
  std::map<std::string, int> long_calls_ ABSL_GUARDED_BY(mutex_);  // by token
};

}  // namespace

std::unique_ptr<grpc::Service> MakeJobService(Cluster& cluster, Access& access, Store& store) {
  return std::make_unique<JobService>(cluster, access, store);
}

}  // namespace temper

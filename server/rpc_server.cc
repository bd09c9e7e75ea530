#include "server/rpc_server.h"

#include <atomic>

#include "common/rpc.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/security/tls_certificate_provider.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "health.pb.h"
#include "rpc_details.pb.h"
#include "server/job_service.h"
#include "server/rpc_metrics.h"
#include "temper/v1/worker_service.grpc.pb.h"

namespace temper {
namespace {

// One worker's stream. It holds no thread, and deletes itself.
class WorkerStream final : public grpc::ServerBidiReactor<v1::ConnectRequest, v1::ConnectResponse>,
                           public WorkerLink {
 public:
  WorkerStream(grpc::CallbackServerContext& context, Cluster& cluster, Access& access,
               AuditLog& audit)
      : context_(context), cluster_(cluster), access_(access), audit_(audit) {
    StartRead(&request_);
  }

  void Send(v1::Orders orders) override {
    {
      const absl::MutexLock lock(mutex_);
      next_ = std::move(orders);
      if (std::exchange(writing_, true)) return;
    }
    OnWriteDone(true);
  }

  void Close() override {
    closed_ = true;
    context_.TryCancel();
  }

 private:
  void OnReadDone(bool ok) override {
    absl::Status status = absl::UnavailableError("the stream was closed");
    if (ok && !closed_) {
      status = access_.Authenticate(AuthorizationOf(context_), v1::ROLE_WORKER).status();
    }
    if (name_.empty()) name_ = request_.report().name();
    if (status.ok() && request_.report().name() != name_) status = BadField("name", "has changed");
    if (status.ok()) status = cluster_.Report(*this, std::move(*request_.mutable_report()));
    if (status.ok()) return StartRead(&request_);

    cluster_.Disconnect(*this, name_);  // No Send follows this.
    if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
        absl::IsAlreadyExists(status)) {
      v1::AuditEntry entry;
      entry.set_user(access_.Identify(AuthorizationOf(context_)).name);
      entry.set_peer(context_.peer());
      entry.set_method("Connect");
      entry.set_subject(name_);
      audit_.Record(std::move(entry), status);
    }
    {
      const absl::MutexLock lock(mutex_);
      end_ = ToGrpc(status);
      if (std::exchange(writing_, true)) return;
    }
    OnWriteDone(true);
  }

  // Whoever has set `writing_` comes here, so no write can follow Finish.
  void OnWriteDone(bool ok) override {
    absl::ReleasableMutexLock lock(mutex_);
    if (end_) {
      const grpc::Status status = *end_;
      lock.Release();
      Finish(status);
    } else if (ok && next_) {
      *response_.mutable_orders() = *std::exchange(next_, std::nullopt);
      lock.Release();
      StartWrite(&response_);
    } else {
      writing_ = false;
    }
  }

  void OnDone() override { delete this; }

  grpc::CallbackServerContext& context_;
  Cluster& cluster_;
  Access& access_;
  AuditLog& audit_;
  std::string name_;
  v1::ConnectRequest request_;
  v1::ConnectResponse response_;
  std::atomic<bool> closed_ = false;

  absl::Mutex mutex_;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<v1::Orders> next_ ABSL_GUARDED_BY(mutex_);
  std::optional<grpc::Status> end_ ABSL_GUARDED_BY(mutex_);
};

class WorkerService final : public v1::WorkerService::CallbackService {
 public:
  WorkerService(Cluster& cluster, Access& access, AuditLog& audit)
      : cluster_(cluster), access_(access), audit_(audit) {}

  grpc::ServerBidiReactor<v1::ConnectRequest, v1::ConnectResponse>* Connect(
      grpc::CallbackServerContext* context) override {
    return new WorkerStream(*context, cluster_, access_, audit_);
  }

 private:
  Cluster& cluster_;
  Access& access_;
  AuditLog& audit_;
};

class GrpcServer final : public RpcServer {
 public:
  GrpcServer(Cluster& cluster, Access& access, Store& store, AuditLog& audit)
      : access_(access),
        jobs_(MakeJobService(cluster, access, store, audit)),
        workers_(cluster, access, audit) {}

  ~GrpcServer() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Listen(const std::string& address, const Config& config, RpcMetrics& calls) {
    auto credentials = grpc::InsecureServerCredentials();
    if (config.file.has_tls()) {
      certificates_ = std::make_shared<grpc::experimental::InMemoryCertificateProvider>();
      ABSL_RETURN_IF_ERROR(RenewCertificate());
      ABSL_ASSIGN_OR_RETURN(const auto options,
                            grpc::experimental::TlsServerCredentialsOptions::Create(certificates_));
      credentials = grpc::experimental::TlsServerCredentials(options);
    }
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
    google::protobuf::LinkMessageReflection<google::rpc::BadRequest>();

    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(address, credentials, &port);
    builder.RegisterService(jobs_.get());
    builder.RegisterService(&workers_);
    calls.Watch(builder);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    // Otherwise two controllers could share a port, each getting some of the calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    server_ = builder.BuildAndStart();
    if (!server_ || port == 0) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", address, "; it must be a free HOST:PORT of this host"));
    }
    server_->GetHealthCheckService()->SetServingStatus("temper.v1.JobService", true);
    address_ = address.starts_with("unix:")
                   ? address
                   : absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  absl::Status RenewCertificate() override {
    const std::shared_ptr<const Config> config = access_.config();
    if (!certificates_) return absl::OkStatus();
    return certificates_->UpdateIdentityKeyCertPair(
        std::vector<grpc::experimental::IdentityKeyOrSignerCertPair>{
            {config->key, config->certificate}});
  }

 private:
  Access& access_;
  std::shared_ptr<grpc::experimental::InMemoryCertificateProvider> certificates_;
  std::unique_ptr<grpc::Service> jobs_;
  WorkerService workers_;
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const std::string& address,
                                                            bool insecure, Cluster& cluster,
                                                            Access& access, Store& store,
                                                            AuditLog& audit, RpcMetrics& calls) {
  const std::shared_ptr<const Config> config = access.config();
  if (!IsLocalAddress(address) && !insecure && (config->open() || !config->file.has_tls())) {
    return absl::InvalidArgumentError(
        absl::StrCat("--listen ", address,
                     " is not loopback; give tls and teams in --config, or add --insecure on a "
                     "trusted network"));
  }
  auto server = std::make_unique<GrpcServer>(cluster, access, store, audit);
  ABSL_RETURN_IF_ERROR(server->Listen(address, *config, calls));
  return server;
}

}  // namespace temper

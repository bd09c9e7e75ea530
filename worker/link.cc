#include "worker/link.h"

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/time/clock.h"
#include "temper/v1/worker_service.grpc.pb.h"

namespace temper {
namespace {

constexpr absl::Duration kLongestSilence = absl::Seconds(1);
constexpr absl::Duration kShortestSilence = absl::Milliseconds(20);
constexpr absl::Duration kRedialDelay = absl::Milliseconds(200);

}  // namespace

Link::Link(Endpoint endpoint, std::shared_ptr<grpc::Channel> channel, Supervisor& supervisor)
    : endpoint_(std::move(endpoint)),
      channel_(std::move(channel)),
      supervisor_(supervisor),
      thread_([this] { Run(); }) {}

Link::~Link() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
  if (call_ != nullptr) call_->TryCancel();
}

absl::Status Link::refusal() const {
  const absl::MutexLock lock(mutex_);
  const bool lasting = absl::IsUnauthenticated(state_) || absl::IsPermissionDenied(state_) ||
                       absl::IsFailedPrecondition(state_) || absl::IsInvalidArgument(state_);
  return lasting ? At("the controller refuses this worker", state_) : absl::OkStatus();
}

void Link::Run() {
  while (!stopping_) {
    const absl::Status status = Converse();
    if (stopping_) return;
    {
      const absl::MutexLock lock(mutex_);
      if (status.code() != std::exchange(state_, status).code()) {
        ABSL_LOG(WARNING) << "no controller at " << endpoint_.address << ": " << status.message();
      }
    }
    absl::SleepFor(kRedialDelay);
  }
}

absl::Status Link::Converse() {
  grpc::ClientContext context;
  Authorise(endpoint_, context);
  auto set_call = [this](grpc::ClientContext* call) {
    const absl::MutexLock lock(mutex_);
    call_ = call;
    return !stopping_;
  };
  const absl::Cleanup end_call = [&] { set_call(nullptr); };
  if (!set_call(&context)) return absl::OkStatus();

  const auto stub = v1::WorkerService::NewStub(channel_);
  const auto stream = stub->Connect(&context);
  std::atomic<bool> open = true;
  std::atomic<bool> sent_goodbye = false;
  std::jthread reader([&] {
    for (v1::ConnectResponse response; stream->Read(&response);) {
      supervisor_.Apply(response.orders());
      if (sent_goodbye) said_goodbye_ = true;
      const absl::MutexLock lock(mutex_);
      if (!std::exchange(state_, absl::OkStatus()).ok()) {
        ABSL_LOG(INFO) << "connected to " << endpoint_.address;
      }
    }
    open = false;
  });
  supervisor_.Resend();
  for (v1::ConnectRequest request; open;) {
    *request.mutable_report() = supervisor_.Report();
    sent_goodbye = request.report().leaving() && request.report().tasks().empty();
    if (!stream->Write(request)) break;
    absl::SleepFor(kShortestSilence);
    supervisor_.AwaitNews(kLongestSilence);
  }
  reader.join();
  return FromGrpc(stream->Finish());
}

}  // namespace temper

#ifndef TEMPER_WORKER_LINK_H_
#define TEMPER_WORKER_LINK_H_

#include <atomic>
#include <memory>
#include <thread>

#include "common/rpc.h"
#include "worker/supervisor.h"

namespace temper {

// Keeps a stream to the controller open, on a thread of its own: reports go out and orders come
// in. It dials again whenever the stream breaks. Thread-safe.
class Link {
 public:
  Link(Endpoint endpoint, std::shared_ptr<grpc::Channel> channel, Supervisor& supervisor);
  ~Link();

  // Not OK while the controller turns this worker away for a reason that waiting will not mend.
  absl::Status refusal() const;
  // The controller knows that the worker is leaving, and has taken every task's last report.
  bool said_goodbye() const { return said_goodbye_; }

 private:
  void Run();
  absl::Status Converse();

  const Endpoint endpoint_;
  const std::shared_ptr<grpc::Channel> channel_;
  Supervisor& supervisor_;
  std::atomic<bool> said_goodbye_ = false;
  std::atomic<bool> stopping_ = false;

  mutable absl::Mutex mutex_;
  grpc::ClientContext* call_ ABSL_GUARDED_BY(mutex_) = nullptr;
  absl::Status state_ ABSL_GUARDED_BY(mutex_) = absl::UnknownError("not dialled yet");
  std::jthread thread_;
};

}  // namespace temper

#endif  // TEMPER_WORKER_LINK_H_

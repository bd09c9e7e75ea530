#ifndef TEMPER_SERVER_RPC_METRICS_H_
#define TEMPER_SERVER_RPC_METRICS_H_

#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/metrics.h"

namespace grpc {
class ServerBuilder;
}  // namespace grpc

namespace temper {

// Counts and times the calls to Temper's own services. Thread-safe.
class RpcMetrics {
 public:
  // The server must not outlive this object.
  void Watch(grpc::ServerBuilder& builder);
  void Collect(Scrape& scrape) const;

 private:
  class Factory;
  class Call;

  mutable absl::Mutex mutex_;
  std::map<Labels, int64_t> calls_ ABSL_GUARDED_BY(mutex_);
  // By method. A stream lasts as long as its client likes, so only unary calls are timed.
  std::map<std::string, Histogram> seconds_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace temper

#endif  // TEMPER_SERVER_RPC_METRICS_H_

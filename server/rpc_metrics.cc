#include "server/rpc_metrics.h"

#include <chrono>

#include "absl/strings/str_replace.h"
#include "google/protobuf/descriptor.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/support/server_interceptor.h"

namespace temper {

namespace hooks = grpc::experimental;

class RpcMetrics::Call final : public hooks::Interceptor {
 public:
  Call(RpcMetrics& metrics, std::string_view method, bool unary)
      : metrics_(metrics), method_(method), unary_(unary) {}

  void Intercept(hooks::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(hooks::InterceptionHookPoints::PRE_SEND_STATUS)) {
      Count(static_cast<absl::StatusCode>(batch->GetSendStatus().error_code()));
    }
    batch->Proceed();
  }

 private:
  void Count(absl::StatusCode code) {
    static const Histogram kEmpty({0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600});
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start_;
    const absl::MutexLock lock(metrics_.mutex_);
    ++metrics_.calls_[{{"method", method_}, {"code", absl::StatusCodeToString(code)}}];
    if (unary_) metrics_.seconds_.try_emplace(method_, kEmpty).first->second.Observe(took.count());
  }

  RpcMetrics& metrics_;
  const std::string method_;
  const bool unary_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

class RpcMetrics::Factory final : public hooks::ServerInterceptorFactoryInterface {
 public:
  explicit Factory(RpcMetrics& metrics) : metrics_(metrics) {}

  hooks::Interceptor* CreateServerInterceptor(hooks::ServerRpcInfo* call) override {
    const std::string_view path = call->method() == nullptr ? "" : call->method();
    if (!path.starts_with("/temper.")) return nullptr;
    // Names that a client makes up would add series without end.
    const std::string name = absl::StrReplaceAll(path.substr(1), {{"/", "."}});
    if (!google::protobuf::DescriptorPool::generated_pool()->FindMethodByName(name)) return nullptr;
    return new Call(metrics_, path.substr(path.rfind('/') + 1),
                    call->type() == hooks::ServerRpcInfo::Type::UNARY);
  }

 private:
  RpcMetrics& metrics_;
};

void RpcMetrics::Watch(grpc::ServerBuilder& builder) {
  std::vector<std::unique_ptr<hooks::ServerInterceptorFactoryInterface>> factories;
  factories.push_back(std::make_unique<Factory>(*this));
  builder.experimental().SetInterceptorCreators(std::move(factories));
}

void RpcMetrics::Collect(Scrape& scrape) const {
  const absl::MutexLock lock(mutex_);
  for (const auto& [labels, calls] : calls_) {
    scrape.Counter("temper_rpc_calls_total", "Calls that have ended, by status.", labels, calls);
  }
  for (const auto& [method, histogram] : seconds_) {
    scrape.Distribution("temper_rpc_seconds", "Time to answer a call that is no stream.",
                        {{"method", method}}, histogram);
  }
}

}  // namespace temper

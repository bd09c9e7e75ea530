// Kineto's trace of the host's operations and the GPU's kernels.
#ifndef TEMPER_ENGINE_DEVICE_TRACE_H_
#define TEMPER_ENGINE_DEVICE_TRACE_H_

#include <memory>
#include <string>

namespace at {
struct RecordFunction;
}

namespace temper::engine {

// Both on the thread that queues the work.
void StartTrace(bool gpu);
// Writes Chrome's trace format.
void FinishTrace(const std::string& path);

// Names a stretch of the host's work in the trace, if one is being taken.
class TraceScope {
 public:
  explicit TraceScope(const char* name);
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope();

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

inline constexpr char kRecomputeScope[] = "recompute";

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_DEVICE_TRACE_H_

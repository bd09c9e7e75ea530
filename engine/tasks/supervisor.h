#ifndef TEMPER_ENGINE_TASKS_SUPERVISOR_H_
#define TEMPER_ENGINE_TASKS_SUPERVISOR_H_

#include <cstdint>
#include <optional>
#include <string>

#include "engine/core/file.h"
#include "engine/step/planner.h"
#include "engine/tasks/profile.h"

namespace temper::engine {

// plan.proto's StepMetrics says what these mean.
struct StepRecord {
  int step = 0;
  int epoch = 0;
  double loss = 0;
  double grad_norm = 0;
  double learning_rate = 0;
  int64_t tokens = 0;
  int64_t supervised_tokens = 0;
  double fill = 0;
  double seconds = 0;
  std::optional<double> mfu;
  std::optional<double> eval_loss;

  double tokens_per_second() const { return static_cast<double>(tokens) / seconds; }
};

struct StartRecord {
  std::string device_name;
  MemoryPlan memory;
  std::string transport;  // Empty with one rank.
  double gather_bytes_per_second = 0;
  int resumed_step = 0;
  int steps = 0;
};

enum class Phase : uint8_t { kJoining, kLoading, kTraining, kEvaluating, kSaving, kExporting };

// Whoever started the rank. Thread-safe.
class Supervisor {
 public:
  virtual ~Supervisor() = default;

  // Rank 0 tells where it listens, and the others wait to hear that.
  virtual void Listening(const std::string& address) = 0;
  virtual std::string AwaitAddress() = 0;
  virtual bool PauseRequested() = 0;
  // True once for each request.
  virtual bool TakeTraceRequest() = 0;

  virtual void Entered(Phase phase) = 0;
  virtual void Measured(const PoolBytes& memory) = 0;
  virtual void Started(const StartRecord& start) = 0;
  virtual void Stepped(const StepRecord& step) = 0;
  virtual void EvaluatedAtStart(double loss) = 0;
  virtual void Waited(const WaitSeconds& totals) = 0;
  virtual void Profiled(const Profile& profile) = 0;
  virtual void Saved(int step, const fs::path& dir, int64_t bytes) = 0;
  virtual void Warn(const std::string& message) = 0;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_SUPERVISOR_H_

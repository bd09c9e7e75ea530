// The time that compute spends waiting, by cause.
#ifndef TEMPER_ENGINE_DEVICE_WAITS_H_
#define TEMPER_ENGINE_DEVICE_WAITS_H_

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "engine/device/device.h"

namespace temper::engine {

enum Wait : uint8_t {
  kOnHost,
  kOnData,
  kOnGather,
  kOnReduce,
  kOnCheckpoint,
  kOnHostLink,
  kWaitCount
};
inline constexpr std::array<std::string_view, kWaitCount> kWaitNames = {
    "host", "data", "gather", "reduce", "checkpoint", "host_link"};
using WaitSeconds = std::array<double, kWaitCount>;

// Within a step, a wait is the time between two stamps on the compute stream that have no work
// between them. While the stream is known to be empty, the host's clock serves.
class WaitClock {
 public:
  explicit WaitClock(Device& device) : device_(device) {}

  // Times what `call` makes the compute stream wait for.
  template <typename Call>
  void During(Wait cause, const Call& call) {
    IdleAfterWork(cause);
    call();
    EndStampedWait();
  }

  // Time counts as `cause` from the end of the work that is queued, until Resume.
  void IdleAfterWork(Wait cause) {
    device_.Stamp(2 * static_cast<int>(pending_.size()));
    pending_.push_back(cause);
    stamped_ = true;
  }

  // There is work again.
  void Resume() { stamped_ ? EndStampedWait() : IdleOn(std::nullopt); }

  // Call when the stream has run dry. From now until the next call or Resume, time counts as
  // `cause`.
  void IdleOn(std::optional<Wait> cause) {
    const auto now = std::chrono::steady_clock::now();
    if (idle_) totals_[*idle_] += std::chrono::duration<double>(now - since_).count();
    for (int i = 0; i < std::ssize(pending_); ++i) {
      totals_[pending_[i]] += device_.SecondsBetween(2 * i, 2 * i + 1);
    }
    pending_.clear();
    idle_ = cause;
    since_ = now;
  }

  const WaitSeconds& totals() const { return totals_; }

 private:
  void EndStampedWait() {
    device_.Stamp(2 * static_cast<int>(pending_.size()) - 1);
    stamped_ = false;
  }

  Device& device_;
  std::vector<Wait> pending_;
  bool stamped_ = false;  // The last of those has only its first stamp.
  std::optional<Wait> idle_;
  std::chrono::steady_clock::time_point since_;
  WaitSeconds totals_{};
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_DEVICE_WAITS_H_

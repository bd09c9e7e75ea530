#include "engine/comm/watchdog.h"

#include <format>

namespace temper::engine {

bool Watchdog::Tell(bool stuck) {
  const auto key = [](int rank) { return std::format("stuck/{}", rank); };
  if (!stuck) {
    store_.Take(key(topology_.rank));
    return false;
  }
  store_.Set(key(topology_.rank), "");
  for (int rank = 0; rank < topology_.ranks; ++rank) {
    if (!store_.Has(key(rank))) return false;
  }
  return true;
}

std::optional<std::string> Watchdog::Look(const Progress& progress,
                                          std::chrono::duration<double> deadline) {
  const Clock::time_point now = Clock::now();
  if (!progress.waiting || progress.ended != ended_) moved_ = now;
  ended_ = progress.ended;
  const bool overdue = now - moved_ >= deadline;
  if (call_.valid()) {
    if (call_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      if (!overdue || now - called_ < deadline / 2) return std::nullopt;
      return std::format("a collective has not ended in {:.0f} s, and rank 0 does not answer",
                         deadline.count());
    }
    if (call_.get() && overdue) {
      return std::format("every rank waits in a collective, and none has ended in {:.0f} s",
                         deadline.count());
    }
  }
  const bool stuck = now - moved_ >= deadline / 2;
  if (stuck || told_) {
    told_ = stuck;
    called_ = now;
    call_ = std::async(std::launch::async, &Watchdog::Tell, this, stuck);
  }
  return std::nullopt;
}

}  // namespace temper::engine

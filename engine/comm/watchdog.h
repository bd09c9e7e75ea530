// Tells a network that has stopped from a rank that is slow. A rank may wait in a collective for
// as long as another computes, reads or saves. But once every rank waits in one, and none ends,
// only the network can be at fault.
#ifndef TEMPER_ENGINE_COMM_WATCHDOG_H_
#define TEMPER_ENGINE_COMM_WATCHDOG_H_

#include <chrono>
#include <cstdint>
#include <future>
#include <optional>
#include <string>

#include "engine/comm/store.h"
#include "engine/comm/topology.h"

namespace temper::engine {

// For one thread.
class Watchdog {
 public:
  // `store` is a connection of the watchdog's own.
  Watchdog(const Topology& topology, Store store) : topology_(topology), store_(std::move(store)) {}

  struct Progress {
    int64_t ended = 0;     // Collectives so far.
    bool waiting = false;  // The device has reached one more.
  };
  // Call this often. Returns what is wrong, if anything is.
  std::optional<std::string> Look(const Progress& progress, std::chrono::duration<double> deadline);

 private:
  using Clock = std::chrono::steady_clock;

  // Returns whether all ranks are stuck.
  bool Tell(bool stuck);

  const Topology topology_;
  Store store_;
  int64_t ended_ = 0;
  Clock::time_point moved_ = Clock::now();
  bool told_ = false;
  // The store is reached over the same network, so a call may never return.
  std::future<bool> call_;
  Clock::time_point called_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_COMM_WATCHDOG_H_

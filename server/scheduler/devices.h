// The fleet's devices during one pass of the scheduler: which are free, and where a job fits.
#ifndef TEMPER_SERVER_SCHEDULER_DEVICES_H_
#define TEMPER_SERVER_SCHEDULER_DEVICES_H_

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "server/scheduler/scheduler.h"

namespace temper::scheduler {

// Ranks that are to run on devices of one model.
struct Demand {
  int model = 0;
  int ranks = 0;
  int64_t host_memory = 0;
  std::span<const int> avoided_hosts;
};

// The ranks on each of a job's hosts, the most first.
using Shape = std::vector<int>;

// Where a job will run once its victims, and the jobs that are already stopping, have gone.
struct Eviction {
  Demand demand;
  std::vector<Slice> slices;
  std::vector<int> victims;
};

// Counts in slots. A slot is a device with its share of the host's memory, so a rank that needs
// more memory than that takes more than one.
class Devices {
 public:
  // Free now, or once the jobs that are stopping have gone. Neither counts promised slots.
  enum When { kNow, kSoon };
  // By running job.
  using Evictable = std::vector<bool>;

  explicit Devices(const State& state);

  // Whether the fleet could run it with nothing else running.
  bool Admits(const Demand& demand) { return !ShapesOf(demand).empty(); }
  // On the hosts that it fits most tightly. Empty if it does not fit.
  std::vector<Slice> Place(const Demand& demand, When when);
  // Adds to `victims` the least deserving jobs that make room, with none to spare. With
  // `any_shape` the ranks may be spread over whatever can be had.
  std::optional<Eviction> FindRoom(const Demand& demand, const Evictable& evictable,
                                   const std::vector<int>& victims, bool any_shape);
  bool IsFree(const Demand& demand, const std::vector<Slice>& slices) const;

  void Take(const Demand& demand, const std::vector<Slice>& slices) { Add(demand, slices, -1); }
  void Return(const Demand& demand, const std::vector<Slice>& slices) { Add(demand, slices, 1); }
  // Keeps the slots from later jobs, using as few as it can of those that are free now.
  void Promise(const Demand& demand, const std::vector<Slice>& slices);
  // The running job is stopping.
  void Expect(int job);
  // Counts a running job's slots as free, or with a `sign` of -1 as its own again.
  void Vacate(int job, int sign);

 private:
  class Search;
  // How many hosts can take each count of ranks.
  using Capacities = std::map<int, int, std::greater<>>;

  struct Tenant {
    int job = 0;
    int slots = 0;
  };
  struct HostSlots {
    int size = 0;
    int free[2] = {};  // by When
    // The least deserving first.
    std::vector<Tenant> tenants;
  };
  struct Pool {
    std::vector<int> hosts;
    // How many hosts have each size and memory share.
    std::map<std::pair<int, int64_t>, int> kinds;
    int64_t least_share = std::numeric_limits<int64_t>::max();
    // By When: (free slots, host) for hosts that have some, and their sum.
    std::set<std::pair<int, int>> open[2];
    int free[2] = {};
  };

  int SlotsFor(const Demand& demand, int host, int ranks) const;
  void Change(int host, When when, int slots);
  void Add(const Demand& demand, const std::vector<Slice>& slices, int sign);
  // The best first.
  const std::vector<Shape>& ShapesOf(const Demand& demand);

  const State& state_;
  std::vector<HostSlots> hosts_;
  std::vector<Pool> pools_;
  // By running job: (host, slots).
  std::vector<std::vector<std::pair<int, int>>> holdings_;
  std::map<std::tuple<int, int, int64_t, std::vector<int>>, std::vector<Shape>> shapes_;
};

}  // namespace temper::scheduler

#endif  // TEMPER_SERVER_SCHEDULER_DEVICES_H_

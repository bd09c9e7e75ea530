// Decides which jobs start and which give way. A pure function; docs/scheduling.md has the policy.
//
// A team's guarantee *covers* its most urgent and oldest jobs, as far as they fit in it. A covered
// job goes first, takes the devices of any that is not, and never gives way itself.
//
// The rest go by priority, then by their team's use of its share, then by age. A job that passes
// one that cannot start yet is *backfill*. It does not count as its team's use, and it must give
// way once that lets the first waiting job start. So no device idles while a large job gathers its
// own, no run time has to be guessed, and the large job cannot starve.
#ifndef TEMPER_SERVER_SCHEDULER_SCHEDULER_H_
#define TEMPER_SERVER_SCHEDULER_SCHEDULER_H_

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

namespace temper::scheduler {

// One host's devices of one model.
struct Host {
  int model = 0;
  int free = 0;
  // Part of the fleet, but out of reach or held by some process for now. A job can wait for these.
  int away = 0;
  // The host memory that goes with each device. 0: not known.
  int64_t memory_share = 0;
};

struct Team {
  int quota = std::numeric_limits<int>::max();
  double share = 1;
  int guaranteed = 0;
};

// Of each rank, in bytes.
struct Needs {
  int64_t memory = 0;
  // On a device with less, the job crawls.
  int64_t fast_memory = 0;
  int64_t host_memory = 0;
  // Of the device and the host together, since what one lacks is kept in the other.
  int64_t total_memory = 0;

  int64_t HostMemoryBeside(int64_t device_memory) const {
    return std::max(host_memory, total_memory - device_memory);
  }
};

struct Job {
  // Lower is older. Unique.
  int64_t ticket = 0;
  int team = 0;
  int priority = 0;
  int ranks = 1;
  Needs needs;
  // The smaller counts on which an elastic job may run, the largest first.
  std::vector<int> fewer_ranks;
  Needs needs_on_fewer;
  std::vector<int> barred_models;

  // The rest matters only while it is queued.

  // Hosts on which it has failed. It takes others if they are free or, if it `insists`, waits for
  // others as long as the fleet has enough.
  std::vector<int> suspect_hosts;
  bool insists = false;
  // When a fault or a drain took its devices. It comes before whatever has started since.
  std::optional<double> displace_time;
  // It is about to be retried: it keeps its place, but does not start.
  bool held = false;
  // Its last Wait was kOthersYielding.
  bool promised = false;

  const Needs& NeedsOn(int count) const { return count < ranks ? needs_on_fewer : needs; }
};

struct Slice {
  int host = 0;
  int ranks = 0;
};

struct RunningJob {
  Job job;
  int ranks = 1;
  // The devices that will be free when it ends: none on a drained host, for one.
  std::vector<Slice> slices;
  // Attempts that ended in a fault or a drain count as part of this one.
  double start_time = 0;
  bool backfill = false;
  // It is already stopping.
  bool yielding = false;
  // The least count of ranks that would repay a restart now. 0: none would.
  int worthwhile_ranks = 0;
};

// Every `model`, `team`, `host` and `job` number is an index into these.
struct State {
  std::vector<int64_t> model_memory;
  std::vector<Host> hosts;
  std::vector<Team> teams;
  std::vector<Job> queued;
  std::vector<RunningJob> running;
};

struct Start {
  int job = 0;
  bool backfill = false;
  std::vector<Slice> slices;
};

// A running job that must save and stop.
struct Stop {
  enum class Reason { kGiveWay, kReclaim, kGrow };
  int job = 0;
  Reason reason = Reason::kGiveWay;
};

enum class Wait {
  kNone,           // It starts.
  kFleetTooSmall,  // Even with nothing else running.
  kQuotaTooSmall,  // Likewise.
  kQuotaInUse,
  kDevicesInUse,
  kOthersYielding,
};

struct Decision {
  std::vector<Start> starts;
  std::vector<Stop> stops;
  // For each queued job.
  std::vector<Wait> waits;
  // Likewise, from 1. 0 for a job that starts, or never can.
  std::vector<int> positions;
};

Decision Schedule(const State& state);

}  // namespace temper::scheduler

#endif  // TEMPER_SERVER_SCHEDULER_SCHEDULER_H_

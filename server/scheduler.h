// Decides which jobs start and which give way. A pure function; docs/cluster.md has the policy.
//
// Jobs are taken by priority, then by their team's use of its share, then by age. A job that
// passes one that cannot start yet is *backfill*. It does not count as its team's use, and it must
// give way once that lets the first waiting job start. So no device idles while a large job
// gathers its own, no run time has to be guessed, and the large job cannot starve.
#ifndef TEMPER_SERVER_SCHEDULER_H_
#define TEMPER_SERVER_SCHEDULER_H_

#include <cstdint>
#include <limits>
#include <vector>

namespace temper::scheduler {

// One host's devices of one model.
struct Host {
  int model = 0;
  int free = 0;
  // Part of the fleet, but out of reach or held by some process for now. A job can wait for these.
  int away = 0;
};

struct Team {
  int quota = std::numeric_limits<int>::max();
  double share = 1;
};

struct Job {
  // Lower is older. Unique.
  int64_t ticket = 0;
  int team = 0;
  int priority = 0;
  int ranks = 1;
  int64_t min_memory = 0;
};

struct RunningJob {
  Job job;
  int model = 0;
  // How many devices will be free when it ends: none on a drained host, for one.
  int devices = 0;
  bool backfill = false;
  // It is already stopping.
  bool yielding = false;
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
  struct Slice {
    int host = 0;
    int ranks = 0;
  };
  int job = 0;
  bool backfill = false;
  std::vector<Slice> slices;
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
  // Running jobs that must save and stop.
  std::vector<int> preemptions;
  // For each queued job.
  std::vector<Wait> waits;
};

Decision Schedule(const State& state);

}  // namespace temper::scheduler

#endif  // TEMPER_SERVER_SCHEDULER_H_

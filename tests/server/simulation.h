// Plays the scheduler's decisions out in ticks of time, as the controller would carry them out.
#ifndef TEMPER_TESTS_SERVER_SIMULATION_H_
#define TEMPER_TESTS_SERVER_SIMULATION_H_

#include <list>
#include <optional>
#include <vector>

#include "server/scheduler/scheduler.h"

namespace temper::scheduler {

// Times are in ticks. A step has a micro-batch for each of `job.ranks`.
struct SimulatedJob {
  Job job;
  // On all its ranks.
  double work = 1;
  int load_ticks = 0;
  int save_ticks = 0;
  int checkpoint_ticks = 1;
  // For whoever submits it.
  int tag = 0;

  int submitted = 0;
  std::optional<int> first_started;
  int holds_since = 0;
  int retry_at = 0;
  int stops = 0;
  double done = 0;
  double saved = 0;

  struct Attempt {
    std::vector<Slice> slices;
    int ranks = 0;
    int started = 0;
    bool backfill = false;
    // Once it has been told to stop.
    std::optional<Stop::Reason> reason;
    int saves_for = 0;
  };
  std::optional<Attempt> attempt;

  // Its work in a tick on so many ranks.
  double Speed(int ranks) const { return 1.0 / ((job.ranks - 1) / ranks + 1); }  // NOLINT
};

class Simulation {
 public:
  // `fleet` has no jobs.
  explicit Simulation(State fleet) : fleet_(std::move(fleet)), down_(fleet_.hosts.size()) {}

  void Submit(SimulatedJob job);
  void Schedule();
  // Moves time on by a tick, and returns the jobs that have ended.
  std::vector<SimulatedJob> Work();

  // The job's attempt loses what it has not saved, and it is retried after `backoff`.
  void Crash(SimulatedJob& job, int backoff);
  // A host that goes down crashes its jobs.
  void SetDown(int host, bool down, int backoff);
  // Forgets what the controller keeps only in memory.
  void RestartController();

  const State& fleet() const { return fleet_; }
  std::list<SimulatedJob>& jobs() { return jobs_; }
  const std::list<SimulatedJob>& jobs() const { return jobs_; }
  int now() const { return now_; }
  // Whether a job or a host has come or gone since the last Schedule.
  bool changed() const { return changed_; }
  // So far, in ticks of a device: the work that was done and not lost, and the time given to jobs.
  double trained() const { return trained_; }
  double held() const { return held_; }

 private:
  void Requeue(SimulatedJob& job, bool displaced);

  const State fleet_;
  std::vector<bool> down_;
  std::list<SimulatedJob> jobs_;
  int64_t tickets_ = 0;
  int now_ = 0;
  bool changed_ = false;
  double trained_ = 0;
  double held_ = 0;
};

}  // namespace temper::scheduler

#endif  // TEMPER_TESTS_SERVER_SIMULATION_H_

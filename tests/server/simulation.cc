#include "tests/server/simulation.h"

#include <algorithm>
#include <utility>

#include "server/scheduler/elastic.h"

namespace temper::scheduler {

void Simulation::Submit(SimulatedJob job) {
  job.job.ticket = ++tickets_;
  job.submitted = now_;
  jobs_.push_back(std::move(job));
  changed_ = true;
}

void Simulation::Schedule() {
  State state = fleet_;
  for (size_t host = 0; host < down_.size(); ++host) {
    if (down_[host]) state.hosts[host].free = 0;
  }
  std::vector<SimulatedJob*> queued;
  std::vector<SimulatedJob*> running;
  for (SimulatedJob& job : jobs_) {
    if (job.attempt) {
      const SimulatedJob::Attempt& attempt = *job.attempt;
      for (const auto& [host, ranks] : attempt.slices) state.hosts[host].free -= ranks;
      const Pace pace{attempt.ranks, job.job.ranks, static_cast<double>(now_ - attempt.started),
                      (job.work - job.done) / job.Speed(attempt.ranks),
                      static_cast<double>(job.load_ticks + job.save_ticks + 1)};
      running.push_back(&job);
      state.running.push_back({job.job, attempt.ranks, attempt.slices,
                               static_cast<double>(job.holds_since), attempt.backfill,
                               attempt.reason.has_value(), WorthwhileRanks(job.job, pace)});
    } else if (job.retry_at <= now_ + 1) {
      job.job.held = job.retry_at > now_;
      queued.push_back(&job);
      state.queued.push_back(job.job);
    }
  }
  const Decision decision = scheduler::Schedule(state);
  for (size_t i = 0; i < queued.size(); ++i) {
    queued[i]->job.promised = decision.waits[i] == Wait::kOthersYielding;
  }
  for (const Start& start : decision.starts) {
    SimulatedJob& job = *queued.at(start.job);
    SimulatedJob::Attempt& attempt = job.attempt.emplace();
    attempt = {.slices = start.slices, .started = now_, .backfill = start.backfill};
    for (const Slice& slice : start.slices) attempt.ranks += slice.ranks;
    if (!std::exchange(job.job.displace_time, std::nullopt)) job.holds_since = now_;
    job.first_started = job.first_started.value_or(now_);
  }
  for (const Stop& stop : decision.stops) {
    running.at(stop.job)->attempt.value().reason = stop.reason;
    ++running[stop.job]->stops;
  }
  changed_ = false;
}

std::vector<SimulatedJob> Simulation::Work() {
  ++now_;
  std::vector<SimulatedJob> ended;
  for (SimulatedJob& job : jobs_) {
    changed_ |= job.retry_at == now_;
    if (!job.attempt) continue;
    SimulatedJob::Attempt& attempt = *job.attempt;
    held_ += attempt.ranks;
    const int training = now_ - attempt.started - job.load_ticks;
    if (training <= 0) continue;
    // A job neither trains nor ends while it saves, and it ends with a save too.
    if (attempt.reason || job.done >= job.work) {
      ++attempt.saves_for;
    } else {
      const double work = std::min(job.Speed(attempt.ranks), job.work - job.done);
      job.done = std::min(job.work, job.done + job.Speed(attempt.ranks));
      trained_ += work * job.job.ranks;
      if (training % job.checkpoint_ticks == 0) job.saved = job.done;
    }
    if (attempt.saves_for < job.save_ticks) continue;
    if (job.done >= job.work) {
      ended.push_back(job);
      job.job.ranks = 0;
    } else if (attempt.reason) {
      job.saved = job.done;
      job.holds_since = now_;
      Requeue(job, attempt.reason == Stop::Reason::kGrow);
    }
  }
  changed_ |= jobs_.remove_if([](const SimulatedJob& job) { return job.job.ranks == 0; }) > 0;
  return ended;
}

void Simulation::Requeue(SimulatedJob& job, bool displaced) {
  if (displaced && !job.attempt.value().backfill) job.job.displace_time = now_;
  job.attempt.reset();
  changed_ = true;
}

void Simulation::Crash(SimulatedJob& job, int backoff) {
  if (!job.attempt) return;
  trained_ -= (job.done - job.saved) * job.job.ranks;
  job.done = job.saved;
  job.retry_at = now_ + backoff;
  Requeue(job, job.attempt->reason.value_or(Stop::Reason::kGrow) == Stop::Reason::kGrow);
}

void Simulation::SetDown(int host, bool down, int backoff) {
  down_[host] = down;
  changed_ = true;
  for (SimulatedJob& job : jobs_) {
    if (down && job.attempt && std::ranges::count(job.attempt->slices, host, &Slice::host) > 0) {
      Crash(job, backoff);
    }
  }
}

void Simulation::RestartController() {
  for (SimulatedJob& job : jobs_) job.job.promised = false;
}

}  // namespace temper::scheduler

// Simulates a month of 64 hosts and 6 teams under the real scheduler, with and without borrowing
// and elastic jobs, and times one pass over a large fleet. Prints a JSON line for each.
//
//   ./dev build month_bench && ./dev exec month_bench
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <format>
#include <iostream>
#include <random>

#include "server/scheduler/elastic.h"
#include "tests/server/simulation.h"

namespace temper::scheduler {
namespace {

constexpr int kTicksPerHour = 120;
constexpr int kTicks = 30 * 24 * kTicksPerHour;
constexpr int kHosts = 64;
constexpr int kGpusPerHost = 8;
constexpr int kGpus = kHosts * kGpusPerHost;
// They add up to the fleet.
constexpr std::array kGuarantees = {160, 128, 96, 64, 32, 32};
constexpr std::array kRanks = {1, 1, 1, 2, 4, 4, 8, 8, 16, 32};
constexpr double kMeanRanks = 7.7;
constexpr double kMedianHours = 3;
// A host fails once in 50 days, and is away for an hour.
constexpr int kTicksPerFailure = 50 * 24 * kTicksPerHour / kHosts;

struct Setting {
  // Each team always has ten jobs waiting. Otherwise it asks for 80% of its guarantee on average,
  // in bursts: three times that on one day in three, and nothing on the others.
  bool backlog = false;
  bool borrowing = false;
  bool elastic = false;
};

// Loading takes 2 minutes, and a save 1. One job in fifty is urgent, and half of those with 8 ranks
// or more can do with a quarter of them.
SimulatedJob DrawJob(int team, bool elastic, std::mt19937& random) {
  Job job{.team = team, .priority = random() % 50 == 0 ? 1 : 0};
  job.ranks = kRanks[random() % kRanks.size()];
  if (random() % 2 == 0 && elastic && job.ranks >= 8) {
    job.fewer_ranks = FewerRanks({job.ranks, job.ranks / 4, job.ranks});
  }
  const double hours = std::lognormal_distribution(std::log(kMedianHours), 1.0)(random);
  return {.job = job,
          .work = hours * kTicksPerHour,
          .load_ticks = 4,
          .save_ticks = 2,
          .checkpoint_ticks = kTicksPerHour / 2};
}

void Submit(const Setting& setting, int team, std::mt19937& random, Simulation& cluster) {
  if (setting.backlog) {
    auto waits = [&](const SimulatedJob& job) { return job.job.team == team && !job.attempt; };
    if (!cluster.changed() && cluster.now() > 0) return;
    for (auto n = std::ranges::count_if(cluster.jobs(), waits); n < 10; ++n) {
      cluster.Submit(DrawJob(team, setting.elastic, random));
    }
  } else if ((cluster.now() / (24 * kTicksPerHour) + team) % 3 == 0) {
    const double mean_work = kMeanRanks * kMedianHours * std::exp(0.5) * kTicksPerHour;
    if (std::bernoulli_distribution(3 * 0.8 * kGuarantees[team] / mean_work)(random)) {
      cluster.Submit(DrawJob(team, setting.elastic, random));
    }
  }
}

void Month(const Setting& setting) {
  State fleet{.model_memory = {80}, .hosts = std::vector<Host>(kHosts, {.free = kGpusPerHost})};
  for (const int guaranteed : kGuarantees) {
    fleet.teams.push_back({setting.borrowing ? kGpus : guaranteed, 1.0 * guaranteed, guaranteed});
  }
  Simulation cluster(fleet);
  std::mt19937 arrivals(1);  // NOLINT(bugprone-random-generator-seed)
  std::mt19937 faults(2);    // NOLINT(bugprone-random-generator-seed)
  std::vector<int> back_at(kHosts, -1);
  std::vector<double> waits;
  double hours = 0;
  int stops = 0;
  int jobs = 0;
  while (cluster.now() < kTicks) {
    for (int team = 0; team < std::ssize(kGuarantees); ++team) {
      Submit(setting, team, arrivals, cluster);
    }
    for (int host = 0; host < kHosts; ++host) {
      if (back_at[host] == cluster.now()) cluster.SetDown(host, false, 0);
    }
    if (faults() % kTicksPerFailure == 0) {
      const int host = static_cast<int>(faults() % kHosts);
      cluster.SetDown(host, true, 1);
      back_at[host] = cluster.now() + kTicksPerHour;
    }
    if (cluster.changed() || cluster.now() % 10 == 0) cluster.Schedule();
    for (const SimulatedJob& job : cluster.Work()) {
      waits.push_back(job.first_started.value() - job.submitted);
      hours += 1.0 * (cluster.now() - job.submitted) / kTicksPerHour;
      stops += job.stops;
      ++jobs;
    }
  }
  for (const SimulatedJob& job : cluster.jobs()) {
    waits.push_back(job.first_started.value_or(kTicks) - job.submitted);
  }
  std::ranges::sort(waits);
  std::cout
      << std::format(
             R"({{"backlog": {}, "borrowing": {}, "elastic": {}, "jobs": {}, "held": {:.3f}, )"
             R"("training": {:.3f}, "wait_p50_hours": {:.2f}, "wait_p95_hours": {:.2f}, )"
             R"("mean_hours_to_end": {:.1f}, "stops_per_job": {:.2f}}})",
             setting.backlog, setting.borrowing, setting.elastic, jobs,
             cluster.held() / kGpus / kTicks, cluster.trained() / kGpus / kTicks,
             waits[waits.size() / 2] / kTicksPerHour,
             waits[waits.size() * 95 / 100] / kTicksPerHour, hours / jobs, 1.0 * stops / jobs)
      << "\n"
      << std::flush;
}

// Half of the teams fill the fleet, and then the others come for their guarantees.
void LargePass() {
  constexpr int kTeams = 10;
  Simulation cluster({.model_memory = {80},
                      .hosts = std::vector<Host>(1000, {.free = kGpusPerHost}),
                      .teams = std::vector<Team>(kTeams, {.guaranteed = 600})});
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<double> times;
  while (cluster.now() < 100) {
    const int teams = cluster.now() < 20 ? kTeams / 2 : kTeams;
    while (std::ssize(cluster.jobs()) < (teams == kTeams ? 12'000 : 6000)) {
      cluster.Submit(DrawJob(teams - 1 - static_cast<int>(random() % (kTeams / 2)), true, random));
    }
    const std::clock_t start = std::clock();
    cluster.Schedule();
    times.push_back(1000.0 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
    cluster.Work();
  }
  std::ranges::sort(times);
  std::cout
      << std::format(
             R"({{"gpus": 8000, "jobs": 12000, "pass_p50_ms": {:.1f}, "pass_max_ms": {:.1f}}})",
             times[times.size() / 2], times.back())
      << "\n";
}

}  // namespace
}  // namespace temper::scheduler

int main() {  // NOLINT(bugprone-exception-escape)
  for (const bool backlog : {false, true}) {
    for (const bool borrowing : {false, true}) {
      for (const bool elastic : {false, true})
        temper::scheduler::Month({backlog, borrowing, elastic});
    }
  }
  temper::scheduler::LargePass();
}

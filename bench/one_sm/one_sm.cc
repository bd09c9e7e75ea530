// Reads the worker's GPU counters under known loads, and measures what reading them costs.
// Needs a host whose first GPU is otherwise idle.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <stdexcept>
#include <thread>

#include "absl/strings/str_format.h"
#include "bench/one_sm/load.h"
#include "worker/gpus.h"

namespace temper {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using std::chrono_literals::operator""s;

struct Load {
  int blocks;
  int threads;
  int rounds;
};

void Check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

// Returns the kernels finished a second, while another thread calls `tick` at each `interval`.
template <typename Tick>
double Run(Load load, Seconds time, Seconds interval, Tick tick) {
  const std::jthread ticker([&](const std::stop_token& stop) {
    for (std::this_thread::sleep_for(interval); !stop.stop_requested();
         std::this_thread::sleep_for(interval)) {
      tick();
    }
  });
  const Clock::time_point start = Clock::now();
  int64_t kernels = 0;
  while (Clock::now() - start < time) {
    for (int i = 0; i < 200; ++i, ++kernels) QueueLoad(load.blocks, load.threads, load.rounds);
    Check(cudaGetLastError());
    Check(cudaDeviceSynchronize());
  }
  return kernels / Seconds(Clock::now() - start).count();
}

std::string Percent(std::optional<double> share) {
  return share ? absl::StrFormat("%.1f%%", 100 * *share) : "absent";
}

// Samples lag, so only the last counts.
void PrintActivity(std::string_view name, Load load, Gpus& gpus) {
  Gpu gpu;
  Run(load, 3.5s, 1s, [&] { gpu = gpus.Sample().front(); });
  absl::PrintF("%s, %s: busy %s, SMs active %s, occupancy %s, %.0f W, %.0f C\n", gpu.name, name,
               Percent(gpu.busy), Percent(gpu.sm_active), Percent(gpu.sm_occupancy),
               gpu.power_watts.value_or(0), gpu.temperature_celsius.value_or(0));
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Samples five times as often as a worker does, in turns with no sampling.
void PrintCost(Load load, double before_nvml, Gpus& gpus) {
  std::vector<double> with;
  std::vector<double> without;
  std::vector<double> calls;
  for (int turn = 0; turn < 5; ++turn) {
    without.push_back(Run(load, 0.7s, 0.2s, [] {}));
    with.push_back(Run(load, 0.7s, 0.2s, [&] {
      const Clock::time_point start = Clock::now();
      gpus.Sample();
      calls.push_back(Seconds(Clock::now() - start).count());
    }));
  }
  absl::PrintF(
      "kernels a second: %.1f before NVML was opened, %.1f without sampling, %.1f with five "
      "samples a second (%+.3f%%); a sample takes %.1f ms\n",
      before_nvml, Median(without), Median(with), 100 * (Median(with) / Median(without) - 1),
      1000 * Median(calls));
}

void Measure() {
  int sms = 0;
  Check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  const Load every_sm{sms, 1024, 10'000};
  Run(every_sm, 0.5s, 0.1s, [] {});
  const double before_nvml = Run(every_sm, 1s, 0.1s, [] {});
  const std::unique_ptr<Gpus> gpus = Gpus::Open(std::nullopt).value();
  if (gpus->Sample().empty()) throw std::runtime_error("NVML finds no GPU");
  PrintActivity("one SM", {1, 1024, 100'000}, *gpus);
  PrintActivity("every SM", every_sm, *gpus);
  PrintCost(every_sm, before_nvml, *gpus);
}

}  // namespace
}  // namespace temper

int main() {
  try {
    temper::Measure();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "one_sm: " << error.what() << "\n";
    return 1;
  }
}

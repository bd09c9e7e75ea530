#include "engine/tasks/profile.h"

#include <algorithm>
#include <format>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "engine/device/trace.h"

namespace temper::engine {
namespace {

// Large GEMMs reach about this share of a GPU's peak rate.
constexpr double kGoodGemmRate = 0.6;
constexpr int64_t kLargeMicroBatch = 4096;
constexpr double kLossWorthNaming = 0.05;
constexpr double kLaggingFactor = 1.1;

struct Event {
  std::string name;
  double start;
  double seconds;
  int64_t launch;  // Shared by a kernel and the call that queued it.
  int64_t stream;
};

struct Trace {
  explicit Trace(std::string_view text) {
    const auto json = nlohmann::json::parse(text);
    for (const auto& entry : json.at("traceEvents")) {
      if (entry.value("ph", "") != "X") continue;
      const std::string kind = entry.value("cat", "");
      const auto args = entry.value("args", nlohmann::json::object());
      const Event event{entry.value("name", ""), entry.value("ts", 0.0) / 1e6,
                        entry.value("dur", 0.0) / 1e6, args.value("correlation", int64_t{0}),
                        args.value("stream", int64_t{0})};
      if (kind == "kernel" || kind == "gpu_memset" || kind == "gpu_memcpy")
        kernels.push_back(event);
      if (kind == "cuda_runtime" || kind == "cuda_driver" || kind == "cpu_op")
        calls.push_back(event);
      if (kind == "user_annotation") scopes.push_back(event);
    }
    // A kernel can start early and wait for the one before it, which is not its own time.
    std::ranges::stable_sort(kernels, {}, &Event::start);
    std::map<int64_t, double> ends;
    std::map<int64_t, int> counts;
    double busy_until = kernels.empty() ? 0 : kernels.front().start;
    for (Event& kernel : kernels) {
      if (++counts[kernel.stream] > counts[compute_stream]) compute_stream = kernel.stream;
      idle_seconds += std::max(0.0, kernel.start - busy_until);
      busy_until = std::max(busy_until, kernel.start + kernel.seconds);
      double& end = ends[kernel.stream];
      const double start = std::max(kernel.start, end);
      end = std::max(start, kernel.start + kernel.seconds);
      kernel.seconds = end - start;
    }
  }

  std::vector<Event> kernels, calls, scopes;
  int64_t compute_stream = 0;  // It has the most kernels.
  double idle_seconds = 0;
};

// Without the return type, the namespaces that say nothing, and the arguments.
std::string ShortName(std::string name) {
  for (const std::string_view noise : {"void ", "(anonymous namespace)::", "temper::kernels::"}) {
    for (size_t at = name.find(noise); at != std::string::npos; at = name.find(noise)) {
      name.erase(at, noise.size());
    }
  }
  return name.starts_with("Mem") ? name : name.substr(0, name.find('('));
}

std::vector<Profile::Entry> Tabulate(const std::vector<Event>& events) {
  std::map<std::string, Profile::Entry> by_name;
  for (const Event& event : events) {
    const std::string name = ShortName(event.name);
    Profile::Entry& entry = by_name.try_emplace(name, Profile::Entry{name}).first->second;
    ++entry.calls;
    entry.seconds += event.seconds;
  }
  const auto values = std::views::values(by_name);
  std::vector<Profile::Entry> entries(values.begin(), values.end());
  std::ranges::stable_sort(entries, std::greater(), &Profile::Entry::seconds);
  return entries;
}

bool IsGemm(const std::string& name) {
  const auto marks = {"GemmKernel", "nvjet",    "gemm_",      "cublas",
                      "cutlass",    "aten::mm", "aten::addmm"};
  return std::ranges::any_of(marks, [&](const char* mark) { return name.find(mark) != name.npos; });
}

struct Work {
  double gemms = 0;
  double others = 0;
  double recomputation = 0;
};

// On a CPU there are no kernels, and the work is all that is not a wait.
Work SplitWork(const Trace& trace, double seconds_without_waits) {
  Work work;
  std::map<double, double> recomputing;  // Each scope's start, by its end.
  for (const Event& scope : trace.scopes) {
    if (scope.name != kRecomputeScope) continue;
    recomputing[scope.start + scope.seconds] = scope.start;
    if (trace.kernels.empty()) work.recomputation += scope.seconds;
  }
  std::set<int64_t> recomputed;
  for (const Event& call : trace.calls) {
    const auto scope = recomputing.lower_bound(call.start);
    if (scope != recomputing.end() && scope->second <= call.start) {
      recomputed.insert(call.launch);
    } else if (trace.kernels.empty() && IsGemm(call.name)) {
      work.gemms += call.seconds;
    }
  }
  if (trace.kernels.empty()) {
    work.others = std::max(0.0, seconds_without_waits - work.gemms - work.recomputation);
  }
  for (const Event& kernel : trace.kernels) {
    // Collectives and copies run beside the work, and count only where it waits for them.
    if (kernel.stream != trace.compute_stream || kernel.name.starts_with("nccl")) continue;
    (recomputed.contains(kernel.launch) ? work.recomputation
     : IsGemm(kernel.name)              ? work.gemms
                                        : work.others) += kernel.seconds;
  }
  return work;
}

std::optional<int> LaggingRank(const std::vector<double>& seconds) {
  if (seconds.size() < 2) return std::nullopt;
  std::vector<double> sorted = seconds;
  std::ranges::sort(sorted);
  if (sorted.back() < kLaggingFactor * sorted[(sorted.size() - 1) / 2]) return std::nullopt;
  return static_cast<int>(std::ranges::max_element(seconds) - seconds.begin());
}

std::string Advice(const std::string& loss, const ProfileFacts& facts, std::optional<int> lagging) {
  const std::string raise =
      std::format("raise training.tokens_per_micro_batch from {}", facts.tokens_per_micro_batch);
  if (loss == "products")
    return "Micro-batches are too small to keep the GPU's cores busy: " + raise + ".";
  if (loss == "unfilled_slots") {
    return std::format("Only {:.0f}% of the slots hold tokens: {}.", 100 * facts.fill, raise);
  }
  if (loss == "recomputation") {
    return facts.recomputes_all
               ? "Every layer is computed twice: set training.recompute: auto."
               : "Activations that do not fit are computed twice: raise resources.ranks or "
                 "resources.memory_gib, or lower training.tokens_per_micro_batch.";
  }
  if (loss == "host_link") {
    return "Compute waits for copies between the host and the GPU: raise resources.ranks or "
           "training.micro_batches_per_step, or use a GPU with more memory.";
  }
  if (loss == "data") {
    return "Reading the examples stalls: give the worker a --cache-dir on faster storage.";
  }
  if (loss == "host") {
    return facts.tokens_per_micro_batch < kLargeMicroBatch
               ? "Micro-batches are too small for the host to queue work fast enough: " + raise +
                     "."
               : "The host cannot queue work fast enough: look for other processes on its cores.";
  }
  if (lagging) {
    return std::format(
        "The other ranks wait for rank {}: check its GPU and host, and that "
        "training.micro_batches_per_step is a multiple of the ranks.",
        *lagging);
  }
  return std::format(
      "The ranks wait for the network: check the attempt's transport, lower "
      "resources.shard_group, or {}.",
      raise);
}

}  // namespace

Profile AnalyseTrace(std::string_view text, const ProfileFacts& facts) {
  Trace trace(text);
  const double data = facts.waits[kOnData];
  const double network = facts.waits[kOnGather] + facts.waits[kOnReduce];
  const double host_link = facts.waits[kOnHostLink];
  const double waited = data + network + host_link;
  const Work work = SplitWork(trace, facts.seconds - waited - facts.waits[kOnHost]);
  const double busy = work.gemms + work.others + work.recomputation;
  // A GPU computes every slot, and a CPU skips the empty ones.
  const double filled = trace.kernels.empty() ? 1 : facts.fill;

  trace.calls.insert(trace.calls.end(), trace.scopes.begin(), trace.scopes.end());
  Profile profile{.step = facts.step,
                  .seconds = facts.seconds,
                  .host_operations = Tabulate(trace.calls),
                  .gpu_kernels = Tabulate(trace.kernels),
                  .parts = {{"products", 0, work.gemms * filled},
                            {"other_kernels", 0, work.others * filled},
                            {"recomputation", 0, work.recomputation * filled},
                            {"unfilled_slots", 0, busy * (1 - filled)},
                            {"host", 0, std::max(0.0, facts.seconds - busy - waited)},
                            {"data", 0, data},
                            {"network", 0, network},
                            {"host_link", 0, host_link}},
                  .rank_seconds = facts.rank_seconds,
                  .lagging_rank = LaggingRank(facts.rank_seconds),
                  .idle_seconds = trace.idle_seconds};

  // The work itself is no loss, except where GEMMs are too small to run at a good rate.
  std::vector<Profile::Entry> losses(profile.parts.begin() + 2, profile.parts.end());
  if (facts.peak_gemm_seconds && facts.tokens_per_micro_batch < kLargeMicroBatch) {
    losses.push_back(
        {"products", 0, profile.parts[0].seconds - *facts.peak_gemm_seconds / kGoodGemmRate});
  }
  const Profile::Entry largest = std::ranges::max(losses, {}, &Profile::Entry::seconds);
  if (largest.seconds < kLossWorthNaming * facts.seconds) {
    profile.advice = "No setting would save more than 5% of this step.";
    return profile;
  }
  profile.largest_loss = largest.name;
  profile.advice = Advice(largest.name, facts, profile.lagging_rank);
  return profile;
}

}  // namespace temper::engine

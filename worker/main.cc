// temper-worker
#include <netdb.h>

#include <array>

#include "CLI/CLI.hpp"
#include "absl/log/absl_log.h"
#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "common/job.h"
#include "common/program.h"
#include "common/text.h"
#include "worker/link.h"

namespace temper {
namespace {

constexpr std::string_view kProgram = "temper-worker";
constexpr absl::Duration kGlance = absl::Milliseconds(50);
constexpr absl::Duration kSampleInterval = absl::Seconds(1);
constexpr absl::Duration kGoodbyePatience = absl::Seconds(3);

struct Flags {
  Endpoint controller;
  std::string token_file;
  std::string metrics_listen;
  std::string state_dir;
  std::optional<int> cpu_ranks;
  bool public_metrics = false;
  bool print_devices = false;
  WorkerOptions worker;
};

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Made once and kept, so that the controller knows a restarted worker, and two on a host differ.
absl::StatusOr<std::string> StoredName(const fs::path& state_dir) {
  if (const absl::StatusOr<std::string> stored = ReadFile(state_dir / "name"); stored.ok()) {
    return std::string(absl::StripAsciiWhitespace(*stored));
  }
  const std::string host = HostName().substr(0, std::min<size_t>(HostName().find('.'), 50));
  std::string name = absl::StrCat(IsPlainName(host) ? host : "worker", "-", RandomHex(2));
  ABSL_RETURN_IF_ERROR(WriteFile(state_dir / "name", name + "\n"));
  return name;
}

// A cluster whose controller is on loopback is all on this host.
absl::StatusOr<std::string> DefaultAddress(const std::string& controller) {
  if (IsLocalAddress(controller)) return "127.0.0.1";
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(HostName().c_str(), nullptr, &hints, &found) != 0) found = nullptr;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (const addrinfo* next = found; next != nullptr; next = next->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    if (getnameinfo(next->ai_addr, next->ai_addrlen, text.data(), text.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0 &&
        !IsLocalAddress(text.data())) {
      return text.data();
    }
  }
  return absl::InvalidArgumentError(
      "this host's name gives no address that other workers could reach; name one with --address");
}

absl::Status Complete(Flags& flags) {
  if (flags.worker.name.empty()) {
    ABSL_ASSIGN_OR_RETURN(flags.worker.name, StoredName(flags.state_dir));
  }
  if (!IsPlainName(flags.worker.name)) return BadField("--name", kPlainNameRule);
  if (flags.worker.address.empty()) {
    ABSL_ASSIGN_OR_RETURN(flags.worker.address, DefaultAddress(flags.controller.address));
  }
  flags.controller.token = GetEnv("TEMPER_TOKEN");
  if (!flags.token_file.empty()) {
    ABSL_ASSIGN_OR_RETURN(flags.controller.token, ReadFile(flags.token_file));
  }
  absl::StripAsciiWhitespace(&flags.controller.token);
  return absl::OkStatus();
}

// The first signal lets ranks save, and the second does not wait for that.
absl::Status AwaitStop(Supervisor& supervisor, const Link& link) {
  while (StopSignals() == 0) {
    if (!supervisor.HasProcesses()) {
      ABSL_RETURN_IF_ERROR(link.refusal());
    }
    absl::SleepFor(kGlance);
  }
  ABSL_LOG(INFO) << "stopping once the ranks have saved; signal again to kill them";
  supervisor.Leave();
  while (StopSignals() == 1 && supervisor.HasProcesses()) absl::SleepFor(kGlance);
  const absl::Time deadline = absl::Now() + kGoodbyePatience;
  while (StopSignals() == 1 && !link.said_goodbye() && absl::Now() < deadline) {
    absl::SleepFor(kGlance);
  }
  return absl::OkStatus();
}

absl::Status Serve(Flags& flags) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  ABSL_ASSIGN_OR_RETURN(
      const std::unique_ptr<Gpus> gpus,
      Gpus::Open(visible == nullptr ? std::nullopt : std::optional<std::string>(visible)));
  const std::vector<Gpu> first_sample = gpus->Sample();
  if (flags.print_devices) {
    Supervisor idle(flags.worker);
    idle.SetGpus(first_sample);
    const v1::WorkerReport report = idle.Report();
    for (const v1::WorkerDevice& device : report.devices()) std::cout << ToJson(device) << "\n";
    return absl::OkStatus();
  }
  if (flags.controller.address.empty() || flags.state_dir.empty()) {
    return absl::InvalidArgumentError("--controller and --state-dir are required; see --help");
  }

  CountStopSignals();
  ABSL_ASSIGN_OR_RETURN(const Fd lock, LockStateDir(flags.state_dir));
  ABSL_RETURN_IF_ERROR(Complete(flags));
  flags.worker.cpu_ranks = flags.cpu_ranks.value_or(first_sample.empty() ? 1 : 0);
  Supervisor supervisor(flags.worker);
  supervisor.SetGpus(first_sample);
  std::unique_ptr<MetricsServer> metrics;
  if (!flags.metrics_listen.empty()) {
    auto collect = [&](Scrape& scrape) { supervisor.Collect(scrape); };
    ABSL_ASSIGN_OR_RETURN(
        metrics, MetricsServer::Start(flags.metrics_listen, flags.public_metrics, collect));
    std::cout << "metrics on " << metrics->address() << "\n";
  }
  ABSL_ASSIGN_OR_RETURN(const auto channel, OpenChannel(flags.controller));
  std::cout << "working as " << flags.worker.name << "\n" << std::flush;

  // On a thread of its own, since NVML can hang on a GPU that is failing.
  const std::jthread sampler([&](const std::stop_token& stop) {
    for (int glance = 1; !stop.stop_requested(); ++glance) {
      absl::SleepFor(kGlance);
      if (glance % (kSampleInterval / kGlance) == 0) supervisor.SetGpus(gpus->Sample());
    }
  });
  const Link link(flags.controller, channel, supervisor);
  return AwaitStop(supervisor, link);
}

int Main(int argc, char** argv) {
  Flags flags;
  WorkerOptions& worker = flags.worker;
  CLI::App app("Runs a controller's jobs on this host's GPUs, those of CUDA_VISIBLE_DEVICES.",
               std::string(kProgram));
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", TEMPER_VERSION);
  app.add_option("--controller", flags.controller.address, "HOST:PORT or unix:PATH")
      ->envname("TEMPER_CONTROLLER");
  app.add_option("--ca", flags.controller.ca_file, "The PEM file of the controller's authority")
      ->envname("TEMPER_CA");
  app.add_option("--token-file", flags.token_file, "A worker's token; else TEMPER_TOKEN");
  app.add_flag("--insecure", flags.controller.insecure, "Reach another host without TLS");
  app.add_option("--state-dir", flags.state_dir, "A local folder for this worker alone");
  app.add_option("--metrics-listen", flags.metrics_listen, "HOST:PORT for Prometheus");
  app.add_flag("--public-metrics", flags.public_metrics, "Serve metrics beyond loopback");
  app.add_option("--name", worker.name, "Default: the host's name and four random digits");
  app.add_option("--address", worker.address, "The IP address on which ranks listen");
  app.add_option("--cpu-ranks", flags.cpu_ranks, "CPU ranks to offer. Default: 1 without GPUs")
      ->check(CLI::Range(0, 4096));
  app.add_option("--prepare-slots", worker.prepare_slots, "Jobs to prepare at once")
      ->check(CLI::Range(0, 64));
  app.add_flag("--share-gpus", worker.share_gpus, "Offer GPUs that other processes use too");
  app.add_option("--cache-dir", worker.stages.cache_dir, "For token shards; all workers share it")
      ->envname("TEMPER_CACHE_DIR");
  app.add_option("--python", worker.stages.python, "The Python that has the prepare package")
      ->envname("TEMPER_PYTHON");
  app.add_option("--rank-program", worker.stages.rank_program, "The path of temper-rank");
  app.add_flag("--print-devices", flags.print_devices, "Print each GPU as a JSON line, and exit");
  CLI11_PARSE(app, argc, argv);
  return Exit(kProgram, Serve(flags));
}

}  // namespace
}  // namespace temper

int main(int argc, char** argv) {
  return temper::RunProgram(temper::kProgram, absl::LogSeverityAtLeast::kInfo, temper::Main, argc,
                            argv);
}

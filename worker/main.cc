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
constexpr absl::Duration kGoodbyePatience = absl::Seconds(3);

struct Flags {
  Endpoint controller;
  std::string token_file;
  std::string metrics_listen;
  std::string state_dir;
  std::optional<int> cpu_ranks;
  bool public_metrics = false;
  bool self_test = true;
  bool print_devices = false;
  bool print_checks = false;
  bool named_cache_dir = false;
  WorkerOptions worker;
};

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// The file's content, which is `first` if the file is new.
absl::StatusOr<std::string> Kept(const fs::path& file, const std::string& first) {
  if (const absl::StatusOr<std::string> stored = ReadFile(file);
      !absl::IsNotFound(stored.status())) {
    ABSL_RETURN_IF_ERROR(stored.status());
    return ToValidUtf8(absl::StripAsciiWhitespace(*stored));
  }
  ABSL_RETURN_IF_ERROR(WriteFile(file, first + "\n"));
  return first;
}

// Two workers on one host differ.
std::string NewName() {
  const std::string host = HostName().substr(0, std::min<size_t>(HostName().find('.'), 50));
  return absl::StrCat(IsPlainName(host) ? host : "worker", "-", RandomHex(2));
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
    ABSL_ASSIGN_OR_RETURN(flags.worker.name, Kept(flags.state_dir + "/name", NewName()));
  }
  ABSL_ASSIGN_OR_RETURN(flags.worker.identity, Kept(flags.state_dir + "/identity", RandomHex(8)));
  if (!IsPlainName(flags.worker.name)) return BadField("--name", kPlainNameRule);
  if (flags.worker.address.empty()) {
    ABSL_ASSIGN_OR_RETURN(flags.worker.address, DefaultAddress(flags.controller.address));
  }
  flags.controller.token = GetEnv("TEMPER_TOKEN");
  if (!flags.token_file.empty()) {
    ABSL_ASSIGN_OR_RETURN(flags.controller.token, ReadFile(flags.token_file));
  }
  absl::StripAsciiWhitespace(&flags.controller.token);
  if (!flags.token_file.empty() && flags.controller.token.empty()) {
    return BadField("--token-file", "names " + flags.token_file + ", which is empty");
  }

  // One worker downloads a model and others train it, so the hub's cache has to be shared too.
  // Behind a Unix socket there are no other hosts.
  StageOptions& stages = flags.worker.stages;
  if (flags.named_cache_dir && !flags.controller.address.starts_with("unix:") &&
      (GetEnv("HF_HOME") + GetEnv("HF_HUB_CACHE") + GetEnv("HUGGINGFACE_HUB_CACHE")).empty()) {
    stages.prepare_environment["HF_HUB_CACHE"] = (stages.cache_dir / "huggingface/hub").string();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Gpus>> OpenGpus() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return Gpus::Open(visible == nullptr ? std::nullopt : std::optional<std::string>(visible));
}

// For the commands that work on this host. They go on without GPUs whose driver is broken.
absl::Status PrintDevices(const Flags& flags) {
  const absl::StatusOr<std::unique_ptr<Gpus>> gpus = OpenGpus();
  if (absl::IsUnavailable(gpus.status())) {
    v1::WorkerDevice all;
    all.set_id("the GPUs");
    all.set_problem(gpus.status().message());
    std::cout << ToJson(all) << "\n";
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(gpus.status());
  Supervisor idle(flags.worker, nullptr);
  idle.SetGpus((*gpus)->Sample());
  const v1::WorkerReport report = idle.Report();
  for (const v1::WorkerDevice& device : report.devices()) std::cout << ToJson(device) << "\n";
  return absl::OkStatus();
}

// For `temper doctor`.
absl::Status PrintChecks(const Flags& flags) {
  CountStopSignals();
  std::vector<v1::HostCheck> own;
  Health::Plan plan{.shared_folder = true, .prepare_stage = true, .rank_program = true};
  const absl::StatusOr<std::unique_ptr<Gpus>> opened = OpenGpus();
  const std::vector<Gpu> gpus = opened.ok() ? (*opened)->Sample() : std::vector<Gpu>();
  if (gpus.empty()) {
    own.push_back(opened.ok()
                      ? MakeCheck("GPUs", v1::CHECK_RESULT_PASSED, "none, so ranks use the CPU")
                      : MakeCheck("GPUs", v1::CHECK_RESULT_FAILED, opened.status().message()));
  }
  for (const Gpu& gpu : gpus) {
    if (gpu.fault.empty() && gpu.in_use) {
      own.push_back(MakeCheck(gpu.id(), v1::CHECK_RESULT_WARNING,
                              absl::StrCat("not checked, since ", kHeldByAnother)));
    } else {
      plan.gpus.push_back(gpu);
    }
  }
  absl::StatusOr<std::string> address = flags.worker.address;
  if (address->empty()) {
    address =
        flags.controller.address.empty() ? "127.0.0.1" : DefaultAddress(flags.controller.address);
  }
  if (!address.ok()) {
    own.push_back(MakeCheck("address", v1::CHECK_RESULT_FAILED, address.status().message()));
  }
  Health health({flags.worker.stages, fs::temp_directory_path(), address.value_or("127.0.0.1")},
                static_cast<int>(gpus.size()));
  health.Test(plan, [] { return StopSignals() > 0; }).IgnoreError();
  if (StopSignals() > 0) return absl::CancelledError("stopped");
  v1::HostChecks all = health.checks();
  all.mutable_checks()->Add(own.begin(), own.end());
  std::cout << ToJson(all) << "\n";
  return absl::OkStatus();
}

// Calls `work` every second on a thread of its own.
std::jthread EverySecond(std::function<void(const std::stop_token&)> work) {
  return std::jthread([work = std::move(work)](const std::stop_token& stop) {
    for (int glance = 1; !stop.stop_requested(); ++glance) {
      absl::SleepFor(kGlance);
      if (glance % (absl::Seconds(1) / kGlance) == 0) work(stop);
    }
  });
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
  if (flags.controller.address.empty() || flags.state_dir.empty()) {
    return absl::InvalidArgumentError("--controller and --state-dir are required; see --help");
  }
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Gpus> gpus, OpenGpus());
  const std::vector<Gpu> first_sample = gpus->Sample();

  CountStopSignals();
  ABSL_ASSIGN_OR_RETURN(const Fd lock, LockStateDir(flags.state_dir));
  ABSL_RETURN_IF_ERROR(Complete(flags));
  flags.worker.cpu_ranks = flags.cpu_ranks.value_or(first_sample.empty() ? 1 : 0);
  Health health({flags.worker.stages, flags.state_dir, flags.worker.address},
                static_cast<int>(first_sample.size()));
  Supervisor supervisor(flags.worker, flags.self_test ? &health : nullptr);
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

  supervisor.CheckHost([] { return StopSignals() > 0; });
  if (StopSignals() > 0) return absl::OkStatus();
  // Each has a thread, since NVML can hang on a GPU that is failing, and a check takes seconds.
  const std::jthread sampler =
      EverySecond([&](const auto&) { supervisor.SetGpus(gpus->Sample()); });
  const std::jthread checker = EverySecond([&](const std::stop_token& stop) {
    supervisor.CheckHost([&] { return stop.stop_requested(); });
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
  const CLI::Option* cache_dir = app.add_option("--cache-dir", worker.stages.cache_dir,
                                                "For token shards; all workers share it")
                                     ->envname("TEMPER_CACHE_DIR");
  app.add_option("--python", worker.stages.python, "The Python that has the prepare package")
      ->envname("TEMPER_PYTHON");
  app.add_option("--rank-program", worker.stages.rank_program, "The path of temper-rank");
  app.add_flag("--self-test,!--no-self-test", flags.self_test,
               "Check the host before offering it, and after a failure")
      ->envname("TEMPER_SELF_TEST");
  app.add_flag("--print-devices", flags.print_devices, "Print each GPU as a JSON line, and exit");
  app.add_flag("--print-checks", flags.print_checks, "Check this host, print JSON, and exit");
  CLI11_PARSE(app, argc, argv);
  flags.named_cache_dir = !cache_dir->empty();
  worker.stages.cache_dir = fs::absolute(worker.stages.cache_dir);
  RaiseLockedMemoryLimit();
  if (flags.print_devices) return Exit(kProgram, PrintDevices(flags));
  if (flags.print_checks) return Exit(kProgram, PrintChecks(flags));
  return Exit(kProgram, Serve(flags));
}

}  // namespace
}  // namespace temper

int main(int argc, char** argv) {
  return temper::RunProgram(temper::kProgram, absl::LogSeverityAtLeast::kInfo, temper::Main, argc,
                            argv);
}

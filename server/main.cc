// temper-controller
#include <thread>

#include "CLI/CLI.hpp"
#include "absl/time/clock.h"
#include "common/program.h"
#include "server/cluster.h"
#include "server/housekeeping.h"
#include "server/restore.h"
#include "server/rpc_metrics.h"
#include "server/rpc_server.h"
#include "server/webhooks.h"

namespace temper {
namespace {

constexpr std::string_view kProgram = "temper-controller";
constexpr std::string_view kDatabase = "temper.db";

struct Flags {
  std::string listen = "127.0.0.1:7470";
  std::string metrics_listen;
  std::string state_dir;
  std::string config;
  std::string backup;
  bool insecure = false;
  bool public_metrics = false;
  RecoveryPolicy policy;
};

std::jthread EverySecond(std::function<void(const std::stop_token&)> work) {
  return std::jthread([work = std::move(work)](const std::stop_token& stop) {
    for (int round = 0; !stop.stop_requested(); ++round) {
      if (round % 10 == 0) work(stop);
      absl::SleepFor(absl::Milliseconds(100));
    }
  });
}

absl::Status Serve(const Flags& flags) {
  CountStopSignals();
  RaiseOpenFileLimit();
  const fs::path state_dir = fs::absolute(flags.state_dir);
  ABSL_ASSIGN_OR_RETURN(const Fd lock, LockStateDir(state_dir));
  ABSL_ASSIGN_OR_RETURN(const auto store, Store::Open(state_dir / kDatabase));
  ABSL_RETURN_IF_ERROR(MendIfRestored(*store, state_dir));
  ABSL_ASSIGN_OR_RETURN(const auto access, Access::Open(flags.config, state_dir, *store));
  ABSL_ASSIGN_OR_RETURN(const auto cluster,
                        Cluster::Open(*store, *access, flags.policy, state_dir / "files"));
  AuditLog audit(*store);
  Webhooks webhooks(*store, *access);
  RpcMetrics calls;
  std::unique_ptr<MetricsServer> metrics;
  if (!flags.metrics_listen.empty()) {
    auto collect = [&](Scrape& scrape) {
      cluster->Collect(scrape);
      webhooks.Collect(scrape);
      calls.Collect(scrape);
    };
    ABSL_ASSIGN_OR_RETURN(
        metrics, MetricsServer::Start(flags.metrics_listen, flags.public_metrics, collect));
  }
  ABSL_ASSIGN_OR_RETURN(const auto server, RpcServer::Start(flags.listen, flags.insecure, *cluster,
                                                            *access, *store, audit, calls));
  if (metrics) std::cout << "metrics on " << metrics->address() << "\n";
  std::cout << "listening on " << server->address() << "\n" << std::flush;

  // Each has a thread of its own, since its files may be on a file system that hangs.
  const std::jthread reloader = EverySecond([&](const std::stop_token&) {
    if (access->Reload()) {
      v1::AuditEntry entry;
      entry.set_method("ReloadConfig");
      entry.set_subject(flags.config);
      audit.Record(std::move(entry), server->RenewCertificate());
    }
    webhooks.Update();
  });
  Housekeeping housekeeping(*cluster, *access, *store, audit);
  const std::jthread sweeper = EverySecond([&](const auto& stop) { housekeeping.Sweep(stop); });
  cluster->Run([] { return StopSignals() > 0; });
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Keeps Temper's queue, and gives jobs to workers.", std::string(kProgram));
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", TEMPER_VERSION);
  app.add_option("--listen", flags.listen, "HOST:PORT or unix:PATH for the API and the workers");
  app.add_option("--metrics-listen", flags.metrics_listen, "HOST:PORT for Prometheus");
  app.add_option("--state-dir", flags.state_dir, "A local folder for the database")->required();
  app.add_option("--config", flags.config, "A YAML file with TLS files, teams and limits");
  app.add_flag("--insecure", flags.insecure, "Listen beyond loopback without TLS or teams");
  app.add_flag("--public-metrics", flags.public_metrics, "Serve metrics beyond loopback");
  app.add_option("--backup", flags.backup, "Copy the database to this new file, and exit");
  auto add_seconds = [&](const char* name, double& value, const char* help) {
    app.add_option(name, value, help)->check(CLI::Range(0.0, 1e7));
  };
  RecoveryPolicy& policy = flags.policy;
  add_seconds("--worker-timeout", policy.worker_timeout, "Seconds until a silent worker is lost");
  add_seconds("--rank-timeout", policy.rank_timeout, "Seconds until a silent rank has failed");
  add_seconds("--stall-timeout", policy.stall_timeout,
              "Seconds without progress, on any rank or in preparing");
  add_seconds("--prepare-timeout", policy.prepare_timeout, "Seconds that preparing may take");
  add_seconds("--set-aside-time", policy.set_aside_time,
              "Seconds for which a faulty worker gets no work");
  add_seconds("--retry-backoff", policy.retry_backoff, "Seconds before the first retry");
  app.add_option("--max-retries", policy.max_retries, "Retries in a row without a new checkpoint");
  CLI11_PARSE(app, argc, argv);
  if (flags.backup.empty()) return Exit(kProgram, Serve(flags));
  return Exit(kProgram, Store::Backup(fs::path(flags.state_dir) / kDatabase, flags.backup));
}

}  // namespace
}  // namespace temper

int main(int argc, char** argv) {
  return temper::RunProgram(temper::kProgram, absl::LogSeverityAtLeast::kInfo, temper::Main, argc,
                            argv);
}

// Times scheduling passes and CreateJob on a busy controller, and prints a JSON line for each
// phase.
//
//   ./dev build cluster_bench && ./dev exec cluster_bench WORKERS [SECONDS]
//
// The controller, with its database on disk and ten teams, runs in this process. Its workers and
// users reach it over gRPC on loopback. The fleet is full, and at least ten jobs a worker are
// queued.
#include <algorithm>
#include <iostream>
#include <list>
#include <random>
#include <thread>

#include "absl/log/absl_check.h"
#include "absl/log/initialize.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "bench/cluster/simulated_worker.h"
#include "common/job.h"
#include "common/text.h"
#include "grpcpp/create_channel.h"
#include "server/audit.h"
#include "server/cluster.h"
#include "server/rpc_metrics.h"
#include "server/rpc_server.h"
#include "temper/v1/job_service.grpc.pb.h"

namespace temper {
namespace {

constexpr int kTeams = 10;
constexpr int kQueuedJobsPerWorker = 10;
constexpr int kWorkersPerCallASecond = 20;
constexpr int kStalledWatchers = 200;

// Every other team has a quota, of an eighth of the fleet.
fs::path WriteConfig(const fs::path& dir, int gpus) {
  std::string text = "limits: {requests_per_second: 1000000}\nteams:\n";
  for (int team = 0; team < kTeams; ++team) {
    fs::create_directory(dir / absl::StrCat(team));
    absl::StrAppendFormat(&text, "- {name: t%d, folders: ['%d'], max_priority: 2, share: %d%s}\n",
                          team, team, 1 + team % 3,
                          team % 2 == 0 ? "" : absl::StrCat(", quota: ", gpus / 8));
  }
  ABSL_CHECK_OK(WriteFile(dir / "config.yaml", text));
  return dir / "config.yaml";
}

// Seeded jobs that run for up to five minutes, of which one in fifty is urgent. A named job
// outranks and outlasts the rest.
class Jobs {
 public:
  explicit Jobs(fs::path dir) : dir_(std::move(dir)) {}

  int NextTeam() { return static_cast<int>(random_() % kTeams); }

  v1::JobSpec Next(int team, const std::string& name) {
    constexpr std::array kRanks = {1, 1, 1, 2, 4, 4, 8, 8, 16, 32};
    const fs::path home = dir_ / absl::StrCat(team);
    v1::JobSpec spec;
    spec.set_name(name);
    spec.mutable_model()->set_source("Qwen/Qwen3.8-27B");
    spec.mutable_data()->add_train((home / "chats.jsonl").string());
    spec.mutable_output()->set_dir((home / RandomHex(8)).string());
    spec.mutable_training()->set_max_steps(name.empty() ? 5 + random_() % 295 : 1 << 30);
    spec.mutable_resources()->set_device(v1::DEVICE_CUDA);
    spec.mutable_resources()->set_ranks(kRanks[random_() % kRanks.size()]);
    spec.mutable_resources()->set_priority(!name.empty() ? 2 : random_() % 50 == 0 ? 1 : 0);
    return spec;
  }

 private:
  const fs::path dir_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
};

class Bench {
 public:
  Bench(const fs::path& dir, int workers)
      : jobs_(dir),
        store_(*Store::Open(dir / "db")),
        audit_(*store_),
        access_(*Access::Open(WriteConfig(dir, workers * SimulatedWorker::kGpus), dir, *store_)),
        cluster_(*Cluster::Open(StoreWithQueue(workers * (kQueuedJobsPerWorker + 2)), *access_, {},
                                dir)),
        server_(
            *RpcServer::Start("127.0.0.1:0", false, *cluster_, *access_, *store_, audit_, calls_)),
        stub_(v1::JobService::NewStub(Connect())) {
    for (int team = 0; team < kTeams; ++team) {
      users_.push_back(Token(absl::StrCat("t", team), v1::ROLE_USER));
    }
    const Endpoint host = Token("hosts", v1::ROLE_WORKER);
    for (int i = 0; i < workers; ++i) {
      workers_.push_back(std::make_unique<SimulatedWorker>(host, i));
    }
    std::thread([this] { cluster_->Run([] { return false; }); }).detach();
    std::thread([this] { ReportEverySecond(); }).detach();
  }

  void FillFleet() {
    watched_ = Create("watched");
    const int64_t gpus = std::ssize(workers_) * SimulatedWorker::kGpus;
    const Caller anyone{.role = v1::ROLE_OPERATOR};
    while (Count().busy_gpus < gpus * 95 / 100 ||
           cluster_->GetJob(anyone, watched_)->progress().step() == 0) {
      absl::SleepFor(absl::Seconds(1));
    }
  }

  // Each asks for a history several times as long as its connection can hold, and reads none of it.
  void StallWatchers() {
    v1::WatchJobRequest request;
    request.set_id(watched_);
    for (int i = 0; i < kStalledWatchers; ++i) {
      Watcher& watcher = watchers_.emplace_back();
      Authorise(users_[0], watcher.context);
      watcher.reader = v1::JobService::NewStub(Connect())->WatchJob(&watcher.context, request);
    }
    absl::SleepFor(absl::Seconds(3));
  }

  void Measure(int seconds) {
    const Counts before = Count();
    const int64_t rate = std::ssize(workers_) / kWorkersPerCallASecond;
    std::vector<double> times;
    for (absl::Time next = absl::Now(); std::ssize(times) < seconds * rate;) {
      absl::SleepFor((next += absl::Seconds(1) / rate) - absl::Now());
      const absl::Time start = absl::Now();
      Create();
      times.push_back(absl::ToDoubleMilliseconds(absl::Now() - start));
    }
    const Counts after = Count();
    std::ranges::sort(times);
    const uint64_t passes = after.passes.sample_count - before.passes.sample_count;
    size_t slowest = 0;
    while (after.passes.bucket[slowest].cumulative_count -
               before.passes.bucket[slowest].cumulative_count <
           passes) {
      ++slowest;
    }
    std::cout
        << absl::StrFormat(
               R"({"workers": %d, "busy_gpus": %d, "queued_jobs": %d, "stalled_watchers": %d, )"
               R"("starts": %d, "passes": %d, "pass_mean_ms": %.1f, "all_passes_under_ms": %g, )"
               R"("calls": %d, "create_p50_ms": %.1f, "create_p99_ms": %.1f})",
               workers_.size(), after.busy_gpus, before.queued, watchers_.size(),
               after.starts - before.starts, passes,
               1000 * (after.passes.sample_sum - before.passes.sample_sum) / passes,
               1000 * after.passes.bucket[slowest].upper_bound, times.size(),
               times[times.size() / 2], times[times.size() * 99 / 100])
        << "\n"
        << std::flush;
  }

 private:
  struct Counts {
    int queued = 0;
    int busy_gpus = 0;
    uint64_t starts = 0;
    prometheus::ClientMetric::Histogram passes;
  };

  struct Watcher {
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientReader<v1::JobEvent>> reader;
  };

  // With a connection of its own, whose window stays at HTTP/2's 64 KiB.
  std::shared_ptr<grpc::Channel> Connect() const {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    return grpc::CreateCustomChannel(server_->address(), grpc::InsecureChannelCredentials(),
                                     arguments);
  }

  Endpoint Token(const std::string& name, v1::Role role) {
    v1::Token token;
    token.set_name(name);
    token.set_role(role);
    if (role == v1::ROLE_USER) token.set_team(name);
    return {.address = server_->address(), .token = access_->CreateToken(token)->secret()};
  }

  void ReportEverySecond() {
    for (absl::Time next = absl::Now();;) {
      for (const auto& worker : workers_) {
        absl::SleepFor((next += absl::Seconds(1) / workers_.size()) - absl::Now());
        worker->Report();
      }
    }
  }

  std::string Create(const std::string& name = "") {
    const int team = name.empty() ? jobs_.NextTeam() : 0;
    v1::CreateJobRequest request;
    request.set_request_id(RandomHex(16));
    *request.mutable_spec() = jobs_.Next(team, name);
    grpc::ClientContext context;
    Authorise(users_[team], context);
    v1::Job job;
    ABSL_CHECK_OK(FromGrpc(stub_->CreateJob(&context, request, &job)));
    return job.id();
  }

  // In one transaction, which is much quicker than a call for each job.
  Store& StoreWithQueue(int length) {
    JobTable table(*store_);
    for (int i = 0; i < length; ++i) {
      const int team = jobs_.NextTeam();
      v1::JobRecord record;
      v1::Job& job = *record.mutable_job();
      job.set_id("job-" + RandomHex(6));
      job.set_team(absl::StrCat("t", team));
      *job.mutable_spec() = jobs_.Next(team, "");
      ABSL_CHECK_OK(CompleteSpec(*job.mutable_spec()));
      job.mutable_plan()->set_min_memory_bytes(SimulatedWorker::kJobMemory);
      record.set_output_path(job.spec().output().dir());
      table.SetState(table.Add(std::move(record)), v1::JOB_STATE_QUEUED);
    }
    ABSL_CHECK_OK(table.Commit());
    return *store_;
  }

  Counts Count() {
    Scrape scrape;
    cluster_->Collect(scrape);
    Counts counts;
    for (const prometheus::MetricFamily& family : scrape.Families()) {
      for (const prometheus::ClientMetric& metric : family.metric) {
        const std::string series =
            family.name + (metric.label.empty() ? "" : " " + metric.label[0].value);
        if (series == "temper_jobs queued") counts.queued = metric.gauge.value;
        if (series == "temper_gpus busy") counts.busy_gpus = metric.gauge.value;
        if (series == "temper_queue_wait_seconds") counts.starts = metric.histogram.sample_count;
        if (series == "temper_scheduling_pass_seconds") counts.passes = metric.histogram;
      }
    }
    return counts;
  }

  Jobs jobs_;
  RpcMetrics calls_;
  const std::unique_ptr<Store> store_;
  AuditLog audit_;
  const std::unique_ptr<Access> access_;
  const std::unique_ptr<Cluster> cluster_;
  const std::unique_ptr<RpcServer> server_;
  const std::unique_ptr<v1::JobService::Stub> stub_;
  std::vector<Endpoint> users_;
  std::vector<std::unique_ptr<SimulatedWorker>> workers_;
  std::list<Watcher> watchers_;
  std::string watched_;
};

}  // namespace
}  // namespace temper

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  int workers = 0;
  int seconds = 20;
  if (argc < 2 || !absl::SimpleAtoi(argv[1], &workers) || workers < 40 ||
      (argc > 2 && (!absl::SimpleAtoi(argv[2], &seconds) || seconds < 1))) {
    std::cerr << "usage: cluster_bench WORKERS [SECONDS], with 40 workers or more\n";
    return 2;
  }
  absl::InitializeLog();
  temper::RaiseOpenFileLimit();
  const auto dir = temper::fs::temp_directory_path() / ("temper-bench-" + temper::RandomHex(4));
  temper::fs::create_directory(dir);
  temper::Bench bench(dir, workers);
  bench.FillFleet();
  bench.Measure(seconds);
  bench.StallWatchers();
  bench.Measure(seconds);
  temper::fs::remove_all(dir);
  _exit(0);  // Without waiting for the simulation's threads.
}

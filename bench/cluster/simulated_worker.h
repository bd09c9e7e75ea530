#ifndef TEMPER_BENCH_CLUSTER_SIMULATED_WORKER_H_
#define TEMPER_BENCH_CLUSTER_SIMULATED_WORKER_H_

#include <map>
#include <mutex>
#include <string>

#include "common/rpc.h"
#include "temper/v1/worker_service.grpc.pb.h"

namespace temper {

// A host of eight GPUs on a real stream. It prepares a job between two reports, and at each report
// a job that it trains makes a step. It lives as long as the process. Thread-safe.
class SimulatedWorker : public grpc::ClientBidiReactor<v1::ConnectRequest, v1::ConnectResponse> {
 public:
  static constexpr int kGpus = 8;
  static constexpr int64_t kJobMemory = int64_t{60} << 30;

  SimulatedWorker(const Endpoint& controller, int number)
      : stub_(v1::WorkerService::NewStub(*OpenChannel(controller))) {
    v1::WorkerReport& report = *request_.mutable_report();
    report.set_protocol(kWorkerProtocol);
    report.set_name(absl::StrCat("host", number));
    report.set_instance("only");
    report.set_prepare_slots(2);
    for (int i = 0; i < kGpus; ++i) {
      v1::WorkerDevice& gpu = *report.add_devices();
      gpu.set_id(absl::StrCat("gpu", i));
      gpu.set_kind(v1::DEVICE_CUDA);
      gpu.set_name("NVIDIA H100 80GB HBM3");
      gpu.set_memory_bytes(int64_t{79} << 30);
    }
    Authorise(controller, context_);
    stub_->async()->Connect(&context_, this);
    AddHold();
    StartRead(&response_);
    StartCall();
  }

  void Report() {
    {
      const std::scoped_lock lock(mutex_);
      if (std::exchange(writing_, true)) return;
      request_.mutable_report()->clear_tasks();
      for (auto& [id, task] : tasks_) Describe(id, task, *request_.mutable_report()->add_tasks());
    }
    StartWrite(&request_);
  }

 private:
  struct Task {
    v1::Task spec;
    bool pause = false;
    bool kill = false;
    int step = 0;
    int64_t events = 0;
  };

  static void Describe(const std::string& id, Task& task, v1::TaskReport& report) {
    report.set_id(id);
    const v1::JobSpec& spec = task.spec.spec();
    if (!task.spec.has_train()) {
      *report.mutable_prepared()->mutable_spec() = spec;
      report.mutable_prepared()->mutable_plan()->set_min_memory_bytes(kJobMemory);
      return report.set_ended(true);
    }
    const bool leads = task.spec.train().host() == 0;
    const bool whole = ++task.step >= spec.training().max_steps();
    report.set_ended(whole || task.pause || task.kill);
    const v1::Attempt::Host& host = task.spec.train().hosts(task.spec.train().host());
    for (int i = 0; i < host.devices_size(); ++i) {
      v1::TaskReport::Rank& rank = *report.add_ranks();
      rank.set_rank(host.first_rank() + i);
      rank.mutable_status()->set_phase(v1::RANK_PHASE_TRAINING);
      rank.mutable_status()->set_progress(task.step);
    }
    if (!leads) return;
    report.mutable_started()->set_steps(spec.training().max_steps());
    if (report.ended()) report.mutable_finished()->set_paused(!whole);
    // A job with a name starts with a long history, for watchers to fall behind on.
    for (int i = 0; i < (task.step == 1 && !spec.name().empty() ? 5000 : 1); ++i) {
      v1::TaskEvent& event = *report.add_events();
      event.set_sequence(++task.events);
      event.mutable_step()->set_step(static_cast<int>(task.events));
      event.mutable_step()->set_loss(1.5);
      event.mutable_step()->set_seconds(1);
    }
  }

  void OnReadDone(bool ok) override {
    if (!ok) return;
    {
      const std::scoped_lock lock(mutex_);
      std::map<std::string, Task> ordered;
      for (const v1::TaskOrder& order : response_.orders().tasks()) {
        const auto known = tasks_.find(order.id());
        Task& task = ordered[order.id()];
        task = known == tasks_.end() ? Task{.spec = order.task()} : std::move(known->second);
        task.pause = order.pause();
        task.kill = order.kill();
      }
      tasks_ = std::move(ordered);
    }
    StartRead(&response_);
  }

  void OnWriteDone(bool) override {
    const std::scoped_lock lock(mutex_);
    writing_ = false;
  }

  const std::unique_ptr<v1::WorkerService::Stub> stub_;
  grpc::ClientContext context_;
  v1::ConnectResponse response_;
  std::mutex mutex_;  // Guards the rest.
  v1::ConnectRequest request_;
  bool writing_ = false;
  std::map<std::string, Task> tasks_;
};

}  // namespace temper

#endif  // TEMPER_BENCH_CLUSTER_SIMULATED_WORKER_H_

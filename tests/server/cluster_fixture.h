// The controller with a real database, against workers and a clock that the tests play.
#ifndef TEMPER_TESTS_SERVER_CLUSTER_FIXTURE_H_
#define TEMPER_TESTS_SERVER_CLUSTER_FIXTURE_H_

#include "common/job.h"
#include "common/rpc.h"
#include "common/text.h"
#include "gmock/gmock.h"
#include "server/cluster.h"
#include "server/restore.h"
#include "tests/common/folder.h"

namespace temper {

inline const Caller kOperator{"me", v1::ROLE_OPERATOR, "default"};

class FakeWorker : public WorkerLink {
 public:
  FakeWorker(const std::string& name, int gpus) {
    report.set_protocol(kWorkerProtocol);
    report.set_name(name);
    report.set_instance("first");
    report.set_identity(name);
    report.set_prepare_slots(8);
    for (int i = 0; i < gpus; ++i) {
      v1::WorkerDevice& gpu = *report.add_devices();
      gpu.set_id(absl::StrCat("gpu", i));
      gpu.set_kind(v1::DEVICE_CUDA);
      gpu.set_memory_bytes(int64_t{80} << 30);
    }
  }

  // Prepares at once. Training goes on, whatever the orders, until the test ends it.
  void Send(v1::Orders next) override {
    orders = std::move(next);
    google::protobuf::RepeatedPtrField<v1::TaskReport> tasks;
    for (const v1::TaskOrder& order : orders.tasks()) {
      const auto known = std::ranges::find(report.tasks(), order.id(), &v1::TaskReport::id);
      v1::TaskReport& task = *tasks.Add();
      if (known != report.tasks().end()) task = *known;
      task.set_id(order.id());
      if (order.has_task()) last_task = order.task();
      if (!order.task().has_plan() || !prepares) continue;
      *task.mutable_prepared()->mutable_spec() = order.task().spec();
      *task.mutable_prepared()->mutable_plan() = plan;
      task.set_ended(true);
    }
    report.mutable_tasks()->Swap(&tasks);
  }
  void Close() override {}

  v1::TaskReport& task() { return *report.mutable_tasks(0); }
  void Fail(v1::FailureKind kind, const std::string& message, int rank = 0,
            v1::FailureCause cause = {}) {
    task().mutable_failure()->set_cause(cause);
    task().mutable_failure()->set_kind(kind);
    task().mutable_failure()->set_message(message);
    task().set_failed_rank(rank);
    task().set_ended(true);
  }

  v1::TaskEvent& Emit() {
    v1::TaskEvent& event = *task().add_events();
    event.set_sequence(task().events_size());
    return event;
  }
  void Finish(int step, bool paused = false) {
    task().mutable_finished()->set_step(step);
    task().mutable_finished()->set_paused(paused);
    task().set_ended(true);
  }

  v1::WorkerReport report;
  v1::Orders orders;
  v1::Task last_task;
  v1::TrainingPlan plan;
  bool silent = false;
  bool prepares = true;
};

class ClusterTest : public FolderTest {
 protected:
  ClusterTest() { Restart(); }

  void Restart(const RecoveryPolicy& policy = {.retry_backoff = 0, .max_retries = 2}) {
    cluster_.reset();
    store_.reset();
    store_ = *Store::Open(dir_ / database_);
    ASSERT_TRUE(MendIfRestored(*store_, dir_).ok());
    access_ = *Access::Open("", dir_, *store_);
    cluster_ = *Cluster::Open(*store_, *access_, policy, dir_);
  }

  void Pass(int seconds = 4) {
    for (int i = 0; i < seconds; ++i) {
      for (FakeWorker* worker : {&a_, &b_}) {
        if (worker->silent) continue;
        EXPECT_TRUE(cluster_->Report(*worker, worker->report).ok());
      }
      cluster_->Tick(1);
    }
  }

  // Returns once it has been prepared, and has had its chance to start.
  std::string Submit(int ranks, const std::function<void(v1::JobSpec&)>& change = [](auto&) {}) {
    v1::CreateJobRequest request;
    request.mutable_spec()->mutable_model()->set_source("org/model");
    request.mutable_spec()->mutable_data()->add_train("/rows.jsonl");
    request.mutable_spec()->mutable_output()->set_dir((dir_ / RandomHex(4)).string());
    request.mutable_spec()->mutable_resources()->set_ranks(ranks);
    change(*request.mutable_spec());
    std::string id = cluster_->CreateJob(kOperator, request)->id();
    Pass();
    return id;
  }

  v1::Job Get(const std::string& id) { return *cluster_->GetJob(kOperator, id); }

  v1::Worker Listed(int index) { return cluster_->ListWorkers().workers(index); }

  std::string database_ = "db";
  FakeWorker a_{"a", 2};
  FakeWorker b_{"b", 1};
  std::unique_ptr<Store> store_;
  std::unique_ptr<Access> access_;
  std::unique_ptr<Cluster> cluster_;
};

}  // namespace temper

#endif  // TEMPER_TESTS_SERVER_CLUSTER_FIXTURE_H_

// The controller with a real database, against workers and a clock that the tests play.
#include "server/cluster.h"

#include <sqlite3.h>

#include "absl/time/clock.h"
#include "common/job.h"
#include "common/rpc.h"
#include "common/text.h"
#include "gmock/gmock.h"
#include "tests/common/folder.h"

namespace temper {
namespace {

using ::testing::HasSubstr;

const Caller kOperator{"me", v1::ROLE_OPERATOR, "default"};

class FakeWorker : public WorkerLink {
 public:
  FakeWorker(const std::string& name, int gpus) {
    report.set_protocol(kWorkerProtocol);
    report.set_name(name);
    report.set_instance("first");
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
      if (!order.task().has_plan()) continue;
      *task.mutable_prepared()->mutable_spec() = order.task().spec();
      task.set_ended(true);
    }
    report.mutable_tasks()->Swap(&tasks);
  }
  void Close() override {}

  v1::TaskReport& task() { return *report.mutable_tasks(0); }
  void Fail(v1::FailureKind kind, const std::string& message, int rank = 0) {
    task().mutable_failure()->set_kind(kind);
    task().mutable_failure()->set_message(message);
    task().set_failed_rank(rank);
    task().set_ended(true);
  }

  v1::WorkerReport report;
  v1::Orders orders;
  bool silent = false;
};

class ClusterTest : public FolderTest {
 protected:
  ClusterTest() { Restart(); }

  void Restart(const RecoveryPolicy& policy = {.retry_backoff = 0, .max_retries = 2}) {
    cluster_.reset();
    store_ = *Store::Open(dir_ / "db");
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
  std::string Submit(int ranks) {
    v1::CreateJobRequest request;
    request.mutable_spec()->mutable_model()->set_source("org/model");
    request.mutable_spec()->mutable_data()->add_train("/rows.jsonl");
    request.mutable_spec()->mutable_output()->set_dir((dir_ / RandomHex(4)).string());
    request.mutable_spec()->mutable_resources()->set_ranks(ranks);
    std::string id = cluster_->CreateJob(kOperator, request)->id();
    Pass();
    return id;
  }

  v1::Job Get(const std::string& id) { return *cluster_->GetJob(kOperator, id); }

  FakeWorker a_{"a", 2};
  FakeWorker b_{"b", 1};
  std::unique_ptr<Store> store_;
  std::unique_ptr<Access> access_;
  std::unique_ptr<Cluster> cluster_;
};

TEST_F(ClusterTest, SystemFailuresAreRetriedUpToTheLimitAndAResumeStartsTheCountAgain) {
  const std::string id = Submit(2);
  for (int attempt = 1; attempt <= 3; ++attempt) {
    ASSERT_EQ(Get(id).attempts_size(), attempt);
    a_.Fail(v1::FAILURE_KIND_SYSTEM, "Xid 79");
    Pass();
  }
  EXPECT_EQ(Get(id).state(), v1::JOB_STATE_FAILED);
  EXPECT_EQ(Get(id).status(), "Xid 79");

  ASSERT_TRUE(cluster_->ResumeJob(kOperator, id, 0).ok());
  Pass();
  a_.Fail(v1::FAILURE_KIND_SYSTEM, "Xid 79");
  Pass();
  EXPECT_EQ(Get(id).attempts_size(), 5);
}

TEST_F(ClusterTest, FailuresBetweenCheckpointsDoNotAddUp) {
  const std::string id = Submit(2);
  for (int step = 1; step <= 5; ++step) {
    v1::TaskEvent& event = *a_.task().add_events();
    event.set_sequence(1);
    event.mutable_checkpoint()->set_step(step);
    a_.Fail(v1::FAILURE_KIND_SYSTEM, "Xid 79");
    Pass();
  }
  EXPECT_EQ(Get(id).state(), v1::JOB_STATE_RUNNING);
}

TEST_F(ClusterTest, UsersErrorIsNotRetried) {
  const std::string id = Submit(2);
  a_.Fail(v1::FAILURE_KIND_JOB, "the loss is nan");
  Pass();
  EXPECT_EQ(Get(id).state(), v1::JOB_STATE_FAILED);
  EXPECT_EQ(Get(id).attempts_size(), 1);
}

TEST_F(ClusterTest, BackOffDoublesAndIsStored) {
  const std::string id = Submit(2);
  a_.Fail(v1::FAILURE_KIND_SYSTEM, "Xid 79");
  Pass();
  Restart({.retry_backoff = 1000});
  a_.Fail(v1::FAILURE_KIND_SYSTEM, "Xid 79");
  Pass();
  EXPECT_EQ(Get(id).status(), "waiting to try again after 2 failures");
  v1::JobRecord record;
  ASSERT_TRUE(record.ParseFromString(store_->ReadAll(Store::Table::kJobs)->at(0).data));
  EXPECT_NEAR(absl::ToDoubleSeconds(FromTimestamp(record.retry_time()) - absl::Now()), 2000, 100);
}

TEST_F(ClusterTest, AttemptNamesTheRankThatFailedAndNotThoseThatMissedIt) {
  const std::string id = Submit(3);
  a_.Fail(v1::FAILURE_KIND_PEER, "a peer has gone", 1);
  Pass(1);
  b_.Fail(v1::FAILURE_KIND_SYSTEM, "Xid 79", 2);
  Pass();
  EXPECT_EQ(Get(id).attempts(0).failed_rank(), 2);
  EXPECT_EQ(Get(id).attempts(0).failure().message(), "Xid 79");
}

TEST_F(ClusterTest, LostWorkerEndsTheWholeAttemptAtItsDeadline) {
  const std::string id = Submit(3);
  b_.silent = true;
  Pass(58);
  EXPECT_FALSE(a_.orders.tasks(0).kill());
  Pass(3);
  EXPECT_TRUE(a_.orders.tasks(0).kill());
  a_.task().set_ended(true);
  Pass();
  EXPECT_THAT(Get(id).attempts(0).failure().message(), HasSubstr("worker b has not reported"));
  EXPECT_THAT(Get(id).status(), HasSubstr("cannot run on this fleet: it needs 3 GPUs"));
}

TEST_F(ClusterTest, StalledCollectiveNamesTheRankThatDidLeast) {
  const std::string id = Submit(2);
  for (const int number : {0, 1}) {
    v1::TaskReport::Rank& rank = *a_.task().add_ranks();
    rank.set_rank(number);
    rank.mutable_status()->set_progress(9 - number);
  }
  Pass(595);
  EXPECT_FALSE(a_.orders.tasks(0).kill());
  Pass(10);
  EXPECT_TRUE(a_.orders.tasks(0).kill());
  EXPECT_THAT(Get(id).status(), HasSubstr("rank 1 has done the least"));
}

TEST_F(ClusterTest, GpuIsOfferedAgainOnlyAfterItsProcessHasGone) {
  const std::string stuck = Submit(2);
  const std::string next = Submit(2);
  a_.Fail(v1::FAILURE_KIND_JOB, "the loss is nan");
  a_.task().set_ended(false);
  a_.report.mutable_devices(0)->set_job_id(stuck);
  a_.report.mutable_devices(1)->set_job_id(stuck);
  Pass(100);
  EXPECT_EQ(Get(stuck).state(), v1::JOB_STATE_FAILED);
  EXPECT_EQ(Get(next).state(), v1::JOB_STATE_QUEUED);
  EXPECT_EQ(Get(next).status(), "waiting for 2 GPUs");
  a_.report.mutable_devices(1)->clear_job_id();
  Pass();
  EXPECT_EQ(Get(next).state(), v1::JOB_STATE_RUNNING);
}

TEST_F(ClusterTest, LargeJobKeepsItsPlaceWhileAnotherProcessHoldsOneOfItsGpus) {
  b_.report.mutable_devices(0)->set_problem(kHeldByAnother);
  const std::string large = Submit(3);
  const std::string small = Submit(2);
  EXPECT_EQ(Get(large).status(), "waiting for 3 GPUs");
  EXPECT_FALSE(a_.orders.tasks(0).pause());
  b_.report.mutable_devices(0)->clear_problem();
  Pass();
  EXPECT_EQ(Get(small).status(), "saving, to give way to a job that comes first");
}

TEST_F(ClusterTest, FaultyGpuIsPassedOver) {
  a_.report.mutable_devices(0)->set_problem("uncorrected memory errors");
  const v1::Attempt attempt = Get(Submit(2)).attempts(0);
  ASSERT_EQ(attempt.hosts_size(), 2);
  const auto host = std::ranges::find(attempt.hosts(), "a", &v1::Attempt::Host::worker);
  EXPECT_THAT(host->devices(), ::testing::ElementsAre("gpu1"));
}

TEST_F(ClusterTest, RestartKeepsAttemptsAndDrains) {
  const std::string id = Submit(2);
  ASSERT_TRUE(cluster_->SetDrained("b", true).ok());
  const std::string task = a_.task().id();
  Restart();
  Pass();
  EXPECT_EQ(a_.task().id(), task);
  EXPECT_EQ(Get(id).attempts_size(), 1);
  EXPECT_EQ(cluster_->ListWorkers().workers(1).state(), v1::WORKER_STATE_DRAINED);
}

TEST_F(ClusterTest, EventsThatAreSentAgainCountOnce) {
  const std::string id = Submit(2);
  v1::TaskEvent& event = *a_.task().add_events();
  event.set_sequence(1);
  event.mutable_log()->set_text("once");
  Pass();
  Restart();
  Pass();
  EXPECT_EQ(store_->ReadAfter(id, Store::Journal::kLogs, 0)->size(), 1);
}

TEST_F(ClusterTest, SecondWorkerOfTheSameNameIsRefused) {
  Pass();
  FakeWorker twin("a", 1);
  twin.report.set_instance("second");
  EXPECT_TRUE(absl::IsAlreadyExists(cluster_->Report(twin, twin.report)));
}

TEST_F(ClusterTest, DatabaseOfALaterVersionIsRefused) {
  sqlite3* database = nullptr;
  ASSERT_EQ(sqlite3_open((dir_ / "later").c_str(), &database), SQLITE_OK);
  ASSERT_EQ(sqlite3_exec(database, "PRAGMA user_version = 99", nullptr, nullptr, nullptr),
            SQLITE_OK);
  sqlite3_close(database);
  EXPECT_THAT(Store::Open(dir_ / "later").status().message(), HasSubstr("schema version 99"));
}

}  // namespace
}  // namespace temper

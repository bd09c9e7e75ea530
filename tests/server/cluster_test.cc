// How the controller runs jobs, and what it does when they fail.
#include "tests/server/cluster_fixture.h"

namespace temper {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Property;

TEST_F(ClusterTest, SystemFailuresAreRetriedUpToTheLimitAndAResumeStartsTheCountAgain) {
  b_.report.clear_devices();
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
  b_.report.clear_devices();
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
  a_.report.mutable_devices(0)->clear_job_id();
  a_.report.mutable_devices(1)->clear_job_id();
  Pass();
  EXPECT_EQ(Get(next).state(), v1::JOB_STATE_RUNNING);
}

TEST_F(ClusterTest, LargeJobKeepsItsPlaceWhileAnotherProcessHoldsOneOfItsGpus) {
  b_.report.mutable_devices(0)->set_problem("another process holds it");
  b_.report.mutable_devices(0)->set_held(true);
  const std::string large = Submit(3);
  const std::string small = Submit(2);
  EXPECT_EQ(Get(large).status(), "waiting for 3 GPUs");
  EXPECT_FALSE(a_.orders.tasks(0).pause());
  b_.report.mutable_devices(0)->clear_problem();
  b_.report.mutable_devices(0)->clear_held();
  Pass();
  EXPECT_EQ(Get(small).status(), "saving, to give way to a job that comes first");
}

TEST_F(ClusterTest, FaultyGpuIsPassedOver) {
  a_.report.mutable_devices(0)->set_problem("uncorrected memory errors");
  const v1::Attempt attempt = Get(Submit(2)).attempts(0);
  ASSERT_EQ(attempt.hosts_size(), 2);
  const auto host = std::ranges::find(attempt.hosts(), "a", &v1::Attempt::Host::worker);
  EXPECT_THAT(host->devices(), ElementsAre("gpu1"));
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

TEST_F(ClusterTest, TwinThatFindsARestartedControllerFirstDisplacesNobody) {
  const std::string id = Submit(2);
  Restart();
  FakeWorker twin("a", 1);
  twin.report.set_instance("second");
  twin.report.set_identity("elsewhere");
  EXPECT_TRUE(absl::IsAlreadyExists(cluster_->Report(twin, twin.report)));
  Pass();
  EXPECT_EQ(Get(id).attempts_size(), 1);
}

TEST_F(ClusterTest, HostsFaultSetsItAsideAndIsNotHeldAgainstTheJob) {
  Restart({.retry_backoff = 0, .max_retries = 0});
  const std::string id = Submit(1);
  b_.Fail(v1::FAILURE_KIND_JOB, "the loss is nan");
  b_.task().set_ended(false);
  Pass(1);
  b_.Fail(v1::FAILURE_KIND_HOST, "gpu0 gave a wrong answer");
  Pass();
  Restart();
  Pass();
  EXPECT_EQ(Get(id).attempts(1).hosts(0).worker(), "a");
  EXPECT_EQ(Listed(1).state(), v1::WORKER_STATE_SET_ASIDE);
  EXPECT_EQ(Listed(1).problem(), "gpu0 gave a wrong answer");
  Submit(1);
  const std::string third = Submit(1);
  EXPECT_EQ(Get(third).state(), v1::JOB_STATE_QUEUED);
  ASSERT_TRUE(cluster_->SetDrained("b", false).ok());
  Pass();
  EXPECT_EQ(Get(third).state(), v1::JOB_STATE_RUNNING);
}

TEST_F(ClusterTest, HostThatAJobCannotDoWithoutIsTriedAgainButNotForEver) {
  const std::string id = Submit(2);
  b_.report.clear_devices();
  for (int attempt = 1; attempt <= 5; ++attempt) {
    ASSERT_EQ(Get(id).attempts_size(), attempt);
    a_.Fail(v1::FAILURE_KIND_HOST, "Xid 79");
    Pass();
  }
  EXPECT_EQ(Get(id).failure().kind(), v1::FAILURE_KIND_HOST);
}

TEST_F(ClusterTest, WorkerThatLacksAPathWhichAnotherFindsIsSetAside) {
  a_.prepares = false;
  const std::string id = Submit(1);
  a_.Fail(v1::FAILURE_KIND_JOB, "no /rows.jsonl", 0, v1::FAILURE_CAUSE_MISSING_PATH);
  Pass();
  EXPECT_EQ(Get(id).state(), v1::JOB_STATE_RUNNING);
  EXPECT_THAT(Listed(0).problem(), HasSubstr("no /rows.jsonl"));
}

TEST_F(ClusterTest, PathThatNoWorkerFindsFailsTheJobAndNoWorker) {
  a_.prepares = b_.prepares = false;
  const std::string id = Submit(1);
  for (FakeWorker* worker : {&a_, &b_}) {
    worker->Fail(v1::FAILURE_KIND_JOB, "no /rows.jsonl", 0, v1::FAILURE_CAUSE_MISSING_PATH);
    Pass();
  }
  EXPECT_EQ(Get(id).state(), v1::JOB_STATE_FAILED);
  EXPECT_EQ(Listed(0).problem() + Listed(1).problem(), "");
}

TEST_F(ClusterTest, SavingTheSameStepAgainIsNoReasonToRetry) {
  const std::string id = Submit(2);
  for (int attempt = 1; attempt <= 3; ++attempt) {
    a_.Emit().mutable_checkpoint()->set_step(4);
    a_.Fail(v1::FAILURE_KIND_PASSING, "cannot read the checkpoint");
    Pass();
  }
  EXPECT_EQ(Get(id).state(), v1::JOB_STATE_FAILED);
}

TEST_F(ClusterTest, StaleInputsArePreparedAgainButNotForEver) {
  b_.report.clear_devices();
  const std::string id = Submit(2);
  for (int attempt = 1; attempt <= 5; ++attempt) {
    ASSERT_EQ(Get(id).attempts_size(), attempt);
    EXPECT_EQ(Get(id).plan().parameters(), attempt - 1);
    a_.plan.set_parameters(attempt);
    b_.plan = a_.plan;
    a_.Fail(v1::FAILURE_KIND_PASSING, "ids.bin is damaged", 0, v1::FAILURE_CAUSE_STALE_INPUTS);
    Pass();
  }
  EXPECT_EQ(Get(id).state(), v1::JOB_STATE_FAILED);
}

TEST_F(ClusterTest, PreparingEndsWithoutProgressAndAtItsDeadline) {
  Restart({.stall_timeout = 10, .prepare_timeout = 30, .max_retries = 0});
  a_.prepares = false;
  for (const bool progresses : {false, true}) {
    const std::string id = Submit(1);
    int seconds = 4;
    for (; !a_.orders.tasks(0).kill(); ++seconds) {
      a_.task().mutable_progress()->set_rows(progresses ? seconds : 0);
      Pass(1);
    }
    EXPECT_NEAR(seconds, progresses ? 30 : 10, 2);
    a_.task().set_ended(true);
    Pass();
    EXPECT_EQ(Get(id).failure().cause(), v1::FAILURE_CAUSE_DEADLINE);
  }
}

TEST_F(ClusterTest, FloodOfWarningsLeavesTheJobSmall) {
  for (int i = 0; i < 3000; ++i) a_.plan.add_warnings(absl::StrCat(i, std::string(500, 'p')));
  const std::string id = Submit(2);
  for (int i = 0; i < 1000; ++i) a_.Emit().set_warning(absl::StrCat(i, std::string(3000, 'w')));
  a_.Fail(v1::FAILURE_KIND_JOB, std::string(1 << 20, 'f'));
  Pass();
  EXPECT_LT(Get(id).ByteSizeLong(), 200'000);
  EXPECT_LT(cluster_->GetPosition(kOperator, id)->status.sequence(), 300);
}

TEST_F(ClusterTest, LargeJobGetsItsDevicesBackAfterItsWorkerWasLost) {
  const std::string large = Submit(3);
  const std::string small = Submit(1);
  b_.silent = true;
  Pass(62);
  a_.task().set_ended(true);
  Pass();
  ASSERT_EQ(Get(small).state(), v1::JOB_STATE_RUNNING);
  cluster_->Disconnect(b_, "b");
  b_.silent = false;
  Pass();
  a_.Finish(1, /*paused=*/true);
  Pass();
  EXPECT_EQ(Get(large).state(), v1::JOB_STATE_RUNNING);
  EXPECT_EQ(Get(small).waiting().position(), 1);
}

TEST_F(ClusterTest, PausedJobIsAtItsSavedStepAndListsItsBestCheckpoint) {
  Restart({.retry_backoff = 1000});
  const std::string id = Submit(2, [](v1::JobSpec& spec) {
    spec.mutable_data()->set_eval_fraction(0.1);
    spec.mutable_output()->set_keep_best(true);
  });
  a_.task().mutable_started()->set_steps(9);
  int number = 0;
  for (const double loss : {3.0, 1.0, 2.0, 4.0, 5.0, 6.0}) {
    v1::StepMetrics& step = *a_.Emit().mutable_step();
    step.set_step(++number);
    step.set_eval_loss(loss);
    if (number < 6) a_.Emit().mutable_checkpoint()->set_step(number);
  }
  a_.Fail(v1::FAILURE_KIND_SYSTEM, "killed");
  Pass();
  const v1::Job job = *cluster_->PauseJob(kOperator, id);
  EXPECT_EQ(job.status(), "paused at step 5");
  auto at = [](int step) { return Property(&v1::CheckpointInfo::step, step); };
  EXPECT_THAT(job.checkpoints(), ElementsAre(at(2), at(4), at(5)));
}

TEST_F(ClusterTest, JobGetsOnlyTheGpusThatItNamesAndTheHostMemoryThatItNeeds) {
  for (auto& gpu : *a_.report.mutable_devices()) gpu.set_name("NVIDIA H100 80GB HBM3");
  a_.report.set_host_memory_bytes(int64_t{200} << 30);
  a_.plan.set_min_total_memory_bytes(int64_t{80 + 150} << 30);
  auto on_h100 = [](v1::JobSpec& spec) { spec.mutable_resources()->add_gpu_models("h100"); };
  Submit(1, on_h100);
  EXPECT_EQ(a_.last_task.spec().resources().host_memory_gib(), 200);
  a_.plan.Clear();
  EXPECT_EQ(Get(Submit(1, on_h100)).status(), "waiting for 1 GPU whose name has h100");
}

TEST_F(ClusterTest, ElasticJobShrinksOnlyOntoCardsThatItThenFits) {
  a_.prepares = b_.prepares = false;
  const std::string id = Submit(4, [](auto& spec) { spec.mutable_resources()->set_min_ranks(2); });
  for (const int ranks : {4, 2}) {
    ASSERT_EQ(a_.last_task.spec().resources().ranks(), ranks);
    *a_.task().mutable_prepared()->mutable_spec() = a_.last_task.spec();
    a_.task().mutable_prepared()->mutable_plan()->set_min_memory_bytes((int64_t{200} << 30) /
                                                                       ranks);
    a_.task().set_ended(true);
    Pass();
  }
  EXPECT_EQ(Get(id).waiting().reason(), v1::WAIT_REASON_FLEET_TOO_SMALL);
  for (auto& gpu : *a_.report.mutable_devices()) gpu.set_memory_bytes(int64_t{140} << 30);
  Pass();
  EXPECT_EQ(Get(id).status(), "starting, on 2 of 4 ranks");
  EXPECT_EQ(a_.last_task.spec().resources().ranks(), 2);
}

}  // namespace
}  // namespace temper

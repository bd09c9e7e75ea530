// What the controller keeps on disk, and what it removes there.
#include <sqlite3.h>

#include <fstream>

#include "tests/server/cluster_fixture.h"

namespace temper {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Property;

TEST_F(ClusterTest, ChangeThatTheDatabaseRefusesDoesNotHappen) {
  const std::string id = Submit(2);
  const auto other = *Database::Open(dir_ / "db", /*create=*/false);
  ASSERT_TRUE(
      other
          ->Script(
              "CREATE TRIGGER no_room BEFORE UPDATE ON jobs BEGIN SELECT RAISE(ABORT, 'full'); END")
          .ok());
  EXPECT_TRUE(absl::IsUnavailable(cluster_->CancelJob(kOperator, id).status()));
  EXPECT_TRUE(absl::IsUnavailable(cluster_->PauseJob(kOperator, id).status()));
  a_.Emit().mutable_step()->set_step(1);
  Pass(100);
  ASSERT_TRUE(other->Script("DROP TRIGGER no_room").ok());
  Pass();
  Restart();
  Pass();
  EXPECT_EQ(Get(id).state(), v1::JOB_STATE_RUNNING);
  EXPECT_EQ(Get(id).progress().step(), 1);
  EXPECT_FALSE(a_.orders.tasks(0).kill() || a_.orders.tasks(0).pause());
  EXPECT_EQ(store_->ReadAfter(id, Store::Journal::kEvents, 0)->size(), 4);
}

TEST_F(ClusterTest, RestoredBackupUsesNoAttemptNumberTwice) {
  const std::string id = Submit(2);
  const fs::path output = Get(id).spec().output().dir();
  ASSERT_TRUE(Store::Backup(dir_ / "db", dir_ / "copy").ok());
  fs::create_directories(output / ".attempts" / (id + ".8"));
  std::ofstream(output / "temper.json") << R"({"attempt": 7, "job_id": ")" << id << "\"}";
  a_.report.clear_tasks();
  database_ = "copy";
  Restart({.retry_backoff = 0, .max_retries = 0});
  Pass();
  EXPECT_EQ(a_.last_task.train().attempt(), 9);
}

TEST_F(ClusterTest, DeletingFilesSparesWhatIsAnothersOrInUse) {
  auto finished = [&](const std::string& owner) {
    const std::string id = Submit(2);
    a_.Finish(4);
    Pass();
    const fs::path output = Get(id).spec().output().dir();
    fs::create_directories(output / "model");
    std::ofstream(output / "temper.json")
        << R"({"job_id": ")" << (owner.empty() ? id : owner) << "\"}";
    return std::pair(id, output);
  };
  const auto [old, taken] = finished("job-of-temper-train");
  EXPECT_TRUE(cluster_->DeleteJob(kOperator, old, /*files=*/true).ok());
  EXPECT_TRUE(fs::exists(taken / "model"));

  const auto [id, output] = finished("");
  const std::string reader =
      Submit(9, [&](auto& spec) { spec.mutable_model()->set_source((output / "model").string()); });
  EXPECT_TRUE(absl::IsFailedPrecondition(cluster_->DeleteJob(kOperator, id, true)));
  ASSERT_TRUE(cluster_->CancelJob(kOperator, reader).ok());
  std::ofstream(output / "model/temper.json") << "{}";
  EXPECT_TRUE(absl::IsFailedPrecondition(cluster_->DeleteJob(kOperator, id, true)));
  fs::remove(output / "model/temper.json");
  EXPECT_TRUE(cluster_->DeleteJob(kOperator, id, true).ok());
  EXPECT_FALSE(fs::exists(output));
  for (int i = 0; i < 6000 && !store_->ReadAfter(id, Store::Journal::kEvents, 0)->empty(); ++i) {
    absl::SleepFor(absl::Milliseconds(10));
  }
  EXPECT_TRUE(store_->ReadAfter(id, Store::Journal::kEvents, 0)->empty());
}

TEST_F(ClusterTest, DatabaseOfVersionOneIsIndexedAndBilled) {
  v1::JobRecord record;
  record.set_ticket(7);
  v1::Job& job = *record.mutable_job();
  job.set_id("job-old");
  job.set_state(v1::JOB_STATE_SUCCEEDED);
  job.mutable_spec()->mutable_resources()->set_device(v1::DEVICE_CUDA);
  v1::Attempt& attempt = *job.add_attempts();
  for (const char* gpu : {"gpu0", "gpu1"}) attempt.add_hosts()->add_devices(gpu);
  // From 23:30 on 31 January 2026 until 01:00.
  attempt.mutable_start_time()->set_seconds(1'769'902'200);
  attempt.mutable_end_time()->set_seconds(1'769'907'600);
  const auto old = *Database::Open(dir_ / "old", /*create=*/true);
  ASSERT_TRUE(old->Script(R"(CREATE TABLE jobs (key TEXT PRIMARY KEY, data BLOB NOT NULL);
      CREATE TABLE workers (key, data); CREATE TABLE tokens (key, data);
      CREATE TABLE journals (job, journal, sequence, data); PRAGMA user_version = 1)")
                  .ok());
  ASSERT_TRUE(
      old->Run({"INSERT INTO jobs VALUES ('job-old', ?)", {Blob{record.SerializeAsString()}}})
          .ok());
  database_ = "old";
  Restart();
  Restart();
  v1::GetUsageRequest request;
  request.set_period(v1::USAGE_PERIOD_MONTH);
  auto used = [](double seconds) { return Property(&v1::Usage::gpu_seconds, seconds); };
  EXPECT_THAT(cluster_->GetUsage(kOperator, request)->rows(), ElementsAre(used(3600), used(7200)));
  Submit(1);
  EXPECT_EQ(cluster_->ListJobs(kOperator, {})->jobs(1).id(), "job-old");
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

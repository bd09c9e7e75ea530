#include "worker/report.h"

#include <sys/stat.h>

#include <cmath>
#include <fstream>

#include "common/system.h"
#include "common/text.h"
#include "curves/report_record.h"
#include "curves/steps.h"
#include "gmock/gmock.h"

namespace temper {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(Curve, StaysSmallAndKeepsItsMeanAndItsExtremes) {
  Curve curve;
  for (int x = 1; x <= 100'001; ++x) curve.Add(x, 2.0 * x);
  curve.Add(100'002, NAN);
  curve.Add(100'003, std::nullopt);
  EXPECT_LE(curve.points().size(), Curve::kMaxPoints);
  EXPECT_NEAR(*curve.Mean(), 100'002, 1e-6);
  EXPECT_EQ(curve.Lowest(), 2);
  EXPECT_EQ(curve.points().back().high, 200'002);
  for (const Curve::Point& point : curve.points()) EXPECT_NEAR(point.y, 2 * point.x, 1e-6);
}

TEST(GpuHistory, AveragesOnlyTheJobsGpusAndInventsNothing) {
  GpuHistory history;
  history.Add({"gpu0", "gpu2"},
              {{.index = 0, .busy = 0.5}, {.index = 1, .sm_active = 1}, {.index = 2, .busy = 1}});
  EXPECT_EQ(history.busy.Mean(), 75);
  EXPECT_EQ(history.sm_active.Mean(), std::nullopt);
}

class Report : public ::testing::Test {
 protected:
  Report() {
    fs::create_directory(dir_);
    std::ofstream(dir_ / "temper.json") << R"({"job_id": "j1", "attempt": 2})";
    task_.set_job_id("j1");
    task_.mutable_spec()->mutable_output()->set_dir(dir_.string());
    task_.mutable_train()->set_attempt(2);
    task_.mutable_train()->add_hosts()->add_devices("gpu0");
  }
  ~Report() override { fs::remove_all(dir_); }

  // "" if none was written.
  std::string Write() {
    EXPECT_TRUE(WriteReport(task_, {}, {}).ok());
    return ReadFile(dir_ / "report.html").value_or("");
  }

  const fs::path dir_ = fs::path(::testing::TempDir()) / RandomHex(8);
  v1::Task task_;
};

TEST_F(Report, WeighsStepsByTheirTimeAndSkipsHalfALine) {
  std::ofstream(dir_ / "metrics.jsonl")
      << R"({"step": 0, "eval_loss": 2.5})" << "\n"
      << R"({"step": 1, "tokens": 1000, "seconds": 1, "mfu": 0.6, "later_field": 1})" << "\n"
      << R"({"step": 2, "tokens": 5000, "seconds": 3, "mfu": 0.2})" << "\n"
      << R"({"step": 3, "tok)";
  EXPECT_THAT(Write(), AllOf(HasSubstr("after step 2"), HasSubstr("second</dt><dd>1,500<"),
                             HasSubstr("MFU</dt><dd>30.0%<"), HasSubstr(R"("x":[0.0],"y":[2.5])"),
                             HasSubstr("later_field</dt><dd>1<")));
}

TEST_F(Report, HoldsTheJobForPrograms) {
  task_.mutable_spec()->set_name("</script>\n");
  task_.mutable_spec()->mutable_data()->add_train(std::string(100'000, 'x'));
  Write();
  const v1::Job job = ReadRecord(dir_).value_or(v1::Job());
  EXPECT_EQ(job.spec().SerializeAsString(), task_.spec().SerializeAsString());
  EXPECT_EQ(job.state(), v1::JOB_STATE_RUNNING);
}

TEST_F(Report, MetricsAreReadOnceAndAgainAfterACut) {
  MetricsFile file(dir_);
  std::vector<double> losses;
  const auto read = [&](std::string_view lines) {
    std::ofstream(dir_ / "metrics.jsonl") << lines;
    const auto take = [&](const Step& step) { losses.push_back(*step.Find("loss")); };
    EXPECT_TRUE(file.Read([&] { losses = {-1}; }, take).ok());
    return losses;
  };
  EXPECT_THAT(read("{\"step\":1,\"loss\":3}\n{\"step\":2,\"lo"), ElementsAre(3));
  EXPECT_THAT(read("{\"step\":1,\"loss\":3}\n{\"step\":2,\"loss\":2}\n[1]\n"), ElementsAre(3, 2));
  EXPECT_THAT(read("{\"step\":1,\"loss\":3}\n{\"step\":2,\"loss\":5,\"a\":{\"step\":0}}\r\n"),
              ElementsAre(-1, 3, 5));
}

TEST_F(Report, IsLeftToTheAttemptThatHasTheFolder) {
  task_.mutable_train()->set_attempt(1);
  EXPECT_EQ(Write(), "");
  task_.mutable_train()->set_attempt(2);
  task_.set_job_id("j0");
  EXPECT_EQ(Write(), "");
}

TEST_F(Report, IsLeftToTheHostOfRankZero) {
  task_.mutable_train()->mutable_hosts(0)->set_first_rank(8);
  EXPECT_EQ(Write(), "");
}

TEST_F(Report, NeitherFollowsALinkNorWaitsOnAPipe) {
  std::ofstream(dir_ / "other") << "kept";
  fs::create_symlink(dir_ / "other", dir_ / "report.html");
  ASSERT_EQ(mkfifo((dir_ / "metrics.jsonl").c_str(), 0600), 0);
  EXPECT_THAT(Write(), HasSubstr("after step 0"));
  EXPECT_EQ(*ReadFile(dir_ / "other"), "kept");
}

}  // namespace
}  // namespace temper

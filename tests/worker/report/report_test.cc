#include "worker/report.h"

#include <sys/stat.h>

#include <cmath>
#include <fstream>

#include "common/system.h"
#include "common/text.h"
#include "gmock/gmock.h"

namespace temper {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(Curve, StaysSmallAndKeepsItsMean) {
  Curve curve;
  for (int x = 1; x <= 100'001; ++x) curve.Add(x, 2.0 * x);
  EXPECT_LE(curve.points().size(), Curve::kMaxPoints);
  EXPECT_NEAR(*curve.Mean(), 100'002, 1e-6);
  for (const Curve::Point& point : curve.points()) EXPECT_NEAR(point.y, 2 * point.x, 1e-6);
}

TEST(Chart, PlacesPointsBetweenItsAxes) {
  Curve curve;
  curve.Add(0, 0);
  curve.Add(3, NAN);
  curve.Add(4, std::nullopt);
  curve.Add(5, 50);
  curve.Add(10, 100);
  // The plot spans 58 to 500 across, and 218 up to 10.
  EXPECT_THAT(Draw({"title", "x", {{"line", &curve}}}),
              HasSubstr(R"(points="58.0,218.0 279.0,114.0 500.0,10.0 ")"));
}

TEST(Chart, DrawsOnePointOfAnySize) {
  for (const double y : {0.0, 1e-30, -3.0, 7.0, 1e38}) {
    Curve curve;
    curve.Add(1, y);
    EXPECT_THAT(Draw({"title", "x", {{"line", &curve}}}),
                AllOf(HasSubstr("<circle"), Not(HasSubstr("nan")), Not(HasSubstr("inf"))));
  }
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
                             HasSubstr("MFU</dt><dd>30.0%<"), HasSubstr("<title>0: 2.5<"),
                             Not(HasSubstr("<title>0: 0<"))));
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

#include "worker/outbox.h"

#include "gmock/gmock.h"

namespace temper {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr size_t kGrpcLimit = 4 << 20;

v1::TaskEvent Line(size_t bytes) {
  v1::TaskEvent event;
  event.mutable_log()->set_text(std::string(bytes, 'x'));
  return event;
}

v1::TaskEvent Example(size_t bytes) {
  v1::TaskEvent event;
  event.mutable_example()->set_file(std::string(bytes, 'x'));
  return event;
}

// As a controller would, in reports that already hold `used` bytes.
std::vector<v1::TaskEvent> Drain(Outbox& outbox, int64_t used = 0) {
  std::vector<v1::TaskEvent> events;
  for (bool done = false; !done;) {
    v1::TaskReport report;
    Room room(used);
    done = outbox.Send(report, room);
    EXPECT_LE(used + report.ByteSizeLong(), kGrpcLimit);
    if (report.events().empty()) break;
    events.insert(events.end(), report.events().begin(), report.events().end());
    outbox.Stored(events.back().sequence());
  }
  return events;
}

TEST(OutboxTest, EventsOfEverySizeArriveInOrderInReportsThatGrpcTakes) {
  Outbox outbox(/*keep_all=*/true);
  const std::vector<size_t> sizes = {10, 1'000'000, 3'100'000, 3'100'000, 5, 900'000, 900'000};
  for (const size_t size : sizes) ASSERT_TRUE(outbox.Add(Example(size)));
  EXPECT_FALSE(outbox.Add(Example(kGrpcLimit)));
  std::vector<size_t> arrived;
  for (const auto& event : Drain(outbox, 500'000)) arrived.push_back(event.example().file().size());
  EXPECT_EQ(arrived, sizes);
}

TEST(OutboxTest, LinesAreDroppedWhileTheControllerIsAwayAndTheLogSaysHowMany) {
  Outbox outbox(/*keep_all=*/false);
  for (int i = 0; i < 900; ++i) outbox.Add(Line(10'000));
  const size_t kept = Drain(outbox).size();
  EXPECT_LE(kept * 10'000, 8 << 20);
  outbox.Add(Line(1));
  EXPECT_EQ(Drain(outbox).at(0).log().text(), "[" + std::to_string(900 - kept) + " lines lost] x");
}

TEST(OutboxTest, LogEndsAfter64MiB) {
  Outbox outbox(/*keep_all=*/false);
  std::vector<std::string> starts;
  for (int i = 0; i < 70; ++i) {
    outbox.Add(Line(1 << 20));
    for (const auto& event : Drain(outbox)) starts.push_back(event.log().text().substr(0, 50));
  }
  EXPECT_EQ(starts.size(), 64);
  EXPECT_THAT(starts.back(), StartsWith("[the log ends here"));
}

TEST(OutboxTest, OldestStepsGiveWayInALongOutage) {
  constexpr int kSteps = 200'000;
  Outbox outbox(/*keep_all=*/false);
  for (int step = 1; step <= kSteps; ++step) {
    v1::TaskEvent event;
    event.mutable_step()->set_step(step);
    outbox.Add(event);
  }
  const std::vector<v1::TaskEvent> events = Drain(outbox);
  EXPECT_LT(events.size(), kSteps);
  EXPECT_EQ(events[events.size() - 2].step().step(), kSteps);
  EXPECT_THAT(events.back().warning(), HasSubstr("has missed"));
}

}  // namespace
}  // namespace temper

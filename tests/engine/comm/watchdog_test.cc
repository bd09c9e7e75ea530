#include "engine/comm/watchdog.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

namespace temper::engine {
namespace {

constexpr std::chrono::duration<double> kDeadline(0.1);

class WatchdogTest : public ::testing::Test {
 protected:
  // The first fault that rank 0 or 1 finds in so many looks. `second` is rank 1's progress.
  template <typename Second>
  std::optional<std::string> Watch(int looks, const Second& second) {
    for (int look = 0; look < looks; ++look) {
      if (auto fault = first_.Look({7, true}, kDeadline)) return fault;
      if (auto fault = second_.Look(second(look), kDeadline)) return fault;
      std::this_thread::sleep_for(kDeadline / 10);
    }
    return std::nullopt;
  }

 private:
  Store store_ = Store::Serve("127.0.0.1");
  Watchdog first_{{0, 2}, Store::Connect(store_.address())};
  Watchdog second_{{1, 2}, Store::Connect(store_.address())};
};

TEST_F(WatchdogTest, RanksMayWaitForOneThatIsBusy) {
  EXPECT_EQ(Watch(40, [](int) { return Watchdog::Progress{7, false}; }), std::nullopt);
  EXPECT_EQ(Watch(40, [](int look) { return Watchdog::Progress{8 + look, true}; }), std::nullopt);
}

TEST_F(WatchdogTest, NetworkHasStoppedOnceAllWait) {
  EXPECT_THAT(Watch(3000, [](int) { return Watchdog::Progress{7, true}; }),
              ::testing::Optional(::testing::HasSubstr("collective")));
}

}  // namespace

}  // namespace temper::engine

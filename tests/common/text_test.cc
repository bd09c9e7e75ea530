#include "common/text.h"

#include "common/failure.h"
#include "gtest/gtest.h"

namespace temper {
namespace {

TEST(TextTest, NothingPrintableDrivesATerminal) {
  EXPECT_EQ(Printable("a\x1b[2J\r\x7f"), R"(a\x1b[2J\x0d\x7f)");
  EXPECT_EQ(Printable("\xc2\x9bJ"), R"(\u009bJ)");
  EXPECT_EQ(Printable("\x9bJ\xe2\x80"), R"(\x9bJ\xe2\x80)");
  EXPECT_EQ(Printable("\xe2\x80\xaez"), R"(\u202ez)");
  EXPECT_EQ(Printable("café\t日本 🙂\n"), "café\t日本 🙂\n");
}

TEST(TextTest, AbbreviationEndsBetweenCharacters) {
  EXPECT_EQ(Abbreviate("日本語", 9), "日本語");
  EXPECT_EQ(Abbreviate("日本語", 8), "日...");
}

TEST(FailureTest, KindAndCauseSurviveAStatus) {
  v1::Failure sent;
  sent.set_message("gone");
  sent.set_field("data.train");
  sent.set_kind(v1::FAILURE_KIND_PASSING);
  sent.set_cause(v1::FAILURE_CAUSE_STALE_INPUTS);
  const v1::Failure received = ToFailure(At("here", FromFailure(sent)));
  sent.set_message("here: gone");
  EXPECT_EQ(received.SerializeAsString(), sent.SerializeAsString());
}

}  // namespace
}  // namespace temper

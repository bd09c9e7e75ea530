#include "worker/outbox.h"

#include <algorithm>
#include <utility>

#include "common/rpc.h"
#include "common/text.h"

namespace temper {
namespace {

// A report takes no further part once it has this much, since the controller stores it at one go.
constexpr int64_t kUsualReportBytes = 1 << 20;
// A part's tag and length, and the growth of the lengths around it.
constexpr int64_t kFramingBytes = 16;
// While the controller is away, new log lines are dropped first, and then the oldest events.
constexpr int64_t kHeldBytesForLog = 8 << 20;
constexpr int64_t kMaxHeldBytes = 32 << 20;
constexpr int64_t kMaxLogBytes = 64 << 20;

// With the messages' own structs, which outweigh a short line.
int64_t HeldBytes(const v1::TaskEvent& event) {
  return static_cast<int64_t>(event.ByteSizeLong()) + 256;
}

}  // namespace

Room::Room(int64_t used) : left_(kMaxMessageBytes - kFramingBytes - used) {}

bool Room::Take(const google::protobuf::MessageLite& part) {
  const int64_t bytes = static_cast<int64_t>(part.ByteSizeLong()) + kFramingBytes;
  if (taken_ >= kUsualReportBytes || bytes > left_) return false;
  left_ -= bytes;
  taken_ += bytes;
  return true;
}

bool Outbox::AdmitLine(v1::LogLine& line) {
  if (log_bytes_ > kMaxLogBytes) return false;
  if (held_bytes_ >= kHeldBytesForLog) {
    ++lost_lines_;
    return false;
  }
  log_bytes_ += static_cast<int64_t>(line.ByteSizeLong());
  if (log_bytes_ > kMaxLogBytes) {
    line.set_text("[the log ends here, after " + FormatBytes(kMaxLogBytes) + "]");
  } else if (const int64_t lost = std::exchange(lost_lines_, 0); lost > 0) {
    line.mutable_text()->insert(0, "[" + Plural(lost, "line") + " lost] ");
  }
  return true;
}

bool Outbox::Add(v1::TaskEvent event) {
  if (std::cmp_greater(event.ByteSizeLong(), kMaxPartBytes)) return false;
  if (event.has_log() && !AdmitLine(*event.mutable_log())) return true;
  Push(std::move(event));
  for (; !keep_all_ && held_bytes_ > kMaxHeldBytes; ++lost_events_) Pop();
  return true;
}

void Outbox::Push(v1::TaskEvent event) {
  event.set_sequence(++last_sequence_);
  held_bytes_ += HeldBytes(event);
  events_.push_back(std::move(event));
}

void Outbox::Pop() {
  held_bytes_ -= HeldBytes(events_.front());
  events_.pop_front();
}

bool Outbox::Send(v1::TaskReport& report, Room& room) {
  if (const int64_t lost = std::exchange(lost_events_, 0); lost > 0) {
    v1::TaskEvent notice;
    notice.set_warning("the controller was away for so long that it has missed " +
                       Plural(lost, "event") + "; metrics.jsonl has every step");
    Push(std::move(notice));
  }
  auto next = std::ranges::upper_bound(events_, sent_sequence_, {}, &v1::TaskEvent::sequence);
  for (; next != events_.end() && room.Take(*next); ++next) {
    *report.add_events() = *next;
    sent_sequence_ = next->sequence();
  }
  return next == events_.end();
}

void Outbox::Stored(int64_t sequence) {
  while (!events_.empty() && events_.front().sequence() <= sequence) Pop();
}

}  // namespace temper

// The bounds on what a job can make a worker hold for the controller, and send to it.
#ifndef TEMPER_WORKER_OUTBOX_H_
#define TEMPER_WORKER_OUTBOX_H_

#include <cstdint>
#include <deque>

#include "temper/v1/task.pb.h"

namespace temper {

// No single part of a report is larger, so each fits into a report that has no other.
inline constexpr int64_t kMaxPartBytes = 3 << 20;

// What one report may still take. Whatever does not fit waits for the next.
class Room {
 public:
  // `used` is the size of what the report has to hold in any case.
  explicit Room(int64_t used);
  bool Take(const google::protobuf::MessageLite& part);

 private:
  int64_t left_;
  int64_t taken_ = 0;
};

// One task's events, until the controller has stored them. Not thread-safe.
class Outbox {
 public:
  // With `keep_all`, no event but a log line is ever dropped, and the caller bounds their sum.
  explicit Outbox(bool keep_all) : keep_all_(keep_all) {}

  // Numbers the event. False if it is larger than kMaxPartBytes.
  bool Add(v1::TaskEvent event);
  // Adds unsent events to the report. False if some did not fit.
  bool Send(v1::TaskReport& report, Room& room);
  void Stored(int64_t sequence);
  // After a lost connection: events that were sent but not stored go again.
  void Resend() { sent_sequence_ = 0; }

 private:
  bool AdmitLine(v1::LogLine& line);
  void Push(v1::TaskEvent event);
  void Pop();

  const bool keep_all_;
  std::deque<v1::TaskEvent> events_;
  int64_t held_bytes_ = 0;
  int64_t last_sequence_ = 0;
  int64_t sent_sequence_ = 0;
  int64_t log_bytes_ = 0;
  int64_t lost_lines_ = 0;
  int64_t lost_events_ = 0;
};

}  // namespace temper

#endif  // TEMPER_WORKER_OUTBOX_H_

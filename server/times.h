#ifndef TEMPER_SERVER_TIMES_H_
#define TEMPER_SERVER_TIMES_H_

#include "absl/time/clock.h"
#include "google/protobuf/timestamp.pb.h"

namespace temper {

// To the millisecond.
inline google::protobuf::Timestamp ToTimestamp(absl::Time time) {
  google::protobuf::Timestamp stamp;
  const int64_t milliseconds = absl::ToUnixMillis(time);
  stamp.set_seconds(milliseconds / 1000);
  stamp.set_nanos(static_cast<int>(milliseconds % 1000) * 1'000'000);
  return stamp;
}

inline absl::Time FromTimestamp(const google::protobuf::Timestamp& time) {
  return absl::FromUnixSeconds(time.seconds()) + absl::Nanoseconds(time.nanos());
}

inline double UnixSeconds(absl::Time time) {
  return absl::ToDoubleSeconds(time - absl::UnixEpoch());
}

inline double UnixSeconds(const google::protobuf::Timestamp& time) {
  return UnixSeconds(FromTimestamp(time));
}

inline double SecondsSince(const google::protobuf::Timestamp& time) {
  return absl::ToDoubleSeconds(absl::Now() - FromTimestamp(time));
}

}  // namespace temper

#endif  // TEMPER_SERVER_TIMES_H_

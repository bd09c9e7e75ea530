// What teams have used, by the hour. It outlasts the jobs.
#ifndef TEMPER_SERVER_USAGE_H_
#define TEMPER_SERVER_USAGE_H_

#include <optional>

#include "absl/time/time.h"
#include "server/store.h"
#include "temper/v1/job_service.pb.h"

namespace temper {

int RanksOf(const v1::Attempt& attempt);

// A stretch of an attempt.
struct Stint {
  int ranks = 0;
  absl::Time start;
  absl::Time end;
  int64_t tokens = 0;
  std::optional<double> sm_active;
};

void AddUsage(const v1::Job& job, const Stint& stint, Store::Batch& batch);
absl::StatusOr<v1::UsageReport> ReadUsage(Store& store, const v1::GetUsageRequest& request);

}  // namespace temper

#endif  // TEMPER_SERVER_USAGE_H_

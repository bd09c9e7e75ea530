// Between statuses and failures, which say whose fault something is.
#ifndef TEMPER_COMMON_FAILURE_H_
#define TEMPER_COMMON_FAILURE_H_

#include "common/status.h"
#include "temper/v1/failure.pb.h"

namespace temper {

// The same error, with the kind and cause that ToFailure will give it. OK stays OK.
absl::Status Blame(absl::Status status, v1::FailureKind kind,
                   v1::FailureCause cause = v1::FAILURE_CAUSE_UNSPECIFIED);

// Without Blame, InvalidArgument and PermissionDenied are the job's, and the rest SYSTEM.
v1::Failure ToFailure(const absl::Status& status);
// ToFailure gives the failure back.
absl::Status FromFailure(const v1::Failure& failure);

}  // namespace temper

#endif  // TEMPER_COMMON_FAILURE_H_

#include "common/failure.h"

#include "common/text.h"

namespace temper {
namespace {

constexpr std::string_view kBlamePayload = "temper/blame";

}  // namespace

absl::Status Blame(absl::Status status, v1::FailureKind kind, v1::FailureCause cause) {
  v1::Failure blame;
  blame.set_kind(kind);
  blame.set_cause(cause);
  status.SetPayload(kBlamePayload, blame.SerializeAsCord());
  return status;
}

v1::Failure ToFailure(const absl::Status& status) {
  v1::Failure failure;
  const auto blame = status.GetPayload(kBlamePayload);
  if (!blame || !failure.ParseFromString(*blame)) {
    const bool job = absl::IsInvalidArgument(status) || absl::IsPermissionDenied(status);
    failure.set_kind(job ? v1::FAILURE_KIND_JOB : v1::FAILURE_KIND_SYSTEM);
  }
  failure.set_message(ToValidUtf8(status.message()));
  failure.set_field(FieldOf(status));
  return failure;
}

absl::Status FromFailure(const v1::Failure& failure) {
  const bool job = failure.kind() == v1::FAILURE_KIND_JOB;
  const absl::Status status(job ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kInternal,
                            failure.message());
  return Blame(WithField(status, failure.field()), failure.kind(), failure.cause());
}

}  // namespace temper

// What every program needs to know about jobs.
#ifndef TEMPER_COMMON_JOB_H_
#define TEMPER_COMMON_JOB_H_

#include <string>
#include <string_view>

#include "common/failure.h"  // IWYU pragma: export
#include "common/paths.h"    // IWYU pragma: export
#include "common/status.h"
#include "temper/v1/job.pb.h"
#include "temper/v1/task.pb.h"

namespace temper {

// Fills in the defaults of docs/job-file.md and checks every field. Touches no file.
absl::Status CompleteSpec(v1::JobSpec& spec);

// The one WorkerDevice.problem that is no fault.
inline constexpr std::string_view kHeldByAnother = "another process holds it";

// Whether the job will move on by itself.
inline bool IsActive(v1::JobState state) {
  return state == v1::JOB_STATE_PREPARING || state == v1::JOB_STATE_QUEUED ||
         state == v1::JOB_STATE_RUNNING;
}

// An enum value as people write it: "bf16" for PRECISION_BF16.
std::string ShortName(const google::protobuf::EnumValueDescriptor& value);
template <typename Enum>
std::string ShortName(Enum number)
  requires std::is_enum_v<Enum>
{
  const auto* value = google::protobuf::GetEnumDescriptor<Enum>()->FindValueByNumber(number);
  return value == nullptr ? absl::StrCat(number) : ShortName(*value);
}

// Such as "tokenising, 5,000 rows, 40%".
std::string Describe(const v1::PrepareProgress& progress);

// Such as "the model is in /out/model". One of the folders may be empty.
std::string DescribeResults(std::string_view model_dir, std::string_view adapter_dir);

v1::JobPlan SummarisePlan(const v1::PreparedJob& prepared);

// With snake_case names, and zeros included.
std::string ToJson(const google::protobuf::Message& message, bool indent = false);

}  // namespace temper

#endif  // TEMPER_COMMON_JOB_H_

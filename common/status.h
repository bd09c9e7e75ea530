// Statuses that name the job field at fault.
#ifndef TEMPER_COMMON_STATUS_H_
#define TEMPER_COMMON_STATUS_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"  // IWYU pragma: export
#include "absl/status/statusor.h"       // IWYU pragma: export
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace temper {

inline constexpr std::string_view kFieldPayload = "temper/field";

inline absl::Status WithField(absl::Status status, std::string_view field) {
  if (!field.empty()) status.SetPayload(kFieldPayload, absl::Cord(field));
  return status;
}

// Empty if the status names no field.
inline std::string FieldOf(const absl::Status& status) {
  return std::string(status.GetPayload(kFieldPayload).value_or(absl::Cord()));
}

// `problem` continues a sentence that begins with the field's name.
inline absl::Status BadField(std::string_view field, std::string_view problem) {
  return WithField(absl::InvalidArgumentError(absl::StrCat(field, " ", problem)), field);
}

// The same error, with a place in front of its message.
inline absl::Status At(std::string_view place, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status placed(status.code(), absl::StrCat(place, ": ", status.message()));
  status.ForEachPayload(
      [&](std::string_view type, const absl::Cord& payload) { placed.SetPayload(type, payload); });
  return placed;
}

}  // namespace temper

#endif  // TEMPER_COMMON_STATUS_H_

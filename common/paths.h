// The paths that a job names. Which fields hold one is known only from spec.proto's options.
#ifndef TEMPER_COMMON_PATHS_H_
#define TEMPER_COMMON_PATHS_H_

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "temper/v1/spec.pb.h"

namespace temper {

inline bool IsHubPath(std::string_view path) { return path.starts_with("hf://"); }

struct JobPath {
  // Whether it should be on the file system, and not on the hub or in a bucket.
  bool IsLocal() const;

  // Such as "data.train".
  std::string field;
  v1::PathKind kind = v1::PATH_KIND_UNSPECIFIED;
  std::string value;
};

// Calls `visit` with each path that is set, and keeps its changes to the value. Stops at an error.
absl::Status VisitPaths(v1::JobSpec& spec, const std::function<absl::Status(JobPath&)>& visit);
std::vector<JobPath> LocalPaths(const v1::JobSpec& spec);

// InvalidArgument unless each path is absolute, or a name on the hub that cannot lead out of the
// hub's cache. Touches no file.
absl::Status CheckPathForms(const v1::JobSpec& spec);

// As CheckPathForms, and PermissionDenied unless each local path lies under one of `folders`. Where
// the job writes, the innermost of them must not be among `read_only`.
absl::Status CheckPaths(const v1::JobSpec& spec, const std::vector<std::string>& folders,
                        const std::vector<std::string>& read_only = {});

// PermissionDenied if a link in a folder that the job reads or writes whole leads out of `folders`.
// Data is left to the prepare stage, which checks each file that it takes.
absl::Status CheckLinks(const v1::JobSpec& spec, const std::vector<std::string>& folders,
                        const std::vector<std::string>& read_only,
                        const std::function<bool()>& cancelled);

}  // namespace temper

#endif  // TEMPER_COMMON_PATHS_H_

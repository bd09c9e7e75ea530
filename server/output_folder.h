// What the controller reads in a job's output.dir, and how it removes one. Any of these may wait
// for the shared file system, so none is called under a lock.
#ifndef TEMPER_SERVER_OUTPUT_FOLDER_H_
#define TEMPER_SERVER_OUTPUT_FOLDER_H_

#include <optional>
#include <string>

#include "common/system.h"

namespace temper {

// The job that last took the folder. Empty if none has, or its record cannot be read.
std::string OwnerOf(const fs::path& output);
// The last of the job's attempts to have left a trace. Absent if the folder cannot be seen.
std::optional<int> LastAttemptIn(const fs::path& output, const std::string& job_id);
// Whether the folder has some job's output.dir below it. One that cannot be read whole may.
bool HoldsOutputs(const fs::path& folder);

// Moves the job's folder to a name beside it, and returns that. Returns an empty path, and moves
// nothing, if the folder is gone or is not this job's.
absl::StatusOr<fs::path> MoveAside(const fs::path& output, const std::string& job_id);

}  // namespace temper

#endif  // TEMPER_SERVER_OUTPUT_FOLDER_H_

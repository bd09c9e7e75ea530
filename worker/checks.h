// The checks that a worker makes of its host, and `temper doctor` prints.
#ifndef TEMPER_WORKER_CHECKS_H_
#define TEMPER_WORKER_CHECKS_H_

#include <functional>
#include <string>
#include <vector>

#include "common/stages.h"
#include "temper/v1/doctor.pb.h"
#include "worker/gpus.h"

namespace temper {

using Cancelled = std::function<bool()>;

inline constexpr std::string_view kSharedFolderCheck = "shared folder";
inline constexpr std::string_view kPrepareCheck = "prepare stage";
inline constexpr std::string_view kRankCheck = "rank program";

v1::HostCheck MakeCheck(std::string_view name, v1::CheckResult result, std::string_view detail);
inline bool Failed(const v1::HostCheck& check) { return check.result() == v1::CHECK_RESULT_FAILED; }

// Each of these four takes seconds, and fails at a deadline rather than hang.

// Writes, renames and reads a file there. A full disk is only a warning: it is not the host's.
v1::HostCheck CheckSharedFolder(const fs::path& dir, bool has_peers, const Cancelled& cancelled);
// Has the stage read one row, from files that it makes under `scratch`.
v1::HostCheck CheckPrepareStage(StageOptions options, const fs::path& scratch,
                                const Cancelled& cancelled);
v1::HostCheck CheckRankProgram(StageOptions options, const Cancelled& cancelled);
// Has a rank compute a known answer on it.
v1::HostCheck CheckGpu(StageOptions options, const Gpu& gpu, const Cancelled& cancelled);

// Limits and the network, which take no time. `address` is where ranks listen.
std::vector<v1::HostCheck> CheckSettings(const std::string& address, int gpus);

}  // namespace temper

#endif  // TEMPER_WORKER_CHECKS_H_

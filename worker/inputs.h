// Whether this host sees the files that a task needs.
#ifndef TEMPER_WORKER_INPUTS_H_
#define TEMPER_WORKER_INPUTS_H_

#include "common/status.h"
#include "temper/v1/task.pb.h"

namespace temper {

// Has NFS ask its server again about the job's paths. Otherwise it would go on saying, for up to a
// minute, that a file is absent which another host has made since this one last looked.
void RefreshPaths(const v1::JobSpec& spec);

// Whether a file or folder that the job reads is absent.
bool MissesAPath(const v1::JobSpec& spec);

// Fails, with a cause, if a folder that was prepared for the job is absent. Its content is left to
// the ranks, which read it anyway.
absl::Status CheckPrepared(const v1::JobSpec& spec, const v1::PreparedInputs& inputs);

}  // namespace temper

#endif  // TEMPER_WORKER_INPUTS_H_

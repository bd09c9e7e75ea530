#ifndef TEMPER_COMMON_HOST_MEMORY_H_
#define TEMPER_COMMON_HOST_MEMORY_H_

#include <cstdint>

#include "common/system.h"

namespace temper {

// The host's memory, or the least limit of this process's cgroup and those above it, as containers,
// Slurm and systemd set them. 0 if it is not known. `root` holds proc/ and sys/.
int64_t HostMemoryBytes(const fs::path& root = "/");

}  // namespace temper

#endif  // TEMPER_COMMON_HOST_MEMORY_H_

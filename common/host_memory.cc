#include "common/host_memory.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/str_split.h"

namespace temper {
namespace {

// A container sees its own cgroup at the mount's root, whatever path /proc gives it.
int64_t WithinCgroup(int64_t bytes, const fs::path& mount, fs::path group, const char* file) {
  for (;; group = group.parent_path()) {
    if (int64_t limit = 0; std::ifstream(mount / group / file) >> limit) {  // Or "max".
      bytes = std::min(bytes, limit);
    }
    if (group.empty()) return bytes;
  }
}

}  // namespace

int64_t HostMemoryBytes(const fs::path& root) {
  std::string name;
  int64_t kibibytes = 0;
  if (!(std::ifstream(root / "proc/meminfo") >> name >> kibibytes) || name != "MemTotal:") return 0;
  int64_t bytes = kibibytes << 10;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // ID:CONTROLLERS:PATH, with no controllers for cgroup v2.
    const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() < 3) continue;
    const fs::path group = fs::path(parts[2]).relative_path();
    if (parts[1].empty()) bytes = WithinCgroup(bytes, root / "sys/fs/cgroup", group, "memory.max");
    if (parts[1] == "memory") {
      bytes = WithinCgroup(bytes, root / "sys/fs/cgroup/memory", group, "memory.limit_in_bytes");
    }
  }
  return bytes;
}

}  // namespace temper

#include "engine/device/host_memory.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "engine/core/file.h"
#include "engine/core/progress.h"
#include "engine/core/units.h"

namespace temper::engine {

int64_t HostMemory() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  // A line is "0::PATH" in version 2, and "N:memory:PATH" in version 1.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    const fs::path root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    for (fs::path group = line.substr(line.find('/') + 1);; group = group.parent_path()) {
      // The file says "max" where there is no limit.
      std::ifstream file(root / group / (unified ? "memory.max" : "memory.limit_in_bytes"));
      if (int64_t limit = 0; file >> limit) bytes = std::min(bytes, limit);
      if (group.empty()) break;
    }
  }
  return bytes;
}

int64_t ResidentBytes() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

int64_t PeakResidentBytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

HostBlock::HostBlock(int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) ThrowErrno("cannot allocate " + FormatBytes(bytes) + " of host memory");
  bytes_ = Tensor::Vector(data, DType::kByte, bytes);
}

HostBlock::~HostBlock() { munmap(bytes_.data, bytes_.bytes()); }

void HostBlock::Populate(std::optional<int> numa_node) {
  // Both are wishes, which a container may deny.
  madvise(bytes_.data, bytes_.bytes(), MADV_HUGEPAGE);
  if (numa_node && *numa_node < 64) {
    const uint64_t nodes = uint64_t{1} << *numa_node;
    syscall(SYS_mbind, bytes_.data, bytes_.bytes(), MPOL_PREFERRED, &nodes, 65, 0);
  }
  constexpr int64_t kStretch = 64 * kMiB;
  const int64_t page = sysconf(_SC_PAGESIZE);
  std::atomic<int64_t> next = 0;
  std::vector<std::jthread> threads(std::clamp(std::thread::hardware_concurrency(), 1U, 16U));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int64_t first = 0; (first = next.fetch_add(kStretch)) < bytes_.cols; NoteProgress()) {
        const int64_t end = std::min(first + kStretch, bytes_.cols);
        for (int64_t at = first; at < end; at += page) bytes_.as<volatile char>()[at] = 0;
      }
    });
  }
}

}  // namespace temper::engine

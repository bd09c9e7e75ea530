// Files, paths, addresses and signals.
#ifndef TEMPER_COMMON_SYSTEM_H_
#define TEMPER_COMMON_SYSTEM_H_

#include <unistd.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/status.h"

namespace temper {

namespace fs = std::filesystem;

// Owns a file descriptor.
class Fd {
 public:
  explicit Fd(int fd = -1) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) close(fd_);
  }
  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_;
};

// For small files: one past 1 MiB is an error.
absl::StatusOr<std::string> ReadFile(const fs::path& path);
// Replaces the file atomically. Only its owner can read it.
absl::Status WriteFile(const fs::path& path, std::string_view content);
absl::Status WriteAll(const Fd& fd, std::string_view bytes);
absl::Status MakeFolders(const fs::path& path);
// Holds a lock while the descriptor is open. AlreadyExists: another process has it.
absl::StatusOr<Fd> LockFile(const fs::path& path);
// Creates a daemon's folder for its owner alone, and locks it.
absl::StatusOr<Fd> LockStateDir(const fs::path& dir);

// Whether `path`, which need not exist, lies in one of `roots` once symbolic links are followed.
bool IsUnder(const fs::path& path, const std::vector<std::string>& roots);

// The innermost of `roots` that `path` lies in, once symbolic links are followed.
std::optional<std::string> InnermostRoot(const fs::path& path,
                                         const std::vector<std::string>& roots);

// "" if the variable is not set.
std::string GetEnv(const char* name);
// Temper's folder in the user's cache.
fs::path UserCacheDir();
// The program of that name beside the running one.
fs::path SiblingProgram(std::string_view name);

// Whether only this host can reach HOST:PORT or unix:PATH.
bool IsLocalAddress(std::string_view address);

// To the hard limit. The usual 1,024 are too few for a connection to each worker and watcher.
void RaiseOpenFileLimit();
// To the hard limit. RDMA locks the memory that it sends from, and Slurm lowers a job's soft limit
// to that of the host from which it was submitted.
void RaiseLockedMemoryLimit();

// From now on SIGINT and SIGTERM are counted and end nothing.
void CountStopSignals();
int StopSignals();

}  // namespace temper

#endif  // TEMPER_COMMON_SYSTEM_H_

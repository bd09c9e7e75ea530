#include "common/system.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

#include "absl/strings/match.h"

namespace temper {
namespace {

constexpr size_t kMaxSmallFile = 1 << 20;

std::atomic<int> stop_signals;

absl::Status FileError(std::string_view action, const fs::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", path.string()));
}

// One part at a time, since weakly_canonical passes over a dangling link, and over any link that
// follows "missing/..". nullopt for a link that leads nowhere.
std::optional<fs::path> FollowLinks(const fs::path& path) {
  std::error_code error;
  fs::path real;
  for (const fs::path& part : fs::absolute(path, error)) {
    if (part.empty() || part == ".") continue;
    real = part == ".." ? real.parent_path() : real / part;
    if (!fs::is_symlink(real, error)) continue;
    real = fs::canonical(real, error);
    if (error) return std::nullopt;
  }
  return real;
}

void RaiseLimit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(resource, &limit);
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const fs::path& path) {
  const Fd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd.valid()) return FileError("read", path);
  std::string content;
  std::array<char, 16384> buffer;
  while (content.size() <= kMaxSmallFile) {
    const ssize_t got = read(fd.get(), buffer.data(), buffer.size());
    if (got < 0) return FileError("read", path);
    if (got == 0) return content;
    content.append(buffer.data(), got);
  }
  return absl::InvalidArgumentError(absl::StrCat(path.string(), " is larger than 1 MiB"));
}

absl::Status WriteAll(const Fd& fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t done = write(fd.get(), bytes.data(), bytes.size());
    if (done < 0) return absl::ErrnoToStatus(errno, "cannot write");
    bytes.remove_prefix(done);
  }
  return absl::OkStatus();
}

absl::Status WriteFile(const fs::path& path, std::string_view content) {
  const fs::path draft = path.string() + ".new";
  const Fd fd(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!fd.valid()) return FileError("write", path);
  absl::Status status = At(path.string(), WriteAll(fd, content));
  if (status.ok() && (fsync(fd.get()) != 0 || rename(draft.c_str(), path.c_str()) != 0)) {
    status = FileError("write", path);
  }
  if (!status.ok()) unlink(draft.c_str());
  return status;
}

absl::Status MakeFolders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot create ", path.string()));
}

absl::StatusOr<Fd> LockFile(const fs::path& path) {
  Fd fd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (fd.valid() && flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return fd;
  // Lustre without its flock option, and NFS without its lock manager. Nothing but a lock keeps two
  // daemons out of one folder, and SQLite needs locks too.
  if (fd.valid() && (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the file system of ", path.string(), " has no locks; put --state-dir on a local disk"));
  }
  if (errno != EWOULDBLOCK) return FileError("lock", path);
  return absl::AlreadyExistsError(absl::StrCat("another process holds ", path.string()));
}

absl::StatusOr<Fd> LockStateDir(const fs::path& dir) {
  std::error_code ignored;
  if (!fs::exists(dir, ignored)) {
    ABSL_RETURN_IF_ERROR(MakeFolders(dir));
    fs::permissions(dir, fs::perms::owner_all, ignored);
  }
  absl::StatusOr<Fd> lock = LockFile(dir / "lock");
  if (!absl::IsAlreadyExists(lock.status())) return lock;
  return absl::AlreadyExistsError(absl::StrCat("another daemon is using ", dir.string(),
                                               "; give each daemon a --state-dir of its own"));
}

bool IsUnder(const fs::path& path, const std::vector<std::string>& roots) {
  return InnermostRoot(path, roots).has_value();
}

std::optional<std::string> InnermostRoot(const fs::path& path,
                                         const std::vector<std::string>& roots) {
  const std::optional<fs::path> real = FollowLinks(path);
  std::optional<std::string> innermost;
  size_t longest = 0;
  for (const std::string& root : roots) {
    const std::optional<fs::path> real_root = FollowLinks(root);
    if (!real || !real_root || real_root->native().size() <= longest) continue;
    const fs::path relative = real->lexically_relative(*real_root);
    if (relative.empty() || *relative.begin() == "..") continue;
    innermost = root;
    longest = real_root->native().size();
  }
  return innermost;
}

std::string GetEnv(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

fs::path UserCacheDir() {
  if (const std::string cache = GetEnv("XDG_CACHE_HOME"); !cache.empty()) {
    return fs::absolute(cache) / "temper";
  }
  if (const std::string home = GetEnv("HOME"); !home.empty()) {
    return fs::absolute(home) / ".cache/temper";
  }
  return fs::temp_directory_path() / absl::StrCat("temper-cache-", getuid());
}

fs::path SiblingProgram(std::string_view name) {
  return fs::read_symlink("/proc/self/exe").parent_path() / name;
}

bool IsLocalAddress(std::string_view address) {
  if (address.starts_with("unix:")) return true;
  const std::string host(address.substr(0, address.rfind(':')));
  if (absl::EqualsIgnoreCase(host, "localhost") || host == "[::1]") return true;
  in_addr ip{};
  return inet_pton(AF_INET, host.c_str(), &ip) == 1 && ntohl(ip.s_addr) >> 24 == 127;
}

void RaiseOpenFileLimit() { RaiseLimit(RLIMIT_NOFILE); }

void RaiseLockedMemoryLimit() { RaiseLimit(RLIMIT_MEMLOCK); }

void CountStopSignals() {
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int) { ++stop_signals; });
  }
}

int StopSignals() { return stop_signals; }

}  // namespace temper

// A library to preload, which fails the reading or writing of some files.
//
// BAD_DISK names a file that holds "full" or "unreadable", and a piece of a path. While that file
// exists, each write to a path with that piece gives ENOSPC, or each pread of one gives EIO.
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace {

bool Fails(int fd, std::string_view fault, int error) {
  const char* control = std::getenv("BAD_DISK");
  const int before = errno;
  std::string chosen;
  std::string piece;
  std::error_code ignored;
  const bool fails = control != nullptr && std::ifstream(control) >> chosen >> piece &&
                     chosen == fault &&
                     std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored)
                             .string()
                             .find(piece) != std::string::npos;
  errno = fails ? error : before;
  return fails;
}

}  // namespace

extern "C" ssize_t write(int fd, const void* data, size_t bytes) {
  return Fails(fd, "full", ENOSPC) ? -1 : syscall(SYS_write, fd, data, bytes);
}

extern "C" ssize_t pwrite(int fd, const void* data, size_t bytes, off_t offset) {
  return Fails(fd, "full", ENOSPC) ? -1 : syscall(SYS_pwrite64, fd, data, bytes, offset);
}

extern "C" ssize_t pwrite64(int fd, const void* data, size_t bytes, off64_t offset) {
  return pwrite(fd, data, bytes, offset);
}

extern "C" ssize_t pread(int fd, void* data, size_t bytes, off_t offset) {
  return Fails(fd, "unreadable", EIO) ? -1 : syscall(SYS_pread64, fd, data, bytes, offset);
}

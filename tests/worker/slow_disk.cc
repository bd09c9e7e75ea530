// A library to preload, which slows the ranks' reading and writing of some files.
//
// SLOW_DISK names a file that holds a piece of a path and a number of milliseconds. While that file
// exists, each pread and write of a path with that piece takes so much longer, and first creates
// the file $SLOW_DISK.hit.
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

namespace {

void Dawdle(int fd) {
  if (std::string_view(program_invocation_short_name) != "temper-rank") return;
  const char* control = std::getenv("SLOW_DISK");
  std::string piece;
  int milliseconds = 0;
  if (control == nullptr || !(std::ifstream(control) >> piece >> milliseconds)) return;
  std::error_code ignored;
  const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored);
  if (path.string().find(piece) == std::string::npos) return;
  const std::ofstream hit(control + std::string(".hit"));
  usleep(1000 * milliseconds);
}

}  // namespace

extern "C" ssize_t write(int fd, const void* data, size_t bytes) {
  Dawdle(fd);
  return syscall(SYS_write, fd, data, bytes);
}

extern "C" ssize_t pread(int fd, void* data, size_t bytes, off_t offset) {
  Dawdle(fd);
  return syscall(SYS_pread64, fd, data, bytes, offset);
}

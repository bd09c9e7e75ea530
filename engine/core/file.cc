#include "engine/core/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <format>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "engine/core/error.h"

namespace temper::engine {

void ThrowErrno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) ThrowErrno("cannot open " + path_.string());
}

File File::Open(const fs::path& path) { return {path, O_RDONLY}; }
File File::Create(const fs::path& path) { return {path, O_WRONLY | O_CREAT | O_TRUNC}; }
File File::Keep(const fs::path& path) { return {path, O_RDWR | O_CREAT | O_APPEND}; }

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  path_.swap(other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::Size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) ThrowErrno("cannot read " + path_.string());
  return status.st_size;
}

void File::Read(int64_t offset, void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) ThrowErrno("cannot read " + path_.string());
    if (count == 0) {
      throw DamagedFile(std::format("{} ends before byte {}", path_.string(), offset + bytes));
    }
    done += count;
  }
}

void File::Append(const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) ThrowErrno("cannot write " + path_.string());
    done += count;
  }
}

void File::Sync() const {
  // Some file systems cannot sync a folder, and say EINVAL.
  if (fsync(descriptor_) != 0 && errno != EINVAL) ThrowErrno("cannot write " + path_.string());
}

bool Exists(const fs::path& path) {
  if (fs::exists(path)) return true;
  fs::path folder;
  for (const fs::path& part : fs::absolute(path).parent_path()) {
    const int descriptor = open((folder /= part).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) close(descriptor);
  }
  return fs::exists(path);
}

std::string ReadFile(const fs::path& path) {
  const File file = File::Open(path);
  std::string text(file.Size(), '\0');
  file.Read(0, text.data(), static_cast<int64_t>(text.size()));
  return text;
}

void WriteFile(const fs::path& path, std::string_view text) {
  File file = File::Create(path);
  file.Append(text);
  file.Sync();
}

void Publish(const fs::path& from, const fs::path& to) {
  if (fs::is_directory(from)) File::Open(from).Sync();
  fs::rename(from, to);
  File::Open(to.parent_path()).Sync();
}

}  // namespace temper::engine

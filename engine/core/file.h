// Files, with errors that name the path and the system's reason.
#ifndef TEMPER_ENGINE_CORE_FILE_H_
#define TEMPER_ENGINE_CORE_FILE_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace temper::engine {

namespace fs = std::filesystem;

// Throws std::system_error for errno.
[[noreturn]] void ThrowErrno(const std::string& what);

class File {
 public:
  static File Open(const fs::path& path);
  // Replaces any file of that name. Never creates its folder, which fencing relies on.
  static File Create(const fs::path& path);
  // Creates the file if need be, and keeps what it holds.
  static File Keep(const fs::path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  int descriptor() const { return descriptor_; }
  int64_t Size() const;
  void Read(int64_t offset, void* data, int64_t bytes) const;
  void Append(const void* data, int64_t bytes);
  void Append(std::string_view text) { Append(text.data(), static_cast<int64_t>(text.size())); }
  void Sync() const;

 private:
  File(fs::path path, int flags);

  fs::path path_;
  int descriptor_;
};

// NFS remembers for up to a minute that a name was absent, until its folder is opened again.
bool Exists(const fs::path& path);

std::string ReadFile(const fs::path& path);
// Returns once the text is on disk.
void WriteFile(const fs::path& path, std::string_view text);
// Renames a file or folder whose contents are synced, and makes the new name last.
void Publish(const fs::path& from, const fs::path& to);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_FILE_H_

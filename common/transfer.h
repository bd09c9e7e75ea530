// Sends and receives sets of files as FileChunks: uploads one way, downloads the other.
#ifndef TEMPER_COMMON_TRANSFER_H_
#define TEMPER_COMMON_TRANSFER_H_

#include <functional>
#include <string>
#include <string_view>

#include "common/system.h"

namespace temper {

// Passes the file's pieces to `send`, at least one even if it is empty, until that returns false.
absl::Status SendFile(const fs::path& file, const std::function<bool(std::string_view)>& send);

// Writes files into a hidden folder, which appears under its real name only when it is whole, and
// is removed otherwise. Not thread-safe.
class FolderReceiver {
 public:
  explicit FolderReceiver(const fs::path& parent);
  ~FolderReceiver();

  // Refuses a path that would lead out of the folder, or that has been written before.
  absl::Status Add(const std::string& path, std::string_view bytes);
  // AlreadyExists if `target` holds anything.
  absl::Status Publish(const fs::path& target);

 private:
  absl::Status CloseFile();

  const fs::path draft_;
  std::string path_;
  Fd file_;
};

}  // namespace temper

#endif  // TEMPER_COMMON_TRANSFER_H_

#include "common/transfer.h"

#include <fcntl.h>

#include "absl/strings/match.h"
#include "common/text.h"

namespace temper {

absl::Status SendFile(const fs::path& file, const std::function<bool(std::string_view)>& send) {
  const std::string failure = "cannot read " + file.string();
  const Fd fd(open(file.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd.valid()) return absl::ErrnoToStatus(errno, failure);
  std::string buffer(1 << 20, '\0');
  for (bool first = true;; first = false) {
    const ssize_t got = read(fd.get(), buffer.data(), buffer.size());
    if (got < 0) return absl::ErrnoToStatus(errno, failure);
    if (got == 0 && !first) return absl::OkStatus();
    if (!send(std::string_view(buffer).substr(0, got))) return absl::CancelledError("stopped");
  }
}

FolderReceiver::FolderReceiver(const fs::path& parent)
    : draft_(parent / (".receiving-" + RandomHex(6))) {}

FolderReceiver::~FolderReceiver() {
  std::error_code ignored;
  fs::remove_all(draft_, ignored);
}

absl::Status FolderReceiver::CloseFile() {
  if (file_.valid() && fsync(file_.get()) != 0) return absl::ErrnoToStatus(errno, "cannot write");
  file_ = Fd();
  return absl::OkStatus();
}

absl::Status FolderReceiver::Add(const std::string& path, std::string_view bytes) {
  if (path != path_ || !file_.valid()) {
    const fs::path relative(path);
    if (path.empty() || absl::StrContains(path, '\0') || relative.is_absolute() ||
        relative.lexically_normal() != relative || *relative.begin() == "..") {
      return BadField("chunk.path", absl::StrCat("is \"", path, "\", not a plain relative path"));
    }
    ABSL_RETURN_IF_ERROR(CloseFile());
    const fs::path full = draft_ / relative;
    ABSL_RETURN_IF_ERROR(MakeFolders(full.parent_path()));
    const int fd = open(full.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0) return At(path, absl::ErrnoToStatus(errno, "cannot create it"));
    file_ = Fd(fd);
    path_ = path;
  }
  return At(path, WriteAll(file_, bytes));
}

absl::Status FolderReceiver::Publish(const fs::path& target) {
  ABSL_RETURN_IF_ERROR(CloseFile());
  ABSL_RETURN_IF_ERROR(MakeFolders(draft_));
  if (rename(draft_.c_str(), target.c_str()) == 0) return absl::OkStatus();
  const int error = errno == ENOTEMPTY ? EEXIST : errno;
  return absl::ErrnoToStatus(error, "cannot create " + target.string());
}

}  // namespace temper

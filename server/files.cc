#include "server/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "common/text.h"
#include "common/transfer.h"
#include "server/sha256.h"

namespace temper {
namespace {

constexpr int kMaxUploadedFiles = 10'000;
constexpr size_t kUploadNameLength = 32;
constexpr std::string_view kExpiredPrefix = ".expired-";

// An upload that finds its folder there must not see that expire in the same moment.
constinit absl::Mutex publishing_mutex(absl::kConstInit);

absl::Status RemoveAll(const fs::path& folder) {
  std::error_code error;
  fs::remove_all(folder, error);
  return absl::ErrnoToStatus(error.value(), "cannot remove " + folder.string());
}

absl::Status SendTree(const fs::path& output, const fs::path& relative,
                      const std::function<bool(const v1::FileChunk&)>& write) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(output / relative, error);
  if (fs::is_regular_file(status)) {
    v1::FileChunk chunk;
    chunk.set_path(ToValidUtf8(relative.string()));
    return SendFile(output / relative, [&](std::string_view bytes) {
      chunk.set_data(bytes);
      return write(chunk);
    });
  }
  if (!fs::is_directory(status)) return absl::OkStatus();
  for (fs::directory_iterator next(output / relative, error); !error && next != fs::end(next);
       next.increment(error)) {
    ABSL_RETURN_IF_ERROR(SendTree(output, relative / next->path().filename(), write));
  }
  return absl::ErrnoToStatus(error.value(), "cannot list " + (output / relative).string());
}

}  // namespace

fs::path UploadsIn(const fs::path& home) { return home / "uploads"; }

bool IsUpload(const fs::path& folder) {
  const std::string name = folder.filename();
  // An upload that is under way changes its files, and not its folder.
  if (name.starts_with(".receiving-"))
    return IsUntouchedSince(folder, absl::Now() - absl::Hours(24));
  return name.starts_with(kExpiredPrefix) ||
         (name.size() == kUploadNameLength && std::ranges::all_of(name, absl::ascii_isxdigit));
}

void MakeNewFolders(const v1::Team& team) {
  for (const std::string& folder : team.folders()) mkdir(folder.c_str(), 0777);
}

absl::StatusOr<fs::path> ReceiveUpload(const v1::Team& team,
                                       const std::function<bool(v1::UploadFilesRequest*)>& read,
                                       const std::function<bool()>& cancelled) {
  MakeNewFolders(team);
  const fs::path uploads = UploadsIn(team.home());
  if (!team.folders().empty() &&
      !IsUnder(uploads, {team.folders().begin(), team.folders().end()})) {
    return absl::PermissionDeniedError(
        absl::StrCat(uploads.string(), " leads outside the team's folders, or those are missing"));
  }
  FolderReceiver receiver(uploads);
  Sha256 hash;
  std::string path;
  int64_t bytes = 0;
  int files = 0;
  for (v1::UploadFilesRequest request; read(&request);) {
    const v1::FileChunk& chunk = request.chunk();
    if (chunk.path() != path) {
      // The count of bytes so far marks where the file before ended.
      path = chunk.path();
      hash.Add(absl::StrCat(bytes, " ", path.size(), " ", path));
      ++files;
    }
    bytes += std::ssize(chunk.data());
    if (bytes > team.max_upload_bytes() || files > kMaxUploadedFiles) {
      return absl::ResourceExhaustedError(
          absl::StrCat("an upload may have at most ", FormatBytes(team.max_upload_bytes()), " in ",
                       Plural(kMaxUploadedFiles, "file"), "; copy larger data into ", team.home()));
    }
    hash.Add(chunk.data());
    ABSL_RETURN_IF_ERROR(receiver.Add(chunk.path(), chunk.data()));
  }
  if (cancelled()) return absl::CancelledError("the upload was cut short");
  if (files == 0) return BadField("chunk", "is missing: the upload has no file");
  fs::path target = uploads / hash.Hex().substr(0, kUploadNameLength);
  const absl::MutexLock lock(publishing_mutex);
  absl::Status published = receiver.Publish(target);
  if (!published.ok() && !absl::IsAlreadyExists(published)) return published;
  utimensat(AT_FDCWD, target.c_str(), nullptr, 0);
  return target;
}

absl::Status SendResults(const fs::path& output, const std::string& file,
                         const std::function<bool(const v1::FileChunk&)>& write) {
  if (std::error_code ignored; !fs::is_directory(output, ignored)) {
    return absl::FailedPreconditionError(absl::StrCat("the controller cannot see ", output.string(),
                                                      "; it was removed, or is not shared"));
  }
  if (!file.empty()) {
    std::error_code error;
    const fs::path real = fs::canonical(output / file, error);
    if (error || !IsUnder(real, {output.string()}) || !fs::is_regular_file(real, error)) {
      return WithField(
          absl::NotFoundError(absl::StrCat(file, " is no file in the job's output.dir")), "file");
    }
    return SendTree(output, real.lexically_relative(output), write);
  }
  for (const char* name : {"metrics.jsonl", "report.html", "tensorboard", "adapter", "model"}) {
    ABSL_RETURN_IF_ERROR(SendTree(output, name, write));
  }
  return absl::OkStatus();
}

bool IsUntouchedSince(const fs::path& folder, absl::Time time) {
  struct stat status = {};
  return lstat(folder.c_str(), &status) == 0 && absl::TimeFromTimespec(status.st_mtim) < time;
}

absl::StatusOr<bool> RemoveIfUntouched(const fs::path& folder, absl::Time time) {
  const fs::path expired = folder.parent_path() / absl::StrCat(kExpiredPrefix, RandomHex(6));
  {
    const absl::MutexLock lock(publishing_mutex);
    if (!IsUntouchedSince(folder, time)) return false;
    if (rename(folder.c_str(), expired.c_str()) != 0) {
      return absl::ErrnoToStatus(errno, "cannot remove " + folder.string());
    }
  }
  ABSL_RETURN_IF_ERROR(RemoveAll(expired));
  return true;
}

Statement TrashFolder(const fs::path& folder) {
  return {"REPLACE INTO trashed_folders VALUES (?)", {folder.string()}};
}

absl::Status RemoveTrashedFolder(Store& store, const fs::path& folder) {
  ABSL_RETURN_IF_ERROR(RemoveAll(folder));
  return store.Write({{"DELETE FROM trashed_folders WHERE path = ?", {folder.string()}}});
}

}  // namespace temper

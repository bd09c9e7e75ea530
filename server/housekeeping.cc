#include "server/housekeeping.h"

#include "absl/log/absl_log.h"
#include "common/text.h"
#include "server/files.h"
#include "server/output_folder.h"

namespace temper {
namespace {

// Without those that are links.
std::vector<fs::path> FoldersIn(const fs::path& dir) {
  std::vector<fs::path> folders;
  std::error_code error;
  for (fs::directory_iterator next(dir, error); !error && next != fs::end(next);
       next.increment(error)) {
    if (std::error_code gone; fs::is_directory(next->symlink_status(gone)))
      folders.push_back(*next);
  }
  return folders;
}

bool IsDue(absl::Time& last, absl::Duration kept, absl::Duration longest) {
  if (kept == absl::ZeroDuration() || absl::Now() - last < std::min(kept / 4, longest))
    return false;
  last = absl::Now();
  return true;
}

}  // namespace

void Housekeeping::Sweep(const std::stop_token& stop) {
  const std::shared_ptr<const Config> config = access_.config();
  absl::Status status;
  if (std::exchange(first_, false)) status = RemoveTrashedFolders();
  for (const Config::Team& team : config->file.teams()) {
    const absl::Duration kept = absl::Hours(24 * team.keep_days());
    if (stop.stop_requested() || !IsDue(swept_[team.name()], kept, absl::Hours(1))) continue;
    const absl::Time before = absl::Now() - kept;
    status.Update(ExpireJobs(team.name(), before, stop));
    status.Update(ExpireUploads(team, before));
    status.Update(ExpireCaches(team.name(), before));
  }
  const absl::Duration kept = absl::Hours(24 * config->file.limits().keep_audit_days());
  if (IsDue(audit_swept_, kept, absl::Seconds(10)))
    status.Update(audit_.Expire(absl::Now() - kept));
  ABSL_LOG_IF(ERROR, !status.ok()) << "housekeeping: " << Printable(status.message());
}

void Housekeeping::Note(const std::string& team, const char* method, const std::string& subject) {
  v1::AuditEntry entry;
  entry.set_team(team);
  entry.set_method(method);
  entry.set_subject(subject);
  entry.set_detail("older than keep_days");
  audit_.Record(std::move(entry), absl::OkStatus());
}

absl::Status Housekeeping::ExpireJobs(const std::string& team, absl::Time before,
                                      const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> ids,
                          cluster_.ExpireSomeJobs(team, before));
    if (ids.empty()) break;
    for (const std::string& id : ids) Note(team, "ExpireJob", id);
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::OkStatus();
}

absl::Status Housekeeping::Expire(const std::string& team, const fs::path& folder,
                                  absl::Time before) {
  if (!IsUntouchedSince(folder, before)) return absl::OkStatus();
  std::error_code error;
  for (const fs::path& name : {folder, fs::canonical(folder, error)}) {
    const absl::StatusOr<bool> named = IsNamedByAJob(store_, name);
    if (error || named.value_or(true)) return named.status();
  }
  // Someone has made it, or a folder in it, a job's output.dir.
  if (!OwnerOf(folder).empty() || HoldsOutputs(folder)) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const bool removed, RemoveIfUntouched(folder, before));
  if (removed) Note(team, "ExpireFolder", folder.string());
  return absl::OkStatus();
}

absl::Status Housekeeping::ExpireUploads(const Config::Team& team, absl::Time before) {
  const fs::path uploads = UploadsIn(team.folders(0));
  if (!IsUnder(uploads, {team.folders().begin(), team.folders().end()})) return absl::OkStatus();
  absl::Status status;
  for (const fs::path& folder : FoldersIn(uploads)) {
    if (IsUpload(folder)) status.Update(Expire(team.name(), folder, before));
  }
  return status;
}

absl::Status Housekeeping::ExpireCaches(const std::string& team, absl::Time before) {
  absl::Status status;
  for (const std::string& cache : cluster_.CacheDirs()) {
    const fs::path root = (fs::path(cache) / "teams" / team).lexically_normal();
    std::vector<fs::path> kinds = FoldersIn(root);
    if (std::erase(kinds, root / "huggingface") > 0) {
      std::ranges::copy(FoldersIn(root / "huggingface"), std::back_inserter(kinds));
    }
    for (const fs::path& kind : kinds) {
      for (const fs::path& entry : FoldersIn(kind)) {
        // Which entries a job uses is known only once it is prepared.
        if (IsUntouchedSince(entry, before) && !cluster_.IsPreparing(team)) {
          status.Update(Expire(team, entry, before));
        }
      }
    }
  }
  return status;
}

absl::Status Housekeeping::RemoveTrashedFolders() {
  std::vector<fs::path> folders;
  absl::Status status = store_.Read({"SELECT path FROM trashed_folders"},
                                    [&](const Row& row) { folders.emplace_back(row.Bytes(0)); });
  for (const fs::path& folder : folders) status.Update(RemoveTrashedFolder(store_, folder));
  return status;
}

}  // namespace temper

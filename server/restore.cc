#include "server/restore.h"

#include <fcntl.h>

#include <fstream>
#include <set>

#include "absl/log/absl_log.h"
#include "absl/strings/strip.h"
#include "common/text.h"
#include "server/job_index.h"
#include "server/output_folder.h"
#include "server/times.h"
#include "temper/v1/job_service.pb.h"

namespace temper {
namespace {

// Format 1. Each line is "version 1", "database ID", "revoked HASH", or "restored-in DIR" for a
// state folder in which a copy of the database has gone on.
constexpr std::string_view kList = "revoked-tokens";
// For a job whose folder the controller cannot see: more attempts than it would have made since.
constexpr int kUnseenAttempts = 1000;

struct Revocations {
  std::set<std::string> hashes;
  std::set<fs::path> read;
  // Every list of this database's that is known of could be read.
  bool whole = true;
};

void ReadList(const fs::path& dir, const std::string& id, bool follow, Revocations& found) {
  if (!found.read.insert(dir).second) return;
  std::ifstream file(dir / kList);
  bool ours = false;
  for (std::string line; std::getline(file, line);) {
    std::string_view rest = line;
    if (absl::ConsumePrefix(&rest, "database ")) ours |= rest == id;
    if (absl::ConsumePrefix(&rest, "revoked ")) found.hashes.emplace(rest);
    if (absl::ConsumePrefix(&rest, "restored-in ") && follow) ReadList(rest, id, follow, found);
  }
  found.whole &= ours && file.eof();
}

absl::Status Append(const fs::path& dir, const std::string& lines) {
  const fs::path path = dir / kList;
  const Fd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  // A full disk may have cut the line before short.
  absl::Status status =
      fd.valid() ? WriteAll(fd, "\n" + lines) : absl::ErrnoToStatus(errno, "cannot open");
  if (status.ok() && fsync(fd.get()) != 0) status = absl::ErrnoToStatus(errno, "cannot write");
  return At(path.string(), status);
}

// Without a whole list, any token may be one that was revoked.
absl::Status MendTokens(Store& store, const Revocations& revoked, Store::Batch& batch) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Store::Row> rows, store.ReadAll(Store::Table::kTokens));
  for (const Store::Row& row : rows) {
    v1::Token token;
    if (revoked.hashes.contains(row.key)) {
      batch.push_back(Store::Erase(Store::Table::kTokens, row.key));
    } else if (!revoked.whole && token.ParseFromString(row.data)) {
      token.set_suspended(true);
      batch.push_back(Store::Put(Store::Table::kTokens, row.key, token.SerializeAsString()));
      ABSL_LOG(WARNING) << "token " << token.name() << " may have been revoked since the backup, "
                        << "and is suspended until `temper token confirm`";
    }
  }
  return absl::OkStatus();
}

absl::Status MendJobs(Store& store) {
  ABSL_RETURN_IF_ERROR(IndexOldJobs(store));
  Store::Batch batch;
  auto mend = [&](v1::JobRecord& record) {
    const v1::Job& job = record.job();
    const int known = std::max(record.last_attempt(),
                               job.attempts().empty() ? 0 : job.attempts().rbegin()->number());
    const int unseen = known > 0 ? known + kUnseenAttempts : 0;
    const int last = LastAttemptIn(record.output_path(), job.id()).value_or(unseen);
    if (last <= known && !record.has_run()) return absl::OkStatus();
    record.set_last_attempt(std::max(known, last));
    if (record.has_run()) {
      record.mutable_run()->set_restored(true);
      *record.mutable_run()->mutable_billed_time() = ToTimestamp(absl::Now());
    }
    batch.push_back(Store::Put(Store::Table::kJobs, job.id(), record.SerializeAsString()));
    return batch.size() < 1000 ? absl::OkStatus() : store.Write(std::exchange(batch, {}));
  };
  ABSL_RETURN_IF_ERROR(VisitJobs(store, {"state != ?", {int64_t{v1::JOB_STATE_SUCCEEDED}}}, mend));
  return store.Write(batch);
}

}  // namespace

absl::Status MendIfRestored(Store& store, const fs::path& state_dir) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Store::Row> rows, store.ReadAll(Store::Table::kSettings));
  std::map<std::string, std::string> settings;
  for (const Store::Row& row : rows) settings[row.key] = row.data;
  const bool is_new = !settings.contains("id");
  const std::string id = is_new ? RandomHex(8) : settings["id"];
  const fs::path last_dir = settings["state_dir"];

  Revocations own;
  ReadList(state_dir, id, /*follow=*/false, own);
  ABSL_ASSIGN_OR_RETURN(const bool marked, store.IsBackup());
  // A database without its list was copied by other means.
  const bool restored = marked || (!is_new && !own.whole);
  Revocations revoked = {.hashes = own.hashes};
  if (restored) {
    ABSL_LOG(WARNING) << "the database comes from a backup";
    ReadList(own.whole ? state_dir : last_dir, id, /*follow=*/true, revoked);
    ABSL_RETURN_IF_ERROR(MendJobs(store));
  }
  Store::Batch batch;
  ABSL_RETURN_IF_ERROR(MendTokens(store, revoked, batch));
  // The list vouches for the database, so it is begun only once that is mended.
  ABSL_RETURN_IF_ERROR(store.Write(std::exchange(batch, {})));
  std::string lines;
  for (const std::string& hash : revoked.hashes) {
    if (!own.hashes.contains(hash)) absl::StrAppend(&lines, "revoked ", hash, "\n");
  }
  if (!own.whole) absl::StrAppend(&lines, "version 1\ndatabase ", id, "\n");
  if (!lines.empty()) {
    ABSL_RETURN_IF_ERROR(Append(state_dir, lines));
  }
  if (last_dir == state_dir && !marked) return absl::OkStatus();
  if (restored && revoked.whole && last_dir != state_dir) {
    Append(last_dir, absl::StrCat("restored-in ", state_dir.string(), "\n")).IgnoreError();
  }
  return store.Write({Store::Put(Store::Table::kSettings, "id", id),
                      Store::Put(Store::Table::kSettings, "state_dir", state_dir.string()),
                      Store::ClearBackupMark()});
}

absl::Status NoteRevoked(const fs::path& state_dir, const std::string& hash) {
  return Append(state_dir, absl::StrCat("revoked ", hash, "\n"));
}

}  // namespace temper

#include "server/store.h"

#include <array>

#include "absl/time/clock.h"

namespace temper {
namespace {

// Entry N takes the schema from version N to N + 1. Released entries never change. Times are
// seconds since 1970. JobTable::Load fills version 2's tables in for the jobs of version 1.
constexpr std::array kMigrations = {
    R"(CREATE TABLE jobs (key TEXT PRIMARY KEY, data BLOB NOT NULL);
       CREATE TABLE workers (key TEXT PRIMARY KEY, data BLOB NOT NULL);
       CREATE TABLE tokens (key TEXT PRIMARY KEY, data BLOB NOT NULL);
       CREATE TABLE journals (job TEXT, journal INTEGER, sequence INTEGER, data BLOB NOT NULL,
                              PRIMARY KEY (job, journal, sequence)) WITHOUT ROWID;)",
    R"(CREATE TABLE settings (key TEXT PRIMARY KEY, data BLOB NOT NULL);
       CREATE TABLE job_index (job TEXT PRIMARY KEY, ticket INTEGER, team TEXT, state INTEGER,
                               live INTEGER, request_id TEXT, output TEXT, finish_time REAL)
                              WITHOUT ROWID;
       CREATE INDEX jobs_by_ticket ON job_index (ticket);
       CREATE INDEX jobs_by_state ON job_index (state, ticket, team);
       CREATE INDEX jobs_by_team ON job_index (team, ticket, state);
       CREATE INDEX jobs_by_request ON job_index (team, request_id);
       CREATE INDEX jobs_by_output ON job_index (output);
       CREATE INDEX jobs_by_finish ON job_index (team, finish_time);
       CREATE TABLE job_inputs (job TEXT, path TEXT, PRIMARY KEY (job, path)) WITHOUT ROWID;
       CREATE INDEX inputs_by_path ON job_inputs (path);
       CREATE TABLE trashed_journals (job TEXT PRIMARY KEY) WITHOUT ROWID;
       CREATE TABLE trashed_folders (path TEXT PRIMARY KEY) WITHOUT ROWID;
       CREATE TABLE usage (hour INTEGER, team TEXT, user TEXT, gpu_seconds REAL, cpu_seconds REAL,
                           tokens INTEGER, measured_seconds REAL, sm_active_seconds REAL,
                           PRIMARY KEY (hour, team, user)) WITHOUT ROWID;
       CREATE TABLE audit (id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, team TEXT, user TEXT,
                           data BLOB NOT NULL);
       CREATE INDEX audit_by_time ON audit (time);
       CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, team TEXT, url TEXT, time REAL,
                            body BLOB NOT NULL);
       CREATE INDEX outbox_by_hook ON outbox (team, url, id);)",
};

// In SQLite's header, where a controller of any version leaves it alone.
constexpr int64_t kBackupMark = 0x54424b50;
constexpr int kLongLogPages = 4096;
constexpr size_t kIdleReaders = 4;

std::string_view NameOf(Store::Table table) {
  constexpr std::array kNames = {"jobs", "workers", "tokens", "settings"};
  return kNames[static_cast<int>(table)];
}

absl::Status Migrate(Database& database) {
  size_t version = 0;
  ABSL_RETURN_IF_ERROR(
      database.Run({"PRAGMA user_version"}, [&](const Row& row) { version = row.Int(0); }));
  if (version > kMigrations.size()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the database has schema version ", version, ", and this controller knows only up to ",
        kMigrations.size(), "; run a newer controller, or restore a backup"));
  }
  // Each running job rewrites the same few pages at every step, so the cache holds them all.
  std::string script =
      "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = 8192;"
      "PRAGMA secure_delete = OFF;";
  for (size_t next = version; next < kMigrations.size(); ++next) {
    absl::StrAppend(&script, "BEGIN;", kMigrations[next], "PRAGMA user_version = ", next + 1,
                    "; COMMIT;");
  }
  return database.Script(script);
}

absl::Status Apply(Database& database, const Store::Batch& batch) {
  ABSL_RETURN_IF_ERROR(database.Run({"BEGIN IMMEDIATE"}));
  for (const Statement& statement : batch) ABSL_RETURN_IF_ERROR(database.Run(statement));
  return database.Run({"COMMIT"});
}

}  // namespace

Statement Store::Put(Table table, std::string key, std::string data) {
  // Unlike REPLACE, this leaves the row in its place and the index alone.
  return {absl::StrCat("INSERT INTO ", NameOf(table),
                       " VALUES (?1, ?2) ON CONFLICT DO UPDATE SET data = ?2"),
          {std::move(key), Blob{std::move(data)}}};
}

Statement Store::Erase(Table table, std::string key) {
  return {absl::StrCat("DELETE FROM ", NameOf(table), " WHERE key = ?"), {std::move(key)}};
}

Statement Store::Append(std::string job, Journal journal, int64_t sequence, std::string data) {
  return {"REPLACE INTO journals VALUES (?, ?, ?, ?)",
          {std::move(job), static_cast<int64_t>(journal), sequence, Blob{std::move(data)}}};
}

Statement Store::EraseJournals(std::string job) {
  return {"REPLACE INTO trashed_journals VALUES (?)", {std::move(job)}};
}

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const fs::path& path) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Database> writer, Database::Open(path, /*create=*/true));
  std::error_code ignored;
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write, ignored);
  ABSL_RETURN_IF_ERROR(At(path.string(), Migrate(*writer)));
  writer->CountLogPages();
  std::unique_ptr<Store> store(new Store(path, std::move(writer)));
  store->janitor_ = std::jthread([self = store.get()](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      self->CheckpointIfDue();
      absl::SleepFor(absl::Milliseconds(self->EraseSomeTrash() ? 3 : 50));
    }
  });
  return store;
}

absl::Status Store::Backup(const fs::path& path, const fs::path& copy) {
  ABSL_ASSIGN_OR_RETURN(const auto original, Database::Open(path, /*create=*/false));
  if (std::error_code ignored; fs::exists(copy, ignored) && !fs::is_empty(copy, ignored)) {
    return absl::AlreadyExistsError(copy.string() + " exists; name a new file");
  }
  // The copy gets its name only once it is whole and marked.
  const fs::path draft = copy.string() + ".partial";
  auto write = [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(WriteFile(draft, ""));
    ABSL_RETURN_IF_ERROR(original->Run({"VACUUM INTO ?", {draft.string()}}));
    ABSL_ASSIGN_OR_RETURN(const auto database, Database::Open(draft, /*create=*/false));
    return database->Script(absl::StrCat("PRAGMA application_id = ", kBackupMark));
  };
  absl::Status status = write();
  if (status.ok() && rename(draft.c_str(), copy.c_str()) != 0) {
    status = absl::ErrnoToStatus(errno, "cannot write it");
  }
  unlink(draft.c_str());
  return At(copy.string(), status);
}

absl::StatusOr<bool> Store::IsBackup() {
  bool marked = false;
  ABSL_RETURN_IF_ERROR(Read({"PRAGMA application_id"},
                            [&](const temper::Row& row) { marked = row.Int(0) == kBackupMark; }));
  return marked;
}

absl::Status Store::Write(const Batch& batch) {
  if (batch.empty()) return absl::OkStatus();
  const absl::MutexLock lock(mutex_);
  absl::Status status = Apply(*writer_, batch);
  if (!status.ok()) {
    writer_->Run({"ROLLBACK"}).IgnoreError();
    ++failed_writes_;
  }
  // On a full disk, a checkpoint lets the log's own space be used again.
  log_is_long_ = !status.ok() || writer_->log_pages() >= kLongLogPages;
  return status;
}

absl::Status Store::Read(const Statement& query, RowReader read) {
  std::unique_ptr<Database> reader;
  if (const absl::MutexLock lock(readers_mutex_); !idle_readers_.empty()) {
    reader = std::move(idle_readers_.back());
    idle_readers_.pop_back();
  }
  if (!reader) {
    ABSL_ASSIGN_OR_RETURN(reader, Database::Open(path_, /*create=*/false));
  }
  absl::Status status = reader->Run(query, read);
  const absl::MutexLock lock(readers_mutex_);
  if (idle_readers_.size() < kIdleReaders) idle_readers_.push_back(std::move(reader));
  return status;
}

absl::StatusOr<std::vector<Store::Row>> Store::ReadRows(const Statement& query) {
  std::vector<Row> rows;
  ABSL_RETURN_IF_ERROR(Read(query, [&](const temper::Row& row) {
    rows.push_back({std::string(row.Bytes(0)), std::string(row.Bytes(1))});
  }));
  return rows;
}

absl::StatusOr<std::vector<Store::Row>> Store::ReadAll(Table table) {
  return ReadRows({absl::StrCat("SELECT key, data FROM ", NameOf(table))});
}

absl::StatusOr<std::vector<Store::Row>> Store::ReadAfter(const std::string& job, Journal journal,
                                                         int64_t sequence) {
  return ReadRows(
      {"SELECT sequence, data FROM journals WHERE job = ? AND journal = ? AND sequence > ? "
       "ORDER BY sequence LIMIT 256",
       {job, static_cast<int64_t>(journal), sequence}});
}

bool Store::EraseSomeTrash() {
  const auto jobs = ReadRows({"SELECT job, '' FROM trashed_journals LIMIT 1"});
  if (!jobs.ok() || jobs->empty()) return false;
  const std::string& job = jobs->front().key;
  return Write({{"DELETE FROM journals WHERE (job, journal, sequence) IN "
                 "(SELECT job, journal, sequence FROM journals WHERE job = ? LIMIT 1000)",
                 {job}},
                {"DELETE FROM trashed_journals WHERE job = ?1 AND "
                 "NOT EXISTS (SELECT 1 FROM journals WHERE job = ?1)",
                 {job}}})
      .ok();
}

// The log starts again only if it is copied whole. So most is copied beside the writers, and they
// wait only for what they added meanwhile.
void Store::CheckpointIfDue() {
  if (const absl::MutexLock lock(mutex_); !log_is_long_) return;
  const Statement checkpoint = {"PRAGMA wal_checkpoint(PASSIVE)"};
  for (int round = 0; round < 2; ++round) Read(checkpoint, [](const temper::Row&) {}).IgnoreError();
  const absl::MutexLock lock(mutex_);
  writer_->Run(checkpoint).IgnoreError();
  log_is_long_ = false;
}

}  // namespace temper

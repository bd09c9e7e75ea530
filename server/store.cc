#include "server/store.h"

#include <sqlite3.h>

#include <array>

#include "absl/cleanup/cleanup.h"

namespace temper {
namespace {

// Entry N takes the schema from version N to N + 1. Released entries never change.
constexpr std::array kMigrations = {
    R"(CREATE TABLE jobs (key TEXT PRIMARY KEY, data BLOB NOT NULL);
       CREATE TABLE workers (key TEXT PRIMARY KEY, data BLOB NOT NULL);
       CREATE TABLE tokens (key TEXT PRIMARY KEY, data BLOB NOT NULL);
       CREATE TABLE journals (job TEXT, journal INTEGER, sequence INTEGER, data BLOB NOT NULL,
                              PRIMARY KEY (job, journal, sequence)) WITHOUT ROWID;)",
};

std::string_view NameOf(Store::Table table) {
  constexpr std::array kNames = {"jobs", "workers", "tokens"};
  return kNames[static_cast<int>(table)];
}

std::string Column(sqlite3_stmt* statement, int column) {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement, column));
  return bytes == nullptr ? "" : std::string(bytes, sqlite3_column_bytes(statement, column));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Connect(const fs::path& path, int flags) {
  std::unique_ptr<Store> store(new Store);
  const absl::MutexLock lock(store->mutex_);
  if (sqlite3_open_v2(path.c_str(), &store->database_, flags, nullptr) != SQLITE_OK) {
    return At(path.string(), store->Error());
  }
  sqlite3_busy_timeout(store->database_, 10'000);
  return store;
}

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const fs::path& path) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Store> store,
                        Connect(path, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE));
  std::error_code ignored;
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write, ignored);
  const absl::MutexLock lock(store->mutex_);
  ABSL_RETURN_IF_ERROR(At(path.string(), store->Migrate()));
  return store;
}

absl::Status Store::Backup(const fs::path& path, const fs::path& copy) {
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Store> store, Connect(path, SQLITE_OPEN_READWRITE));
  const absl::MutexLock lock(store->mutex_);
  return At(copy.string(), store->Run("VACUUM INTO ?", {std::string_view(copy.c_str())}).status());
}

Store::~Store() { sqlite3_close(database_); }

absl::Status Store::Migrate() {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Row> rows, Run("PRAGMA user_version"));
  const size_t version = std::stoul(rows[0].key);
  if (version > kMigrations.size()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the database has schema version ", version, ", and this controller knows only up to ",
        kMigrations.size(), "; run a newer controller, or restore a backup"));
  }
  // Each running job rewrites the same few pages at every step. So the cache holds them all, and
  // the log, whose copying into the database holds up every writer, is copied only once it has 64
  // MiB.
  std::string script =
      "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
      "PRAGMA cache_size = 16384; PRAGMA wal_autocheckpoint = 16384;";
  for (size_t next = version; next < kMigrations.size(); ++next) {
    absl::StrAppend(&script, "BEGIN;", kMigrations[next], "PRAGMA user_version = ", next + 1,
                    "; COMMIT;");
  }
  if (sqlite3_exec(database_, script.c_str(), nullptr, nullptr, nullptr) != SQLITE_OK) {
    return Error();
  }
  return absl::OkStatus();
}

absl::Status Store::Error() {
  return absl::UnavailableError(
      absl::StrCat("the controller's database failed: ", sqlite3_errmsg(database_)));
}

absl::StatusOr<std::vector<Store::Row>> Store::Run(const std::string& sql,
                                                   std::initializer_list<Argument> arguments) {
  sqlite3_stmt* statement = nullptr;
  const absl::Cleanup finalize = [&] { sqlite3_finalize(statement); };
  if (sqlite3_prepare_v2(database_, sql.c_str(), -1, &statement, nullptr) != SQLITE_OK) {
    return Error();
  }
  int index = 0;
  for (const Argument& argument : arguments) {
    ++index;
    if (const auto* number = std::get_if<int64_t>(&argument)) {
      sqlite3_bind_int64(statement, index, *number);
    } else if (const auto* text = std::get_if<std::string_view>(&argument)) {
      sqlite3_bind_text64(statement, index, text->data(), text->size(), nullptr, SQLITE_UTF8);
    } else {
      const std::string_view bytes = std::get<Blob>(argument).bytes;
      sqlite3_bind_blob64(statement, index, bytes.data(), bytes.size(), nullptr);
    }
  }
  std::vector<Row> rows;
  int result = 0;
  while ((result = sqlite3_step(statement)) == SQLITE_ROW) {
    rows.push_back({Column(statement, 0), Column(statement, sqlite3_column_count(statement) - 1)});
  }
  if (result != SQLITE_DONE) return Error();
  return rows;
}

absl::Status Store::Apply(const Batch& batch) {
  ABSL_RETURN_IF_ERROR(Run("BEGIN IMMEDIATE").status());
  for (const auto& [table, row] : batch.puts) {
    // Unlike REPLACE, this leaves the row in its place and the index alone.
    const std::string put = absl::StrCat("INSERT INTO ", NameOf(table),
                                         " VALUES (?1, ?2) ON CONFLICT DO UPDATE SET data = ?2");
    ABSL_RETURN_IF_ERROR(Run(put, {row.key, Blob{row.data}}).status());
  }
  for (const Batch::Entry& entry : batch.appends) {
    ABSL_RETURN_IF_ERROR(
        Run("REPLACE INTO journals VALUES (?, ?, ?, ?)",
            {entry.job, static_cast<int64_t>(entry.journal), entry.sequence, Blob{entry.data}})
            .status());
  }
  for (const auto& [table, key] : batch.erasures) {
    ABSL_RETURN_IF_ERROR(
        Run(absl::StrCat("DELETE FROM ", NameOf(table), " WHERE key = ?"), {key}).status());
    if (table == Table::kJobs) {
      ABSL_RETURN_IF_ERROR(Run("DELETE FROM journals WHERE job = ?", {key}).status());
    }
  }
  return Run("COMMIT").status();
}

absl::Status Store::Write(const Batch& batch) {
  if (batch.puts.empty() && batch.appends.empty() && batch.erasures.empty()) {
    return absl::OkStatus();
  }
  const absl::MutexLock lock(mutex_);
  absl::Status status = Apply(batch);
  if (!status.ok()) Run("ROLLBACK").IgnoreError();
  return status;
}

absl::StatusOr<std::vector<Store::Row>> Store::ReadAll(Table table) {
  const absl::MutexLock lock(mutex_);
  return Run(absl::StrCat("SELECT key, data FROM ", NameOf(table)));
}

absl::StatusOr<std::vector<Store::Row>> Store::ReadAfter(const std::string& job, Journal journal,
                                                         int64_t sequence) {
  const absl::MutexLock lock(mutex_);
  return Run(
      "SELECT sequence, data FROM journals WHERE job = ? AND journal = ? AND sequence > ? "
      "ORDER BY sequence LIMIT 256",
      {job, static_cast<int64_t>(journal), sequence});
}

}  // namespace temper

#ifndef TEMPER_SERVER_STORE_H_
#define TEMPER_SERVER_STORE_H_

#include <atomic>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "server/database.h"

namespace temper {

// The controller's database, whose schema is in store.cc. Reads never wait for a write, and the
// slow parts of deleting and checkpointing are done on a thread of its own. Thread-safe.
class Store {
 public:
  // Serialised messages by key.
  enum class Table { kJobs, kWorkers, kTokens, kSettings };
  // A job's numbered entries.
  enum class Journal { kEvents = 0, kLogs = 1 };

  struct Row {
    std::string key;
    std::string data;
  };
  // Changes that reach the disk together or not at all.
  using Batch = std::vector<Statement>;

  static Statement Put(Table table, std::string key, std::string data);
  static Statement Erase(Table table, std::string key);
  static Statement Append(std::string job, Journal journal, int64_t sequence, std::string data);
  // They go a few at a time, afterwards.
  static Statement EraseJournals(std::string job);

  // Creates the database or brings it up to date. Refuses one that a later version has written.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const fs::path& path);
  // Writes a consistent copy to a new file, even while a controller uses the database.
  static absl::Status Backup(const fs::path& path, const fs::path& copy);
  // Whether Backup made this database. It stays so until ClearBackupMark is written.
  absl::StatusOr<bool> IsBackup();
  static Statement ClearBackupMark() { return {"PRAGMA application_id = 0"}; }

  // Returns once the changes are on disk.
  absl::Status Write(const Batch& batch) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Read(const Statement& query, RowReader read) ABSL_LOCKS_EXCLUDED(readers_mutex_);
  absl::StatusOr<std::vector<Row>> ReadAll(Table table);
  // The next few hundred entries.
  absl::StatusOr<std::vector<Row>> ReadAfter(const std::string& job, Journal journal,
                                             int64_t sequence);
  int64_t failed_writes() const { return failed_writes_; }

 private:
  Store(fs::path path, std::unique_ptr<Database> writer)
      : path_(std::move(path)), writer_(std::move(writer)) {}
  absl::StatusOr<std::vector<Row>> ReadRows(const Statement& query);
  // Returns whether there was anything to erase.
  bool EraseSomeTrash();
  void CheckpointIfDue() ABSL_LOCKS_EXCLUDED(mutex_);

  const fs::path path_;
  absl::Mutex mutex_;
  const std::unique_ptr<Database> writer_ ABSL_PT_GUARDED_BY(mutex_);
  bool log_is_long_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<int64_t> failed_writes_ = 0;
  absl::Mutex readers_mutex_;
  std::vector<std::unique_ptr<Database>> idle_readers_ ABSL_GUARDED_BY(readers_mutex_);
  std::jthread janitor_;
};

}  // namespace temper

#endif  // TEMPER_SERVER_STORE_H_

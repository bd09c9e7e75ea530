#ifndef TEMPER_SERVER_STORE_H_
#define TEMPER_SERVER_STORE_H_

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/system.h"

struct sqlite3;

namespace temper {

// The controller's SQLite database. It holds serialised messages and does not look into them.
// Thread-safe.
class Store {
 public:
  // Rows by key.
  enum class Table { kJobs, kWorkers, kTokens };
  // A job's numbered entries.
  enum class Journal { kEvents = 0, kLogs = 1 };

  struct Row {
    std::string key;
    std::string data;
  };

  // Changes that reach the disk together or not at all.
  struct Batch {
    struct Entry {
      std::string job;
      Journal journal;
      int64_t sequence;
      std::string data;
    };
    std::vector<std::pair<Table, Row>> puts;
    std::vector<Entry> appends;
    // Applied last. A job's journals go with it.
    std::vector<std::pair<Table, std::string>> erasures;
  };

  // Creates the database or brings it up to date. Refuses one that a later version has written.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const fs::path& path);
  // Writes a consistent copy to a new file, even while a controller uses the database.
  static absl::Status Backup(const fs::path& path, const fs::path& copy);
  ~Store();

  // Returns once the changes are on disk.
  absl::Status Write(const Batch& batch);
  absl::StatusOr<std::vector<Row>> ReadAll(Table table);
  // The next few hundred entries.
  absl::StatusOr<std::vector<Row>> ReadAfter(const std::string& job, Journal journal,
                                             int64_t sequence);

 private:
  struct Blob {
    std::string_view bytes;
  };
  using Argument = std::variant<int64_t, std::string_view, Blob>;

  static absl::StatusOr<std::unique_ptr<Store>> Connect(const fs::path& path, int flags);
  Store() = default;
  absl::Status Migrate() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Apply(const Batch& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Runs one statement, and returns the first and the last column of its rows.
  absl::StatusOr<std::vector<Row>> Run(const std::string& sql,
                                       std::initializer_list<Argument> arguments = {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Error() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  sqlite3* database_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace temper

#endif  // TEMPER_SERVER_STORE_H_

#ifndef TEMPER_SERVER_DATABASE_H_
#define TEMPER_SERVER_DATABASE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/system.h"

struct sqlite3;
struct sqlite3_stmt;

namespace temper {

struct Blob {
  std::string bytes;
};

// Values reach SQL only as `arguments`. A connection keeps each `sql` prepared, so it must be one
// of a few fixed texts.
struct Statement {
  std::string sql;
  std::vector<std::variant<int64_t, double, std::string, Blob>> arguments;
};

// A row of a result, which lasts until the next.
class Row {
 public:
  explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
  int64_t Int(int column) const;
  double Real(int column) const;
  // A text or a blob.
  std::string_view Bytes(int column) const;

 private:
  sqlite3_stmt* statement_;
};

using RowReader = absl::FunctionRef<void(const Row&)>;

// One connection to SQLite. Its errors are Unavailable. Not thread-safe.
class Database {
 public:
  static absl::StatusOr<std::unique_ptr<Database>> Open(const fs::path& path, bool create);
  ~Database();

  absl::Status Run(const Statement& statement, RowReader read = [](const Row&) {});
  // Several statements, without arguments or results.
  absl::Status Script(const std::string& sql);
  // Replaces SQLite's own checkpoints with a count of the pages in the write-ahead log.
  void CountLogPages();
  int log_pages() const { return log_pages_; }

 private:
  Database() = default;
  absl::Status Error() const;

  sqlite3* database_ = nullptr;
  std::unordered_map<std::string, sqlite3_stmt*> prepared_;
  int log_pages_ = 0;
};

}  // namespace temper

#endif  // TEMPER_SERVER_DATABASE_H_

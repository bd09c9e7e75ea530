#include "server/database.h"

#include <sqlite3.h>

#include "absl/cleanup/cleanup.h"

namespace temper {

int64_t Row::Int(int column) const { return sqlite3_column_int64(statement_, column); }

double Row::Real(int column) const { return sqlite3_column_double(statement_, column); }

std::string_view Row::Bytes(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return bytes == nullptr ? "" : std::string_view(bytes, sqlite3_column_bytes(statement_, column));
}

absl::StatusOr<std::unique_ptr<Database>> Database::Open(const fs::path& path, bool create) {
  std::unique_ptr<Database> opened(new Database);
  const int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX | (create ? SQLITE_OPEN_CREATE : 0);
  if (sqlite3_open_v2(path.c_str(), &opened->database_, flags, nullptr) != SQLITE_OK) {
    return At(path.string(), opened->Error());
  }
  sqlite3_busy_timeout(opened->database_, 10'000);
  return opened;
}

Database::~Database() {
  for (const auto& [sql, statement] : prepared_) sqlite3_finalize(statement);
  sqlite3_close(database_);
}

absl::Status Database::Error() const {
  return absl::UnavailableError(
      absl::StrCat("the controller's database failed: ", sqlite3_errmsg(database_)));
}

absl::Status Database::Run(const Statement& statement, RowReader read) {
  sqlite3_stmt*& prepared = prepared_[statement.sql];
  if (prepared == nullptr &&
      sqlite3_prepare_v2(database_, statement.sql.c_str(), -1, &prepared, nullptr) != SQLITE_OK) {
    return Error();
  }
  const absl::Cleanup reset = [&] {
    sqlite3_reset(prepared);
    sqlite3_clear_bindings(prepared);
  };
  int index = 0;
  for (const auto& argument : statement.arguments) {
    ++index;
    if (const auto* number = std::get_if<int64_t>(&argument)) {
      sqlite3_bind_int64(prepared, index, *number);
    } else if (const auto* real = std::get_if<double>(&argument)) {
      sqlite3_bind_double(prepared, index, *real);
    } else if (const auto* text = std::get_if<std::string>(&argument)) {
      sqlite3_bind_text64(prepared, index, text->data(), text->size(), nullptr, SQLITE_UTF8);
    } else {
      const std::string& bytes = std::get<Blob>(argument).bytes;
      sqlite3_bind_blob64(prepared, index, bytes.data(), bytes.size(), nullptr);
    }
  }
  int result = 0;
  while ((result = sqlite3_step(prepared)) == SQLITE_ROW) read(Row(prepared));
  return result == SQLITE_DONE ? absl::OkStatus() : Error();
}

absl::Status Database::Script(const std::string& sql) {
  const int result = sqlite3_exec(database_, sql.c_str(), nullptr, nullptr, nullptr);
  return result == SQLITE_OK ? absl::OkStatus() : Error();
}

void Database::CountLogPages() {
  auto count = [](void* self, sqlite3*, const char*, int pages) {
    static_cast<Database*>(self)->log_pages_ = pages;
    return SQLITE_OK;
  };
  sqlite3_wal_hook(database_, count, this);
}

}  // namespace temper

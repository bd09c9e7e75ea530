// A backup lacks what happened after it was made, and two things of that must not happen again: a
// revoked token must not work, and an attempt's number must not be used twice.
#ifndef TEMPER_SERVER_RESTORE_H_
#define TEMPER_SERVER_RESTORE_H_

#include <string>

#include "server/store.h"

namespace temper {

// Call at each start, before anything else reads the store.
absl::Status MendIfRestored(Store& store, const fs::path& state_dir);

// Adds a token's hash to the list of revoked ones, which is kept outside the database.
absl::Status NoteRevoked(const fs::path& state_dir, const std::string& hash);

}  // namespace temper

#endif  // TEMPER_SERVER_RESTORE_H_

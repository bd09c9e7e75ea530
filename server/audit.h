#ifndef TEMPER_SERVER_AUDIT_H_
#define TEMPER_SERVER_AUDIT_H_

#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "server/store.h"
#include "temper/v1/job_service.pb.h"

namespace temper {

// Who changed or was refused what. Thread-safe.
class AuditLog {
 public:
  explicit AuditLog(Store& store) : store_(store) {}

  // Fills in the time and `outcome`. A flood of one token's refusals is counted, and not kept. An
  // entry that the store cannot take goes to the controller's log.
  void Record(v1::AuditEntry entry, const absl::Status& outcome) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<v1::ListAuditEntriesResponse> List(const v1::ListAuditEntriesRequest& request);
  // Erases some of the entries that are older.
  absl::Status Expire(absl::Time time);

 private:
  struct Refusals {
    int64_t minute = 0;
    int kept = 0;
    int64_t left_out = 0;
  };

  Store& store_;
  absl::Mutex mutex_;
  std::map<std::string, Refusals> refusals_ ABSL_GUARDED_BY(mutex_);  // by token
};

}  // namespace temper

#endif  // TEMPER_SERVER_AUDIT_H_

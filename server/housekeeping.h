#ifndef TEMPER_SERVER_HOUSEKEEPING_H_
#define TEMPER_SERVER_HOUSEKEEPING_H_

#include <map>
#include <stop_token>
#include <string>

#include "server/audit.h"
#include "server/cluster.h"

namespace temper {

// Removes what has outlived a team's keep_days. It waits for the shared file system, so it needs a
// thread of its own. Not thread-safe.
class Housekeeping {
 public:
  Housekeeping(Cluster& cluster, const Access& access, Store& store, AuditLog& audit)
      : cluster_(cluster), access_(access), store_(store), audit_(audit) {}

  // Does whatever is due.
  void Sweep(const std::stop_token& stop);

 private:
  absl::Status ExpireJobs(const std::string& team, absl::Time before, const std::stop_token& stop);
  absl::Status ExpireUploads(const Config::Team& team, absl::Time before);
  absl::Status ExpireCaches(const std::string& team, absl::Time before);
  // Removes the folder if it is older and no job names it.
  absl::Status Expire(const std::string& team, const fs::path& folder, absl::Time before);
  // Those that a DeleteJob had moved aside when the controller stopped.
  absl::Status RemoveTrashedFolders();
  void Note(const std::string& team, const char* method, const std::string& subject);

  Cluster& cluster_;
  const Access& access_;
  Store& store_;
  AuditLog& audit_;
  bool first_ = true;
  absl::Time audit_swept_;
  std::map<std::string, absl::Time> swept_;  // by team
};

}  // namespace temper

#endif  // TEMPER_SERVER_HOUSEKEEPING_H_

#ifndef TEMPER_CLIENT_CLI_UI_SITE_H_
#define TEMPER_CLIENT_CLI_UI_SITE_H_

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/ui/listing.h"
#include "client/cli/ui/run.h"

namespace temper {

// What the page asks for, without HTTP. It changes nothing. Thread-safe.
class Site {
 public:
  using Query = std::multimap<std::string, std::string>;

  // `title` names the cluster or the folders. Without a client, a run's id is its folder.
  Site(std::string title, std::optional<Client> client, Listing::Lister lister);

  // JSON. `topic` is site, jobs, fleet, run, compare or logs.
  absl::StatusOr<std::string> Answer(std::string_view topic, const Query& query);

 private:
  absl::StatusOr<std::string> Jobs(const Query& query);
  absl::StatusOr<std::string> Runs(const Query& query, bool compared);
  absl::StatusOr<std::string> Logs(const Query& query) const;
  absl::StatusOr<std::shared_ptr<Run>> Open(const std::string& id);

  const std::string title_;
  const std::optional<Client> client_;
  Listing listing_;
  absl::Mutex mutex_;
  // By id, the last used first.
  std::list<std::pair<std::string, std::shared_ptr<Run>>> runs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace temper

#endif  // TEMPER_CLIENT_CLI_UI_SITE_H_

#ifndef TEMPER_CLIENT_CLI_UI_LISTING_H_
#define TEMPER_CLIENT_CLI_UI_LISTING_H_

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cli/client.h"

namespace temper {

// All the jobs that the page can show, the newest first. A request gets the last listing at once
// and has the next one made, the more seldom the longer that takes. Thread-safe.
class Listing {
 public:
  using Jobs = std::vector<v1::Job>;
  using Lister = std::function<absl::StatusOr<Jobs>()>;

  static Lister OfCluster(const Client& client);
  // Each is an output folder, or has some within three levels.
  static Lister OfFolders(const std::vector<std::string>& roots);

  explicit Listing(Lister lister);
  absl::StatusOr<std::shared_ptr<const Jobs>> Get();

 private:
  void List();

  const Lister lister_;
  absl::Mutex mutex_;
  absl::StatusOr<std::shared_ptr<const Jobs>> jobs_ ABSL_GUARDED_BY(mutex_);
  absl::Time stale_time_ ABSL_GUARDED_BY(mutex_);
  // Last, so that it is awaited while the rest still stands.
  std::future<void> listing_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace temper

#endif  // TEMPER_CLIENT_CLI_UI_LISTING_H_

#include "client/cli/ui/listing.h"

#include <set>

#include "absl/time/clock.h"
#include "client/cli/ui/run.h"

namespace temper {
namespace {

constexpr int kPageSize = 500;
constexpr int kSearchDepth = 3;
constexpr absl::Duration kLeastRest = absl::Milliseconds(500);
// An open page keeps the controller, or the file system, busy for a tenth of the time at most.
constexpr int kRestPerWork = 9;

void FindFolders(const fs::path& dir, int depth, std::set<fs::path>& found) {
  if (IsOutputFolder(dir)) {
    found.insert(dir);
    return;
  }
  std::error_code error;
  for (fs::directory_iterator next(dir, error); depth > 0 && !error && next != fs::end(next);
       next.increment(error)) {
    if (next->path().filename().string().starts_with('.')) continue;
    if (std::error_code gone; next->is_directory(gone)) FindFolders(*next, depth - 1, found);
  }
}

}  // namespace

Listing::Lister Listing::OfCluster(const Client& client) {
  return [client]() -> absl::StatusOr<Jobs> {
    Jobs jobs;
    v1::ListJobsRequest request;
    request.set_page_size(kPageSize);
    do {
      ABSL_ASSIGN_OR_RETURN(v1::ListJobsResponse page, client.ListJobs(request));
      std::ranges::move(*page.mutable_jobs(), std::back_inserter(jobs));
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    return jobs;
  };
}

Listing::Lister Listing::OfFolders(const std::vector<std::string>& roots) {
  return [roots]() -> absl::StatusOr<Jobs> {
    std::set<fs::path> folders;
    for (const std::string& root : roots) FindFolders(root, kSearchDepth, folders);
    Jobs jobs;
    jobs.reserve(folders.size());
    for (const fs::path& folder : folders) jobs.push_back(JobInFolder(folder));
    std::ranges::stable_sort(jobs, std::greater(), [](const v1::Job& job) {
      // Otherwise those that run would change places with every step.
      return job.state() == v1::JOB_STATE_RUNNING ? INT64_MAX : job.end_time().seconds();
    });
    return jobs;
  };
}

Listing::Listing(Lister lister) : lister_(std::move(lister)) { List(); }

void Listing::List() {
  const absl::Time start = absl::Now();
  absl::StatusOr<Jobs> jobs = lister_();
  const absl::Time end = absl::Now();
  const absl::MutexLock lock(mutex_);
  stale_time_ = end + kLeastRest;
  if (!jobs.ok()) {
    jobs_ = jobs.status();
    return;
  }
  stale_time_ += kRestPerWork * (end - start);
  jobs_ = std::make_shared<const Jobs>(*std::move(jobs));
}

absl::StatusOr<std::shared_ptr<const Listing::Jobs>> Listing::Get() {
  const absl::MutexLock lock(mutex_);
  if (absl::Now() > stale_time_) {
    stale_time_ = absl::InfiniteFuture();
    listing_ = std::async(std::launch::async, &Listing::List, this);
  }
  return jobs_;
}

}  // namespace temper

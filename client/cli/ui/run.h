// One run, as a cluster or its output folder tells it.
#ifndef TEMPER_CLIENT_CLI_UI_RUN_H_
#define TEMPER_CLIENT_CLI_UI_RUN_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/cli/client.h"
#include "curves/history.h"

namespace temper {

struct RunView {
  // Its name, or else its id.
  const std::string& label() const {
    return job.spec().name().empty() ? job.id() : job.spec().name();
  }

  // A folder's id is its path, and it has a spec only if its report holds one.
  v1::Job job;
  // A folder's, from temper.json.
  std::map<std::string, std::string> identity;
  History history;
};

struct StepRange {
  int64_t first = 0;
  int64_t last = 0;
};

// Keeps the steps that it has read. Thread-safe.
class Run {
 public:
  static std::unique_ptr<Run> InFolder(const fs::path& dir);
  static std::unique_ptr<Run> OnCluster(const Client& client, const std::string& id);
  virtual ~Run() = default;

  // Reads what is new. With a range, the history has only those steps, in more detail.
  absl::StatusOr<RunView> View(std::optional<StepRange> range = std::nullopt);

 protected:
  // Fills in all but the history, and calls Add for each new step.
  virtual absl::Status Refresh(RunView& view) = 0;
  // A step that was made again replaces the first, and all after it.
  void Add(Step step);
  void Forget();

 private:
  absl::Mutex mutex_;
  std::vector<Step> steps_;
  // Covers the first `folded_` steps.
  History history_;
  size_t folded_ = 0;
};

// Reads them all at once.
absl::StatusOr<std::vector<RunView>> ViewAll(const std::vector<std::shared_ptr<Run>>& runs,
                                             std::optional<StepRange> range = std::nullopt);

bool IsOutputFolder(const fs::path& dir);
// What a folder tells of its job, without reading all its steps.
v1::Job JobInFolder(const fs::path& dir);

}  // namespace temper

#endif  // TEMPER_CLIENT_CLI_UI_RUN_H_

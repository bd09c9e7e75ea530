// Runs the prepare stage, and the tasks that need only one rank.
#ifndef TEMPER_COMMON_STAGES_H_
#define TEMPER_COMMON_STAGES_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/child.h"
#include "temper/v1/task.pb.h"

namespace temper {

struct StageOptions {
  // Empty: temper-python beside this program, else python3 or python from PATH.
  std::string python;
  std::string rank_program = SiblingProgram("temper-rank");
  fs::path cache_dir = UserCacheDir() / "data";
  // Empty: any path may be read.
  std::vector<std::string> allowed_roots;
  Environment prepare_environment;
  Environment rank_environment;
};

// All are called on the thread that runs the stage.
struct StageListener {
  std::function<bool()> cancelled = [] { return false; };
  std::function<void(const std::string&)> log = [](const auto&) {};
  std::function<void(const v1::PrepareProgress&)> progress = [](const auto&) {};
  std::function<void(const v1::PreviewExample&)> example = [](const auto&) {};
  std::function<void(const std::string&)> warning = [](const auto&) {};
};

// Each blocks until its processes have gone. An error follows ToFailure's convention.

// Prepares the data and stops there. With `preview`, examples go to the listener instead.
absl::StatusOr<v1::PreparedJob> Prepare(const v1::JobSpec& spec,
                                        const v1::PrepareRequest::Preview* preview,
                                        const StageOptions& options, const StageListener& listener);

// Finds or downloads the model, and reads no data.
absl::StatusOr<v1::PreparedJob> PrepareModel(const v1::JobSpec& spec, const StageOptions& options,
                                             const StageListener& listener);

// `spec.resources.device` must be resolved.
absl::StatusOr<v1::PreparedJob> PrepareAndPlan(const v1::JobSpec& spec,
                                               const v1::RankTask::Planning& planning,
                                               const StageOptions& options,
                                               const StageListener& listener);

// Returns the event that answers the task: `planned`, `rehearsal` or `finished`.
absl::StatusOr<v1::RankEvent> RunRank(const v1::RankTask& task, const StageOptions& options,
                                      const StageListener& listener);

// Starts a rank and sends it its task.
absl::StatusOr<std::unique_ptr<Child>> StartRank(const v1::RankTask& task,
                                                 const StageOptions& options);

// Starts `python -m MODULE` with the request as JSON on its stdin.
absl::StatusOr<std::unique_ptr<Child>> StartPython(const std::string& module,
                                                   const google::protobuf::Message& request,
                                                   const StageOptions& options);

// Passes the child's log on and calls `read` after each poll, until that returns true.
absl::Status Follow(std::string_view who, Child& child, const StageListener& listener,
                    const std::function<absl::StatusOr<bool>()>& read);

// Why a process that reported nothing has gone, with the last line of its log.
absl::Status UnexplainedEnd(std::string_view who, const Child& child, std::string_view last_line);

}  // namespace temper

#endif  // TEMPER_COMMON_STAGES_H_

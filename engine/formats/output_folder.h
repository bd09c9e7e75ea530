// A job's output folder:
//   temper.json        which job the folder belongs to
//   metrics.jsonl, model/, adapter/, checkpoints/step-N/, profiles/
//   .attempts/NAME/    the only place where a running attempt writes
// An attempt publishes by renaming out of its folder, and never creates that folder twice. Its
// successor renames the folder away, so an attempt that wakes too late can change nothing.
#ifndef TEMPER_ENGINE_FORMATS_OUTPUT_FOLDER_H_
#define TEMPER_ENGINE_FORMATS_OUTPUT_FOLDER_H_

#include <optional>
#include <string>
#include <vector>

#include "engine/core/file.h"
#include "engine/formats/manifest.h"

namespace temper::engine {

struct JobRecord {
  std::string job_id;
  int attempt = 0;
  JobIdentity identity;
};

// Throws a JobError that names the first field in which the job differs from what `place` holds.
void RequireSameJob(const JobIdentity& job, const JobIdentity& stored, const fs::path& place);

// Reads the folder, which need not exist.
class OutputFolder {
 public:
  explicit OutputFolder(const fs::path& dir);

  const fs::path& dir() const { return dir_; }
  fs::path ModelDir() const { return dir_ / "model"; }
  fs::path AdapterDir() const { return dir_ / "adapter"; }
  fs::path CheckpointDir(int step) const;
  fs::path AttemptDir(const JobRecord& record) const;

  // Newest first.
  std::vector<int> CheckpointSteps() const;
  std::optional<JobRecord> Record() const;
  // Counts what earlier attempts left behind, which the next one removes.
  int64_t FreeBytes() const;
  // Whether there is anything that another job would destroy.
  bool HoldsResults() const;
  // Throws a JobError if the folder holds files that are not Temper's, or another job's results.
  void RequireUsableBy(const JobIdentity& identity) const;

 private:
  fs::path dir_;
};

// Rank 0's hold on the folder. The const methods are thread-safe.
class Attempt {
 public:
  // Fences every earlier attempt off. Throws if the folder is not usable by this job, if another
  // live job has it, or if a later attempt has begun.
  Attempt(OutputFolder folder, const JobRecord& record);

  const fs::path& dir() const { return dir_; }

  // Drops the lines of metrics.jsonl after `step`, or all for step 0, which this attempt will write
  // again.
  void StartMetricsAfter(int step);
  void AppendMetrics(const std::string& line);
  void SyncMetrics() const { metrics_->Sync(); }

  // `staged` is inside dir(). Afterwards deletes all checkpoints but the newest `keep` and that of
  // step `spared`.
  void PublishCheckpoint(const fs::path& staged, int step, int keep, int spared) const;
  // Renames a damaged checkpoint so that nothing reads or deletes it. Returns the new path.
  fs::path SetAside(int step) const;
  // Moves `name` from dir() to the output folder, or to a folder in that. Returns the new path.
  fs::path PublishResult(const fs::path& name, const fs::path& folder = "") const;

  // Removes the attempt's folder, with whatever was not published.
  void Release() const;

 private:
  void FenceOthers(const JobRecord& record) const;
  // Moves a path of the output folder into dir(), which fails once the attempt is fenced off.
  fs::path Withdraw(const fs::path& path) const;

  const OutputFolder folder_;
  const fs::path dir_;
  std::optional<File> lock_;
  std::optional<File> metrics_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FORMATS_OUTPUT_FOLDER_H_

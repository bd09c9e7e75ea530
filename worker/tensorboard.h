#ifndef TEMPER_WORKER_TENSORBOARD_H_
#define TEMPER_WORKER_TENSORBOARD_H_

#include <optional>

#include "common/system.h"
#include "curves/steps.h"

namespace temper {

// Keeps an output folder's tensorboard/ equal to its metrics.jsonl. The first Update replaces the
// event files of earlier attempts with one that has every step, so no reader meets a step twice.
class EventFile {
 public:
  explicit EventFile(const fs::path& dir) : dir_(dir) {}

  // After an error, the next call starts a new file.
  absl::Status Update();

 private:
  absl::Status Append();
  absl::Status Rewrite();

  const fs::path dir_;
  // Present while `file_` has all that it has read.
  std::optional<MetricsFile> metrics_;
  Fd file_;
};

}  // namespace temper

#endif  // TEMPER_WORKER_TENSORBOARD_H_

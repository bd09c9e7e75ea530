#ifndef TEMPER_WORKER_HEALTH_H_
#define TEMPER_WORKER_HEALTH_H_

#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "worker/checks.h"

namespace temper {

// What the newest checks of this host have found, and so what the worker may offer. Thread-safe.
class Health {
 public:
  struct Options {
    StageOptions stages;
    // A local folder.
    fs::path scratch;
    // Where ranks listen.
    std::string address;
  };

  // The checks to make.
  struct Plan {
    bool shared_folder = false;
    bool prepare_stage = false;
    bool rank_program = false;
    std::vector<Gpu> gpus;
  };

  Health(Options options, int gpus);

  // Makes the checks side by side, and waits for them. One that fails gives a failure of the host.
  absl::Status Test(const Plan& plan, const Cancelled& cancelled);
  // Those of `possible` that were never made, or that failed long enough ago to be made again.
  Plan Due(Plan possible) const;

  // Withdraws what has failed, and GPUs that were never checked, and says why.
  void Amend(v1::WorkerReport& report) const;
  v1::HostChecks checks() const;

 private:
  struct Finding {
    v1::HostCheck check;
    absl::Time time;
    // How long after `time` it is made again. It doubles while the check keeps failing.
    absl::Duration patience = absl::InfiniteDuration();
  };

  void Note(const v1::HostCheck& check);
  const Finding* Find(std::string_view name) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const Options options_;
  mutable absl::Mutex mutex_;
  std::vector<Finding> findings_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace temper

#endif  // TEMPER_WORKER_HEALTH_H_

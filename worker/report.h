// report.html: one page about a job, which rank 0's worker writes as each attempt begins and ends.
#ifndef TEMPER_WORKER_REPORT_H_
#define TEMPER_WORKER_REPORT_H_

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "common/status.h"
#include "curves/curve.h"
#include "temper/v1/task.pb.h"
#include "worker/gpus.h"

namespace temper {

// The mean of some GPUs' activity, in percent, by seconds since the first sample.
struct GpuHistory {
  // Takes the GPUs among `gpus` that `devices` names.
  void Add(const std::vector<std::string>& devices, const std::vector<Gpu>& gpus);

  Curve busy;
  Curve sm_active;
  Curve tensor_active;
  std::optional<std::chrono::steady_clock::time_point> start;
};

// Whether this host has rank 0 of the task, and output.dir belongs to its attempt: not before the
// attempt has taken the folder, nor once another has.
bool HoldsOutput(const v1::Task& task);

// Covers the steps of all attempts, from metrics.jsonl. Does nothing unless HoldsOutput.
absl::Status WriteReport(const v1::Task& task, const v1::TaskReport& outcome,
                         const GpuHistory& gpus);

}  // namespace temper

#endif  // TEMPER_WORKER_REPORT_H_

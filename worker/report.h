// report.html: one page about a job, which rank 0's worker writes at the end of each attempt.
#ifndef TEMPER_WORKER_REPORT_H_
#define TEMPER_WORKER_REPORT_H_

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "common/status.h"
#include "temper/v1/task.pb.h"
#include "worker/gpus.h"
#include "worker/report_chart.h"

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

// Covers the steps of all attempts, from metrics.jsonl. Does nothing unless this host has rank 0
// and output.dir still belongs to this attempt.
absl::Status WriteReport(const v1::Task& task, const v1::TaskReport& outcome,
                         const GpuHistory& gpus);

}  // namespace temper

#endif  // TEMPER_WORKER_REPORT_H_

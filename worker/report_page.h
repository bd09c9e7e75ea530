// The HTML of report.html.
#ifndef TEMPER_WORKER_REPORT_PAGE_H_
#define TEMPER_WORKER_REPORT_PAGE_H_

#include <string>

#include "worker/report.h"

namespace temper {

// A job's steps, in bounded memory.
struct StepHistory {
  void Add(const v1::StepMetrics& step);

  Curve loss;
  Curve eval_loss;
  Curve tokens_per_second;
  Curve grad_norm;
  Curve learning_rate;
  Curve fill;
  v1::StepMetrics last;
  std::optional<double> last_eval_loss;
  int64_t tokens = 0;
  double seconds = 0;
  // The steps' seconds, each times its MFU.
  double seconds_at_peak = 0;
};

// A page that loads nothing and runs nothing.
std::string RenderReport(const v1::Task& task, const v1::TaskReport& outcome,
                         const StepHistory& steps, const GpuHistory& gpus);

}  // namespace temper

#endif  // TEMPER_WORKER_REPORT_PAGE_H_

// The HTML of report.html.
#ifndef TEMPER_WORKER_REPORT_PAGE_H_
#define TEMPER_WORKER_REPORT_PAGE_H_

#include <string>

#include "curves/history.h"
#include "worker/report.h"

namespace temper {

// A page that loads nothing.
std::string RenderReport(const v1::Task& task, const v1::TaskReport& outcome, const History& steps,
                         const GpuHistory& gpus);

}  // namespace temper

#endif  // TEMPER_WORKER_REPORT_PAGE_H_

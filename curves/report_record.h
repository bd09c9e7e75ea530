// The job as report.html holds it for programs, so that a folder can be shown without its cluster.
#ifndef TEMPER_CURVES_REPORT_RECORD_H_
#define TEMPER_CURVES_REPORT_RECORD_H_

#include <optional>
#include <string>
#include <string_view>

#include "common/system.h"
#include "temper/v1/job.pb.h"

namespace temper {

// The same JSON, spelled so that no text in it can end a <script> element.
std::string ForScript(std::string_view json);

// An element of one line, for the start of the page.
std::string RecordElement(const v1::Job& job);

// Absent if the folder has no report, or one without a record of this version.
std::optional<v1::Job> ReadRecord(const fs::path& dir);

}  // namespace temper

#endif  // TEMPER_CURVES_REPORT_RECORD_H_

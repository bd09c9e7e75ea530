#include "curves/report_record.h"

#include "absl/strings/str_replace.h"
#include "common/job.h"
#include "curves/steps.h"
#include "google/protobuf/json/json.h"

namespace temper {
namespace {

constexpr std::string_view kOpening =
    R"(<script type="application/json" id="temper-job" data-version="1">)";
constexpr std::string_view kClosing = "</script>\n";

}  // namespace

std::string ForScript(std::string_view json) {
  return absl::StrReplaceAll(json, {{"<", "\\u003c"}});
}

std::string RecordElement(const v1::Job& job) {
  return absl::StrCat(kOpening, ForScript(ToJson(job)), kClosing);
}

std::optional<v1::Job> ReadRecord(const fs::path& dir) {
  const Fd file = OpenPlainFile(dir / "report.html");
  // Nearly every record is short, and a listing reads thousands.
  for (const size_t bytes : {8 << 10, 2 << 20}) {
    const std::string page = ReadAt(file, 0, bytes);
    const size_t opening = page.find(kOpening);
    if (opening == std::string::npos) break;
    const size_t start = opening + kOpening.size();
    const size_t end = page.find(kClosing, start);
    if (end == std::string::npos) continue;
    v1::Job job;
    const absl::Status parsed = google::protobuf::json::JsonStringToMessage(
        page.substr(start, end - start), &job, {.ignore_unknown_fields = true});
    if (parsed.ok()) return job;
  }
  return std::nullopt;
}

}  // namespace temper

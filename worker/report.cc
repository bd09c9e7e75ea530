#include "worker/report.h"

#include <fcntl.h>

#include <fstream>

#include "common/system.h"
#include "common/text.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/struct.pb.h"
#include "worker/report_page.h"

namespace temper {
namespace {

constexpr std::streamsize kLongestMetricsLine = 4096;

bool Parse(std::string_view json, google::protobuf::Message& message) {
  return google::protobuf::json::JsonStringToMessage(json, &message,
                                                     {.ignore_unknown_fields = true})
      .ok();
}

// The job's team can write in output.dir, and could have put a link or a pipe there.
bool IsPlainFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(fs::symlink_status(path, ignored));
}

// False if the attempt failed before it took the folder, or another has taken it since.
bool Owns(const v1::Task& task, const fs::path& dir) {
  const fs::path path = dir / "temper.json";
  google::protobuf::Struct record;
  if (!IsPlainFile(path) || !Parse(ReadFile(path).value_or(""), record)) return false;
  auto& fields = *record.mutable_fields();
  return fields["job_id"].string_value() == task.job_id() &&
         fields["attempt"].number_value() == task.train().attempt();
}

// A rank that was killed may have left half a line.
StepHistory ReadSteps(const fs::path& path) {
  StepHistory steps;
  if (!IsPlainFile(path)) return steps;
  std::ifstream file(path);
  for (std::string line(kLongestMetricsLine, '\0'); file.getline(line.data(), std::ssize(line));) {
    if (v1::StepMetrics step; Parse(line.c_str(), step)) steps.Add(step);
  }
  return steps;
}

// Unlike WriteFile, leaves the mode to the umask, as for the job's other results.
absl::Status Publish(const fs::path& path, std::string_view content) {
  const fs::path draft = path.parent_path() / absl::StrCat(".report-", RandomHex(8));
  const Fd fd(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd.valid()) return absl::ErrnoToStatus(errno, draft.string());
  absl::Status status = WriteAll(fd, content);
  if (status.ok() && (fsync(fd.get()) != 0 || rename(draft.c_str(), path.c_str()) != 0)) {
    status = absl::ErrnoToStatus(errno, draft.string());
  }
  if (!status.ok()) unlink(draft.c_str());
  return At("cannot write " + path.string(), status);
}

}  // namespace

void GpuHistory::Add(const std::vector<std::string>& devices, const std::vector<Gpu>& gpus) {
  const auto now = std::chrono::steady_clock::now();
  start = start.value_or(now);
  for (const auto& [curve, figure] :
       {std::pair(&busy, &Gpu::busy), std::pair(&sm_active, &Gpu::sm_active),
        std::pair(&tensor_active, &Gpu::tensor_active)}) {
    double sum = 0;
    int count = 0;
    for (const Gpu& gpu : gpus) {
      if (!(gpu.*figure) || std::ranges::count(devices, gpu.id()) == 0) continue;
      sum += *(gpu.*figure);
      ++count;
    }
    if (count > 0)
      curve->Add(std::chrono::duration<double>(now - *start).count(), 100 * sum / count);
  }
}

absl::Status WriteReport(const v1::Task& task, const v1::TaskReport& outcome,
                         const GpuHistory& gpus) {
  const fs::path dir = task.spec().output().dir();
  if (!task.has_train() || task.train().hosts(task.train().host()).first_rank() != 0 ||
      !Owns(task, dir)) {
    return absl::OkStatus();
  }
  return Publish(dir / "report.html",
                 RenderReport(task, outcome, ReadSteps(dir / "metrics.jsonl"), gpus));
}

}  // namespace temper

#include "engine/formats/output_folder.h"

#include <algorithm>
#include <charconv>
#include <format>
#include <functional>
#include <nlohmann/json.hpp>
#include <ranges>
#include <sstream>
#include <utility>

#include "engine/core/error.h"
#include "engine/formats/adapter.h"
#include "engine/formats/manifest.h"
#include "engine/formats/model_folder.h"

namespace temper::engine {
namespace {

// Whether the weights of a model or an adapter are all there.
bool HoldsWholeWeights(const fs::path& dir) {
  try {
    if (dir.filename() == kAdapterName) {
      return !ReadSafetensorsHeader(dir / kAdapterWeightsName).empty();
    }
    return !ReadWeightFiles(dir).empty();
  } catch (const std::runtime_error& error) {
    if (OwnerOf(error) == Owner::kPassing) throw;
    return false;
  }
}

}  // namespace

std::vector<std::string> ListNames(const fs::path& dir) {
  std::vector<std::string> names;
  if (!Exists(dir)) return names;
  for (const auto& entry : fs::directory_iterator(dir)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

std::optional<int> NumberAfter(const std::string& prefix, const std::string& name) {
  if (!name.starts_with(prefix)) return std::nullopt;
  int number = 0;
  const char* end = name.data() + name.size();
  const auto parsed = std::from_chars(name.data() + prefix.size(), end, number);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

OutputFolder::OutputFolder(const fs::path& dir) : dir_(fs::absolute(dir).lexically_normal()) {
  if (!dir_.has_filename()) dir_ = dir_.parent_path();
}

fs::path OutputFolder::CheckpointDir(int step) const {
  return dir_ / "checkpoints" / std::format("step-{:06}", step);
}

fs::path OutputFolder::AttemptDir(const JobRecord& record) const {
  return dir_ / kAttemptsName / std::format("{}.{}", record.job_id, record.attempt);
}

std::vector<int> OutputFolder::CheckpointSteps() const {
  std::vector<int> steps;
  for (const std::string& name : ListNames(dir_ / "checkpoints")) {
    if (const auto step = NumberAfter("step-", name)) steps.push_back(*step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

std::vector<CheckpointInfo> OutputFolder::Checkpoints() const {
  std::vector<CheckpointInfo> checkpoints;
  for (const std::vector<int> steps = CheckpointSteps();
       const int step : std::views::reverse(steps)) {
    CheckpointInfo& info = checkpoints.emplace_back(step, CheckpointDir(step));
    if (!fs::is_directory(info.dir)) continue;
    for (const auto& [name, bytes] : ListSizes(info.dir)) {
      if (name.ends_with(".safetensors")) info.bytes += bytes;
    }
  }
  return checkpoints;
}

std::optional<JobRecord> OutputFolder::Record() const {
  if (!Exists(dir_ / kRecordName)) return std::nullopt;
  JobRecord record = ReadJobRecord(dir_ / kRecordName);
  if (record.knows_exports) return record;
  for (const std::string name : {kModelName, kAdapterName}) {
    if (fs::exists(dir_ / name / "README.md") && HoldsWholeWeights(dir_ / name)) {
      record.exports[name] = ExportOfVersion1(record, dir_ / name);
    }
  }
  return record;
}

// The metrics show where the run ended, and which step it will have exported.
ExportRecord OutputFolder::ExportOfVersion1(const JobRecord& record, const fs::path& dir) const {
  ExportRecord found{.files = ListSizes(dir)};
  EvalHistory evals;
  for (const MetricsLine& line : Metrics()) {
    found.last_step = line.step;
    if (line.step > 0 && line.eval_loss) evals.Add(line.step, *line.eval_loss);
  }
  if (const std::vector<int> steps = CheckpointSteps(); !steps.empty()) {
    found.last_step = std::max(found.last_step, steps.front());
  }
  found.step = record.identity.Get("output.keep_best").empty() ? found.last_step : evals.best_step;
  found.stopped_early = evals.since_best > 0;
  return found;
}

std::optional<ExportRecord> OutputFolder::Export(const std::string& name) const {
  const std::optional<JobRecord> record = Record();
  if (!record || !record->exports.contains(name) || !fs::is_directory(dir_ / name)) {
    return std::nullopt;
  }
  // Users may add files, and edit the small ones.
  const ExportRecord& recorded = record->exports.at(name);
  const std::map<std::string, int64_t> sizes = ListSizes(dir_ / name);
  const bool whole = std::ranges::all_of(recorded.files, [&](const auto& file) {
    const auto found = sizes.find(file.first);
    return found != sizes.end() &&
           (found->second == file.second || !file.first.ends_with(".safetensors"));
  });
  return whole ? std::optional(recorded) : std::nullopt;
}

std::vector<OutputFolder::MetricsLine> OutputFolder::Metrics() const {
  std::vector<MetricsLine> metrics;
  std::istringstream lines(Exists(dir_ / kMetricsName) ? ReadFile(dir_ / kMetricsName) : "");
  for (std::string line; std::getline(lines, line);) {
    auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!json.is_object() || !json["step"].is_number()) continue;
    metrics.push_back({line, json["step"]});
    if (json["eval_loss"].is_number()) metrics.back().eval_loss = json["eval_loss"].get<double>();
  }
  return metrics;
}

int64_t OutputFolder::FreeBytes() const {
  fs::path existing = dir_;
  while (!fs::exists(existing)) existing = existing.parent_path();
  auto bytes = static_cast<int64_t>(fs::space(existing).available);
  // A running attempt may remove files meanwhile.
  std::error_code error;
  for (fs::recursive_directory_iterator entry(dir_ / kAttemptsName, error), end;
       !error && entry != end; entry.increment(error)) {
    const auto size = entry->file_size(error);
    if (!std::exchange(error, {})) bytes += static_cast<int64_t>(size);
  }
  return bytes;
}

bool OutputFolder::HoldsResults() const {
  return !CheckpointSteps().empty() || fs::exists(dir_ / kModelName) ||
         fs::exists(dir_ / kAdapterName);
}

void OutputFolder::RequireUsableBy(const JobRecord& job) const {
  if (fs::exists(dir_) && !fs::is_directory(dir_)) {
    throw JobError("output.dir", dir_.string() + " is a file, not a folder");
  }
  if (const auto record = Record()) {
    if (HoldsResults()) return RequireSameJob(job.identity, record->identity, dir_);
    // Even before its first checkpoint, a job's attempts train one model.
    const JobIdentity now = job.identity.Part({"model.source", "model.adapter"});
    const JobIdentity before = record->identity.Part({"model.source", "model.adapter"});
    const std::string field = FirstDifference(now, before);
    if (record->job_id != job.job_id || field.empty()) return;
    throw JobError(field, std::format("the files of {0} have changed since this job's last attempt "
                                      "({1}); put them back, or submit a new job",
                                      field, DescribeChange(now, before, field)));
  }
  for (const std::string& name : ListNames(dir_)) {
    if (name == kAttemptsName || name == kLockName || name == "lost+found") continue;
    throw JobError("output.dir", std::format("{} already holds {}, which no Temper job wrote; "
                                             "choose an empty or new output.dir",
                                             dir_.string(), name));
  }
}

}  // namespace temper::engine

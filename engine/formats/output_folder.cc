#include "engine/formats/output_folder.h"

#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <format>
#include <functional>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "engine/core/error.h"

namespace temper::engine {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(JobRecord, job_id, attempt, identity)

namespace {

constexpr int kRecordVersion = 1;
constexpr char kRecordName[] = "temper.json";
constexpr char kMetricsName[] = "metrics.jsonl";
constexpr char kAttemptsName[] = ".attempts";
constexpr char kLockName[] = ".lock";

std::vector<std::string> List(const fs::path& dir) {
  std::vector<std::string> names;
  if (!fs::exists(dir)) return names;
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

// `stem` with the first number from 1 that makes it new, and `extension`.
fs::path FreeName(const fs::path& stem, const std::string& extension) {
  for (int n = 1;; ++n) {
    fs::path path = std::format("{}-{}{}", stem.string(), n, extension);
    if (!fs::exists(path)) return path;
  }
}

}  // namespace

void RequireSameJob(const JobIdentity& job, const JobIdentity& stored, const fs::path& place) {
  for (const auto& [field, value] : stored) {
    const auto found = job.find(field);
    if (found != job.end() && found->second == value) continue;
    throw JobError(field, std::format("{} holds another job's results: {} was {} and is now {}; "
                                      "change it back to resume, or choose another output.dir",
                                      place.string(), field, value,
                                      found == job.end() ? "not set" : found->second));
  }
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
  for (const std::string& name : List(dir_ / "checkpoints")) {
    if (const auto step = NumberAfter("step-", name)) steps.push_back(*step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

std::optional<JobRecord> OutputFolder::Record() const {
  const fs::path path = dir_ / kRecordName;
  if (!fs::exists(path)) return std::nullopt;
  try {
    const auto json = nlohmann::json::parse(ReadFile(path));
    if (json.at("version") == kRecordVersion) return json.get<JobRecord>();
    throw JobError(
        "output.dir",
        std::format("{} has format version {}, and this Temper reads version {}; upgrade",
                    path.string(), json["version"].dump(), kRecordVersion));
  } catch (const nlohmann::json::exception& error) {
    throw JobError("output.dir", std::format("{} is damaged: {}", path.string(), error.what()));
  }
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
  return !CheckpointSteps().empty() || fs::exists(ModelDir()) || fs::exists(AdapterDir());
}

void OutputFolder::RequireUsableBy(const JobIdentity& identity) const {
  if (fs::exists(dir_) && !fs::is_directory(dir_)) {
    throw JobError("output.dir", dir_.string() + " is a file, not a folder");
  }
  if (const auto record = Record()) {
    if (HoldsResults()) RequireSameJob(identity, record->identity, dir_);
    return;
  }
  for (const std::string& name : List(dir_)) {
    if (name == kAttemptsName || name == kLockName || name == "lost+found") continue;
    throw JobError("output.dir", std::format("{} already holds {}, which no Temper job wrote; "
                                             "choose an empty or new output.dir",
                                             dir_.string(), name));
  }
}

Attempt::Attempt(OutputFolder folder, const JobRecord& record)
    : folder_(std::move(folder)), dir_(folder_.AttemptDir(record)) {
  const fs::path& root = folder_.dir();
  folder_.RequireUsableBy(record.identity);
  fs::create_directories(dir_.parent_path());

  // Attempts of one job share the lock, since an earlier one may be frozen while it holds it.
  lock_ = File::Keep(root / kLockName);
  const auto lock = [&](int mode) {
    if (flock(lock_->descriptor(), mode | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw JobError("output.dir", root.string() + " is in use by another running job");
    }
  };
  const std::optional<JobRecord> before = folder_.Record();
  lock(before && before->job_id == record.job_id ? LOCK_SH : LOCK_EX);
  if (!fs::create_directory(dir_)) throw PeerError(dir_.string() + " has been used before");
  FenceOthers(record);
  folder_.RequireUsableBy(record.identity);

  if (before && before->identity != record.identity && fs::exists(root / kMetricsName)) {
    fs::rename(Withdraw(root / kMetricsName), FreeName(root / "metrics-earlier", ".jsonl"));
  }
  nlohmann::json json = record;
  json["version"] = kRecordVersion;
  WriteFile(dir_ / kRecordName, json.dump(2) + "\n");
  Publish(dir_ / kRecordName, root / kRecordName);
  lock(LOCK_SH);
  fs::create_directory(root / "checkpoints");
}

void Attempt::FenceOthers(const JobRecord& record) const {
  // A later attempt shows by its folder while it runs, and by the record afterwards.
  const std::vector<std::string> names = List(dir_.parent_path());
  const std::optional<JobRecord> latest = folder_.Record();
  if ((latest && latest->job_id == record.job_id && latest->attempt > record.attempt) ||
      std::ranges::any_of(names, [&](const std::string& name) {
        return NumberAfter(record.job_id + ".", name) > record.attempt;
      })) {
    Release();
    throw PeerError(std::format("a later attempt has taken {} over", folder_.dir().string()));
  }
  for (const std::string& name : names) {
    if (name == dir_.filename()) continue;
    // On NFS, files that a frozen rank holds open cannot be removed yet.
    std::error_code ignored;
    fs::remove_all(Withdraw(dir_.parent_path() / name), ignored);
  }
}

fs::path Attempt::Withdraw(const fs::path& path) const {
  fs::path inside = dir_ / ("withdrawn-" + path.filename().string());
  fs::rename(path, inside);
  return inside;
}

void Attempt::StartMetricsAfter(int step) {
  const fs::path path = folder_.dir() / kMetricsName;
  std::istringstream lines(fs::exists(path) ? ReadFile(path) : "");
  // A new file, so that an earlier attempt's writes go nowhere.
  metrics_ = File::Create(dir_ / kMetricsName);
  for (std::string line; std::getline(lines, line);) {
    const auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (step > 0 && json.contains("step") && json["step"] <= step) AppendMetrics(line);
  }
  metrics_->Sync();
  Publish(dir_ / kMetricsName, path);
}

void Attempt::AppendMetrics(const std::string& line) { metrics_->Append(line + "\n"); }

void Attempt::PublishCheckpoint(const fs::path& staged, int step, int keep, int spared) const {
  Publish(staged, folder_.CheckpointDir(step));
  const std::vector<int> steps = folder_.CheckpointSteps();
  for (size_t i = std::max(keep, 1); i < steps.size(); ++i) {
    if (steps[i] != spared) fs::remove_all(Withdraw(folder_.CheckpointDir(steps[i])));
  }
}

fs::path Attempt::SetAside(int step) const {
  const fs::path path = folder_.CheckpointDir(step);
  fs::path aside = FreeName(path.string() + ".damaged", "");
  fs::rename(Withdraw(path), aside);
  return aside;
}

fs::path Attempt::PublishResult(const fs::path& name, const fs::path& folder) const {
  fs::create_directory(folder_.dir() / folder);
  fs::path path = folder_.dir() / folder / name;
  Publish(dir_ / name, path);
  return path;
}

void Attempt::Release() const {
  std::error_code ignored;
  fs::remove_all(dir_, ignored);
}

}  // namespace temper::engine

#include "worker/health.h"

#include <future>

#include "absl/log/absl_log.h"
#include "absl/time/clock.h"
#include "common/failure.h"
#include "common/text.h"

namespace temper {
namespace {

constexpr absl::Duration kFirstPatience = absl::Seconds(5);
constexpr absl::Duration kLongestPatience = absl::Minutes(5);

std::string Describe(const v1::HostCheck& check) {
  return absl::StrCat(check.name(), ": ", check.detail());
}

}  // namespace

Health::Health(Options options, int gpus) : options_(std::move(options)) {
  for (const v1::HostCheck& check : CheckSettings(options_.address, gpus)) Note(check);
}

const Health::Finding* Health::Find(std::string_view name) const {
  const auto found = std::ranges::find(
      findings_, name, [](const Finding& one) -> std::string_view { return one.check.name(); });
  return found == findings_.end() ? nullptr : &*found;
}

void Health::Note(const v1::HostCheck& check) {
  const absl::MutexLock lock(mutex_);
  const Finding* before = Find(check.name());
  Finding& finding = before ? findings_[before - findings_.data()] : findings_.emplace_back();
  const bool passed = check.result() == v1::CHECK_RESULT_PASSED;
  const bool changed = check.result() != finding.check.result();
  if (changed && !passed) ABSL_LOG(WARNING) << Printable(Describe(check));
  if (changed && passed && before) ABSL_LOG(INFO) << check.name() << " is well again";
  finding.patience = passed    ? absl::InfiniteDuration()
                     : changed ? kFirstPatience
                               : std::min(2 * finding.patience, kLongestPatience);
  finding.check = check;
  finding.time = absl::Now();
}

absl::Status Health::Test(const Plan& plan, const Cancelled& cancelled) {
  std::vector<std::future<v1::HostCheck>> running;
  const auto start = [&](auto check, const auto&... arguments) {
    running.push_back(std::async(std::launch::async, check, arguments..., cancelled));
  };
  const StageOptions& stages = options_.stages;
  if (plan.shared_folder) {
    start(CheckSharedFolder, stages.cache_dir, !IsLocalAddress(options_.address + ":0"));
  }
  if (plan.prepare_stage) start(CheckPrepareStage, stages, options_.scratch);
  if (plan.rank_program) start(CheckRankProgram, stages);
  const size_t first_gpu = running.size();
  for (const Gpu& gpu : plan.gpus) start(CheckGpu, stages, gpu);

  absl::Status status;
  for (size_t i = 0; i < running.size(); ++i) {
    const v1::HostCheck check = running[i].get();
    if (cancelled()) return absl::OkStatus();
    Note(check);
    if (!Failed(check)) continue;
    status.Update(Blame(absl::InternalError(Describe(check)), v1::FAILURE_KIND_HOST,
                        i < first_gpu ? v1::FAILURE_CAUSE_UNSPECIFIED : v1::FAILURE_CAUSE_DEVICE));
  }
  return status;
}

Health::Plan Health::Due(Plan possible) const {
  const absl::MutexLock lock(mutex_);
  const auto is_due = [this](std::string_view name) {
    mutex_.AssertHeld();
    const Finding* finding = Find(name);
    return finding == nullptr || absl::Now() > finding->time + finding->patience;
  };
  possible.shared_folder &= is_due(kSharedFolderCheck);
  possible.prepare_stage &= is_due(kPrepareCheck);
  possible.rank_program &= is_due(kRankCheck);
  std::erase_if(possible.gpus, [&](const Gpu& gpu) { return !is_due(gpu.id()); });
  return possible;
}

void Health::Amend(v1::WorkerReport& report) const {
  const absl::MutexLock lock(mutex_);
  for (const Finding& finding : findings_) {
    if (finding.check.result() != v1::CHECK_RESULT_WARNING) continue;
    report.add_warnings(Describe(finding.check));
  }
  // Preparing needs all three, since a rank plans the job. Training needs no prepare stage.
  std::string of_all_devices;
  for (const std::string_view name : {kPrepareCheck, kRankCheck, kSharedFolderCheck}) {
    const Finding* finding = Find(name);
    if (finding == nullptr || !Failed(finding->check)) continue;
    report.set_prepare_slots(0);
    report.set_problem(Describe(finding->check));
    if (name != kPrepareCheck) of_all_devices = absl::StrCat("the ", name, " fails its check");
  }
  for (v1::WorkerDevice& device : *report.mutable_devices()) {
    if (!device.problem().empty() && !device.held()) continue;
    const Finding* finding = Find(device.id());
    std::string problem = of_all_devices;
    if (problem.empty() && finding != nullptr && Failed(finding->check)) {
      problem = "it fails its check: " + finding->check.detail();
    }
    if (!problem.empty()) {
      device.set_problem(problem);
      device.set_held(false);
    } else if (finding == nullptr && device.kind() == v1::DEVICE_CUDA && !device.held()) {
      // Another process has only just left it, and that still is why it is not offered.
      device.set_problem("it is being checked");
      device.set_held(true);
    }
  }
}

v1::HostChecks Health::checks() const {
  const absl::MutexLock lock(mutex_);
  v1::HostChecks all;
  for (const Finding& finding : findings_) *all.add_checks() = finding.check;
  return all;
}

}  // namespace temper

#include "engine/tasks/export_checkpoint.h"

#include <unistd.h>

#include <algorithm>
#include <format>
#include <string>
#include <vector>

#include "engine/core/error.h"
#include "engine/formats/export.h"
#include "engine/formats/output_folder.h"

namespace temper::engine {
namespace {

int ChooseStep(const OutputFolder& folder, int wanted) {
  const std::vector<int> steps = folder.CheckpointSteps();
  if (steps.empty()) throw JobError("output.dir", folder.dir().string() + " has no checkpoint");
  if (wanted == 0) return steps.front();
  if (std::ranges::find(steps, wanted) != steps.end()) return wanted;
  std::string list;
  for (const int step : steps) list += std::format("{}{}", list.empty() ? "" : ", ", step);
  throw JobError("", std::format("{} has no checkpoint of step {}; it has {}",
                                 folder.dir().string(), wanted, list));
}

}  // namespace

void StageAdapter(const Job& job, const JobModel& model, CheckpointReader& checkpoint,
                  const fs::path& staged, const fs::path& dir) {
  ExportAdapterCompanions(model.source, job.export_overlay_dir,
                          job.readme(dir, checkpoint.manifest().step, true), staged);
  ExportAdapter(model.source, model.settings.name, model.config, checkpoint, staged);
}

Exported ExportCheckpoint(const Job& job, int step, fs::path dir) {
  const OutputFolder folder(job.output_dir);
  step = ChooseStep(folder, step);
  const JobModel model(job.model, job.batches.tokens_per_micro_batch);
  const bool adapter = !model.ExportsModel();
  dir = dir.empty() ? folder.dir() / std::format("{}-step-{}", adapter ? "adapter" : "model", step)
                    : OutputFolder(dir).dir();
  if (fs::exists(dir)) throw JobError("", dir.string() + " exists already; choose a new folder");

  const fs::path checkpoint_dir = folder.CheckpointDir(step);
  CheckpointReader checkpoint(checkpoint_dir);
  JobIdentity identity = model.Identity();
  identity.insert(checkpoint.manifest().job.begin(), checkpoint.manifest().job.end());
  RequireSameJob(identity, checkpoint.manifest().job, checkpoint_dir);
  for (const Manifest::Part& part : checkpoint.manifest().parts) VerifyPart(checkpoint_dir, part);

  const fs::path staged =
      dir.parent_path() / std::format(".{}.partial-{}", dir.filename().string(), getpid());
  fs::create_directories(staged);
  try {
    if (adapter) {
      StageAdapter(job, model, checkpoint, staged, dir);
    } else {
      ExportWeights(model.source, model.config, checkpoint, staged, 0, 1);
      ExportOtherFiles(model.source, job.export_overlay_dir, job.readme(dir, step, false), staged);
    }
    Publish(staged, dir);
  } catch (...) {
    fs::remove_all(staged);
    throw;
  }
  return {step, dir, adapter};
}

}  // namespace temper::engine

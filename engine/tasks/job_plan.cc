#include "engine/tasks/job_plan.h"

#include <algorithm>
#include <format>
#include <vector>

#include "engine/core/error.h"
#include "engine/core/units.h"

namespace temper::engine {

int64_t DiskNeeded(int64_t checkpoint_bytes, int64_t model_bytes, int existing, int saves,
                   int keep) {
  if (saves == 0) return model_bytes;
  const int64_t all = int64_t{existing} + saves;
  const int64_t while_saving = std::min<int64_t>(all, std::max(keep, existing) + 1) - existing;
  const int64_t at_the_end = std::min<int64_t>(all, keep) - existing;
  return std::max(while_saving * checkpoint_bytes, at_the_end * checkpoint_bytes + model_bytes);
}

bool HoldsAllResults(const OutputFolder& folder, const JobModel& model) {
  return (!model.ExportsModel() || fs::exists(folder.ModelDir())) &&
         (!model.config.lora || fs::exists(folder.AdapterDir()));
}

DiskPlan PlanDisk(const JobInputs& inputs) {
  const Job& job = inputs.job;
  const OutputFolder folder(job.output_dir);
  const JobModel& model = inputs.model;
  const int64_t trained_bytes = 4 * model.layout.ParameterCount(/*trained_only=*/true);
  DiskPlan disk{.checkpoint_bytes = trained_bytes * kFieldCount,
                .model_bytes = (model.ExportsModel() ? model.source.WeightBytes() : 0) +
                               (model.config.lora ? trained_bytes : 0),
                .free_bytes = folder.FreeBytes()};
  if (HoldsAllResults(folder, model)) return disk;

  const std::vector<int> existing = folder.CheckpointSteps();
  const auto needed = [&](int saves) {
    return DiskNeeded(disk.checkpoint_bytes, disk.model_bytes, static_cast<int>(existing.size()),
                      saves, std::max(job.keep_checkpoints, 1) + (job.keep_best ? 1 : 0));
  };
  const int done = existing.empty() ? 0 : existing.front();
  const int steps = inputs.batches.steps();
  const int every = job.checkpoint_every_steps > 0 ? job.checkpoint_every_steps : steps;
  const auto before_the_end = [&](int period) { return (steps - 1) / period - done / period; };
  // Any evaluation may be the best so far.
  const int evaluations =
      job.eval_every_steps > 0 ? before_the_end(job.eval_every_steps) : job.batches.epochs - 1;
  disk.needed_bytes =
      needed(done >= steps ? 0 : before_the_end(every) + (job.keep_best ? evaluations : 0) + 1);
  if (!disk.fits()) {
    disk.warning = std::format(
        "{} has {} free, and the job's checkpoints of {} each and its model need {}; free some "
        "space, lower output.keep_checkpoints or choose another output.dir",
        folder.dir().string(), FormatBytes(disk.free_bytes), FormatBytes(disk.checkpoint_bytes),
        FormatBytes(disk.needed_bytes));
  } else if (const int64_t most = needed(std::max(steps - done, 0));
             job.checkpoint_every_steps == 0 && most > disk.free_bytes) {
    disk.warning = std::format(
        "a job that runs for over 30 minutes saves on the way and can need {}, but {} has {} free",
        FormatBytes(most), folder.dir().string(), FormatBytes(disk.free_bytes));
  }
  return disk;
}

JobPlan PlanJob(const JobInputs& inputs, int64_t device_bytes, int ranks_per_host) {
  const Job& job = inputs.job;
  const OutputFolder folder(job.output_dir);
  // The portable operations only imitate FP8, slowly, as a reference for the kernels.
  if (job.model.fp8 && !job.gpu) {
    throw JobError("training.precision",
                   "training.precision: fp8 needs a Hopper or newer GPU, and this job would run on "
                   "the CPU; use auto");
  }
  folder.RequireUsableBy(inputs.identity);
  const MemoryRequest request = inputs.Request(device_bytes, ranks_per_host);
  JobPlan plan{PlanMemory(request), MinimumMemory(request), PlanDisk(inputs)};
  const auto rounds = static_cast<int>(CeilDiv(job.batches.micro_batches_per_step, job.ranks));
  plan.bytes_sent_per_step =
      BytesSentPerStep(inputs.model.config, job.dtype, {0, job.ranks, plan.memory.group}, rounds);
  if (const auto steps = folder.CheckpointSteps(); !steps.empty()) plan.resume_step = steps.front();
  return plan;
}

}  // namespace temper::engine

#include "engine/train/job_plan.h"

#include <algorithm>
#include <format>
#include <vector>

#include "engine/checkpoint/output_folder.h"
#include "engine/core/units.h"

namespace temper {

int64_t DiskNeeded(int64_t checkpoint_bytes, int64_t model_bytes, int existing, int saves,
                   int keep) {
  if (saves == 0) return model_bytes;
  const int64_t all = int64_t{existing} + saves;
  const int64_t while_saving = std::min<int64_t>(all, std::max(keep, existing) + 1) - existing;
  const int64_t at_the_end = std::min<int64_t>(all, keep) - existing;
  return std::max(while_saving * checkpoint_bytes, at_the_end * checkpoint_bytes + model_bytes);
}

DiskPlan PlanDisk(const JobInputs& inputs) {
  const Job& job = inputs.job;
  const OutputFolder folder(job.output_dir);
  DiskPlan disk{.checkpoint_bytes = inputs.source.layout().ParameterCount() * kFieldCount * 4,
                .model_bytes = inputs.source.WeightBytes(),
                .free_bytes = folder.FreeBytes()};
  if (fs::exists(folder.ModelDir())) return disk;

  const std::vector<int> existing = folder.CheckpointSteps();
  const auto needed = [&](int saves) {
    return DiskNeeded(disk.checkpoint_bytes, disk.model_bytes, static_cast<int>(existing.size()),
                      saves, std::max(job.keep_checkpoints, 1));
  };
  const int done = existing.empty() ? 0 : existing.front();
  const int steps = inputs.batches.steps();
  const int every = job.checkpoint_every_steps > 0 ? job.checkpoint_every_steps : steps;
  disk.needed_bytes = needed(done >= steps ? 0 : (steps - 1) / every - done / every + 1);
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
  folder.RequireUsableBy(inputs.identity);
  const MemoryRequest request = inputs.Request(device_bytes, ranks_per_host);
  JobPlan plan{PlanMemory(request), MinimumMemory(request), PlanDisk(inputs)};
  const auto rounds = static_cast<int>(CeilDiv(job.batches.micro_batches_per_step, job.ranks));
  plan.bytes_sent_per_step =
      BytesSentPerStep(inputs.config, job.dtype, {0, job.ranks, plan.memory.group}, rounds);
  if (const auto steps = folder.CheckpointSteps(); !steps.empty()) plan.resume_step = steps.front();
  return plan;
}

}  // namespace temper

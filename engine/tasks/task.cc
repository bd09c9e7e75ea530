#include "engine/tasks/task.h"

#include <algorithm>

#include "engine/device/cuda_device.h"
#include "engine/device/host_memory.h"
#include "engine/ops/forms.h"

namespace temper::engine {
namespace {

int64_t Lower(int64_t limit, int64_t other) {
  return limit == 0 || other == 0 ? limit + other : std::min(limit, other);
}

}  // namespace

std::unique_ptr<Device> OpenDevice(bool gpu, int gpu_index, int sharers) {
  if (gpu) return std::make_unique<CudaDevice>(gpu_index);
  return MakeCpuDevice(sharers);
}

int64_t HostShare(int sharers) { return HostMemory() / 100 * 93 / sharers; }

std::shared_ptr<const Objective> ObjectiveOf(const Job& /*job*/) {
  return MakeSupervisedObjective();
}

PlanRequest RequestOf(const JobInputs& inputs, const Machine& machine,
                      const Diagnostics& diagnostics) {
  const Job& job = inputs.job;
  double tokens = 0;
  double squares = 0;
  for (const double length : inputs.train.lengths()) {
    tokens += length;
    squares += length * length;
  }
  PlanRequest request{
      .config = inputs.model.config,
      .objective = ObjectiveOf(job),
      .dtype = job.dtype,
      .bf16_moments = job.bf16_moments,
      .bf16_reductions = job.bf16_reductions,
      .recompute = job.recompute,
      .offload = job.offload,
      .keeps_order = job.deterministic || !job.gpu,
      .fixed = diagnostics.fixed,
      .micro_batches = static_cast<int>(CeilDiv(job.batches.micro_batches_per_step, job.ranks)),
      .longest = inputs.longest_example,
      .mean_length = squares / tokens,
      .fill = inputs.batches.fill(),
      .gpu = job.gpu,
      .rates = machine.rates,
      .ranks = job.ranks,
      .per_host = machine.per_host,
      .limit = Lower(job.memory_limit, machine.device_bytes),
      .host_limit = Lower(job.host_memory_limit, machine.host_bytes)};
  request.fixed.group = job.shard_group;
  if (job.gpu) {
    request.ops_memory = [open = machine.gpu_is_open, exact = job.deterministic](
                             const OpsShape& shape) { return GpuOpsMemory(shape, exact, open); };
  } else {
    request.limit = Lower(request.limit, request.host_limit);
  }
  return request;
}

}  // namespace temper::engine

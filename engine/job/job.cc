#include "engine/job/job.h"

#include <algorithm>
#include <array>
#include <format>
#include <utility>

#include "engine/core/error.h"
#include "engine/formats/output_folder.h"
#include "engine/ops/cuda/cuda_ops.h"

namespace temper::engine {
namespace {

constexpr char kStepSizeField[] = "training.micro_batches_per_step";

Job Resolved(Job job) {
  if (job.gpu && job.dtype != DType::kBF16) {
    throw JobError("training.precision",
                   "the GPU's kernels compute in bf16; use training.precision: bf16, or "
                   "resources.device: cpu for fp32");
  }
  if (job.eval_dir.empty() && (job.keep_best || job.early_stop_patience > 0)) {
    const std::string field = job.keep_best ? "output.keep_best" : "training.early_stop_patience";
    throw JobError(field, field + " needs evaluations; set data.eval or data.eval_fraction");
  }
  if (job.batches.micro_batches_per_step > 0) return job;
  const OutputFolder folder(job.output_dir);
  const std::optional<JobRecord> record = folder.HoldsResults() ? folder.Record() : std::nullopt;
  job.batches.micro_batches_per_step =
      record ? std::stoi(record->identity.at(kStepSizeField)) : job.ranks;
  return job;
}

// Ranks, precision and recomputation are left out: a job may resume with others.
JobIdentity IdentityOf(const Job& job, const JobModel& model) {
  const auto text = [](auto value) { return std::format("{}", value); };
  const AdamStep& adam = job.optimizer.adam;
  constexpr std::array kSchedules = {"cosine", "linear", "constant"};
  JobIdentity identity = {
      {"data.train", "examples with the hash " + job.train_fingerprint},
      {"packing", text(kPackingVersion)},
      {"training.epochs", text(job.batches.epochs)},
      {"training.max_steps", text(job.batches.max_steps)},
      {"training.seed", text(job.batches.seed)},
      {"training.tokens_per_micro_batch", text(job.batches.tokens_per_micro_batch)},
      {kStepSizeField, text(job.batches.micro_batches_per_step)},
      {"optimizer.learning_rate", text(adam.learning_rate)},
      {"optimizer.schedule", kSchedules[static_cast<int>(job.optimizer.schedule)]},
      {"optimizer.warmup_steps", text(job.optimizer.warmup_steps)},
      {"optimizer.weight_decay", text(adam.weight_decay)},
      {"optimizer.beta1", text(adam.beta1)},
      {"optimizer.beta2", text(adam.beta2)},
      {"optimizer.epsilon", text(adam.epsilon)},
      {"optimizer.max_grad_norm", text(adam.max_grad_norm)},
      {"output.keep_best", text(job.keep_best)},
      {"data.eval", job.keep_best || job.early_stop_patience > 0
                        ? "examples with the hash " + job.eval_fingerprint
                        : "without effect on the result"},
  };
  identity.merge(model.Identity());
  return identity;
}

}  // namespace

JobInputs::JobInputs(Job given)
    : model(given.model, given.batches.tokens_per_micro_batch),
      job(Resolved(std::move(given))),
      train(job.train_dir),
      eval(job.eval_dir.empty() ? std::nullopt : std::optional<Dataset>(job.eval_dir)),
      batches(train, job.batches),
      identity(IdentityOf(job, model)) {
  if (eval) RequirePackable(*eval, model.config.shape.max_tokens, "data.eval");
}

MemoryRequest JobInputs::Request(int64_t device_bytes, int ranks_per_host,
                                 const Device* device) const {
  MemoryRequest request{.config = model.config,
                        .dtype = job.dtype,
                        .gpu = job.gpu,
                        .recompute = job.recompute,
                        .ranks = job.ranks,
                        .ranks_per_host = ranks_per_host,
                        .group = job.shard_group,
                        .limit = device_bytes};
  if (job.memory_limit > 0 && (device_bytes == 0 || job.memory_limit < device_bytes)) {
    request.limit = job.memory_limit;
  }
  if (job.gpu) {
    request.ops_memory = [device, deterministic = job.engine.deterministic](const OpsShape& shape) {
      return device != nullptr ? device->MemoryOfOps(shape, deterministic)
                               : CudaOpsMemory(shape, deterministic);
    };
  }
  return request;
}

}  // namespace temper::engine

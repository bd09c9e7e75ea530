#include "engine/train/job.h"

#include <algorithm>
#include <array>
#include <format>
#include <utility>

#include "engine/checkpoint/output_folder.h"
#include "engine/core/error.h"
#include "engine/ops/cuda/cuda_ops.h"

namespace temper {
namespace {

constexpr char kStepSizeField[] = "training.micro_batches_per_step";

Job Resolved(Job job) {
  if (job.gpu && job.dtype != DType::kBF16) {
    throw JobError("training.precision",
                   "the GPU's kernels compute in bf16; use training.precision: bf16, or "
                   "resources.device: cpu for fp32");
  }
  if (job.batches.micro_batches_per_step > 0) return job;
  const OutputFolder folder(job.output_dir);
  const std::optional<JobRecord> record = folder.HoldsResults() ? folder.Record() : std::nullopt;
  job.batches.micro_batches_per_step =
      record ? std::stoi(record->identity.at(kStepSizeField)) : job.ranks;
  return job;
}

ModelConfig WithRowLength(ModelConfig config, int64_t tokens) {
  config.shape.max_tokens = tokens;
  return config;
}

// Ranks, precision and recomputation are left out: a job may resume with others.
JobIdentity IdentityOf(const Job& job, const SourceModel& source) {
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
  };
  identity.merge(ModelIdentity(source));
  return identity;
}

}  // namespace

JobIdentity ModelIdentity(const SourceModel& source) {
  return {{"model.source", "a model with the hash " + source.Fingerprint()},
          {"model.random_init", std::format("{}", source.random_init())}};
}

JobInputs::JobInputs(Job given)
    : source(given.model_dir, given.random_init),
      job(Resolved(std::move(given))),
      config(WithRowLength(source.config(), job.batches.tokens_per_micro_batch)),
      train(job.train_dir),
      eval(job.eval_dir.empty() ? std::nullopt : std::optional<Dataset>(job.eval_dir)),
      batches(train, job.batches),
      identity(IdentityOf(job, source)) {
  if (eval) RequirePackable(*eval, config.shape.max_tokens, "data.eval");
}

MemoryRequest JobInputs::Request(int64_t device_bytes, int ranks_per_host, const Device* device) const {
  MemoryRequest request{.config = config,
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
      return device != nullptr ? device->MemoryOfOps(shape, deterministic) : CudaOpsMemory(shape, deterministic);
    };
  }
  return request;
}

}  // namespace temper

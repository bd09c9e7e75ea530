#include "engine/rank/messages.h"

#include <google/protobuf/util/json_util.h>

#include <format>
#include <stdexcept>
#include <utility>

#include "engine/core/units.h"

namespace temper::engine {
namespace {

std::string Readme(const v1::JobSpec& spec, const fs::path& dir, int step, bool adapter) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string job;
  if (!google::protobuf::util::MessageToJsonString(spec, &job, options).ok()) {
    throw std::runtime_error("cannot write the job as JSON");
  }
  const std::string serve =
      adapter ? std::format("{0} --tokenizer {1} --enable-lora --lora-modules tuned={1}",
                            spec.model().source(), dir.string())
              : dir.string();
  return std::format(
      "# {}\n\n`{}`, fine-tuned by Temper for {} steps. The source's licence and model card still "
      "apply; its README, if it had one, is `README.source.md`.\n\n"
      "## Serve it\n\n```sh\nvllm serve {}\n```\n\n## The job\n\n```json\n{}```\n",
      spec.name().empty() ? "Fine-tuned model" : spec.name(), spec.model().source(), step, serve,
      job);
}

ModelSettings ModelOf(const v1::JobSpec& spec, const v1::PreparedInputs& inputs) {
  const v1::ModelSpec& model = spec.model();
  ModelSettings settings{.name = {model.source(), model.revision()},
                         .dir = inputs.model_dir(),
                         .random_init = model.random_init(),
                         .adapter_dir = model.adapter(),
                         .fp8 = spec.training().precision() == v1::PRECISION_FP8};
  if (!spec.has_lora() && model.adapter().empty()) return settings;
  const v1::LoraSpec& lora = spec.lora();
  settings.lora = {lora.has_rank() ? std::optional<int64_t>(lora.rank()) : std::nullopt,
                   lora.has_alpha() ? std::optional(lora.alpha()) : std::nullopt,
                   {lora.targets().begin(), lora.targets().end()},
                   lora.merge()};
  return settings;
}

OptimizerSettings OptimizerOf(const v1::OptimizerSpec& spec) {
  return {.adam = {.learning_rate = spec.learning_rate(),
                   .beta1 = spec.beta1(),
                   .beta2 = spec.beta2(),
                   .epsilon = spec.epsilon(),
                   .weight_decay = spec.weight_decay(),
                   .max_grad_norm = spec.max_grad_norm()},
          .schedule = spec.schedule() == v1::SCHEDULE_LINEAR     ? Schedule::kLinear
                      : spec.schedule() == v1::SCHEDULE_CONSTANT ? Schedule::kConstant
                                                                 : Schedule::kCosine,
          .warmup_steps = spec.warmup_steps()};
}

v1::MemoryPlan ToMessage(const MemoryPlan& plan) {
  v1::MemoryPlan message;
  for (int pool = 0; pool < kPoolCount; ++pool) {
    (*message.mutable_pools())[kPoolNames[pool]] = plan.pools[pool];
  }
  message.set_total_bytes(plan.Total());
  message.set_limit_bytes(plan.limit);
  message.set_shard_group(plan.group);
  for (const Stages stages : plan.activations.recomputed) {
    for (int stage = 0; stage < kStageCount; ++stage) {
      if (stages[stage]) ++(*message.mutable_recomputed_layers())[kStageNames[stage]];
    }
  }
  return message;
}

}  // namespace

Job JobOf(const v1::RankTask& task) {
  const v1::JobSpec& spec = task.spec();
  const v1::TrainingSpec& training = spec.training();
  const v1::PreparedInputs& inputs = task.inputs();
  const bool gpu = spec.resources().device() == v1::DEVICE_CUDA;
  const bool bf16 = training.precision() == v1::PRECISION_BF16 ||
                    training.precision() == v1::PRECISION_FP8 ||
                    (gpu && training.precision() != v1::PRECISION_FP32);
  return {
      .id = task.job_id(),
      .model = ModelOf(spec, inputs),
      .train_dir = inputs.train().dir(),
      .train_fingerprint = inputs.train().fingerprint(),
      .eval_dir = inputs.eval().dir(),
      .eval_fingerprint = inputs.eval().fingerprint(),
      .eval_every_steps = training.eval_every_steps(),
      .early_stop_patience = training.early_stop_patience(),
      .batches = {.tokens_per_micro_batch = training.tokens_per_micro_batch(),
                  .micro_batches_per_step = training.micro_batches_per_step(),
                  .epochs = training.epochs(),
                  .max_steps = training.max_steps(),
                  .seed = training.seed()},
      .optimizer = OptimizerOf(spec.optimizer()),
      .gpu = gpu,
      .dtype = bf16 ? DType::kBF16 : DType::kF32,
      .recompute = training.recompute() == v1::RECOMPUTE_NONE  ? Recompute::kNone
                   : training.recompute() == v1::RECOMPUTE_ALL ? Recompute::kAll
                                                               : Recompute::kAuto,
      .engine = {training.deterministic(), task.diagnostics().compute_delay_microseconds(),
                 task.diagnostics().communication_delay_microseconds(),
                 task.diagnostics().data_delay_microseconds()},
      .ranks = task.has_train() ? task.train().hosts_size() : spec.resources().ranks(),
      .shard_group = spec.resources().shard_group(),
      .memory_limit = static_cast<int64_t>(spec.resources().memory_gib() * kGiB),
      .output_dir = spec.output().dir(),
      .checkpoint_every_steps = spec.output().checkpoint_every_steps(),
      .keep_checkpoints = spec.output().keep_checkpoints(),
      .keep_best = spec.output().keep_best(),
      .export_overlay_dir = inputs.export_overlay_dir(),
      .readme = [spec](const fs::path& dir, int step,
                       bool adapter) { return Readme(spec, dir, step, adapter); },
      .first_traced_step = task.diagnostics().first_traced_step(),
      .last_traced_step = task.diagnostics().last_traced_step(),
      .trace_path = task.diagnostics().trace_path(),
  };
}

v1::StepMetrics ToMessage(const StepRecord& step) {
  v1::StepMetrics message;
  message.set_step(step.step);
  message.set_epoch(step.epoch);
  message.set_loss(step.loss);
  message.set_grad_norm(step.grad_norm);
  message.set_learning_rate(step.learning_rate);
  message.set_tokens(step.tokens);
  message.set_supervised_tokens(step.supervised_tokens);
  message.set_fill(step.fill);
  message.set_seconds(step.seconds);
  message.set_tokens_per_second(step.tokens_per_second());
  if (step.mfu) message.set_mfu(*step.mfu);
  if (step.eval_loss) message.set_eval_loss(*step.eval_loss);
  return message;
}

v1::RankEvent::Started ToMessage(const StartRecord& start) {
  v1::RankEvent::Started message;
  message.set_device_name(start.device_name);
  *message.mutable_memory() = ToMessage(start.memory);
  if (!start.transport.empty()) {
    message.mutable_transport()->set_name(start.transport);
    message.mutable_transport()->set_gather_bytes_per_second(start.gather_bytes_per_second);
  }
  message.set_resumed_step(start.resumed_step);
  message.set_steps(start.steps);
  return message;
}

v1::Profile ToMessage(const Profile& profile) {
  v1::Profile message;
  const auto copy = [](const std::vector<Profile::Entry>& entries, auto* messages) {
    for (const Profile::Entry& entry : entries) {
      v1::Profile::Entry* added = messages->Add();
      added->set_name(entry.name);
      added->set_calls(entry.calls);
      added->set_seconds(entry.seconds);
    }
  };
  message.set_step(profile.step);
  message.set_seconds(profile.seconds);
  copy(profile.host_operations, message.mutable_host_operations());
  copy(profile.gpu_kernels, message.mutable_gpu_kernels());
  copy(profile.parts, message.mutable_parts());
  message.set_largest_loss(profile.largest_loss);
  message.set_advice(profile.advice);
  message.mutable_rank_seconds()->Assign(profile.rank_seconds.begin(), profile.rank_seconds.end());
  if (profile.lagging_rank) message.set_lagging_rank(*profile.lagging_rank);
  message.set_trace_path(profile.trace_path);
  return message;
}

v1::Rehearsal ToMessage(const Rehearsal& rehearsal, int ranks) {
  v1::Rehearsal message;
  message.set_device_name(rehearsal.device_name);
  message.set_ranks(ranks);
  message.set_tokens_per_second(rehearsal.tokens_per_second);
  if (rehearsal.mfu) message.set_mfu(*rehearsal.mfu);
  message.set_timed_steps(rehearsal.timed_steps);
  message.set_peak_memory_bytes(rehearsal.peak_memory_bytes);
  *message.mutable_memory() = ToMessage(rehearsal.memory);
  for (const StepRecord& step : rehearsal.steps) *message.add_steps() = ToMessage(step);
  return message;
}

v1::RankEvent::Planned ToMessage(const JobPlan& plan, const JobInputs& inputs, v1::JobSpec spec) {
  v1::RankEvent::Planned planned;
  v1::TrainingPlan& message = *planned.mutable_plan();
  message.set_parameters(inputs.model.source.layout().ParameterCount());
  message.set_trainable_parameters(inputs.model.layout.ParameterCount(/*trained_only=*/true));
  message.set_steps(inputs.batches.steps());
  message.set_packs(inputs.batches.packs());
  message.set_fill(inputs.batches.fill());
  message.set_packing_saving(inputs.batches.packing_saving());
  *message.mutable_memory() = ToMessage(plan.memory);
  message.set_min_memory_bytes(plan.min_memory_bytes);
  message.mutable_disk()->set_checkpoint_bytes(plan.disk.checkpoint_bytes);
  message.mutable_disk()->set_model_bytes(plan.disk.model_bytes);
  message.mutable_disk()->set_needed_bytes(plan.disk.needed_bytes);
  message.mutable_disk()->set_free_bytes(plan.disk.free_bytes);
  message.set_bytes_sent_per_step(plan.bytes_sent_per_step);
  message.set_resume_step(plan.resume_step);
  if (plan.disk.warning) message.add_warnings(*plan.disk.warning);

  v1::TrainingSpec& training = *spec.mutable_training();
  training.set_micro_batches_per_step(inputs.job.batches.micro_batches_per_step);
  training.set_precision(inputs.job.model.fp8               ? v1::PRECISION_FP8
                         : inputs.job.dtype == DType::kBF16 ? v1::PRECISION_BF16
                                                            : v1::PRECISION_FP32);
  if (const auto& lora = inputs.model.config.lora) {
    spec.mutable_lora()->set_rank(static_cast<int32_t>(lora->rank));
    spec.mutable_lora()->set_alpha(lora->alpha);
  }
  *planned.mutable_spec() = std::move(spec);
  return planned;
}

}  // namespace temper::engine

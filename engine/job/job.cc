#include "engine/job/job.h"

#include <algorithm>
#include <format>
#include <utility>

#include "engine/core/checksum.h"
#include "engine/core/error.h"
#include "engine/formats/file_hashes.h"
#include "engine/formats/manifest.h"
#include "engine/formats/output_folder.h"

namespace temper::engine {
namespace {

constexpr char kStepSizeField[] = "training.micro_batches_per_step";
constexpr char kBranchField[] = "model.checkpoint";

Job Resolved(Job job) {
  if (job.gpu && job.dtype != DType::kBF16) {
    throw JobError("training.precision",
                   "the GPU's kernels compute in bf16; use training.precision: bf16, or "
                   "resources.device: cpu for fp32");
  }
  if (job.eval.dir.empty() && (job.keep_best || job.early_stop_patience > 0)) {
    const std::string field = job.keep_best ? "output.keep_best" : "training.early_stop_patience";
    throw JobError(field, field + " needs evaluations; set data.eval or data.eval_fraction");
  }
  if (job.batches.micro_batches_per_step > 0) return job;
  const OutputFolder folder(job.output_dir);
  const std::optional<JobRecord> record = folder.HoldsResults() ? folder.Record() : std::nullopt;
  job.batches.micro_batches_per_step =
      record ? std::stoi(record->identity.Get(kStepSizeField)) : job.ranks;
  return job;
}

// The hash of the checkpoint that the job branches from, which must hold the same tensors.
std::string BranchHash(const Job& job, const JobIdentity& identity) {
  const fs::path& dir = job.start_checkpoint;
  // Once the job has checkpoints of its own, the one that it came from may be deleted.
  if (const OutputFolder folder(job.output_dir); !Exists(dir) && folder.HoldsResults()) {
    if (const auto record = folder.Record()) return record->identity.Get(kBranchField);
  }
  try {
    const Manifest manifest = ReadManifest(dir);
    const auto tensors = [](const JobIdentity& all) {
      return all.Part({"model.source", "model.new_tokens", "lora.rank", "lora.alpha",
                       "lora.targets", "lora.train"});
    };
    if (const std::string field = FirstDifference(tensors(identity), tensors(manifest.job));
        !field.empty()) {
      throw JobError(kBranchField,
                     std::format("{} is a checkpoint of other weights than this job trains: {}",
                                 dir.string(), DescribeChange(identity, manifest.job, field)));
    }
    Checksum parts;
    for (const Manifest::Part& part : manifest.parts) parts.Add(part.checksum);
    return parts.Hex();
  } catch (const std::exception& error) {
    if (!ShowsDamage(error)) throw;
    throw JobError(
        kBranchField,
        std::format("model.checkpoint must be a folder such as OUT/checkpoints/step-000100: {}",
                    error.what()));
  }
}

JobIdentity IdentityOf(const Job& job, const JobModel& model) {
  JobIdentity identity = job.settings;
  identity.Set("data.train", job.train.fingerprint);
  if (job.keep_best) identity.Set("data.eval", job.eval.fingerprint);
  identity.Set("packing", std::to_string(kPackingVersion));
  identity.Set(kStepSizeField, std::to_string(job.batches.micro_batches_per_step));
  model.AddTo(identity);
  if (!job.start_checkpoint.empty()) identity.Set(kBranchField, BranchHash(job, identity));
  return identity;
}

}  // namespace

JobInputs::JobInputs(Job given)
    : model(given.model, given.batches.tokens_per_micro_batch),
      job(Resolved(std::move(given))),
      train(job.train.dir),
      eval(job.eval.dir.empty() ? std::nullopt : std::optional<Dataset>(job.eval.dir)),
      batches(train, job.batches),
      identity(IdentityOf(job, model)),
      longest_example(std::ranges::max(train.lengths())),
      warnings(model.config.warnings) {
  const ModelConfig& config = model.config;
  if (eval) {
    RequirePackable(*eval, config.shape.max_tokens, "data.eval");
    longest_example = std::max<int64_t>(longest_example, std::ranges::max(eval->lengths()));
  }
  if (longest_example > config.longest_example.value_or(longest_example)) {
    throw JobError(
        "data.max_length",
        std::format("an example has {} tokens, and config.json's {} is {}, which Temper "
                    "cannot apply; set data.max_length to at most that",
                    longest_example, config.longest_example_key, *config.longest_example));
  }
  if (longest_example > config.max_positions) {
    warnings.push_back(std::format(
        "an example has {} tokens, and the model was made for {} (max_position_embeddings); lower "
        "data.max_length, or give config.json a rotary scaling",
        longest_example, config.max_positions));
  }
  if (auto warning = job.optimizer.Check(batches.steps())) warnings.push_back(*std::move(warning));
}

void JobInputs::VerifyTokens() const {
  train.Verify(job.train.fingerprint);
  if (eval) eval->Verify(job.eval.fingerprint);
}

void JobInputs::VerifyOverlay(const fs::path& dir) const {
  if (!dir.empty() && !Exists(dir)) {
    throw StaleInputs(std::format("the prepared files in {} are gone", job.overlay_dir.string()));
  }
  for (const auto& [name, hash] : job.overlay_hashes) {
    if (Exists(dir / name) && Hex(Sha256(ReadFile(dir / name))) == hash) continue;
    throw StaleInputs(
        std::format("the prepared file {} is gone or damaged", (job.overlay_dir / name).string()));
  }
}

}  // namespace temper::engine

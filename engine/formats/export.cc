#include "engine/formats/export.h"

#include <algorithm>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <vector>

#include "engine/core/progress.h"
#include "engine/model/lora.h"
#include "engine/ops/portable/portable_ops.h"

namespace temper::engine {
namespace {

void CopyBytes(const File& from, int64_t offset, int64_t bytes, File& to) {
  std::string chunk;
  for (int64_t at = 0; at < bytes; at += kChunkElements) {
    chunk.resize(std::min(kChunkElements, bytes - at));
    from.Read(offset + at, chunk.data(), std::ssize(chunk));
    to.Append(chunk);
    NoteProgress();
  }
}

void WriteTrained(const Parameter& parameter, const std::string& dtype,
                  CheckpointReader& checkpoint, File& out) {
  std::vector<float> values;
  for (int64_t first = 0; first < parameter.size; first += kChunkElements) {
    values.resize(std::min(kChunkElements, parameter.size - first));
    checkpoint.Read(kMasterWeights, parameter.name, first, values);
    out.Append(EncodeFloats(values, dtype));
  }
}

// W + scale B A, summed in fp32 and rounded once.
void WriteMerged(const SourceModel& source, const StoredTensor& tensor, const std::string& module,
                 const LoraConfig& lora, CheckpointReader& checkpoint, File& out) {
  const int64_t outputs = tensor.shape[0];
  const int64_t inputs = tensor.shape[1];
  const auto matrix = [](std::vector<float>& values, int64_t cols) {
    return Tensor::Matrix(values.data(), DType::kF32, std::ssize(values) / cols, cols);
  };
  std::vector<float> a(lora.rank * inputs);
  std::vector<float> b(outputs * lora.rank);
  checkpoint.Read(kMasterWeights, LoraAName(module), 0, a);
  checkpoint.Read(kMasterWeights, LoraBName(module), 0, b);
  const std::unique_ptr<Ops> ops = MakePortableOps({});
  ops->Scale(matrix(a, inputs), lora.scale());
  std::vector<float> values;
  for (int64_t row = 0, most = CeilDiv(kChunkElements, inputs); row < outputs; row += most) {
    const int64_t rows = std::min(most, outputs - row);
    values.resize(rows * inputs);
    source.Read(tensor.name, row * inputs, values);
    ops->AddLinearBackwardInput(matrix(b, lora.rank).Rows(row, rows), matrix(a, inputs),
                                matrix(values, inputs));
    out.Append(EncodeFloats(values, tensor.dtype));
  }
}

void ExportFile(const SourceModel& source, const ModelConfig& config,
                const SourceModel::WeightFile& weights, CheckpointReader& checkpoint,
                const fs::path& dir) {
  File out = File::Create(dir / weights.name);
  out.Append(SafetensorsHeader(weights.tensors));
  for (const StoredTensor& tensor : weights.tensors) {
    const Parameter* parameter = source.ParameterFor(tensor.name);
    const std::string module =
        ModuleOf(config, tensor.name.substr(0, tensor.name.rfind(".weight")));
    if (config.lora && config.lora->modules.contains(module)) {
      WriteMerged(source, tensor, module, *config.lora, checkpoint, out);
    } else if (!config.lora && parameter != nullptr) {
      WriteTrained(*parameter, tensor.dtype, checkpoint, out);
    } else {
      CopyBytes(File::Open(source.dir() / weights.name), tensor.offset, tensor.bytes, out);
    }
  }
  out.Sync();
}

// Weights in any format would be the untrained ones, which a loader might prefer.
bool HoldsWeights(const std::string& name) {
  const auto endings = {".safetensors", ".bin", ".pt",      ".pth",  ".ckpt",      ".gguf",
                        ".h5",          ".ot",  ".msgpack", ".onnx", ".onnx_data", ".index.json"};
  return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

// Adds the files to copy, by their names in the export.
void ListFiles(const fs::path& root, std::map<fs::path, fs::path>& files) {
  for (const fs::path folder : {"", "additional_chat_templates"}) {
    if (!fs::is_directory(root / folder)) continue;
    for (const auto& entry : fs::directory_iterator(root / folder)) {
      const std::string name = entry.path().filename();
      if (!entry.is_regular_file() || name.starts_with('.') || HoldsWeights(name)) continue;
      files[folder / (name == "README.md" ? "README.source.md" : name)] = entry.path();
    }
  }
}

void CopyFiles(const SourceModel& source, const fs::path& overlay, const fs::path& left_out,
               const fs::path& dir) {
  std::map<fs::path, fs::path> files;
  ListFiles(source.dir(), files);
  if (!overlay.empty()) ListFiles(overlay, files);
  files.erase(left_out);
  for (const auto& [name, path] : files) {
    if (name.has_parent_path()) fs::create_directory(dir / name.parent_path());
    const File from = File::Open(path);
    File to = File::Create(dir / name);
    CopyBytes(from, 0, from.Size(), to);
    to.Sync();
  }
}

}  // namespace

void ExportWeights(const SourceModel& source, const ModelConfig& config,
                   CheckpointReader& checkpoint, const fs::path& dir, int worker, int workers) {
  for (size_t i = worker; i < source.files().size(); i += workers) {
    ExportFile(source, config, source.files()[i], checkpoint, dir);
  }
}

void ExportAdapterCompanions(const SourceModel& source, const fs::path& overlay,
                             const std::string& readme, const fs::path& dir) {
  CopyFiles(source, overlay, "config.json", dir);
  WriteFile(dir / "README.md", readme);
}

void ExportOtherFiles(const SourceModel& source, const fs::path& overlay, const std::string& readme,
                      const fs::path& dir) {
  // transformers would lay an adapter that it finds there over the weights.
  CopyFiles(source, overlay, "adapter_config.json", dir);
  WriteFile(dir / "README.md", readme);

  if (source.files().front().name == kSingleWeightFileName) return;
  nlohmann::json index = {{"metadata", {{"total_size", source.WeightBytes()}}}};
  for (const SourceModel::WeightFile& weights : source.files()) {
    for (const StoredTensor& tensor : weights.tensors)
      index["weight_map"][tensor.name] = weights.name;
  }
  WriteFile(dir / kWeightIndexName, index.dump(2) + "\n");
}

}  // namespace temper::engine

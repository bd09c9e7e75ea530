#include "engine/checkpoint/export.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

#include "engine/core/progress.h"

namespace temper {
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

void ExportFile(const SourceModel& source, const SourceModel::WeightFile& weights,
                CheckpointReader& checkpoint, const fs::path& dir) {
  File out = File::Create(dir / weights.name);
  out.Append(SafetensorsHeader(weights.tensors));
  std::vector<float> values;
  for (const StoredTensor& tensor : weights.tensors) {
    const Parameter* parameter = source.ParameterFor(tensor.name);
    if (parameter == nullptr) {
      CopyBytes(File::Open(source.dir() / weights.name), tensor.offset, tensor.bytes, out);
      continue;
    }
    for (int64_t first = 0; first < parameter->size; first += kChunkElements) {
      values.resize(std::min(kChunkElements, parameter->size - first));
      checkpoint.Read(kMasterWeights, parameter->name, first, values);
      out.Append(EncodeFloats(values, tensor.dtype));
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

}  // namespace

void ExportWeights(const SourceModel& source, CheckpointReader& checkpoint, const fs::path& dir,
                   int worker, int workers) {
  for (size_t i = worker; i < source.files().size(); i += workers) {
    ExportFile(source, source.files()[i], checkpoint, dir);
  }
}

void ExportOtherFiles(const SourceModel& source, const fs::path& overlay, const std::string& readme,
                      const fs::path& dir) {
  std::map<fs::path, fs::path> files;
  ListFiles(source.dir(), files);
  if (!overlay.empty()) ListFiles(overlay, files);
  for (const auto& [name, path] : files) {
    if (name.has_parent_path()) fs::create_directory(dir / name.parent_path());
    const File from = File::Open(path);
    File to = File::Create(dir / name);
    CopyBytes(from, 0, from.Size(), to);
    to.Sync();
  }
  WriteFile(dir / "README.md", readme);

  if (source.files().front().name == kSingleWeightFileName) return;
  nlohmann::json index = {{"metadata", {{"total_size", source.WeightBytes()}}}};
  for (const SourceModel::WeightFile& weights : source.files()) {
    for (const StoredTensor& tensor : weights.tensors)
      index["weight_map"][tensor.name] = weights.name;
  }
  WriteFile(dir / kWeightIndexName, index.dump(2) + "\n");
}

}  // namespace temper

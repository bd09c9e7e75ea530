#include "engine/job/source_model.h"

#include <algorithm>
#include <format>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "engine/core/checksum.h"
#include "engine/core/error.h"

namespace temper::engine {
namespace {

constexpr int64_t kInventedFileBytes = 5'000'000'000;
constexpr char kMultimodalPrefix[] = "model.language_model.";

[[noreturn]] void Refuse(const fs::path& dir, const std::string& reason) {
  throw JobError("model.source", std::format("{}: {}", dir.string(), reason));
}

std::string ReadConfig(const fs::path& dir) {
  if (!fs::exists(dir / "config.json")) {
    Refuse(dir, fs::exists(dir / "adapter_config.json")
                    ? "this is an adapter; give it as model.adapter, and its model as model.source"
                    : "there is no config.json");
  }
  return ReadFile(dir / "config.json");
}

// As in transformers, a single file wins over an index.
std::set<std::string> WeightFileNames(const fs::path& dir) {
  if (fs::exists(dir / kSingleWeightFileName)) return {kSingleWeightFileName};
  if (!fs::exists(dir / kWeightIndexName)) {
    Refuse(dir, std::format("there is neither {} nor {}; Temper reads only safetensors",
                            kSingleWeightFileName, kWeightIndexName));
  }
  const auto index = nlohmann::json::parse(ReadFile(dir / kWeightIndexName), nullptr, false);
  if (!index.contains("weight_map")) Refuse(dir, std::format("{} is damaged", kWeightIndexName));
  std::set<std::string> names;
  for (const auto& entry : index["weight_map"]) {
    if (!entry.is_string() || fs::path(entry.get<std::string>()).has_parent_path()) {
      Refuse(dir, std::format("{} names {}, which is not a file of this folder", kWeightIndexName,
                              entry.dump()));
    }
    names.insert(entry.get<std::string>());
  }
  return names;
}

std::vector<SourceModel::WeightFile> ReadHeaders(const fs::path& dir) {
  std::vector<SourceModel::WeightFile> files;
  for (const std::string& name : WeightFileNames(dir)) {
    try {
      files.push_back({name, ReadSafetensorsHeader(dir / name)});
    } catch (const std::runtime_error& error) {
      throw JobError("model.source", error.what());
    }
  }
  return files;
}

// transformers keeps the multimodal names when it saves the language model of such a checkpoint
// with a text-only config, so the tensors decide the prefix.
ModelConfig WithPrefixOf(const std::vector<SourceModel::WeightFile>& files, ModelConfig config) {
  for (const auto& file : files) {
    for (const StoredTensor& tensor : file.tensors) {
      if (tensor.name.starts_with(kMultimodalPrefix)) config.prefix = kMultimodalPrefix;
    }
  }
  return config;
}

std::string FormatShape(const std::vector<int64_t>& shape) { return nlohmann::json(shape).dump(); }

}  // namespace

SourceModel::SourceModel(fs::path dir, bool random_init)
    : dir_(std::move(dir)),
      random_init_(random_init),
      config_text_(ReadConfig(dir_)),
      config_([&] {
        // An unknown architecture is the first thing to tell the user.
        ModelConfig config = ParseModelConfig(config_text_);
        if (!random_init) files_ = ReadHeaders(dir_);
        return WithPrefixOf(files_, std::move(config));
      }()),
      layout_(config_) {
  for (const Unit& unit : layout_.units) {
    for (const Parameter& parameter : unit.parameters) parameters_[parameter.name] = &parameter;
  }
  if (random_init) InventFiles();
  for (const WeightFile& file : files_) {
    for (const StoredTensor& tensor : file.tensors) {
      if (!tensors_.try_emplace(tensor.name, &file, &tensor).second) {
        Refuse(dir_, std::format("tensor {} is in more than one file", tensor.name));
      }
    }
  }
  Validate();
}

void SourceModel::InventFiles() {
  const std::string dtype = config_.dtype == "bfloat16"  ? "BF16"
                            : config_.dtype == "float16" ? "F16"
                                                         : "F32";
  int64_t room = 0;
  for (const auto& [name, parameter] : parameters_) {
    const int64_t bytes = parameter->size * FloatBytes(dtype);
    if (bytes > room) {
      files_.emplace_back();
      room = kInventedFileBytes;
    }
    files_.back().tensors.push_back({name, dtype, parameter->shape, bytes});
    room -= bytes;
  }
  for (size_t i = 0; i < files_.size(); ++i) {
    files_[i].name = files_.size() == 1
                         ? kSingleWeightFileName
                         : std::format("model-{:05}-of-{:05}.safetensors", i + 1, files_.size());
  }
}

void SourceModel::Validate() const {
  for (const auto& [name, place] : tensors_) {
    const StoredTensor& tensor = *place.second;
    const Parameter* parameter = ParameterFor(name);
    if (parameter == nullptr) {
      // Other parts, such as a vision tower, pass through. A stray part of this one cannot.
      if (name.starts_with(config_.prefix + "layers.") && !name.ends_with("rotary_emb.inv_freq")) {
        Refuse(dir_, std::format("tensor {} has no place in the model that config.json describes; "
                                 "the checkpoint may be quantised, or the config another model's",
                                 name));
      }
    } else if (FloatBytes(tensor.dtype) == 0) {
      Refuse(dir_, std::format("tensor {} is {}, not F32, BF16 or F16; a quantised checkpoint "
                               "cannot be trained",
                               name, tensor.dtype));
    } else if (tensor.shape != parameter->shape) {
      Refuse(dir_, std::format("tensor {} has shape {}, and config.json needs {}", name,
                               FormatShape(tensor.shape), FormatShape(parameter->shape)));
    }
  }
  for (const auto& [name, parameter] : parameters_) {
    if (!tensors_.contains(name)) Refuse(dir_, std::format("tensor {} is missing", name));
  }
  if (config_.tied && tensors_.contains(kHeadName)) {
    const Parameter& table = *ParameterFor(kHeadName);
    std::vector<float> embedding(std::min<int64_t>(table.size, 1 << 16));
    std::vector<float> head(embedding.size());
    Read(table.name, 0, embedding);
    Read(kHeadName, 0, head);
    if (embedding != head) {
      Refuse(dir_, std::format("config.json ties the embeddings, but {} differs from {}; set "
                               "tie_word_embeddings to false",
                               kHeadName, table.name));
    }
  }
}

const Parameter* SourceModel::ParameterFor(const std::string& name) const {
  if (name == kHeadName) return &layout_.units[layout_.head_unit].parameters.front();
  const auto found = parameters_.find(name);
  return found == parameters_.end() ? nullptr : found->second;
}

int64_t SourceModel::WeightBytes() const {
  int64_t bytes = 0;
  for (const auto& [name, place] : tensors_) bytes += place.second->bytes;
  return bytes;
}

void SourceModel::Read(const std::string& name, int64_t first, std::span<float> out) const {
  const auto [file, tensor] = tensors_.at(name);
  ReadFloats(File::Open(dir_ / file->name), *tensor, first, out);
}

bool SourceModel::IsBf16(const std::string& name) const {
  return tensors_.at(name).second->dtype == "BF16";
}

void SourceModel::Read(const std::string& name, int64_t first, std::span<uint16_t> out) const {
  const auto [file, tensor] = tensors_.at(name);
  File::Open(dir_ / file->name).Read(tensor->offset + 2 * first, out.data(), 2 * std::ssize(out));
}

std::string SourceModel::Fingerprint() const {
  Checksum checksum;
  checksum.Add(config_text_);
  if (random_init_) return checksum.Hex();
  for (const WeightFile& weights : files_) {
    const File file = File::Open(dir_ / weights.name);
    for (const StoredTensor& tensor : weights.tensors) {
      checksum.Add(tensor.name).Add(tensor.dtype).Add(FirstBytes(file, tensor));
    }
  }
  return checksum.Hex();
}

}  // namespace temper::engine

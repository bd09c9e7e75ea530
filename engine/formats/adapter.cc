#include "engine/formats/adapter.h"

#include <strings.h>

#include <algorithm>
#include <format>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>
#include <vector>

#include "engine/core/checksum.h"
#include "engine/core/error.h"
#include "engine/model/lora.h"

namespace temper::engine {
namespace {

using nlohmann::json;

constexpr char kConfigName[] = "adapter_config.json";
constexpr char kWeightsName[] = "adapter_model.safetensors";
constexpr char kOriginName[] = "temper_adapter.json";
constexpr int kOriginVersion = 1;

[[noreturn]] void Refuse(const fs::path& dir, const std::string& reason) {
  throw JobError("model.adapter", std::format("{}: {}", dir.string(), reason));
}

json ReadObject(const fs::path& dir, const char* name) {
  if (!fs::exists(dir / name)) Refuse(dir, std::format("there is no {}", name));
  json object = json::parse(ReadFile(dir / name), nullptr, /*allow_exceptions=*/false);
  if (!object.is_object()) Refuse(dir, std::format("{} is not a JSON object", name));
  return object;
}

// Any other setting that is switched on may change what the adapter computes.
void RequirePlainLora(const fs::path& dir, const json& config) {
  const std::set<std::string> harmless = {"auto_mapping",      "base_model_name_or_path",
                                          "exclude_modules",   "inference_mode",
                                          "layers_pattern",    "layers_to_transform",
                                          "lora_alpha",        "lora_dropout",
                                          "megatron_core",     "peft_version",
                                          "qalora_group_size", "r",
                                          "revision",          "target_modules",
                                          "task_type"};
  // The other initialisations also change the source's weights.
  const std::map<std::string, std::set<json>> allowed = {
      {"peft_type", {"LORA"}},
      {"bias", {"none"}},
      {"init_lora_weights", {true, false, "gaussian", "orthogonal", "eva"}}};
  for (const auto& [key, value] : config.items()) {
    const auto choices = allowed.find(key);
    if (choices != allowed.end() ? choices->second.contains(value)
                                 : harmless.contains(key) || value.empty() || value == false) {
      continue;
    }
    Refuse(dir, std::format("{} has {}: {}; Temper trains plain LoRA only", kConfigName, key,
                            value.dump()));
  }
  if (!config.value("r", json()).is_number_integer() ||
      !config.value("lora_alpha", json()).is_number()) {
    Refuse(dir, std::format("{} needs the numbers r and lora_alpha", kConfigName));
  }
}

std::string LastName(const std::string& source) {
  return fs::path(source + "/").lexically_normal().parent_path().filename();
}

void RequireSameSource(const fs::path& dir, const json& config, const SourceModel& source,
                       const SourceName& name) {
  const json base = config.value("base_model_name_or_path", json());
  const std::string made_for = base.is_string() ? base.get<std::string>() : "";
  if (!fs::exists(dir / kOriginName)) {
    if (made_for.empty() ||
        strcasecmp(LastName(made_for).c_str(), LastName(name.source).c_str()) == 0) {
      return;
    }
    Refuse(dir, std::format("the adapter was made for {}, not {}; use that as model.source, or if "
                            "they are one model, correct base_model_name_or_path in {}",
                            made_for, name.source, kConfigName));
  }
  const json origin = ReadObject(dir, kOriginName);
  if (origin.value("version", json()) != kOriginVersion) {
    Refuse(dir, std::format("{} has a format that this Temper cannot read; upgrade", kOriginName));
  }
  if (origin.value("source_fingerprint", json()) != source.Fingerprint()) {
    Refuse(dir, std::format("the adapter was made for another model than {} now holds; use the "
                            "weights that {} had as model.source",
                            name.source, made_for));
  }
}

}  // namespace

SourceAdapter::SourceAdapter(fs::path dir, const SourceModel& source, const SourceName& name)
    : dir_(std::move(dir)) {
  const json config = ReadObject(dir_, kConfigName);
  RequirePlainLora(dir_, config);
  RequireSameSource(dir_, config, source, name);
  try {
    for (StoredTensor& tensor : ReadSafetensorsHeader(dir_ / kWeightsName)) {
      tensors_[tensor.name] = tensor;
    }
  } catch (const std::runtime_error& error) {
    throw JobError("model.adapter", error.what());
  }
  std::vector<std::string> modules = LinearModules(source.config());
  const std::string example = LoraAName(modules.front());
  std::erase_if(modules, [&](const std::string& m) { return !tensors_.contains(LoraAName(m)); });
  if (modules.empty()) {
    Refuse(dir_, std::format("the adapter was made for another model: it has no tensor like {}",
                             example));
  }
  lora_ = ResolveLora(source.config(), config["r"], config["lora_alpha"], modules);
  RequireShapes(source.config());
}

void SourceAdapter::RequireShapes(ModelConfig config) const {
  config.lora = lora_;
  const ParameterLayout layout(config);
  std::map<std::string, StoredTensor> rest = tensors_;
  for (const Parameter& parameter : layout.units[layout.matrix_unit].parameters) {
    const auto found = rest.extract(parameter.name);
    if (!found) Refuse(dir_, std::format("tensor {} is missing", parameter.name));
    const StoredTensor& tensor = found.mapped();
    if (tensor.shape != parameter.shape || FloatBytes(tensor.dtype) == 0) {
      Refuse(dir_, std::format("the adapter was made for another model: {} is {} {}, and this "
                               "model needs floats of shape {}",
                               tensor.name, tensor.dtype, json(tensor.shape).dump(),
                               json(parameter.shape).dump()));
    }
  }
  // PEFT saves a copy of an adapted head's frozen weight.
  rest.erase(std::format("{}{}.base_layer.weight", kPeftPrefix, kHeadModule));
  if (!rest.empty()) {
    Refuse(dir_, std::format("tensor {} belongs to no linear layer of this language model",
                             rest.begin()->first));
  }
}

void SourceAdapter::Read(const std::string& name, int64_t first, std::span<float> out) const {
  ReadFloats(File::Open(dir_ / kWeightsName), tensors_.at(name), first, out);
}

std::string SourceAdapter::Fingerprint() const {
  const File file = File::Open(dir_ / kWeightsName);
  Checksum checksum;
  for (const auto& [name, tensor] : tensors_) checksum.Add(name).Add(FirstBytes(file, tensor));
  return checksum.Hex();
}

void ExportAdapter(const SourceModel& source, const SourceName& name, const ModelConfig& config,
                   CheckpointReader& checkpoint, const fs::path& dir) {
  const ParameterLayout layout(config);
  std::vector<StoredTensor> tensors;
  for (const Parameter& parameter : layout.units[layout.matrix_unit].parameters) {
    tensors.push_back({parameter.name, "F32", parameter.shape, parameter.size * 4});
  }
  File out = File::Create(dir / kWeightsName);
  out.Append(SafetensorsHeader(tensors));
  for (const StoredTensor& tensor : tensors) {
    std::vector<float> values(tensor.size());
    checkpoint.Read(kMasterWeights, tensor.name, 0, values);
    out.Append(values.data(), tensor.bytes);
  }
  out.Sync();

  const LoraConfig& lora = config.lora.value();
  const auto whole_alpha = static_cast<int64_t>(lora.alpha);
  // With whole module names, PEFT refuses a model class that names them otherwise, where it would
  // else leave the adapter unused.
  json peft = {{"peft_type", "LORA"},
               {"task_type", "CAUSAL_LM"},
               {"base_model_name_or_path", name.source},
               {"revision", name.source.starts_with('/') ? json() : json(name.revision)},
               {"r", lora.rank},
               {"lora_alpha", static_cast<double>(whole_alpha) == lora.alpha ? json(whole_alpha)
                                                                             : json(lora.alpha)},
               {"lora_dropout", 0.0},
               {"bias", "none"},
               {"target_modules", lora.modules},
               {"inference_mode", true}};
  if (config.multimodal()) {
    // AutoModelForCausalLM would load the language model alone, under other names.
    peft["task_type"] = nullptr;
    peft["auto_mapping"] = {{"base_model_class", "Qwen3_5ForConditionalGeneration"},
                            {"parent_library", "transformers"}};
  }
  WriteFile(dir / kConfigName, peft.dump(2) + "\n");
  const json origin = {{"version", kOriginVersion}, {"source_fingerprint", source.Fingerprint()}};
  WriteFile(dir / kOriginName, origin.dump(2) + "\n");
}

}  // namespace temper::engine

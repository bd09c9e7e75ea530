#include "engine/families/config_keys.h"

#include <algorithm>

#include "engine/core/error.h"

namespace temper::engine {

void RefuseConfig(const std::string& reason) {
  throw JobError("model.source", "config.json: " + reason);
}

void ConfigKeys::RefuseValue(const std::string& key) const {
  RefuseConfig(std::format("{} cannot be {}", key, object_[key].dump()));
}

bool ConfigKeys::Has(const std::string& key) {
  known_.insert(key);
  return object_.contains(key) && !object_[key].is_null();
}

int64_t ConfigKeys::Size(const std::string& key, std::optional<int64_t> fallback) {
  const auto size = Get<int64_t>(key, fallback);
  if (size >= 1 && size <= (1 << 24) && (!Has(key) || object_[key].is_number_integer()))
    return size;
  RefuseConfig(
      std::format("{} cannot be {}", key, object_.value(key, nlohmann::json(size)).dump()));
}

ConfigKeys ConfigKeys::Object(const std::string& key) {
  if (Has(key) && !object_[key].is_object()) RefuseValue(key);
  return {Has(key) ? object_[key] : nlohmann::json::object(), path_ + key + "."};
}

void ConfigKeys::RequireOneOf(const std::string& key,
                              std::initializer_list<nlohmann::json> values) {
  if (!Has(key) || std::ranges::count(values, object_[key]) > 0) return;
  RefuseConfig(std::format("{} {} is not supported; {} is", key, object_[key].dump(),
                           values.begin()->dump()));
}

void ConfigKeys::WarnOfTheRest(std::vector<std::string>& warnings) const {
  constexpr int kMostNamed = 12;
  std::string names;
  int count = 0;
  for (const auto& [key, value] : object_.items()) {
    const bool names_a_token = key.ends_with("_token_id") || key.ends_with("_token_ids");
    if (known_.contains(key) || value.is_null() || key.starts_with('_') || names_a_token) continue;
    if (++count <= kMostNamed) names += (count > 1 ? ", " : "") + path_ + key.substr(0, 80);
  }
  if (count == 0) return;
  warnings.push_back(std::format(
      "config.json has settings that Temper does not know, and trains as if they were absent: "
      "{}{}; "
      "if one changes what the model computes, the result will be wrong",
      names, count > kMostNamed ? std::format(" and {} more", count - kMostNamed) : ""));
}

}  // namespace temper::engine

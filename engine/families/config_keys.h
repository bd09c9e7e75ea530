#ifndef TEMPER_ENGINE_FAMILIES_CONFIG_KEYS_H_
#define TEMPER_ENGINE_FAMILIES_CONFIG_KEYS_H_

#include <cstdint>
#include <format>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace temper::engine {

// Throws a JobError about config.json.
[[noreturn]] void RefuseConfig(const std::string& reason);

// One object of config.json. It remembers which keys were asked for, so that none that might change
// the maths goes unnoticed. A null counts as absent.
class ConfigKeys {
 public:
  // `path` is what messages put before a key, such as "text_config.".
  ConfigKeys(nlohmann::json object, std::string path)
      : object_(std::move(object)), path_(std::move(path)) {}

  bool Has(const std::string& key);
  // Whether the key is there, if only as a null.
  bool Mentions(const std::string& key) const { return object_.contains(key); }

  // Without a fallback, the key is required.
  template <typename T>
  T Get(const std::string& key, std::optional<T> fallback = std::nullopt) {
    if (!Has(key)) {
      if (!fallback) RefuseConfig(std::format("{} is missing", key));
      return *fallback;
    }
    try {
      return object_[key].get<T>();
    } catch (const nlohmann::json::type_error&) {
      RefuseValue(key);
    }
  }
  int64_t Size(const std::string& key, std::optional<int64_t> fallback = std::nullopt);
  // Empty if it is absent.
  ConfigKeys Object(const std::string& key);
  // Refuses any other value.
  void RequireOneOf(const std::string& key, std::initializer_list<nlohmann::json> values);
  // These change nothing that is trained.
  void Harmless(std::initializer_list<const char*> keys) {
    known_.insert(keys.begin(), keys.end());
  }

  // A warning for the keys that were never asked for, if there are any.
  void WarnOfTheRest(std::vector<std::string>& warnings) const;

 private:
  [[noreturn]] void RefuseValue(const std::string& key) const;

  nlohmann::json object_;
  std::string path_;
  std::set<std::string> known_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FAMILIES_CONFIG_KEYS_H_

#include "engine/formats/job_record.h"

#include <format>
#include <nlohmann/json.hpp>

#include "engine/core/error.h"

namespace temper::engine {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenChanges, trained, added, vocabulary_size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ExportRecord, last_step, step, stopped_early, files)

namespace {

constexpr int kVersion = 2;

}  // namespace

std::map<std::string, int64_t> ListSizes(const fs::path& dir) {
  std::map<std::string, int64_t> sizes;
  for (const auto& entry : fs::recursive_directory_iterator(dir)) {
    if (!entry.is_regular_file()) continue;
    sizes[entry.path().lexically_relative(dir)] = static_cast<int64_t>(entry.file_size());
  }
  return sizes;
}

JobRecord ReadJobRecord(const fs::path& path) {
  try {
    const auto json = nlohmann::json::parse(ReadFile(path));
    const int version = json.at("version");
    if (version < 1 || version > kVersion) {
      throw JobError(
          "output.dir",
          std::format("{} has format version {}, and this Temper reads up to version {}; upgrade",
                      path.string(), version, kVersion));
    }
    JobRecord record{json.at("job_id"), json.at("attempt"),
                     ReadIdentity(json.at("identity"), version)};
    record.knows_exports = version > 1;
    if (version == 1) return record;
    record.preparation = json.at("preparation");
    record.tokens = json.at("tokens");
    json.at("exports").get_to(record.exports);
    return record;
  } catch (const nlohmann::json::exception& error) {
    throw JobError("output.dir", std::format("{} is damaged: {}", path.string(), error.what()));
  }
}

void WriteJobRecord(const JobRecord& record, const fs::path& path) {
  const nlohmann::json json = {{"version", kVersion},
                               {"job_id", record.job_id},
                               {"attempt", record.attempt},
                               {"identity", record.identity.values},
                               {"preparation", record.preparation},
                               {"tokens", record.tokens},
                               {"exports", record.exports}};
  WriteFile(path, json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

}  // namespace temper::engine

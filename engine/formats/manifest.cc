#include "engine/formats/manifest.h"

#include <algorithm>
#include <format>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "engine/core/checksum.h"
#include "engine/core/error.h"
#include "engine/core/progress.h"
#include "engine/formats/file_hashes.h"

namespace temper::engine {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Range, tensor, first, size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Part, file, bytes, checksum, ranges)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(EvalHistory, best_step, best_loss, since_best, data)

namespace {

void VerifyPart(const fs::path& dir, const Manifest::Part& part) {
  const fs::path path = dir / part.file;
  const File file = File::Open(path);
  if (file.Size() != part.bytes) {
    throw DamagedFile(
        std::format("{} has {} bytes, not {}", path.string(), file.Size(), part.bytes));
  }
  Checksum checksum;
  std::string chunk;
  for (int64_t at = 0; at < part.bytes; at += kChunkElements) {
    chunk.resize(std::min(kChunkElements, part.bytes - at));
    file.Read(at, chunk.data(), std::ssize(chunk));
    checksum.Add(chunk);
    NoteProgress();
  }
  if (checksum.Hex() != part.checksum) {
    throw DamagedFile(path.string() + " does not match its checksum");
  }
}

}  // namespace

void WriteManifest(const fs::path& dir, const Manifest& manifest) {
  nlohmann::json json = {{"version", kCheckpointVersion},
                         {"step", manifest.step},
                         {"job", manifest.job.values},
                         {"parts", manifest.parts},
                         {"evals", manifest.evals}};
  // Over the compact form of the rest, with its keys sorted.
  json["checksum"] = Checksum().Add(json.dump()).Hex();
  WriteFile(dir / "manifest.json", json.dump());
}

Manifest ReadManifest(const fs::path& dir) {
  const fs::path path = dir / "manifest.json";
  auto json = nlohmann::json::parse(ReadFile(path), nullptr, /*allow_exceptions=*/false);
  const nlohmann::json stated = json.contains("checksum") ? json["checksum"] : nullptr;
  if (stated.is_null() || (json.erase("checksum"), stated != Checksum().Add(json.dump()).Hex())) {
    throw DamagedFile(path.string() + " does not match its checksum");
  }
  if (json["version"] != 1 && json["version"] != kCheckpointVersion) {
    throw JobError(
        "output.dir",
        std::format("{} has format version {}, and this Temper reads up to version {}; upgrade",
                    path.string(), json["version"].dump(), kCheckpointVersion));
  }
  Manifest manifest{json["step"], ReadIdentity(json["job"], json["version"]), json["parts"],
                    json["evals"]};
  for (const Manifest::Part& part : manifest.parts) {
    if (fs::path(part.file).has_parent_path()) {
      throw DamagedFile(path.string() + " names a file outside its folder");
    }
  }
  return manifest;
}

CheckpointReader::CheckpointReader(fs::path dir)
    : dir_(std::move(dir)), manifest_(ReadManifest(dir_)), stamp_(Stamp()) {
  for (const Manifest::Part& part : manifest_.parts) {
    for (const Manifest::Range& range : part.ranges) {
      ranges_.emplace(range.tensor, std::pair(part.file, range));
    }
  }
}

std::string CheckpointReader::Stamp() const {
  std::vector<fs::path> paths;
  paths.reserve(manifest_.parts.size());
  for (const Manifest::Part& part : manifest_.parts) paths.push_back(dir_ / part.file);
  return StampOf(paths);
}

void CheckpointReader::Verify(int worker, int workers) const {
  for (size_t i = worker; i < manifest_.parts.size(); i += workers) {
    VerifyPart(dir_, manifest_.parts[i]);
  }
}

void CheckpointReader::RequireUnchanged() const {
  try {
    // A new owner or a new link changes the stamp too.
    if (Stamp() != stamp_) Verify();
  } catch (const std::exception& error) {
    if (!ShowsDamage(error)) throw;
    throw Error(Owner::kPassing, Cause::kOther,
                std::format("the checkpoint changed while it was being read: {}", error.what()));
  }
}

const StoredTensor& CheckpointReader::Find(const std::string& file, const std::string& name) {
  auto& header = headers_[file];
  if (header.empty()) {
    for (const StoredTensor& tensor : ReadSafetensorsHeader(dir_ / file))
      header[tensor.name] = tensor;
  }
  return header.at(name);
}

void CheckpointReader::Read(Field field, const std::string& tensor, int64_t first,
                            std::span<float> out) {
  int64_t found = 0;
  for (auto [entry, last] = ranges_.equal_range(tensor); entry != last; ++entry) {
    const auto& [file, range] = entry->second;
    const int64_t begin = std::max(first, range.first);
    const int64_t end = std::min(first + std::ssize(out), range.first + range.size);
    if (begin >= end) continue;
    ReadFloats(File::Open(dir_ / file), Find(file, StoredName(field, tensor)), begin - range.first,
               out.subspan(begin - first, end - begin));
    found += end - begin;
  }
  if (found != std::ssize(out)) {
    throw JobError("output.dir", std::format("{} lacks part of {}", dir_.string(), tensor));
  }
}

}  // namespace temper::engine

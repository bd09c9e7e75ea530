#include "engine/job/dataset.h"

#include <sys/mman.h>

#include <algorithm>
#include <format>
#include <future>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/core/error.h"
#include "engine/formats/file_hashes.h"
#include "kernels/seeded_normal.h"

namespace temper::engine {
namespace {

constexpr int kShardVersion = 2;
constexpr int32_t kIgnored = -100;

[[noreturn]] void Damaged(const fs::path& dir, const std::string& reason) {
  throw StaleInputs(
      std::format("the prepared data in {} is gone or damaged: {}", dir.string(), reason));
}

template <typename T>
std::shared_ptr<const T[]> Map(const fs::path& dir, const char* name, int64_t count) {
  const File file = File::Open(dir / name);
  const int64_t bytes = count * static_cast<int64_t>(sizeof(T));
  if (file.Size() != bytes) Damaged(dir, std::format("{} is not {} bytes long", name, bytes));
  if (bytes == 0) return nullptr;
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (data == MAP_FAILED) ThrowErrno("cannot map " + (dir / name).string());
  return {static_cast<const T*>(data), [data, bytes](const T*) { munmap(data, bytes); }};
}

}  // namespace

Dataset::Dataset(PreparedData prepared) : prepared_(std::move(prepared)) {
  try {
    Exists(prepared_.dir / "manifest.json");
    Open();
  } catch (const nlohmann::json::exception& error) {
    Damaged(prepared_.dir, error.what());
  } catch (const std::exception& error) {
    if (!ShowsDamage(error)) throw;
    Damaged(prepared_.dir, error.what());
  }
}

void Dataset::Open() {
  const fs::path& dir = prepared_.dir;
  const auto manifest = nlohmann::json::parse(ReadFile(dir / "manifest.json"), nullptr, false);
  if (const int version = manifest.is_object() ? manifest.value("version", 0) : 0;
      version < 1 || version > kShardVersion) {
    Damaged(dir, std::format("manifest.json is not of a version from 1 to {}", kShardVersion));
  }
  const auto sequences = manifest.value<int64_t>("examples", 0);
  const auto tokens = manifest.value<int64_t>("tokens", 0);
  pairs_ = manifest.value("pairs", false);
  if (sequences < 0 || tokens < 0 || sequences % sequences_each() != 0) {
    Damaged(dir, "manifest.json has an impossible count");
  }
  offsets_ = Map<int64_t>(dir, "offsets.bin", sequences + 1);
  ids_ = Map<int32_t>(dir, "ids.bin", tokens);
  labels_ = Map<int32_t>(dir, "labels.bin", tokens);
  if (manifest.value("weighted", false)) weights_ = Map<float>(dir, "weights.bin", tokens);
  if (!prepared_.origins_hash.empty()) origins_ = Map<Origin>(dir, "origins.bin", sequences);
  if (offsets_[0] != 0 || offsets_[sequences] != tokens) Damaged(dir, "offsets miss some tokens");
  lengths_.resize(sequences / sequences_each());
  for (int64_t s = 0; s < sequences; ++s) {
    if (Length(s) <= 0) Damaged(dir, "offsets do not ascend");
    lengths_[s / sequences_each()] += static_cast<int32_t>(Length(s));
  }
}

void Dataset::Verify() const {
  const auto hash = [](const auto& values, int64_t count) {
    return std::async(
        std::launch::async, Sha256,
        std::string_view(reinterpret_cast<const char*>(values.get()), count * sizeof(values[0])));
  };
  const int64_t tokens = offsets_[sequences()];
  std::vector<std::future<std::string>> hashes;
  hashes.push_back(hash(offsets_, sequences() + 1));
  hashes.push_back(hash(ids_, tokens));
  hashes.push_back(hash(labels_, tokens));
  if (weights_) hashes.push_back(hash(weights_, tokens));
  std::string digests;
  for (auto& each : hashes) digests += each.get();
  if (pairs_) digests += "pairs";
  if (Hex(Sha256(digests)) != prepared_.fingerprint ||
      (origins_ && Hex(hash(origins_, sequences()).get()) != prepared_.origins_hash)) {
    Damaged(prepared_.dir, "it does not have its hash");
  }
}

int64_t Dataset::CountTargets(int64_t sequence) const {
  return std::count_if(labels_.get() + offsets_[sequence] + 1,
                       labels_.get() + offsets_[sequence + 1],
                       [](int32_t label) { return label != kIgnored; });
}

void Dataset::AddSequence(int64_t sequence, const RowShape& shape, Pack& pack) const {
  const auto checked = [&](int32_t id) {
    if (id < 0 || id >= shape.vocab) {
      Damaged(prepared_.dir,
              std::format("token id {} is outside the vocabulary of {}", id, shape.vocab));
    }
    return id;
  };
  const int64_t end = offsets_[sequence + 1];
  for (int64_t at = offsets_[sequence]; at < end; ++at) {
    if (at + 1 < end && labels_[at + 1] != kIgnored) {
      pack.target_rows.push_back(static_cast<int32_t>(pack.ids.size()));
      pack.target_ids.push_back(checked(labels_[at + 1]));
      if (weights_) pack.target_weights.push_back(weights_[at + 1]);
    }
    pack.ids.push_back(checked(ids_[at]));
    if (shape.keyed) pack.keys.push_back(static_cast<int32_t>(kernels::SeededBits(0, at)));
  }
  pack.bounds.push_back(static_cast<int32_t>(pack.ids.size()));
}

Pack Dataset::MakePack(std::span<const int32_t> examples, const RowShape& shape) const {
  Pack pack;
  pack.bounds = {0};
  for (const int32_t example : examples) {
    for (int64_t s = 0; s < sequences_each(); ++s) {
      AddSequence(example * sequences_each() + s, shape, pack);
    }
  }
  const int64_t length = shape.Padded(pack.bounds.back());
  if (length > pack.bounds.back()) {
    pack.ids.resize(length, 0);
    if (shape.keyed) pack.keys.resize(length, 0);
    pack.bounds.push_back(static_cast<int32_t>(length));
    pack.padded = true;
  }
  return pack;
}

}  // namespace temper::engine

#include "engine/ops/cuda/device_pack.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "engine/ops/cuda/delta_shape.h"

namespace temper::engine::cuda_ops {
namespace {

using Table = std::vector<int32_t>;

bool Rises(const Table& values) {
  return std::ranges::adjacent_find(values, std::greater_equal{}) == values.end();
}

bool AllBelow(const Table& values, int64_t limit) {
  return std::ranges::all_of(values, [&](int32_t value) { return value >= 0 && value < limit; });
}

Table Positions(const Pack& pack) {
  Table positions(pack.ids.size());
  for (size_t e = 0; e + 1 < pack.bounds.size(); ++e) {
    std::iota(positions.begin() + pack.bounds[e], positions.begin() + pack.bounds[e + 1], 0);
  }
  return positions;
}

Table TargetOfRow(const Pack& pack) {
  Table targets(pack.ids.size(), -1);
  for (int32_t i = 0; i < std::ssize(pack.target_rows); ++i) targets[pack.target_rows[i]] = i;
  return targets;
}

kernels::RowRuns AddRuns(const Table& ids, int64_t padding_id, Uploader& uploader) {
  Table rows(ids.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::erase_if(rows, [&](int32_t row) { return ids[row] == padding_id; });
  std::ranges::stable_sort(rows, {}, [&](int32_t row) { return ids[row]; });
  Table starts;
  for (int32_t i = 0; i < std::ssize(rows); ++i) {
    if (i == 0 || ids[rows[i]] != ids[rows[i - 1]]) starts.push_back(i);
  }
  const int64_t count = std::ssize(starts);
  starts.push_back(static_cast<int32_t>(rows.size()));
  return {uploader.Add(ids), uploader.Add(rows), uploader.Add(starts), count};
}

int64_t DeltaTableSize(const OpsShape& shape, int64_t tokens) {
  return HasDelta(shape) ? kernels::GatedDeltaTableSize(DeltaShape(shape, tokens)) : 0;
}

}  // namespace

int64_t DevicePackSize(const OpsShape& shape) {
  constexpr int kTablesByToken = 8;
  return kTablesByToken * Uploader::Room(shape.max_tokens + 1) +
         Uploader::Room(DeltaTableSize(shape, shape.max_tokens));
}

void CheckPack(const OpsShape& shape, const Pack& pack) {
  const int64_t tokens = std::ssize(pack.ids);
  Require(tokens <= shape.max_tokens, "a pack of at most max_tokens ids");
  Require(pack.keys.empty() || pack.keys.size() == pack.ids.size(), "a key for each id, or none");
  Require(pack.bounds.size() >= 2 && pack.bounds.front() == 0 && pack.bounds.back() == tokens &&
              Rises(pack.bounds),
          "bounds that rise from 0 to the pack's length");
  Require(pack.target_rows.size() == pack.target_ids.size() && Rises(pack.target_rows) &&
              AllBelow(pack.target_rows, tokens),
          "target rows that rise within the pack, each with an id");
  Require(AllBelow(pack.ids, shape.vocab) && AllBelow(pack.target_ids, shape.vocab),
          "ids within the vocabulary");
}

DevicePack AddPack(const OpsShape& shape, const Pack& pack, Uploader& uploader) {
  const int64_t tokens = std::ssize(pack.ids);
  Table delta_table(DeltaTableSize(shape, tokens));
  const int cut_examples = HasDelta(shape) ? kernels::FillGatedDeltaTable(DeltaShape(shape, tokens),
                                                                          pack.bounds, delta_table)
                                           : 0;
  return {.size = tokens,
          .positions = uploader.Add(Positions(pack)),
          .tokens = AddRuns(pack.ids, shape.padding_id, uploader),
          .target_rows = uploader.Add(pack.target_rows),
          .target_ids = uploader.Add(pack.target_ids),
          .target_of_row = uploader.Add(TargetOfRow(pack)),
          .targets = std::ssize(pack.target_rows),
          .keys = pack.keys.empty() ? nullptr : uploader.Add(pack.keys),
          .delta_table = uploader.Add(delta_table),
          .cut_examples = cut_examples};
}

}  // namespace temper::engine::cuda_ops

#include "engine/job/packing.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "engine/core/tensor.h"
#include "kernels/seeded_normal.h"

namespace temper::engine {
namespace {

// Large enough to fill packs well, and small enough that epochs pair examples differently.
constexpr int64_t kWindow = 8192;

// std::shuffle's result differs between libraries.
template <typename T>
void Shuffle(std::vector<T>& items, uint64_t seed) {
  for (size_t i = items.size(); i > 1; --i) {
    std::swap(items[i - 1], items[kernels::SeededBits(seed, i) % i]);
  }
}

void PackWindow(std::span<int32_t> window, std::span<const int32_t> lengths, int64_t capacity,
                Packs& packs) {
  std::ranges::stable_sort(window, [&](int32_t a, int32_t b) { return lengths[a] > lengths[b]; });
  std::multimap<int64_t, size_t> packs_by_room;
  for (const int32_t example : window) {
    auto tightest = packs_by_room.lower_bound(lengths[example]);
    if (tightest == packs_by_room.end()) {
      tightest = packs_by_room.emplace(capacity, packs.size());
      packs.emplace_back();
    }
    auto node = packs_by_room.extract(tightest);
    packs[node.mapped()].push_back(example);
    node.key() -= lengths[example];
    packs_by_room.insert(std::move(node));
  }
}

}  // namespace

Packs PackEpoch(std::span<const int32_t> lengths, int64_t capacity, uint32_t seed, int epoch) {
  const uint64_t stream = kernels::SeededBits(seed, epoch);
  std::vector<int32_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  Shuffle(order, stream);

  Packs packs;
  const int64_t count = std::ssize(order);
  const int64_t windows = CeilDiv(count, kWindow);
  for (int64_t w = 0; w < windows; ++w) {
    PackWindow({order.begin() + count * w / windows, order.begin() + count * (w + 1) / windows},
               lengths, capacity, packs);
  }
  Shuffle(packs, ~stream);
  return packs;
}

int64_t PaddedSlots(std::span<const int32_t> lengths, int64_t capacity) {
  int64_t batches = 0;
  int64_t rows = 0;
  int64_t longest = 0;
  for (const int64_t length : lengths) {
    if (rows == 0 || (rows + 1) * std::max(longest, length) > capacity) {
      ++batches;
      rows = longest = 0;
    }
    ++rows;
    longest = std::max(longest, length);
  }
  return batches * capacity;
}

}  // namespace temper::engine

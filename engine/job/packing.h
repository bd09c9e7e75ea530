// Which examples share a row. A checkpoint's position in the data means something only under the
// packing that it was saved with, so any change to these results needs a new kPackingVersion.
#ifndef TEMPER_ENGINE_JOB_PACKING_H_
#define TEMPER_ENGINE_JOB_PACKING_H_

#include <cstdint>
#include <span>
#include <vector>

namespace temper::engine {

inline constexpr int kPackingVersion = 1;

// Each pack lists its examples.
using Packs = std::vector<std::vector<int32_t>>;

// Shuffles the examples, packs each window of them by best-fit decreasing, and shuffles the packs,
// so that length does not drift over the epoch. No example may be longer than `capacity`.
Packs PackEpoch(std::span<const int32_t> lengths, int64_t capacity, uint32_t seed, int epoch);

// The slots that the examples take when each micro-batch, filled in order, is padded to its
// longest example and costs `capacity`.
int64_t PaddedSlots(std::span<const int32_t> lengths, int64_t capacity);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_JOB_PACKING_H_

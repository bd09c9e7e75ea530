// What the two kernels that keep queries resident share. A warpgroup has 64 of the 128 queries, and
// blocks of keys stream past from the diagonal back to the example's start, so only a warpgroup's
// first block needs a mask. It also hides whatever follows the example.
#ifndef TEMPER_KERNELS_ATTENTION_QUERY_SIDE_CUH_
#define TEMPER_KERNELS_ATTENTION_QUERY_SIDE_CUH_

#include "kernels/attention/pipeline.cuh"

namespace temper::kernels::attention {

constexpr int KeyBlockRows(int head_dim) { return head_dim <= 128 ? 128 : 64; }

template <int kBlockRows>
TEMPER_DEVICE int KeyBlocks(const Work& work) {
  return (min(work.offset + kQueryTileRows, work.length) + kBlockRows - 1) / kBlockRows;
}

// Streams a tile of each of the two maps for each block of keys.
template <int kBlockRows, typename Loader>
TEMPER_DEVICE void LoadKeyBlocks(Loader loader, const Schedule& schedule,
                                 const CUtensorMap (&maps)[2], int heads_per_key) {
  for (Work work; (work = loader.Claim(schedule)).length > 0;) {
    const int last = KeyBlocks<kBlockRows>(work) - 1;
    for (int block = last; block >= 0; --block) {
      for (const CUtensorMap& map : maps) {
        loader.Stream(map, work.first + block * kBlockRows, work.head / heads_per_key);
      }
      // The streamed slots come free sooner than the resident ones.
      if (block == last) loader.Announce(work);
    }
  }
  loader.Announce({});
}

// Skips the blocks that the 64 queries from `row` on do not see, and returns how many are left.
template <int kBlockRows, typename Reader>
TEMPER_DEVICE int SkipUnseenBlocks(Reader& reader, const Work& work, int row) {
  const int seen = row < work.length ? row / kBlockRows + 1 : 0;
  for (int block = KeyBlocks<kBlockRows>(work); block > seen; --block) reader.SkipStep();
  return seen;
}

template <int kBlockRows>
TEMPER_DEVICE void MaskLaterKeys(Accumulator<kBlockRows>& scores, int row) {
  Mask</*kAbove=*/true>(scores, row % kBlockRows);
}

}  // namespace temper::kernels::attention

#endif  // TEMPER_KERNELS_ATTENTION_QUERY_SIDE_CUH_

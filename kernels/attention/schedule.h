// How attention's work is cut into tiles, and how kernels find them in a table.
#ifndef TEMPER_KERNELS_ATTENTION_SCHEDULE_H_
#define TEMPER_KERNELS_ATTENTION_SCHEDULE_H_

#include <cstdint>
#include <span>

namespace temper::kernels::attention {

inline constexpr int kQueryTileRows = 128;
// With heads of 256, one warpgroup's registers cannot hold both dk and dv, so two share 64 rows.
constexpr int KeyTileRows(int head_dim) { return head_dim <= 128 ? 128 : 64; }

// Some rows of one example.
struct Span {
  int32_t first = 0;   // The example's first token.
  int32_t length = 0;  // The example's.
  int32_t offset = 0;  // The tile's first row, counted from `first`.
};
inline constexpr int kSpanSize = sizeof(Span) / sizeof(int32_t);

// Each span of a table, for each of `heads` heads.
struct Schedule {
  Schedule(std::span<int32_t> table, int head_count)
      : counter(reinterpret_cast<uint32_t*>(table.data())),
        spans(reinterpret_cast<const Span*>(table.data() + 1)),
        heads(head_count),
        size(table.size() / kSpanSize * head_count) {}

  uint32_t* counter;
  const Span* spans;
  uint32_t heads;
  uint32_t size;
};

}  // namespace temper::kernels::attention

#endif  // TEMPER_KERNELS_ATTENTION_SCHEDULE_H_

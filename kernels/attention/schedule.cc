#include "kernels/attention/schedule.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "kernels/attention/attention.h"

namespace temper::kernels {
namespace {

using attention::Span;

// These two affect only the balance.
constexpr int64_t kSms = 132;
constexpr int64_t kRowsWorthOfOverhead = 128;

// Examples go one after another, so that each stays in the L2 cache while its tiles run. But a
// tile is brought forward if it would otherwise still be running when the rest are done.
// `streamed_rows` is the length of a tile's loop.
AttentionTable Order(std::span<const int32_t> bounds, int rows, int heads, auto streamed_rows) {
  struct Entry {
    Span span;
    int64_t cost = 0;
    int64_t start = 0;  // As the cost of all that comes before it.
  };
  std::vector<Entry> entries;
  for (size_t e = 0; e + 1 < bounds.size(); ++e) {
    const int32_t length = bounds[e + 1] - bounds[e];
    for (Span span = {bounds[e], length, 0}; span.offset < length; span.offset += rows) {
      entries.push_back({span, (streamed_rows(span) + kRowsWorthOfOverhead) * heads});
    }
  }
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) {
    return std::tuple(-entry.span.length, entry.span.first, -entry.cost);
  });
  int64_t total = 0;
  for (Entry& entry : entries) entry.start = std::exchange(total, total + entry.cost);
  std::ranges::stable_sort(entries, {}, [&](const Entry& entry) {
    return std::min(entry.start, total - 2 * kSms * entry.cost / heads);
  });

  AttentionTable table = {0};
  for (const Entry& entry : entries) {
    table.insert(table.end(), {entry.span.first, entry.span.length, entry.span.offset});
  }
  return table;
}

}  // namespace

AttentionTable QueryTiles(const AttentionShape& shape, std::span<const int32_t> bounds) {
  return Order(bounds, attention::kQueryTileRows, shape.heads, [](const Span& span) {
    return std::min(span.offset + attention::kQueryTileRows, span.length);
  });
}

AttentionTable KeyTiles(const AttentionShape& shape, std::span<const int32_t> bounds) {
  return Order(bounds, attention::KeyTileRows(shape.head_dim), shape.kv_heads,
               [](const Span& span) { return span.length - span.offset; });
}

int64_t MaxAttentionTableSize(int64_t tokens) { return 1 + attention::kSpanSize * tokens; }

}  // namespace temper::kernels

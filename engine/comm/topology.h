#ifndef TEMPER_ENGINE_COMM_TOPOLOGY_H_
#define TEMPER_ENGINE_COMM_TOPOLOGY_H_

#include <algorithm>
#include <cstdint>

#include "engine/model/parameters.h"

namespace temper::engine {

// Each run of `group` consecutive ranks shares one copy of the state.
struct Topology {
  int rank = 0;
  int ranks = 1;
  int group = 1;

  bool sharded() const { return group > 1; }
  int shard() const { return rank % group; }
  int replica() const { return rank / group; }
  int replicas() const { return ranks / group; }
};

// A rank's part of a unit: elements `first` to `first + size`, in room for `capacity`.
struct Shard {
  int64_t first = 0;
  int64_t size = 0;
  int64_t capacity = 0;
};

inline Shard ShardOf(const ParameterLayout& layout, int unit, const Topology& topology) {
  const int64_t size = layout.units[unit].size;
  if (layout.Whole(unit)) return {0, size, size};
  const int64_t capacity = RoundUp(CeilDiv(size, topology.group), 128);
  const int64_t first = std::min(size, capacity * topology.shard());
  return {first, std::min(capacity, size - first), capacity};
}

// The part of one of the source's tensors that lies in a shard.
struct Piece {
  const Parameter* parameter;
  int unit;
  int64_t first;  // In the flattened tensor.
  int64_t size;
  int64_t offset;  // In the shard.
};

inline std::vector<Piece> PiecesOf(const ParameterLayout& layout, const Topology& topology) {
  std::vector<Piece> pieces;
  for (int unit = 0; unit < std::ssize(layout.units); ++unit) {
    const Shard shard = ShardOf(layout, unit, topology);
    for (const Parameter& parameter : layout.units[unit].parameters) {
      const int64_t first = std::max(parameter.offset, shard.first);
      const int64_t end = std::min(parameter.offset + parameter.size, shard.first + shard.size);
      if (first >= end) continue;
      pieces.push_back(
          {&parameter, unit, first - parameter.offset, end - first, first - shard.first});
    }
  }
  return pieces;
}

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_COMM_TOPOLOGY_H_

#ifndef TEMPER_ENGINE_COMM_TOPOLOGY_H_
#define TEMPER_ENGINE_COMM_TOPOLOGY_H_

#include <algorithm>
#include <cstdint>

#include "engine/core/tensor.h"

namespace temper::engine {

// A rank's part of a flat tensor: elements `first` to `first + size`, in room for `capacity`.
struct Shard {
  int64_t first = 0;
  int64_t size = 0;
  int64_t capacity = 0;
};

// The ranks that a collective joins.
enum class Peers : uint8_t {
  kGroup,     // Those that share this rank's copy of the state.
  kReplicas,  // Those that hold the same shard.
  kHost,
  kAll,
};

// Ranks first, first + stride and so on.
struct PeerSet {
  int first;
  int stride;
  int count;
  int own;  // This rank's place among them.
};

// Each run of `group` consecutive ranks shares one copy of the state.
struct Topology {
  int rank = 0;
  int ranks = 1;
  int group = 1;
  int per_host = 1;  // 1 also where the hosts differ in that.

  bool sharded() const { return group > 1; }
  int shard() const { return rank % group; }
  int replicas() const { return ranks / group; }

  Shard ShardOf(int64_t size) const {
    const int64_t capacity = RoundUp(CeilDiv(size, group), 128);
    const int64_t first = std::min(size, capacity * shard());
    return {first, std::min(capacity, size - first), capacity};
  }

  PeerSet SetOf(Peers peers) const {
    if (peers == Peers::kReplicas) return {shard(), group, replicas(), rank / group};
    const int count = peers == Peers::kGroup ? group : peers == Peers::kHost ? per_host : ranks;
    return {rank - rank % count, 1, count, rank % count};
  }

  bool CrossesHosts(Peers peers) const {
    const PeerSet set = SetOf(peers);
    return set.count > 1 && per_host % (set.count * set.stride) != 0;
  }
  // A collective's share of a network's bus bandwidth: a host's replica sets all use it at once.
  double LinkShare(Peers peers) const {
    return peers == Peers::kReplicas && CrossesHosts(peers) ? 1.0 / std::min(group, per_host) : 1;
  }
  // What each rank sends in a ring's gather or reduce-scatter of so many bytes in all.
  double RingBytes(Peers peers, double bytes) const {
    return bytes * (SetOf(peers).count - 1) / SetOf(peers).count;
  }
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_COMM_TOPOLOGY_H_

// A placement says where one FSDP unit's state lives, and how it reaches the model. One kind holds
// a rank's shard, and others wrap that to join it with other ranks'.
#ifndef TEMPER_ENGINE_STATE_PLACEMENT_H_
#define TEMPER_ENGINE_STATE_PLACEMENT_H_

#include <memory>
#include <vector>

#include "engine/comm/communicator.h"
#include "engine/device/streams.h"
#include "engine/state/state_memory.h"

namespace temper::engine {

// Where a pass through the model stands in its step.
struct Pass {
  bool first = true;
  bool last = true;
};

// Everything is queued on Streams, between its Fork and Join. Nothing is released: a buffer is
// free once the work that uses it has ended, which Streams knows.
class Placement {
 public:
  virtual ~Placement() = default;

  // On the device: the weights after Fetch, and the place for a pass's gradients.
  virtual Tensor Weights() const = 0;
  virtual Tensor Gradients() const = 0;

  // `again`: they have been fetched before in this step.
  virtual void Fetch(bool again) = 0;
  // Brings the sums of the earlier passes, if this one adds to them.
  virtual void FetchGradients(Pass pass) = 0;
  virtual Write WriteOf(Pass pass) const = 0;
  // Takes what the pass wrote to Gradients() home.
  virtual void Reduce(Pass pass) = 0;

  // total += scale * the sum of the squares of this rank's gradients.
  virtual void AddSquares(double scale, Tensor total) = 0;
  virtual void Update(const AdamStep& step, Tensor squared_norm) = 0;
};

// What a placement works with. All of it must outlive the placement.
struct PlacementSite {
  const UnitMemory& unit;
  const StateMemory& all;
  const Topology& topology;
  Streams& streams;
  Ops& ops;
  Communicator* communicator;
};

// This rank's shard, all on the device or partly on the host. `trained` counts from the shard's
// start, and `first` is the shard's place in its unit.
std::unique_ptr<Placement> PlaceOnDevice(const PlacementSite& site, int64_t first,
                                         std::vector<Stretch> trained);
std::unique_ptr<Placement> PlaceOnHost(const PlacementSite& site, int64_t first,
                                       std::vector<Stretch> trained, Offloaded offloaded);

// Sums a step's gradients over the ranks that hold the same shard.
std::unique_ptr<Placement> Replicate(const PlacementSite& site, std::unique_ptr<Placement> shard);
// Gathers the whole unit from a group's shards, and reduce-scatters its gradients.
std::unique_ptr<Placement> ShardOverGroup(const PlacementSite& site,
                                          std::unique_ptr<Placement> shard, bool reduces_once);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STATE_PLACEMENT_H_

#ifndef TEMPER_ENGINE_COMM_COMMUNICATOR_H_
#define TEMPER_ENGINE_COMM_COMMUNICATOR_H_

#include <memory>
#include <string>

#include "engine/comm/store.h"
#include "engine/comm/topology.h"
#include "engine/core/tensor.h"
#include "engine/device/device.h"

namespace temper::engine {

class CudaDevice;

// The ranks that a collective joins.
enum class Peers : uint8_t {
  kGroup,     // Those that share this rank's copy of the state.
  kReplicas,  // Those that hold the same shard.
  kAll,
};

// Collectives on contiguous tensors. Every rank must make the same calls in the same order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // On the communication stream. `whole` is the peers' shards, one after another.
  virtual void Gather(Peers peers, Tensor shard, Tensor whole) = 0;
  // On the communication stream, within the group, in fp32. May spoil `whole`.
  virtual void ReduceScatter(Tensor whole, Write write, Tensor shard) = 0;
  // Sums in place, in fp32 or fp64.
  virtual void AllReduce(Peers peers, Tensor values, Stream stream) = 0;
  // On the compute stream, within the group, in place in fp32.
  virtual void Maximise(Tensor values) = 0;

  // Throws if a collective that was queued has failed.
  virtual void Check() {}
  // How the collectives so far have travelled.
  virtual std::string Transport() = 0;
};

// Who this rank's peers are: first, first + stride and so on.
struct PeerSet {
  PeerSet(const Topology& topology, Peers peers) : count(topology.ranks), own(topology.rank) {
    if (peers == Peers::kGroup) {
      first = topology.replica() * topology.group;
      count = topology.group;
      own = topology.shard();
    } else if (peers == Peers::kReplicas) {
      first = topology.shard();
      stride = topology.group;
      count = topology.replicas();
      own = topology.replica();
    }
  }

  int first = 0;
  int stride = 1;
  int count;
  int own;  // This rank's place among them.
};

// For CPU ranks: all data passes through the store. Sums are taken in rank order.
std::unique_ptr<Communicator> MakeStoreCommunicator(const Topology& topology, Store& store);

std::unique_ptr<Communicator> MakeNcclCommunicator(const Topology& topology, Store& store,
                                                   CudaDevice& device);

// Moves the bytes in this device's memory that real collectives would, and reaches no other rank: a
// gather fills its buffer with copies of the shard, and a reduce-scatter sums the buffer's slices.
std::unique_ptr<Communicator> MakeRehearsalCommunicator(Device& device);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_COMM_COMMUNICATOR_H_

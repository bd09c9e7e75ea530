#include <nccl.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <format>
#include <stdexcept>

#include "engine/comm/communicator.h"
#include "engine/comm/nccl_log.h"
#include "engine/core/error.h"
#include "engine/device/cuda_device.h"
#include "kernels/collective/collective.h"

namespace temper::engine {
namespace {

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const Topology& topology, Store& store, CudaDevice& device)
      : topology_(topology), device_(device) {
    // Unless the operator chose one, NCCL listens on the interface that reaches rank 0.
    setenv("NCCL_SOCKET_IFNAME", ("=" + store.Interface()).c_str(), /*overwrite=*/0);
    for (const Peers peers : {Peers::kAll, Peers::kGroup, Peers::kReplicas}) {
      const PeerSet set(topology, peers);
      if (peers != Peers::kAll && set.count == topology.ranks) {
        Of(peers) = Of(Peers::kAll);
      } else if (set.count > 1) {
        Of(peers) = Join(set, std::format("nccl/{}/{}", static_cast<int>(peers), set.first), store);
      }
    }
  }

  void Gather(Peers peers, Tensor shard, Tensor whole) override {
    Require(ncclAllGather(shard.data, whole.data, shard.bytes(), ncclUint8, Of(peers).get(),
                          device_.stream(Stream::kCommunication)),
            "gathering weights");
  }

  // A step's first result lands in the shard itself. Later ones land in this rank's slice of the
  // buffer, and are added from there.
  void ReduceScatter(Tensor whole, Write write, Tensor shard) override {
    cudaStream_t stream = device_.stream(Stream::kCommunication);
    const Tensor result =
        write == Write::kAdd ? whole.Cols(topology_.shard() * shard.cols, shard.cols) : shard;
    Require(ncclReduceScatter(whole.data, result.data, shard.cols, ncclFloat32, ncclSum,
                              Of(Peers::kGroup).get(), stream),
            "reducing gradients");
    if (write == Write::kOverwrite) return;
    CheckCudaCall(
        kernels::SumSlices(result.as<float>(), 1, shard.cols, true, shard.as<float>(), {}, stream),
        "adding gradients");
  }

  void AllReduce(Peers peers, Tensor values, Stream stream) override {
    Require(ncclAllReduce(values.data, values.data, values.size(),
                          values.dtype == DType::kF64 ? ncclFloat64 : ncclFloat32, ncclSum,
                          Of(peers).get(), device_.stream(stream)),
            "summing over ranks");
  }

  void Maximise(Tensor values) override {
    Require(ncclAllReduce(values.data, values.data, values.size(), ncclFloat32, ncclMax,
                          Of(Peers::kGroup).get(), device_.stream(Stream::kCompute)),
            "agreeing on scales");
  }

  void Check() override {
    for (const auto& comm : comms_) {
      ncclResult_t result = ncclSuccess;
      if (comm) Require(ncclCommGetAsyncError(comm.get(), &result), "checking for errors");
      Require(result, "running a collective");
    }
    log_.Drain();
  }

  std::string Transport() override {
    log_.Drain();
    std::string name = "NCCL";
    for (const std::string& transport : log_.transports()) name += " " + transport;
    return name;
  }

 private:
  std::shared_ptr<ncclComm>& Of(Peers peers) { return comms_[static_cast<int>(peers)]; }

  std::shared_ptr<ncclComm> Join(const PeerSet& set, const std::string& key, Store& store) {
    ncclUniqueId id{};
    if (set.own == 0) {
      Require(ncclGetUniqueId(&id), "starting");
      store.Set(key, {id.internal, sizeof(id.internal)});
    }
    store.Get(key).copy(id.internal, sizeof(id.internal));
    ncclComm_t comm = nullptr;
    Require(ncclCommInitRank(&comm, set.count, id, set.own), "joining the other ranks");
    // Unlike destroying it, aborting waits for no peer that may have died.
    return {comm, ncclCommAbort};
  }

  void Require(ncclResult_t result, const char* what) {
    if (result == ncclSuccess) return;
    log_.Drain();
    const std::string message = std::format("NCCL failed while {}: {}: {}", what,
                                            ncclGetErrorString(result), ncclGetLastError(nullptr));
    if (result == ncclRemoteError) throw PeerError(message);
    throw std::runtime_error(message);
  }

  const Topology topology_;
  CudaDevice& device_;
  NcclLog log_;
  std::array<std::shared_ptr<ncclComm>, 3> comms_;
};

}  // namespace

std::unique_ptr<Communicator> MakeNcclCommunicator(const Topology& topology, Store& store,
                                                   CudaDevice& device) {
  return std::make_unique<NcclCommunicator>(topology, store, device);
}

}  // namespace temper::engine

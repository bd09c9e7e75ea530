// The placements that join a rank's shard with other ranks'.
#include <utility>

#include "engine/state/placement.h"

namespace temper::engine {
namespace {

class ReplicatedPlacement : public Placement {
 public:
  ReplicatedPlacement(const PlacementSite& site, std::unique_ptr<Placement> shard)
      : site_(site), shard_(std::move(shard)) {}

  Tensor Weights() const override { return shard_->Weights(); }
  Tensor Gradients() const override { return shard_->Gradients(); }
  void Fetch(bool again) override { shard_->Fetch(again); }
  void FetchGradients(Pass pass) override { shard_->FetchGradients(pass); }
  Write WriteOf(Pass pass) const override { return shard_->WriteOf(pass); }

  void Reduce(Pass pass) override {
    if (pass.last) {
      site_.streams.Run(Stream::kCommunication, kOnReduce, {{}, {Gradients()}}, [&] {
        site_.communicator->AllReduce(Peers::kReplicas, Gradients(), Stream::kCommunication);
      });
    }
    shard_->Reduce(pass);
  }

  // Each gradient counts once, however many ranks hold it.
  void AddSquares(double scale, Tensor total) override {
    shard_->AddSquares(scale / site_.topology.replicas(), total);
  }
  void Update(const AdamStep& step, Tensor norm) override { shard_->Update(step, norm); }

 private:
  const PlacementSite site_;
  const std::unique_ptr<Placement> shard_;
};

class ShardedPlacement final : public Placement {
 public:
  ShardedPlacement(const PlacementSite& site, std::unique_ptr<Placement> shard, bool reduces_once)
      : site_(site), shard_(std::move(shard)), reduces_once_(reduces_once) {}

  Tensor Weights() const override { return site_.unit.whole_weights; }
  Tensor Gradients() const override { return site_.unit.whole_gradients; }

  void Fetch(bool again) override {
    const Tensor copy = site_.unit.second_copy;
    if (again && !copy.empty()) return Gather(Peers::kHost, copy);
    shard_->Fetch(again);
    Gather(Peers::kGroup, shard_->Weights());
    if (copy.empty()) return;
    const Tensor own =
        Weights().Cols(site_.topology.SetOf(Peers::kHost).own * copy.cols, copy.cols);
    site_.streams.Run(Stream::kCommunication, kOnGather, {{own}, {copy}},
                      [&] { site_.streams.device().Copy(own, copy, Stream::kCommunication); });
  }

  void FetchGradients(Pass pass) override {
    if (!reduces_once_) shard_->FetchGradients(pass);
  }
  Write WriteOf(Pass pass) const override {
    return reduces_once_ && !pass.first ? Write::kAdd : Write::kOverwrite;
  }

  void Reduce(Pass pass) override {
    if (reduces_once_ && !pass.last) return;
    if (reduces_once_) pass.first = true;
    const Tensor sums = shard_->Gradients();
    site_.streams.Run(Stream::kCommunication, kOnReduce, {{}, {Gradients(), sums}}, [&] {
      site_.communicator->ReduceScatter(Gradients(), shard_->WriteOf(pass) == Write::kAdd, sums,
                                        site_.all.reduction_staging);
    });
    shard_->Reduce(pass);
  }

  void AddSquares(double scale, Tensor total) override { shard_->AddSquares(scale, total); }
  void Update(const AdamStep& step, Tensor norm) override { shard_->Update(step, norm); }

 private:
  void Gather(Peers peers, Tensor part) {
    site_.streams.Run(Stream::kCommunication, kOnGather, {{part}, {Weights()}},
                      [&] { site_.communicator->Gather(peers, part, Weights()); });
  }

  const PlacementSite site_;
  const std::unique_ptr<Placement> shard_;
  const bool reduces_once_;
};

}  // namespace

std::unique_ptr<Placement> Replicate(const PlacementSite& site, std::unique_ptr<Placement> shard) {
  return std::make_unique<ReplicatedPlacement>(site, std::move(shard));
}

std::unique_ptr<Placement> ShardOverGroup(const PlacementSite& site,
                                          std::unique_ptr<Placement> shard, bool reduces_once) {
  return std::make_unique<ShardedPlacement>(site, std::move(shard), reduces_once);
}

}  // namespace temper::engine

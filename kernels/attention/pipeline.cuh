// The frame of all three attention kernels. Each SM runs one block, which claims work
// from a schedule until none is left. A piece of work keeps one or two tiles resident, and streams
// the tiles of the other side past them. One warp, the loader, drives TMA, and two
// warpgroups compute.
#ifndef TEMPER_KERNELS_ATTENTION_PIPELINE_CUH_
#define TEMPER_KERNELS_ATTENTION_PIPELINE_CUH_

#include "kernels/attention/schedule.h"
#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/tiles.cuh"

namespace temper::kernels::attention {

using namespace hopper;

inline constexpr int kThreads = 3 * kWarpgroup;
inline constexpr int kComputingWarps = 2 * kGroupWarps;

// No length means that the schedule is used up.
struct Work : Span {
  int32_t head = 0;
};

template <int kHeadDim, int kResidentRows, int kResidentTiles, int kResidentSlots,
          int kStreamedRows, int kStreamedSlots>
struct Pipeline {
  using Resident = SharedTile<kResidentRows, kHeadDim>;
  using Streamed = SharedTile<kStreamedRows, kHeadDim>;

  Resident resident[kResidentSlots][kResidentTiles];
  Streamed streamed[kStreamedSlots];
  Work works[kResidentSlots];
  Ring<kResidentSlots> resident_ring;
  Ring<kStreamedSlots> streamed_ring;

  TEMPER_DEVICE void Init() {
    resident_ring.Init(kWarp, kComputingWarps * kWarp);
    streamed_ring.Init(kWarp, kComputingWarps * kWarp);
  }

  class Loader {
   public:
    TEMPER_DEVICE Loader(Pipeline& pipeline, const CUtensorMap* resident_maps)
        : p_(pipeline), resident_maps_(resident_maps) {}

    // Each block claims once more than it works, and the last claim of all resets the counter.
    TEMPER_DEVICE Work Claim(const Schedule& schedule) const {
      const uint32_t last = schedule.size + gridDim.x - 1;
      const uint32_t index = Uniform(FirstLane() ? atomicInc(schedule.counter, last) : 0);
      if (index >= schedule.size) return {};
      const Work work = {schedule.spans[index / schedule.heads],
                         static_cast<int32_t>(index % schedule.heads)};
      // The tiles must wait for the current work's to be released, but can come as far as L2.
      for (int t = 0; t < kResidentTiles && kResidentSlots == 1 && FirstLane(); ++t) {
        PrefetchBox(resident_maps_[t], {0, work.first + work.offset, work.head * kPanels});
      }
      return work;
    }

    // Hands the work, or the news that there is none, to the warpgroups.
    TEMPER_DEVICE void Announce(const Work& work) {
      const uint32_t slot = works_ % kResidentSlots;
      p_.resident_ring.empty.WaitForPrevious(works_);
      if (FirstLane()) p_.works[slot] = work;
      p_.resident_ring.Fill(works_++, work.length > 0 ? sizeof(p_.resident[0]) : 0);
      for (int t = 0; t < kResidentTiles && work.length > 0; ++t) {
        Copy(resident_maps_[t], work.first + work.offset, work.head, &p_.resident[slot][t],
             p_.resident_ring.full.barrier(slot));
      }
    }

    // Returns the next streamed tile's slot once it is free.
    TEMPER_DEVICE uint32_t WaitForSlot() {
      p_.streamed_ring.empty.WaitForPrevious(tiles_);
      return tiles_ % kStreamedSlots;
    }

    TEMPER_DEVICE void Stream(const CUtensorMap& map, int row, int head) {
      const uint32_t slot = WaitForSlot();
      p_.streamed_ring.Fill(tiles_++, sizeof(Streamed));
      Copy(map, row, head, &p_.streamed[slot], p_.streamed_ring.full.barrier(slot));
    }

   private:
    static constexpr int kPanels = kHeadDim / kPanelCols;

    static TEMPER_DEVICE void Copy(const CUtensorMap& map, int row, int head, void* tile,
                                   uint64_t& barrier) {
      if (FirstLane()) LoadBox(tile, map, int3{0, row, head * kPanels}, barrier);
    }

    Pipeline& p_;
    const CUtensorMap* resident_maps_;
    uint32_t works_ = 0;
    uint32_t tiles_ = 0;
  };

  // A warpgroup's view. A step is two streamed tiles. The warpgroups take turns to start a step's
  // GEMMs, so that one's exponentials run while the other's GEMMs do.
  class Reader {
   public:
    TEMPER_DEVICE Reader(Pipeline& pipeline, int group) : p_(pipeline), group_(group) {
      if (group == 1) PassTurn();
    }
    TEMPER_DEVICE ~Reader() {
      if (group_ == 0) TakeTurn();
    }

    TEMPER_DEVICE Work NextWork() {
      p_.resident_ring.full.Wait(works_);
      const Work w = p_.works[works_ % kResidentSlots];
      return {{Uniform(w.first), Uniform(w.length), Uniform(w.offset)}, Uniform(w.head)};
    }
    TEMPER_DEVICE const Resident& resident(int tile) const {
      return p_.resident[works_ % kResidentSlots][tile];
    }
    TEMPER_DEVICE void ReleaseResident() { p_.resident_ring.empty.Arrive(works_++); }

    // Tiles count from the current step's first.
    TEMPER_DEVICE uint32_t slot(int tile) const { return (tiles_ + tile) % kStreamedSlots; }
    TEMPER_DEVICE const Streamed& WaitFor(int tile) {
      p_.streamed_ring.full.Wait(tiles_ + tile);
      return streamed(tile);
    }
    TEMPER_DEVICE const Streamed& streamed(int tile) const { return p_.streamed[slot(tile)]; }
    TEMPER_DEVICE void Release(int tile) { p_.streamed_ring.empty.Arrive(tiles_ + tile); }
    TEMPER_DEVICE void NextStep() { tiles_ += 2; }

    TEMPER_DEVICE void TakeTurn() const {
      SyncNamed(2 * kWarpgroup, static_cast<uint32_t>(group_));
    }
    TEMPER_DEVICE void PassTurn() const {
      ArriveNamed(2 * kWarpgroup, static_cast<uint32_t>(1 - group_));
    }

    // For a step in which only the other warpgroup has anything to do.
    TEMPER_DEVICE void SkipStep() {
      TakeTurn();
      PassTurn();
      for (int tile = 0; tile < 2; ++tile) {
        WaitFor(tile);
        Release(tile);
      }
      NextStep();
    }

   private:
    Pipeline& p_;
    int group_;
    uint32_t works_ = 0;
    uint32_t tiles_ = 0;
  };
};

// A Pass is a kernel's arguments, with its Shared memory, its Load and its Compute. One that
// does not need the results of the kernel before it starts as that kernel's blocks end.
template <typename Pass>
__global__ void __launch_bounds__(kThreads, 1)
    AttentionKernel(const TEMPER_GRID_CONSTANT Pass pass) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.Init();
    FenceBarrierInits();
  }
  __syncthreads();
  if (Pass::kNeedsPrevious) FollowPrevious();
  const int warp = Uniform(threadIdx.x / kWarp);
  if (warp < kGroupWarps) {
    ShrinkRegisters<40>();
    if (warp == 0) pass.Load(shared);
  } else {
    GrowRegisters<232>();
    pass.Compute(shared, warp / kGroupWarps - 1);
  }
}

template <typename Pass>
void Run(const Pass& pass, cudaStream_t stream) {
  constexpr int kBytes = sizeof(typename Pass::Shared);
  static_assert(kBytes <= 227 << 10);
  cudaFuncSetAttribute(AttentionKernel<Pass>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  const unsigned blocks =
      std::min<unsigned>(pass.schedule.size, DeviceAttribute(cudaDevAttrMultiProcessorCount));
  Launch(AttentionKernel<Pass>, {blocks, kThreads, stream, kBytes}, pass);
}

// Calls `function` with the head size as an integral constant.
template <typename Function>
void WithHeadDim(int head_dim, Function function) {
  if (head_dim == 64) function(std::integral_constant<int, 64>{});
  if (head_dim == 128) function(std::integral_constant<int, 128>{});
  if (head_dim == 256) function(std::integral_constant<int, 256>{});
}

// Scores are q k^T times kScale. Softmax works in base 2, and so do the saved log sums.
template <int kHeadDim>
inline constexpr float kScale = kHeadDim == 64    ? 0.125F
                                : kHeadDim == 128 ? 0.0883883476F
                                                  : 0.0625F;

}  // namespace temper::kernels::attention

#endif  // TEMPER_KERNELS_ATTENTION_PIPELINE_CUH_

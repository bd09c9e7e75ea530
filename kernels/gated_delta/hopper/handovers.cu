// The state's gradient between the segments of a cut example. A block takes an example and a value
// head, and runs only the first half of each backward step (backward_scan.cuh), which is several
// times quicker than both. The backward kernel runs beside it, and takes each segment as soon as
// its handover is written.
#include "kernels/gated_delta/hopper/backward_scan.cuh"

namespace temper::kernels::gated_delta::hopper {
namespace {

constexpr int kStages = 3;
constexpr int kSegmentChunks = kSegment / kChunk;

struct Arguments {
  CUtensorMap qkv, dy;
  Problem problem;
};

struct ScanRows {
  ScanFactors factors[kChunk];
};

struct Shared {
  StageTiles tiles[kStages];
  Triangles<kChunk> triangles[kStages];
  ScanRows rows[kStages];
  StepRing<kStages> ring;
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct ScanWork {
  StageTiles& tiles;
  ScanRows& rows;
};

class Scan {
 public:
  TEMPER_DEVICE Scan(const Arguments& arguments, Shared& shared)
      : maps_(arguments),
        p_(arguments.problem),
        shared_(shared),
        example_(p_.examples[BlockIndex() / p_.value_heads]),
        head_(BlockIndex() % p_.value_heads),
        last_((Uniform(example_.length) - 1) / kChunk) {}

  TEMPER_DEVICE void Load() const {
    for (int n = 0; n < steps(); ++n) {
      const int offset = (last_ - n) * kChunk;
      const Step step = {.start = example_.start + offset,
                         .length = n == 0 ? example_.length - offset : kChunk,
                         .head = head_,
                         .key_head = head_ / p_.group};
      StageTiles& tiles = shared_.tiles[n % kStages];
      Filler filler(shared_.ring, n, step);
      filler.Load(tiles.k, maps_.qkv, KeyPlace(p_, step));
      filler.Load(tiles.dy, maps_.dy, OutputPlace(step));
      filler.Load(tiles.q, maps_.qkv, QueryPlace(step));
      filler.Load(shared_.triangles[n % kStages], p_, step);
      filler.Load(shared_.rows[n % kStages].factors, p_.factors + HeadToken(p_, head_, step.start));
    }
  }

  TEMPER_DEVICE void Compute(int group) const {
    Block d_state[kHeadBlocks] = {};
    for (int n = 0; n < steps(); ++n) {
      const int slot = n % kStages;
      shared_.ring.full.Wait(n);
      ScanBack(ScanWork{shared_.tiles[slot], shared_.rows[slot]}, shared_.triangles[slot], group,
               d_state);
      Finish<0>(d_state);
      shared_.ring.empty.ArriveTogether(n);
      if (const int chunk = last_ - n; chunk % kSegmentChunks == 0) {
        Handover(p_, example_.start + chunk * kChunk, head_).Give(d_state);
      }
    }
  }

 private:
  // Nothing precedes the first segment.
  TEMPER_DEVICE int steps() const { return last_ + 1 - kSegmentChunks; }

  const Arguments& maps_;
  const Problem& p_;
  Shared& shared_;
  Example example_;
  int head_;
  int last_;  // The example's last chunk.
};

TEMPER_KERNEL(kThreads, 1)
void HandoversKernel(const TEMPER_GRID_CONSTANT Arguments arguments) {
  Shared& shared = *reinterpret_cast<Shared*>(SharedMemory());
  if (ThreadIndex() == 0) {
    shared.ring.Init(kLanes, kComputingThreads);
    FenceSharedStores();
  }
  SyncBlock();
  FollowPrevious();
  const Scan scan(arguments, shared);
  const int warp = Uniform(Warp());
  if (warp < kComputingWarps) {
    GrowRegisters<kComputingRegisters>();
    scan.Compute(warp / kGroupWarps);
  } else {
    ShrinkRegisters<kCopyingRegisters>();
    if (warp == kComputingWarps) scan.Load();
  }
}

}  // namespace

void LaunchHandovers(const Problem& problem, const Device& device) {
  const Arguments arguments{QkvMap(problem, problem.q), OutputMap(problem, problem.dy), problem};
  Launch(HandoversKernel, problem.cut_examples * problem.value_heads, kThreads, sizeof(Shared),
         device, arguments);
}

}  // namespace temper::kernels::gated_delta::hopper

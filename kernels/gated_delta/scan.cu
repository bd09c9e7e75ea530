// The scans over an example's chunks. Forward, they follow the recurrence of problem.h. Backward,
// with dS the gradient of the state after the chunk:
//
//   dV = T^T diag(exp(c[63] - c)) K dS + P^T dY
//   previous dS = exp(c[63]) dS + Q^T diag(exp c) dY - K^T diag(exp c) dV
//
// Columns of the state are independent. A warp keeps 16 of them in registers, transposed, so that
// each product's result is the next one's left operand and warps exchange nothing. A block takes an
// example and some columns of a value head, and fetches the next chunk while it works on this one.
#include <algorithm>

#include "kernels/gated_delta/tiles.cuh"

namespace temper::kernels::gated_delta {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * 32;
constexpr int kColumns = kWarps * 16;
constexpr int kBlocksPerHead = kHeadDim / kColumns;
// The grid has room for this many examples. With more, a block takes several.
constexpr int kExampleSlots = 32;

enum class Pass {
  kOutputs,  // v -> y
  kStates,   // v -> U and the states
  kReverse,  // dy -> dv and the states' gradients
};

struct Stage {
  Tile<kHeadDim> q, k;
  Tile<kColumns> values;  // The pass's input, which its output replaces.
  Triangles<kChunk> triangles;
  ScanFactors factors[kChunk];
};

using State = Block[kHeadBlocks];

// by_key += state K^T and, for outputs, by_query += state Q^T. Other passes keep the state.
template <Pass kPass>
TEMPER_DEVICE void ReadState(Stage& stage, const State& state, PackedBlock* kept, Block* by_key,
                             Block* by_query) {
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) {
    const Bf16Block part = ToBf16(state[d]);
    if constexpr (kPass != Pass::kOutputs) kept[d].Put(part);
#pragma unroll
    for (int i = 0; i < kChunkBlocks; ++i) {
      AddProduct(by_key[i], part, Right(stage.k, i, d));
      if constexpr (kPass == Pass::kOutputs) AddProduct(by_query[i], part, Right(stage.q, i, d));
    }
  }
}

TEMPER_DEVICE void DecayState(Stage& stage, State& state) {
  const float decay = stage.factors[0].decay;
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) state[d] = Scale(state[d], [&](int) { return decay; });
}

// state += weights (block i of the rows of `tile`)
TEMPER_DEVICE void WriteState(State& state, const Block& weights, Tile<kHeadDim>& tile, int i) {
  const Bf16Block left = ToBf16(weights);
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) AddProduct(state[d], left, RightTransposed(tile, i, d));
}

TEMPER_DEVICE void ReplaceValues(Stage& stage, const Block (&transposed)[kChunkBlocks]) {
  SyncWarp();
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) {
    Store(stage.values, i, Warp(), Transpose(ToBf16(transposed[i])));
  }
}

// All matrices in registers are transposed: [this warp's values, tokens].
template <Pass kPass>
TEMPER_DEVICE void StepForward(Stage& stage, State& state, PackedBlock* kept, bool first,
                               bool last) {
  Block recalled[kChunkBlocks] = {};
  Block y[kChunkBlocks] = {};
  if (!first) ReadState<kPass>(stage, state, kept, recalled, y);

  Bf16Block residual[kChunkBlocks];
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    Block v = Widen(LeftTransposed(stage.values, j, Warp()));
    const Block known = ScaleTokens(recalled[j], stage.factors, j, &ScanFactors::key_read);
#pragma unroll
    for (int e = 0; e < 8; ++e) v.x[e] -= known.x[e];
    residual[j] = ToBf16(v);
    if constexpr (kPass == Pass::kOutputs)
      y[j] = ScaleTokens(y[j], stage.factors, j, &ScanFactors::query_read);
  }

  Block u[kChunkBlocks] = {};
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
#pragma unroll
    for (int i = j; i < kChunkBlocks; ++i) {
      AddProduct(u[i], residual[j], Right(stage.triangles, i, j));
      if constexpr (kPass == Pass::kOutputs) {
        AddProduct(y[i], residual[j], RightTransposed(stage.triangles, j, i + 1));
      }
    }
  }
  ReplaceValues(stage, kPass == Pass::kOutputs ? y : u);

  if (last) return;
  DecayState(stage, state);
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) {
    WriteState(state, ScaleTokens(u[i], stage.factors, i, &ScanFactors::key_write), stage.k, i);
  }
}

// `first` and `last` count steps, which run from the example's end.
TEMPER_DEVICE void StepBackward(Stage& stage, State& d_state, PackedBlock* kept, bool first,
                                bool last) {
  Block du[kChunkBlocks] = {};
  if (!first) ReadState<Pass::kReverse>(stage, d_state, kept, du, nullptr);

  Bf16Block dy[kChunkBlocks];
  Block dv[kChunkBlocks] = {};
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) {
    dy[i] = LeftTransposed(stage.values, i, Warp());
    const Bf16Block written = ToBf16(ScaleTokens(du[i], stage.factors, i, &ScanFactors::key_write));
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      AddProduct(dv[j], dy[i], Right(stage.triangles, j, i + 1));
      AddProduct(dv[j], written, RightTransposed(stage.triangles, i, j));
    }
  }
  ReplaceValues(stage, dv);

  if (last) return;
  DecayState(stage, d_state);
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) {
    WriteState(d_state, ScaleTokens(Widen(dy[i]), stage.factors, i, &ScanFactors::query_read),
               stage.q, i);
    const Block read = ScaleTokens(dv[i], stage.factors, i, &ScanFactors::key_read);
    WriteState(d_state, Scale(read, [](int) { return -1.0F; }), stage.k, i);
  }
}

// One block's pass over one example.
template <Pass kPass>
class Scan {
 public:
  TEMPER_DEVICE Scan(const Problem& p, Example example, int part)
      : p_(p),
        example_(example),
        steps_((example.length + kChunk - 1) / kChunk),
        head_(part / kBlocksPerHead),
        key_column_(head_ / p.group * kHeadDim),
        column_(part % kBlocksPerHead * kColumns) {}

  // With one stage, nothing is fetched ahead.
  TEMPER_DEVICE void Run(int stage_count) const {
    Stage* stages = reinterpret_cast<Stage*>(SharedMemory());
    const int ahead = stage_count - 1;
    State state = {};
    for (int step = -ahead; step <= steps_; ++step) {
      WaitForCopies<0>();
      SyncBlock();
      Stage& spent = stages[(step + 1) & ahead];
      if (step > 0) Flush(spent, step - 1);
      if (step + ahead < steps_) Fetch(spent, step + ahead);
      if (step < 0 || step == steps_) continue;
      if (ahead == 0) {
        WaitForCopies<0>();
        SyncBlock();
      }
      Step(stages[step & ahead], state, step);
    }
  }

 private:
  TEMPER_DEVICE int Offset(int step) const {
    return (kPass == Pass::kReverse ? steps_ - 1 - step : step) * kChunk;
  }

  TEMPER_DEVICE void Fetch(Stage& stage, int step) const {
    const int start = example_.start + Offset(step);
    const int length = example_.length - Offset(step);
    FetchTile<kThreads>(stage.k, From(p_.k, start, key_column_), length);
    if (kPass != Pass::kStates)
      FetchTile<kThreads>(stage.q, From(p_.q, start, key_column_), length);
    const Rows<const uint16_t> values = kPass == Pass::kReverse ? p_.dy : p_.v;
    FetchTile<kThreads>(stage.values, From(values, start, head_ * kHeadDim + column_), length);

    const int token = ThreadIndex() % kChunk;
#pragma unroll
    for (int first = 0; first < kTrianglePieces; first += kThreads / kChunk) {
      const int piece = first + ThreadIndex() / kChunk;
      CopyAsync16(&stage.triangles.pieces[piece][token], PieceOf(p_, head_, piece, start + token),
                  token < length);
    }
    if (ThreadIndex() < kChunk) {
      CopyAsync16(stage.factors + token, p_.factors + HeadToken(p_, head_, start + token),
                  token < length);
    }
    CommitCopies();
  }

  TEMPER_DEVICE void Flush(Stage& stage, int step) const {
    const int start = example_.start + Offset(step);
    const Rows<uint16_t> to =
        kPass == Pass::kStates
            ? Rows<uint16_t>{p_.updates + HeadToken(p_, head_, start) * kHeadDim + column_,
                             kHeadDim}
            : From(kPass == Pass::kOutputs ? p_.y : p_.dv, start, head_ * kHeadDim + column_);
    FlushTile<kThreads>(stage.values, to, example_.length - Offset(step));
  }

  TEMPER_DEVICE void Step(Stage& stage, State& state, int step) const {
    const int start = example_.start + Offset(step);
    const int own = (column_ / 16 + Warp()) * kHeadBlocks;
    const bool first = step == 0;
    const bool last = step == steps_ - 1;
    if constexpr (kPass == Pass::kOutputs) {
      StepForward<kPass>(stage, state, nullptr, first, last);
    } else if constexpr (kPass == Pass::kStates) {
      StepForward<kPass>(stage, state, StateAfter(p_, p_.states, start - kChunk, head_) + own,
                         first, last);
    } else {
      StepBackward(stage, state, StateAfter(p_, p_.d_states, start, head_) + own, first, last);
    }
  }

  const Problem& p_;
  Example example_;
  int steps_;
  int head_;
  int key_column_;
  int column_;  // Within the value head.
};

// Blocks start in order, so the longest examples start first.
template <Pass kPass>
TEMPER_DEVICE void ScanExamples(const Problem& p, int slot, int part, int stage_count) {
  for (int example = slot; example < p.counts->examples; example += kExampleSlots) {
    Scan<kPass>(p, p.examples[example], part).Run(stage_count);
  }
}

TEMPER_KERNEL(kThreads, 8 / kWarps) void ForwardScanKernel(Problem p, int stage_count) {
  FollowPrevious();
  const int parts = p.value_heads * kBlocksPerHead;
  ScanExamples<Pass::kOutputs>(p, BlockIndex() / parts, BlockIndex() % parts, stage_count);
}

// The two scans are independent, and share a launch to fill the GPU.
TEMPER_KERNEL(kThreads, 8 / kWarps) void BackwardScansKernel(Problem p, int stage_count) {
  FollowPrevious();
  const int parts = p.value_heads * kBlocksPerHead;
  const int scan = BlockIndex() / parts;
  if (scan % 2 == 0) {
    ScanExamples<Pass::kReverse>(p, scan / 2, BlockIndex() % parts, stage_count);
  } else {
    ScanExamples<Pass::kStates>(p, scan / 2, BlockIndex() % parts, stage_count);
  }
}

void LaunchScans(void (*kernel)(Problem, int), int scans, const Problem& problem,
                 const Device& device) {
  static_assert(sizeof(Stage) <= kLeastSharedBytes);
  const int stage_count = std::min<int>(2, device.shared_bytes / sizeof(Stage));
  const int slots = std::min(kExampleSlots, problem.tokens);
  Launch(kernel, slots * scans * problem.value_heads * kBlocksPerHead, kThreads,
         stage_count * sizeof(Stage), device, problem, stage_count);
}

}  // namespace

void LaunchForwardScan(const Problem& problem, const Device& device) {
  LaunchScans(ForwardScanKernel, 1, problem, device);
}

void LaunchBackwardScans(const Problem& problem, const Device& device) {
  LaunchScans(BackwardScansKernel, 2, problem, device);
}

}  // namespace temper::kernels::gated_delta

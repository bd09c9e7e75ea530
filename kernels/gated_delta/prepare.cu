// The part of a chunk that does not depend on the state: its gates, norms, T and P (problem.h).
//
// A block takes a chunk and a key head, and forms K K^T and Q K^T. Then each warp takes a value
// head, and inverts I + diag(beta) strict_lower(K K^T) in registers. The decay is applied last, so
// until then all entries are of order 1 at most, and fp16 holds them 8 times as finely as bf16.
#include <algorithm>

#include "kernels/gated_delta/tiles.cuh"

namespace temper::kernels::gated_delta {
namespace {

constexpr int kWarps = kChunkBlocks;
constexpr int kThreads = kWarps * 32;
constexpr float kNormEpsilon = 1e-6F;
constexpr float kLog2E = 1.4426950408889634F;
// A steeper decay forgets no more, and would cost the running sum its precision.
constexpr float kSteepestLog2Decay = -60;
// Keeps 0 * odds finite where beta underflows.
constexpr float kLargestOdds = 1e18F;

struct Shared {
  union {
    struct {
      Tile<kHeadDim> q, k;
    } inputs;
    Triangles<16> outputs[kWarps];
  };
  PackedBlock key_key[kTriangleBlocks];    // Strictly lower.
  PackedBlock query_key[kTriangleBlocks];  // Lower.
  float query_norms[kChunk];               // Inverse, like the next.
  float key_norms[kChunk];
  float log2_decay_sums[kWarps][kChunk];
  float betas[kWarps][kChunk];
};

// A lane takes two consecutive tokens.
TEMPER_DEVICE void ComputeGates(const Problem& p, Shared& shared, Chunk chunk, int head) {
  uint32_t a_and_b[2] = {};
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    if (const int token = 2 * Lane() + n; token < chunk.length) {
      const uint32_t b = *From(p.b, chunk.start + token, head).data;
      a_and_b[n] = *From(p.a, chunk.start + token, head).data | b << 16;
    }
  }
  const float rate = -expf(p.a_log[head]);
  const float dt_bias = p.dt_bias[head];
  GateRow rows[2];
  float steps[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int token = 2 * Lane() + n;
    float a, b;
    UnpackPair<false>(a_and_b[n], a, b);
    a += dt_bias;
    const float odds = expf(-b);
    rows[n].log_decay = rate * (a > 20 ? a : log1pf(expf(a)));
    rows[n].slope = rate / (1 + expf(-a));
    rows[n].odds = fminf(odds, kLargestOdds);
    const float step = rows[n].log_decay * kLog2E;
    steps[n] = token >= chunk.length ? 0 : step < kSteepestLog2Decay ? kSteepestLog2Decay : step;
    shared.betas[Warp()][token] = 1 / (1 + odds);
  }
  float sum = SumBeyond<-1>(steps[0] + steps[1]);
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int token = 2 * Lane() + n;
    sum += steps[n];
    shared.log2_decay_sums[Warp()][token] = rows[n].log2_decay_sum = sum;
    if (token < chunk.length) p.gate_rows[HeadToken(p, head, chunk.start + token)] = rows[n];
  }
  SyncWarp();
}

TEMPER_DEVICE void ComputeNorms(Tile<kHeadDim>& tile, float* norms) {
  const Block squares = Gram(tile, Warp(), tile, Warp());
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    if (Row(e) == Column(e)) norms[16 * Warp() + Row(e)] = InverseRoot(squares.x[e] + kNormEpsilon);
  }
}

// Warp w takes row w of one triangle and row 3 - w of the other: five blocks.
TEMPER_DEVICE void ComputeGrams(Shared& shared) {
#pragma unroll
  for (int n = 0; n <= kChunkBlocks; ++n) {
    const bool keys = n <= Warp();
    const int i = keys ? Warp() : kChunkBlocks - 1 - Warp();
    const int j = keys ? n : n - Warp() - 1;
    const float* norms = keys ? shared.key_norms : shared.query_norms;
    Block gram = Gram(keys ? shared.inputs.k : shared.inputs.q, i, shared.inputs.k, j);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int row = 16 * i + Row(e);
      const int column = 16 * j + Column(e);
      const float cosine = gram.x[e] * norms[row] * shared.key_norms[column];
      gram.x[e] = column + (keys ? 1 : 0) <= row ? cosine : 0;
    }
    (keys ? shared.key_key : shared.query_key)[TriangleIndex(i, j)].Put(ToFp16(gram));
  }
}

// (I - lower)^-1 for a strictly lower block. Each round joins pairs of inverted squares on the
// diagonal, which unlike a power series is stable when keys are alike.
TEMPER_DEVICE Fp16Block InvertDiagonal(const Block& lower) {
  const auto joining = [&](int size) {
    Block part;
#pragma unroll
    for (int e = 0; e < 8; ++e) part.x[e] = (Row(e) ^ Column(e)) / size == 1 ? lower.x[e] : 0;
    return part;
  };
  Block inverse = joining(1);
#pragma unroll
  for (int e = 0; e < 8; ++e) inverse.x[e] = Row(e) == Column(e) ? 1 : inverse.x[e];
#pragma unroll
  for (int size = 2; size < 16; size *= 2) {
    const Fp16Block so_far = ToFp16(inverse);
    Block transposed{};
    AddProduct(transposed, Transpose(so_far), ToFp16(joining(size)));
    AddProduct(inverse, so_far, ToFp16(transposed));
  }
  return ToFp16(inverse);
}

// Forward substitution by blocks. Each block of the inverse is left transposed.
TEMPER_DEVICE void Invert(Shared& shared, Fp16Block (&inverse)[kTriangleBlocks]) {
  const float* betas = shared.betas[Warp()];
  const auto lower = [&](int i, int j) {
    return Scale(Widen(shared.key_key[TriangleIndex(i, j)].GetFp16()),
                 [&](int e) { return -betas[16 * i + Row(e)]; });
  };
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) {
    const Fp16Block diagonal = InvertDiagonal(lower(i, i));
    inverse[TriangleIndex(i, i)] = Transpose(diagonal);
    Block sums[kChunkBlocks] = {};
#pragma unroll
    for (int k = 0; k < i; ++k) {
      const Fp16Block factor = ToFp16(lower(i, k));
#pragma unroll
      for (int j = 0; j <= k; ++j) AddProduct(sums[j], inverse[TriangleIndex(k, j)], factor);
    }
#pragma unroll
    for (int j = 0; j < i; ++j) {
      Block product{};
      AddProduct(product, ToFp16(sums[j]), diagonal);
      inverse[TriangleIndex(i, j)] = ToFp16(product);
    }
  }
}

// Lays out the triangles' rows for block b of the chunk's tokens.
TEMPER_DEVICE void ComposeRows(Shared& shared, const Fp16Block (&inverse)[kTriangleBlocks], int b) {
  const float* sums = shared.log2_decay_sums[Warp()];
  const float* betas = shared.betas[Warp()];
  Triangles<16>& out = shared.outputs[Warp()];
#pragma unroll
  for (int j = 0; j <= b; ++j) {
    const Block t = Scale(Widen(Transpose(inverse[TriangleIndex(b, j)])), [&](int e) {
      const int column = 16 * j + Column(e);
      return Decay(sums[16 * b + Row(e)], sums[column]) * betas[column];
    });
    Store(out, 0, j, ToBf16(t));
  }
#pragma unroll
  for (int i = b; i < kChunkBlocks; ++i) {
    Block transposed{};
#pragma unroll
    for (int k = b; k <= i; ++k) {
      AddProduct(transposed, inverse[TriangleIndex(k, b)],
                 shared.query_key[TriangleIndex(i, k)].GetFp16());
    }
    transposed = Scale(transposed, [&](int e) {
      const int row = 16 * b + Row(e);
      return Decay(sums[16 * i + Column(e)], sums[row]) * (betas[row] * kQueryScale);
    });
    Store(out, 0, i + 1, ToBf16(transposed));
  }
}

TEMPER_DEVICE void WriteFactors(const Problem& p, Shared& shared, Chunk chunk, int head) {
  const float* sums = shared.log2_decay_sums[Warp()];
  for (int token = Lane(); token < chunk.length; token += 32) {
    const float read = Exp2(sums[token]);
    p.factors[HeadToken(p, head, chunk.start + token)] = {
        .query_read = read * shared.query_norms[token] * kQueryScale,
        .key_read = read * shared.key_norms[token],
        .key_write = Decay(sums[kChunk - 1], sums[token]) * shared.key_norms[token],
        .decay = Exp2(sums[kChunk - 1])};
  }
}

TEMPER_DEVICE void WriteRows(const Problem& p, Shared& shared, Chunk chunk, int head,
                             const Fp16Block (&inverse)[kTriangleBlocks]) {
  const int row = Lane() & 15;
  const int half = Lane() >> 4;
  TrianglePiece* to = PieceOf(p, head, half, chunk.start + row);
#pragma unroll
  for (int b = 0; b < kChunkBlocks; ++b) {
    if (16 * b >= chunk.length) break;
    ComposeRows(shared, inverse, b);
    SyncWarp();
    if (16 * b + row < chunk.length) {
#pragma unroll
      for (int piece = 0; piece < kTrianglePieces; piece += 2) {
        *reinterpret_cast<uint4*>(to + piece * p.tokens + 16 * b) =
            *reinterpret_cast<uint4*>(&shared.outputs[Warp()].pieces[piece + half][row]);
      }
    }
    SyncWarp();
  }
}

TEMPER_KERNEL(kThreads, 4) void PrepareKernel(Problem p) {
  Shared& shared = *reinterpret_cast<Shared*>(SharedMemory());
  const int items = p.counts->chunks * p.key_heads;
  for (int item = BlockIndex(); item < items; item += BlockCount()) {
    const Chunk chunk = p.chunks[item / p.key_heads];
    const int key_head = item % p.key_heads;
    FetchTile<kThreads>(shared.inputs.q, From(p.q, chunk.start, key_head * kHeadDim), chunk.length);
    FetchTile<kThreads>(shared.inputs.k, From(p.k, chunk.start, key_head * kHeadDim), chunk.length);
    CommitCopies();
    // The first head's gates are worked out while q and k travel.
    int head = key_head * p.group + Warp();
    const int end = (key_head + 1) * p.group;
    if (head < end) ComputeGates(p, shared, chunk, head);
    WaitForCopies<0>();
    SyncBlock();

    ComputeNorms(shared.inputs.q, shared.query_norms);
    ComputeNorms(shared.inputs.k, shared.key_norms);
    SyncBlock();
    ComputeGrams(shared);
    SyncBlock();
    if (const int token = kThreads - 1 - ThreadIndex(); token < chunk.length) {
      p.norms[HeadToken(p, key_head, chunk.start + token)] = {shared.query_norms[token],
                                                              shared.key_norms[token]};
    }

    while (head < end) {
      Fp16Block inverse[kTriangleBlocks];
      Invert(shared, inverse);
      WriteFactors(p, shared, chunk, head);
      WriteRows(p, shared, chunk, head, inverse);
      head += kWarps;
      if (head < end) ComputeGates(p, shared, chunk, head);
    }
    SyncBlock();
  }
}

}  // namespace

void LaunchPrepare(const Problem& problem, const Device& device) {
  const int blocks = std::min(problem.tokens * problem.key_heads, 4 * device.multiprocessors);
  Launch(PrepareKernel, blocks, kThreads, sizeof(Shared), device, problem);
}

}  // namespace temper::kernels::gated_delta

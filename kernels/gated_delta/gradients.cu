// The gradients of q, k and the gates, for all chunks at once, from what the backward scans left.
// In the terms of problem.h, and summed over a key head's value heads:
//
//   A = G o lower(dY U^T)              B = -G o strict_lower(dV U^T)
//   dQ = diag(exp c) dY S^T + A K
//   dK = diag(exp(c[63] - c)) U dS^T - diag(exp c) dV S^T + A^T Q + (B + B^T) K
//
// and then back through the norms. A block takes a chunk and a key head at a time. A warp has 16
// tokens and a side: side 0 has the first half of the key columns and A, side 1 the rest and B.
#include <algorithm>

#include "kernels/gated_delta/gate_gradients.cuh"
#include "kernels/gated_delta/gradient_inputs.cuh"

namespace temper::kernels::gated_delta {
namespace {

constexpr int kSideBlocks = kHeadBlocks / 2;

// The ring of slices follows it.
struct Shared {
  Tile<kHeadDim> q, k;  // dq and dk replace them.
  // By side: Q K^T or K K^T, normalised, in fp16; after the item's last head, A or B in bf16.
  PackedBlock triangles[2][kTriangleBlocks];
  float4 triangle_sums[2][kTriangleBlocks][2][32];  // A or B of the heads so far, by lane.
  InverseNorms norms[kChunk];
  HeadGates gates[2];
  GateTerms gate_terms;
  float2 radial[2][kChunk];  // By side: q . dq and k . dk.
};

TEMPER_DEVICE int Side() { return Warp() / kChunkBlocks; }
// Warps w and w + 4 share a scheduler, and together have five blocks of the triangles.
TEMPER_DEVICE int TokenBlock() { return Side() == 0 ? Warp() : kGradientWarps - 1 - Warp(); }
TEMPER_DEVICE int Token(int slot) { return 16 * TokenBlock() + SlotRow(slot); }
TEMPER_DEVICE int KeyBlock(int n) { return Side() * kSideBlocks + n; }

// A warp's sums over one value head's columns.
struct HeadSums {
  Block dy_state[kSideBlocks];
  Block dv_state[kSideBlocks];
  Block u_d_state[kSideBlocks];
  Block triangle[kChunkBlocks];  // dY U^T or dV U^T
  float carried;                 // S . dS
};

// The gradients of the stored q and k, were their norms constants.
struct ItemSums {
  Block dq[kSideBlocks];
  Block dk[kSideBlocks];
};

// Calls visit(token, piece) for this lane's share of the warp's part of q and k.
template <typename Visit>
TEMPER_DEVICE void ForOwnPieces(Visit visit) {
#pragma unroll
  for (int down = 0; down < 16; down += 4) {
    visit(16 * TokenBlock() + down + (Lane() >> 3), Side() * 8 + (Lane() & 7));
  }
}

TEMPER_DEVICE void FetchKeys(const Problem& p, Shared& shared, const Item& item) {
  ForOwnPieces([&](int token, int piece) {
    const int row = item.chunk.start + token;
    const int column = item.key_head * kHeadDim + piece * 8;
    const bool valid = token < item.chunk.length;
    CopyAsync16(shared.q.Piece(token, piece), From(p.q, row, column).data, valid);
    CopyAsync16(shared.k.Piece(token, piece), From(p.k, row, column).data, valid);
  });
  if (const int token = ThreadIndex(); token < kChunk) {
    CopyAsync16(shared.norms + token,
                p.norms + HeadToken(p, item.key_head, item.chunk.start + token),
                token < item.chunk.length);
  }
  CommitCopies();
}

// This lane's share of S . dS, as the trace of a product. Any order of the elements will do.
TEMPER_DEVICE float DotStates(Slice& slice) {
  Block product{};
#pragma unroll
  for (int first = 0; first < kSliceColumns * kHeadDim / 8; first += kGradientThreads) {
    const uint4 s = reinterpret_cast<const uint4*>(slice.state)[first + ThreadIndex()];
    const uint4 d = reinterpret_cast<const uint4*>(slice.d_state)[first + ThreadIndex()];
    AddProduct(product, Bf16Block{{s.x, s.z, s.y, s.w}}, Bf16Block{{d.x, d.z, d.y, d.w}});
  }
  return Row(0) == Column(0)   ? product.x[0] + product.x[6]
         : Row(1) == Column(1) ? product.x[1] + product.x[7]
                               : 0;
}

TEMPER_DEVICE void AddSlice(Slice& slice, bool has_states, HeadSums& sums) {
  const int i = TokenBlock();
  if (has_states) {
#pragma unroll
    for (int v = 0; v < kSliceBlocks; ++v) {
      const Bf16Block dy = Left(slice.dy, i, v);
      const Bf16Block dv = Left(slice.dv, i, v);
      const Bf16Block u = Left(slice.u, i, v);
#pragma unroll
      for (int n = 0; n < kSideBlocks; ++n) {
        const Bf16Block state = RightTransposed(slice.state[v][KeyBlock(n)]);
        AddProduct(sums.dy_state[n], dy, state);
        AddProduct(sums.dv_state[n], dv, state);
        AddProduct(sums.u_d_state[n], u, RightTransposed(slice.d_state[v][KeyBlock(n)]));
      }
    }
    sums.carried += DotStates(slice);
  }
  Bf16Block left[kSliceBlocks];
#pragma unroll
  for (int v = 0; v < kSliceBlocks; ++v) left[v] = Left(Side() == 0 ? slice.dy : slice.dv, i, v);
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    if (j > i) break;
#pragma unroll
    for (int v = 0; v < kSliceBlocks; ++v) {
      AddProduct(sums.triangle[j], left[v], Right(slice.u, j, v));
    }
  }
}

// Adds a head's terms from the states to dq and dk. Gives this lane's share of its tokens' reads.
TEMPER_DEVICE void AddStateTerms(Shared& shared, const HeadGates& gates, const HeadSums& head,
                                 ItemSums& item, float (&reads)[2]) {
  float query_read[2], key_read[2], key_write[2];
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const float sum = gates[Token(slot)].log2_decay_sum;
    const InverseNorms norms = shared.norms[Token(slot)];
    query_read[slot] = Exp2(sum) * norms.query * kQueryScale;
    key_read[slot] = -Exp2(sum) * norms.key;
    key_write[slot] = Decay(gates[kChunk - 1].log2_decay_sum, sum) * norms.key;
  }
  float by_query[2] = {}, by_key[2] = {}, written[2] = {};
#pragma unroll
  for (int n = 0; n < kSideBlocks; ++n) {
    const Block q = Widen(Left(shared.q, TokenBlock(), KeyBlock(n)));
    const Block k = Widen(Left(shared.k, TokenBlock(), KeyBlock(n)));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int slot = RowSlot(e);
      item.dq[n].x[e] += query_read[slot] * head.dy_state[n].x[e];
      item.dk[n].x[e] += key_read[slot] * head.dv_state[n].x[e];
      item.dk[n].x[e] += key_write[slot] * head.u_d_state[n].x[e];
      by_query[slot] += q.x[e] * head.dy_state[n].x[e];
      by_key[slot] += k.x[e] * head.dv_state[n].x[e];
      written[slot] += k.x[e] * head.u_d_state[n].x[e];
    }
  }
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    reads[slot] = query_read[slot] * by_query[slot] + key_read[slot] * by_key[slot];
    const float write = SumLanes<1, 4>(key_write[slot] * written[slot]);
    if ((Lane() & 3) == 0) shared.gate_terms.state_writes[Side()][Token(slot)] = write;
  }
  const float carried = SumLanes<1, 32>(head.carried);
  if (Lane() == 0) shared.gate_terms.carried[Warp()] = carried;
}

// Divides block j of this warp's row of a triangle by the norms of its rows and columns.
TEMPER_DEVICE Block Normalise(const Shared& shared, const Block& block, int j) {
  return Scale(block, [&](int e) {
    const InverseNorms row = shared.norms[Token(RowSlot(e))];
    return (Side() == 0 ? row.query : row.key) * shared.norms[16 * j + Column(e)].key;
  });
}

TEMPER_DEVICE void ComputeCosines(Shared& shared) {
  const int i = TokenBlock();
  for (int j = 0; j <= i; ++j) {
    const Block gram = Gram(Side() == 0 ? shared.q : shared.k, i, shared.k, j);
    shared.triangles[Side()][TriangleIndex(i, j)].Put(ToFp16(Normalise(shared, gram, j)));
  }
}

// Adds a block of a head's A or B to those of the earlier heads.
TEMPER_DEVICE void AddOverHeads(Shared& shared, Block block, int j, bool first, bool last) {
  const int index = TriangleIndex(TokenBlock(), j);
  auto& sums = shared.triangle_sums[Side()][index];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    float* x = block.x + 4 * n;
    if (!first) {
      const float4 earlier = sums[n][Lane()];
      x[0] += earlier.x;
      x[1] += earlier.y;
      x[2] += earlier.z;
      x[3] += earlier.w;
    }
    if (!last) sums[n][Lane()] = {x[0], x[1], x[2], x[3]};
  }
  if (last) shared.triangles[Side()][index].Put(ToBf16(Normalise(shared, block, j)));
}

// Forms a head's A or B, and its pairs for the gates.
TEMPER_DEVICE void AddChunkTerms(Shared& shared, const HeadGates& gates, const HeadSums& head,
                                 bool first, bool last, float (&reads)[2]) {
  const int i = TokenBlock();
  GateTerms& terms = shared.gate_terms;
  const float scale = Side() == 0 ? kQueryScale : -1.0F;
  const float row_sums[2] = {gates[Token(0)].log2_decay_sum, gates[Token(1)].log2_decay_sum};
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    if (j > i) break;
    const Block cosines = Widen(shared.triangles[Side()][TriangleIndex(i, j)].GetFp16());
    Block block = Scale(head.triangle[j], [&](int e) {
      return scale * Decay(row_sums[RowSlot(e)], gates[16 * j + Column(e)].log2_decay_sum);
    });
    Block pairs = Scale(block, [&](int e) { return cosines.x[e]; });
    if (j == i) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (Side() == 1 && Column(e) == Row(e)) terms.dv_dot_u[Token(RowSlot(e))] = -block.x[e];
        if (Column(e) >= Row(e)) pairs.x[e] = 0;
        if (Column(e) + Side() > Row(e)) block.x[e] = 0;
      }
    }
    float writes[4] = {};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      reads[RowSlot(e)] += pairs.x[e];
      writes[ColumnSlot(e)] += pairs.x[e];
    }
    StoreColumnSums(writes, terms.chunk_writes[Side()][i] + 16 * j);
    AddOverHeads(shared, block, j, first, last);
  }
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const float read = SumLanes<1, 4>(reads[slot]);
    if ((Lane() & 3) == 0) terms.reads[Side()][Token(slot)] = read;
  }
}

// dq += A K and dk += A^T Q + (B + B^T) K.
TEMPER_DEVICE void AddTriangleProducts(Shared& shared, ItemSums& sums) {
  const int i = TokenBlock();
  for (int j = 0; j <= i; ++j) {
    const Bf16Block a = Left(shared.triangles[0][TriangleIndex(i, j)]);
    const Bf16Block b = Left(shared.triangles[1][TriangleIndex(i, j)]);
#pragma unroll
    for (int n = 0; n < kSideBlocks; ++n) {
      const Bf16Block k = RightTransposed(shared.k, j, KeyBlock(n));
      AddProduct(sums.dq[n], a, k);
      AddProduct(sums.dk[n], b, k);
    }
  }
  for (int j = i; j < kChunkBlocks; ++j) {
    const Bf16Block a = LeftTransposed(shared.triangles[0][TriangleIndex(j, i)]);
    const Bf16Block b = LeftTransposed(shared.triangles[1][TriangleIndex(j, i)]);
#pragma unroll
    for (int n = 0; n < kSideBlocks; ++n) {
      AddProduct(sums.dk[n], a, RightTransposed(shared.q, j, KeyBlock(n)));
      AddProduct(sums.dk[n], b, RightTransposed(shared.k, j, KeyBlock(n)));
    }
  }
}

// A norm takes away the gradient's part along its vector. Leaves the results in q's and k's place.
TEMPER_DEVICE void BackThroughNorms(Shared& shared, ItemSums& sums) {
  Bf16Block qs[kSideBlocks], ks[kSideBlocks];
  float along_q[2] = {}, along_k[2] = {};
#pragma unroll
  for (int n = 0; n < kSideBlocks; ++n) {
    const Block q = Widen(qs[n] = Left(shared.q, TokenBlock(), KeyBlock(n)));
    const Block k = Widen(ks[n] = Left(shared.k, TokenBlock(), KeyBlock(n)));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      along_q[RowSlot(e)] += q.x[e] * sums.dq[n].x[e];
      along_k[RowSlot(e)] += k.x[e] * sums.dk[n].x[e];
    }
  }
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const InverseNorms norms = shared.norms[Token(slot)];
    along_q[slot] = SumLanes<1, 4>(along_q[slot]) * norms.query * norms.query;
    along_k[slot] = SumLanes<1, 4>(along_k[slot]) * norms.key * norms.key;
    if ((Lane() & 3) == 0) shared.radial[Side()][Token(slot)] = {along_q[slot], along_k[slot]};
  }
  SyncBlock();
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const float2 other = shared.radial[1 - Side()][Token(slot)];
    along_q[slot] += other.x;
    along_k[slot] += other.y;
  }
#pragma unroll
  for (int n = 0; n < kSideBlocks; ++n) {
    const Block q = Widen(qs[n]);
    const Block k = Widen(ks[n]);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      sums.dq[n].x[e] -= along_q[RowSlot(e)] * q.x[e];
      sums.dk[n].x[e] -= along_k[RowSlot(e)] * k.x[e];
    }
    Store(shared.q, TokenBlock(), KeyBlock(n), ToBf16(sums.dq[n]));
    Store(shared.k, TokenBlock(), KeyBlock(n), ToBf16(sums.dk[n]));
  }
  SyncWarp();
}

// A lane stores the pieces that it fetches, so FetchKeys may follow with no barrier.
TEMPER_DEVICE void FlushKeys(const Problem& p, Shared& shared, const Item& item) {
  ForOwnPieces([&](int token, int piece) {
    const int row = item.chunk.start + token;
    const int column = item.key_head * kHeadDim + piece * 8;
    const uint4 dq = *reinterpret_cast<uint4*>(shared.q.Piece(token, piece));
    const uint4 dk = *reinterpret_cast<uint4*>(shared.k.Piece(token, piece));
    if (token < item.chunk.length) {
      *reinterpret_cast<uint4*>(From(p.dq, row, column).data) = dq;
      *reinterpret_cast<uint4*>(From(p.dk, row, column).data) = dk;
    }
  });
}

TEMPER_KERNEL(kGradientThreads, 1) void GradientsKernel(Problem p, int ring_size) {
  FollowPrevious();
  Shared& shared = *reinterpret_cast<Shared*>(SharedMemory());
  const int items = p.counts->chunks * p.key_heads;
  // Nothing writes the terms above the diagonal again.
  for (int n = ThreadIndex(); n < 2 * kChunkBlocks * kChunk; n += kGradientThreads) {
    reinterpret_cast<float*>(shared.gate_terms.chunk_writes)[n] = 0;
  }
  SliceStream stream(p, items, reinterpret_cast<Slice*>(&shared + 1), ring_size, shared.gates);
  int parity = 0;
  for (int index = BlockIndex(); index < items; index += BlockCount()) {
    const Item item = FindItem(p, index);
    FetchKeys(p, shared, item);
    ItemSums sums{};
    for (int member = 0; member < p.group; ++member, parity ^= 1) {
      HeadSums head{};
#pragma unroll 1
      for (int slice = 0; slice < kSlicesPerHead; ++slice) {
        if (slice > 0) stream.Advance();
        AddSlice(stream.current(), !(item.chunk.first && item.chunk.last), head);
      }
      const HeadGates& gates = shared.gates[parity];
      float reads[2];
      AddStateTerms(shared, gates, head, sums, reads);
      if (member == 0) ComputeCosines(shared);
      AddChunkTerms(shared, gates, head, member == 0, member == p.group - 1, reads);
      stream.Advance();
      if (Warp() == 0) {
        FinishGates(p, item, item.key_head * p.group + member, shared.gate_terms, gates);
      }
    }
    AddTriangleProducts(shared, sums);
    BackThroughNorms(shared, sums);
    FlushKeys(p, shared, item);
  }
}

}  // namespace

void LaunchGradients(const Problem& problem, const Device& device) {
  static_assert(sizeof(Shared) + sizeof(Slice) <= kLeastSharedBytes);
  const int ring_size =
      std::min<int>(kMostSlices, (device.shared_bytes - sizeof(Shared)) / sizeof(Slice));
  const int blocks = std::min(problem.tokens * problem.key_heads, device.sms);
  Launch(GradientsKernel, blocks, kGradientThreads, sizeof(Shared) + ring_size * sizeof(Slice),
         device, problem, ring_size);
  LaunchGateSums(problem, device, &problem.counts->chunks);
}

}  // namespace temper::kernels::gated_delta

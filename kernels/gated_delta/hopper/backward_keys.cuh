// The second half of a backward step: one value head's share of dq and dk.
//
//   A = G o lower(dY U^T)              B = -G o strict_lower(dV U^T)
//   dQ = diag(exp c) dY S^T + A K
//   dK = diag(exp(c[63] - c)) U dS^T - diag(exp c) dV S^T + A^T Q + (B + B^T) K
//
// and then back through the norms. One warpgroup forms A, B and dQ, and the other dK. A warp has 16
// tokens. On the way they note the pairs that the gates need (gate_sums.cuh).
#ifndef TEMPER_KERNELS_GATED_DELTA_HOPPER_BACKWARD_KEYS_CUH_
#define TEMPER_KERNELS_GATED_DELTA_HOPPER_BACKWARD_KEYS_CUH_

#include "kernels/gated_delta/gate_sums.cuh"
#include "kernels/gated_delta/hopper/backward_shared.cuh"

namespace temper::kernels::gated_delta::hopper {

using HeadSums = Block[kHeadBlocks];

// This lane's two tokens.
TEMPER_DEVICE int Token(int slot) { return 16 * OwnBlock() + SlotRow(slot); }

// The dot products of this lane's two rows, which it shares with three other lanes.
class RowDots {
 public:
  TEMPER_DEVICE void Add(const Block& left, const Block& right) {
#pragma unroll
    for (int e = 0; e < 8; ++e) sums_[e % 4] += left.x[e] * right.x[e];
  }
  TEMPER_DEVICE float Total(int slot) const {
    return SumLanes<1, 4>(sums_[2 * slot] + sums_[2 * slot + 1]);
  }

 private:
  float sums_[4] = {};
};

TEMPER_DEVICE void NoteRow(float (&rows)[kChunk], int slot, float value) {
  if ((Lane() & 3) == 0) rows[Token(slot)] = value;
}

// Waits for the gradients. A norm takes away their part along its vector.
// Leaves the result in the vectors' place.
TEMPER_DEVICE void BackThroughNorm(const Work& work, HeadTile& vectors, HeadSums& gradients,
                                   float InverseNorms::* norm) {
  Bf16Block stored[kHeadBlocks];
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) stored[d] = Left(vectors, OwnBlock(), d);
  Finish<0>(gradients);
  work.shared.multiplied.Arrive(work.n);
  RowDots dots;
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) dots.Add(Widen(stored[d]), gradients[d]);
  float along[2];
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const float inverse = work.rows.norms[Token(slot)].*norm;
    along[slot] = dots.Total(slot) * inverse * inverse;
  }
  work.shared.multiplied.Wait(work.n);
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) {
    const Block vector = Widen(stored[d]);
#pragma unroll
    for (int e = 0; e < 8; ++e) gradients[d].x[e] -= along[RowSlot(e)] * vector.x[e];
    Put(vectors, OwnBlock(), d, ToBf16(gradients[d]));
  }
  work.shared.finished.ArriveWithStores(work.n);
}

// A warp's rows of four products, which become A, B and the pairs within the chunk.
class ChunkProducts {
 public:
  TEMPER_DEVICE explicit ChunkProducts(const Work& work) : work_(work) {}

  TEMPER_DEVICE void Multiply() {
    BackwardShared& shared = work_.shared;
    const StageTiles& tiles = work_.tiles;
    shared.u_ring.full.Wait(work_.n);
    shared.scanned.Wait(work_.n);
    StartGroup<kHeadBlocks>([&](int n) {
      Start(a_, Across(tiles.dy, n), Across(shared.u, n), n > 0);
      Start(b_, Across(shared.dv, n), Across(shared.u, n), n > 0);
    });
    StartGroup<kHeadBlocks>([&](int n) {
      Start(query_key_, Across(tiles.q, n), Across(tiles.k, n), n > 0);
      Start(key_key_, Across(tiles.k, n), Across(tiles.k, n), n > 0);
    });
    Finish<1>(a_, b_);
    shared.u_ring.empty.Arrive(work_.n);
  }

  // Applies the decays, the masks and the norms, and stores A and B.
  TEMPER_DEVICE void Weigh() {
    const StageRows& rows = work_.rows;
    float later[2], query_norms[2], key_norms[2];
    float dv_dot_u[2] = {};
    int diagonals[2];  // In columns from this lane's first.
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int token = Token(slot);
      later[slot] = rows.gates[token].log2_decay_sum;
      query_norms[slot] = rows.norms[token].query * kQueryScale;
      key_norms[slot] = -rows.norms[token].key;
      diagonals[slot] = token < rows.step.length ? token - SlotColumn(0) : -1;
    }
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int slot = RowSlot(e);
        const int column = 16 * j + Column(e);
        const int offset = column - SlotColumn(0);
        const float decay = Exp2(later[slot] - rows.gates[column].log2_decay_sum);
        const float weight = offset <= diagonals[slot] ? decay * rows.norms[column].key : 0;
        dv_dot_u[slot] = OnDiagonal(j, e) ? b_[j].x[e] : dv_dot_u[slot];
        a_[j].x[e] *= weight * query_norms[slot];
        b_[j].x[e] *= OnDiagonal(j, e) ? 0 : weight * key_norms[slot];
      }
      Put(work_.shared.a, OwnBlock(), j, ToBf16(a_[j]));
      Put(work_.shared.b, OwnBlock(), j, ToBf16(b_[j]));
    }
    work_.shared.paired.ArriveWithStores(work_.n);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      if (Lane() >> 3 == (Lane() & 3)) work_.shared.terms.dv_dot_u[Token(slot)] = dv_dot_u[slot];
    }
  }

  // Adds the pairs that this lane holds, by row and by column.
  TEMPER_DEVICE void SumPairs(float (&reads)[2], float (&writes)[kChunkBlocks][4]) {
    Finish<0>(query_key_, key_key_);
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float by_query = OnDiagonal(j, e) ? 0 : a_[j].x[e];
        const float pair = fmaf(by_query, query_key_[j].x[e], b_[j].x[e] * key_key_[j].x[e]);
        reads[RowSlot(e)] += pair;
        writes[j][ColumnSlot(e)] = RowSlot(e) == 0 ? pair : writes[j][ColumnSlot(e)] + pair;
      }
    }
  }

 private:
  static TEMPER_DEVICE bool OnDiagonal(int j, int e) {
    return RowSlot(e) == e / 4 && Token(0) - SlotColumn(0) == 16 * j + e % 2;
  }

  const Work& work_;
  Block a_[kChunkBlocks];
  Block b_[kChunkBlocks];
  Block query_key_[kChunkBlocks];
  Block key_key_[kChunkBlocks];
};

TEMPER_DEVICE void QueryGradients(const Work& work) {
  BackwardShared& shared = work.shared;
  StageTiles& tiles = work.tiles;
  float reads[2] = {};
  float writes[kChunkBlocks][4];
  ChunkProducts products(work);
  products.Multiply();
  products.Weigh();
  products.SumPairs(reads, writes);

  HeadSums dq;
  StartGroup<kHeadBlocks>(
      [&](int v) { Start(dq, Across(tiles.dy, v), Down(shared.state, v), v > 0); });
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    StoreColumnSums(writes[j], shared.terms.chunk_writes[OwnBlock()] + 16 * j);
  }
  Bf16Block q[kHeadBlocks];
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) q[d] = Left(tiles.q, OwnBlock(), d);
  const float factors[2] = {work.rows.factors[Token(0)].query_read,
                            work.rows.factors[Token(1)].query_read};

  Finish<0>(dq);
  shared.state_ring.empty.Arrive(work.n);
  RowDots state_reads;
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) {
    dq[d] = Scale(dq[d], [&](int e) { return factors[RowSlot(e)]; });
    state_reads.Add(Widen(q[d]), dq[d]);
  }
  shared.paired.Wait(work.n);
  StartGroup<kChunkBlocks>([&](int j) { Start(dq, Across(shared.a, j), Down(tiles.k, j)); }, dq);
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    NoteRow(shared.terms.reads[0], slot, state_reads.Total(slot) + SumLanes<1, 4>(reads[slot]));
  }
  BackThroughNorm(work, tiles.q, dq, &InverseNorms::query);
}

TEMPER_DEVICE void KeyGradients(const Work& work) {
  BackwardShared& shared = work.shared;
  StageTiles& tiles = work.tiles;
  HeadSums dk;
  HeadSums u_d_state;
  shared.u_ring.full.Wait(work.n);
  shared.scanned.Wait(work.n);
  StartGroup<kHeadBlocks>([&](int v) {
    Start(dk, Across(shared.dv, v), Down(shared.state, v), v > 0);
    Start(u_d_state, Across(shared.u, v), Down(shared.d_state, v), v > 0);
  });
  const ScanFactors factors[2] = {work.rows.factors[Token(0)], work.rows.factors[Token(1)]};

  Finish<0>(dk, u_d_state);
  shared.u_ring.empty.Arrive(work.n);
  shared.state_ring.empty.Arrive(work.n);
  RowDots reads;
  RowDots writes;
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) {
    const Block k = Widen(Left(tiles.k, OwnBlock(), d));
    reads.Add(k, dk[d]);
    writes.Add(k, u_d_state[d]);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const ScanFactors& row = factors[RowSlot(e)];
      dk[d].x[e] = row.key_write * u_d_state[d].x[e] - row.key_read * dk[d].x[e];
    }
  }
  shared.paired.Wait(work.n);
  StartGroup<kChunkBlocks>(
      [&](int j) {
        Start(dk, Down(shared.a, j), Down(tiles.q, j));
        Start(dk, Across(shared.b, j), Down(tiles.k, j));
        Start(dk, Down(shared.b, j), Down(tiles.k, j));
      },
      dk);
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    NoteRow(shared.terms.reads[1], slot, -factors[slot].key_read * reads.Total(slot));
    NoteRow(shared.terms.state_writes, slot, factors[slot].key_write * writes.Total(slot));
  }
  BackThroughNorm(work, tiles.k, dk, &InverseNorms::key);
}

}  // namespace temper::kernels::gated_delta::hopper

#endif  // TEMPER_KERNELS_GATED_DELTA_HOPPER_BACKWARD_KEYS_CUH_

// Matrices in 16 x 16 blocks: a block spread over a warp's registers, and tiles of blocks in shared
// memory. Indices i and j count blocks, down and across.
#ifndef TEMPER_KERNELS_GATED_DELTA_TILES_CUH_
#define TEMPER_KERNELS_GATED_DELTA_TILES_CUH_

#include <cstdint>

#include "kernels/gated_delta/problem.h"
#include "kernels/gated_delta/ptx.cuh"

namespace temper::kernels::gated_delta {

inline constexpr int kChunkBlocks = kChunk / 16;
inline constexpr int kHeadBlocks = kHeadDim / 16;
inline constexpr int kTriangleBlocks = kChunkBlocks * (kChunkBlocks + 1) / 2;

TEMPER_DEVICE int Lane() { return ThreadIndex() & 31; }
TEMPER_DEVICE int Warp() { return ThreadIndex() >> 5; }
// The place of block (i, j) among those on and below the diagonal.
TEMPER_DEVICE int TriangleIndex(int i, int j) { return i * (i + 1) / 2 + j; }

// A lane holds eight elements of a block. Element e is in the lane's row RowSlot(e), of two, and
// its column ColumnSlot(e), of four.
TEMPER_DEVICE int RowSlot(int e) { return (e >> 1) & 1; }
TEMPER_DEVICE int ColumnSlot(int e) { return (e >> 2) * 2 + (e & 1); }
TEMPER_DEVICE int SlotRow(int slot) { return (Lane() >> 2) + 8 * slot; }
TEMPER_DEVICE int SlotColumn(int slot) { return (Lane() & 3) * 2 + (slot & 1) + 8 * (slot >> 1); }
TEMPER_DEVICE int Row(int e) { return SlotRow(RowSlot(e)); }
TEMPER_DEVICE int Column(int e) { return SlotColumn(ColumnSlot(e)); }

struct Block {
  float x[8];
};

template <bool kFp16>
struct Operand {
  uint32_t pairs[4];
};
using Bf16Block = Operand<false>;
using Fp16Block = Operand<true>;

template <bool kFp16>
TEMPER_DEVICE Operand<kFp16> Narrow(const Block& block) {
  Operand<kFp16> narrow;
#pragma unroll
  for (int p = 0; p < 4; ++p) narrow.pairs[p] = PackPair<kFp16>(block.x[2 * p], block.x[2 * p + 1]);
  return narrow;
}
TEMPER_DEVICE Bf16Block ToBf16(const Block& block) { return Narrow<false>(block); }
TEMPER_DEVICE Fp16Block ToFp16(const Block& block) { return Narrow<true>(block); }

template <bool kFp16>
TEMPER_DEVICE Block Widen(const Operand<kFp16>& narrow) {
  Block block;
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    UnpackPair<kFp16>(narrow.pairs[p], block.x[2 * p], block.x[2 * p + 1]);
  }
  return block;
}

template <bool kFp16>
TEMPER_DEVICE Operand<kFp16> Transpose(const Operand<kFp16>& a) {
  return {{TransposeMatrix(a.pairs[0]), TransposeMatrix(a.pairs[2]), TransposeMatrix(a.pairs[1]),
           TransposeMatrix(a.pairs[3])}};
}

// sum += left right^T
template <bool kFp16>
TEMPER_DEVICE void AddProduct(Block& sum, const Operand<kFp16>& left, const Operand<kFp16>& right) {
  MultiplyMatrices<kFp16>(sum.x, left.pairs, right.pairs[0], right.pairs[2]);
  MultiplyMatrices<kFp16>(sum.x + 4, left.pairs, right.pairs[1], right.pairs[3]);
}

// Multiplies each element by factor(e).
template <typename Factor>
TEMPER_DEVICE Block Scale(Block block, Factor factor) {
#pragma unroll
  for (int e = 0; e < 8; ++e) block.x[e] *= factor(e);
  return block;
}

// Each kind of tile gives At(i, j, row, half): the address of 8 elements in a row of a block.

// A chunk's rows of bf16. The 16-byte pieces of a row are permuted, so that a column of eight
// pieces covers all banks.
template <int kColumns>
struct alignas(128) Tile {
  static constexpr int kPieces = kColumns / 8;
  char bytes[kChunk * kColumns * 2];

  static TEMPER_DEVICE int Permutation(int row) { return kPieces >= 8 ? row & 7 : (row >> 1) & 3; }
  TEMPER_DEVICE char* Piece(int row, int piece) {
    return bytes + (row * kPieces + (piece ^ Permutation(row))) * 16;
  }
  // Split so that most of a constant i and j goes into the instruction's offset.
  TEMPER_DEVICE char* At(int i, int j, int row, int half) {
    const int in_block = (row * kPieces + (half ^ Permutation(row))) * 16;
    return bytes + (in_block ^ ((j & 3) * 32)) + (j >> 2) * 128 + i * 16 * kPieces * 16;
  }
};

// A block in the order of its registers, which a warp writes in whole lines.
struct alignas(128) PackedBlock {
  uint32_t pairs[4][32];

  TEMPER_DEVICE char* At(int /*i*/, int /*j*/, int row, int half) {
    return reinterpret_cast<char*>(pairs) + (half * 16 + row) * 16;
  }
  // With these two a lane touches only its own elements.
  template <bool kFp16>
  TEMPER_DEVICE void Put(const Operand<kFp16>& block) {
#pragma unroll
    for (int p = 0; p < 4; ++p) pairs[p][Lane()] = block.pairs[p];
  }
  TEMPER_DEVICE Fp16Block GetFp16() const {
    return {{pairs[0][Lane()], pairs[1][Lane()], pairs[2][Lane()], pairs[3][Lane()]}};
  }
};

template <int kRows>
struct Triangles {
  TrianglePiece pieces[kTrianglePieces][kRows];

  TEMPER_DEVICE char* At(int i, int j, int row, int half) {
    return reinterpret_cast<char*>(&pieces[2 * j + half][16 * i + row]);
  }
};

// A product wants its right operand's registers in another order, which the load gives for free.
template <bool kTranspose, bool kRight, typename AnyTile>
TEMPER_DEVICE Bf16Block LoadBlock(AnyTile& tile, int i, int j) {
  const int lane = Lane();
  const char* row = kTranspose == kRight
                        ? tile.At(i, j, lane & 15, lane >> 4)
                        : tile.At(i, j, (lane & 7) + (lane >> 4) * 8, (lane >> 3) & 1);
  Bf16Block block;
  LoadMatrices<kTranspose>(row, block.pairs[0], block.pairs[kRight ? 2 : 1],
                           block.pairs[kRight ? 1 : 2], block.pairs[3]);
  return block;
}

template <typename AnyTile>
TEMPER_DEVICE Bf16Block Left(AnyTile& tile, int i = 0, int j = 0) {
  return LoadBlock<false, false>(tile, i, j);
}
template <typename AnyTile>
TEMPER_DEVICE Bf16Block LeftTransposed(AnyTile& tile, int i = 0, int j = 0) {
  return LoadBlock<true, false>(tile, i, j);
}
template <typename AnyTile>
TEMPER_DEVICE Bf16Block Right(AnyTile& tile, int i = 0, int j = 0) {
  return LoadBlock<false, true>(tile, i, j);
}
template <typename AnyTile>
TEMPER_DEVICE Bf16Block RightTransposed(AnyTile& tile, int i = 0, int j = 0) {
  return LoadBlock<true, true>(tile, i, j);
}

template <typename AnyTile>
TEMPER_DEVICE void Store(AnyTile& tile, int i, int j, const Bf16Block& block) {
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    reinterpret_cast<uint32_t*>(tile.At(i, j, SlotRow(p & 1), p >> 1))[Lane() & 3] = block.pairs[p];
  }
}

// Block (i, j) of left right^T.
TEMPER_DEVICE Block Gram(Tile<kHeadDim>& left, int i, Tile<kHeadDim>& right, int j) {
  Block sum{};
#pragma unroll
  for (int d = 0; d < kHeadBlocks; ++d) AddProduct(sum, Left(left, i, d), Right(right, j, d));
  return sum;
}

// Calls visit(piece of the tile, its place in `rows`, whether its row is below `length`) for this
// thread's share of the tile.
template <int kThreads, int kColumns, typename Element, typename Visit>
TEMPER_DEVICE void ForEachPiece(Tile<kColumns>& tile, Rows<Element> rows, int length, Visit visit) {
  constexpr int kPieces = Tile<kColumns>::kPieces;
  constexpr int kRowsAtOnce = kThreads / kPieces;
  static_assert(kRowsAtOnce % 8 == 0 && kRowsAtOnce <= kChunk);
  const int row = static_cast<unsigned>(ThreadIndex()) / kPieces;
  const int piece = static_cast<unsigned>(ThreadIndex()) % kPieces;
  char* shared = tile.Piece(row, piece);
  Element* global = rows.data + row * rows.stride + piece * 8;
#pragma unroll
  for (int down = 0; down < kChunk; down += kRowsAtOnce) {
    visit(shared + down * kColumns * 2, global, row + down < length);
    global += kRowsAtOnce * rows.stride;
  }
}

// Rows from `length` on become zeros.
template <int kThreads, int kColumns, typename Element>
TEMPER_DEVICE void FetchTile(Tile<kColumns>& tile, Rows<Element> rows, int length) {
  ForEachPiece<kThreads>(tile, rows, length, [](char* shared, Element* global, bool valid) {
    CopyAsync16(shared, global, valid);
  });
}

// A thread stores the pieces that it fetches, so a fetch may follow with no barrier.
template <int kThreads, int kColumns>
TEMPER_DEVICE void FlushTile(Tile<kColumns>& tile, Rows<uint16_t> rows, int length) {
  ForEachPiece<kThreads>(tile, rows, length, [](char* shared, uint16_t* global, bool valid) {
    const uint4 piece = *reinterpret_cast<uint4*>(shared);
    if (valid) *reinterpret_cast<uint4*>(global) = piece;
  });
}

template <typename Element>
TEMPER_DEVICE Rows<Element> From(Rows<Element> rows, int row, int column) {
  return {rows.data + row * rows.stride + column, rows.stride};
}

// The index of a token in an array of [heads, tokens].
TEMPER_DEVICE int64_t HeadToken(const Problem& p, int head, int token) {
  return static_cast<int64_t>(head) * p.tokens + token;
}

TEMPER_DEVICE TrianglePiece* PieceOf(const Problem& p, int head, int piece, int token) {
  return p.triangles + HeadToken(p, head * kTrianglePieces + piece, token);
}

// Multiplies each token's column of block j by one of its factors.
TEMPER_DEVICE Block ScaleTokens(const Block& block, const ScanFactors* factors, int j,
                                float ScanFactors::* factor) {
  return Scale(block, [&](int e) { return factors[16 * j + Column(e)].*factor; });
}

// The state between the chunk that starts at `token` and the next.
TEMPER_DEVICE PackedBlock* StateAfter(const Problem& p, char* states, int token, int head) {
  const int64_t index = static_cast<int64_t>(token >> 6) * p.value_heads + head;
  static_assert(kChunk == 1 << 6);
  return reinterpret_cast<PackedBlock*>(states + index * kStateBytes);
}

// The decay between two running sums. The bound keeps padding and masked places finite.
TEMPER_DEVICE float Decay(float later, float earlier) { return Exp2(fminf(later - earlier, 0)); }

// The sum over the lanes whose indices differ only in the bits from kFirst to below kEnd.
template <int kFirst, int kEnd>
TEMPER_DEVICE float SumLanes(float x) {
#pragma unroll
  for (int mask = kFirst; mask < kEnd; mask *= 2) x += ShuffleXor(x, mask);
  return x;
}

// The sum over the lanes before this one (kStep = -1) or after it (1).
template <int kStep>
TEMPER_DEVICE float SumBeyond(float x) {
  const auto from = [](float value, int distance) {
    const int lane = Lane() + kStep * distance;
    const float other = Shuffle(value, lane & 31);
    return lane >= 0 && lane < 32 ? other : 0.0F;
  };
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) x += from(x, distance);
  return from(x, 1);
}

}  // namespace temper::kernels::gated_delta

#endif  // TEMPER_KERNELS_GATED_DELTA_TILES_CUH_

// How the gradients' kernel divides its work, and streams its inputs through shared memory.
#ifndef TEMPER_KERNELS_GATED_DELTA_GRADIENT_INPUTS_CUH_
#define TEMPER_KERNELS_GATED_DELTA_GRADIENT_INPUTS_CUH_

#include "kernels/gated_delta/tiles.cuh"

namespace temper::kernels::gated_delta {

inline constexpr int kGradientWarps = 2 * kChunkBlocks;
inline constexpr int kGradientThreads = kGradientWarps * 32;
inline constexpr int kSliceBlocks = 2;
inline constexpr int kSliceColumns = 16 * kSliceBlocks;
inline constexpr int kSlicesPerHead = kHeadDim / kSliceColumns;
// No more than a head's slices, so that two buffers serve the gates.
inline constexpr int kMostSlices = kSlicesPerHead;

// A chunk and a key head. A block takes every BlockCount()-th.
struct Item {
  Chunk chunk;
  int chunk_index;
  int key_head;
};

TEMPER_DEVICE Item FindItem(const Problem& p, int index) {
  const int chunk_index = index / p.key_heads;
  return {p.chunks[chunk_index], chunk_index, index - chunk_index * p.key_heads};
}

// Some value columns of a chunk and value head.
struct Slice {
  Tile<kSliceColumns> dy, dv, u;
  PackedBlock state[kSliceBlocks][kHeadBlocks];    // Before the chunk.
  PackedBlock d_state[kSliceBlocks][kHeadBlocks];  // After it.
};

using HeadGates = GateRow[kChunk];

// A ring of the block's slices, in the order of items, value heads and columns. It runs ahead
// across items, so memory stays busy while an item is finished. A head's gates come with its last
// slice. All threads of the block call each method together.
class SliceStream {
 public:
  TEMPER_DEVICE SliceStream(const Problem& p, int items, Slice* ring, int size, HeadGates* gates)
      : p_(p), ring_(ring), gates_(gates), size_(size), items_(items), index_(BlockIndex()) {
    StartItem();
    for (int n = 0; n < size; ++n) Fetch(ring_[n]);
    WaitForCopies<0>();
    SyncBlock();
  }

  TEMPER_DEVICE Slice& current() const { return ring_[current_]; }

  // Gives up the current slice and waits for the next. It is a barrier for the block, and the third
  // call after a group of other copies was committed has waited for those too.
  TEMPER_DEVICE void Advance() {
    if (size_ == 4) {
      WaitForCopies<2>();
    } else if (size_ == 3) {
      WaitForCopies<1>();
    } else {
      WaitForCopies<0>();
    }
    SyncBlock();
    Fetch(current());
    if (size_ == 1) {
      WaitForCopies<0>();
      SyncBlock();
    }
    current_ = current_ + 1 == size_ ? 0 : current_ + 1;
  }

 private:
  TEMPER_DEVICE void StartItem() {
    if (index_ >= items_) return;
    const Item item = FindItem(p_, index_);
    chunk_ = item.chunk;
    column_ = item.key_head * p_.group * kHeadDim;
    end_column_ = column_ + p_.group * kHeadDim;
  }

  static TEMPER_DEVICE void FetchState(PackedBlock* to, const PackedBlock* from, bool exists) {
#pragma unroll
    for (int first = 0; first < kSliceColumns * kHeadDim / 8; first += kGradientThreads) {
      const int piece = first + ThreadIndex();
      CopyAsync16(reinterpret_cast<uint4*>(to) + piece,
                  reinterpret_cast<const uint4*>(from) + piece, exists);
    }
  }

  TEMPER_DEVICE void Fetch(Slice& slice) {
    if (index_ < items_) {
      const int head = static_cast<unsigned>(column_) / kHeadDim;
      const int in_head = static_cast<unsigned>(column_) % kHeadDim;
      const int start = chunk_.start;
      const int64_t row = HeadToken(p_, head, start);
      const Rows<uint16_t> updates{p_.updates + row * kHeadDim + in_head, kHeadDim};
      FetchTile<kGradientThreads>(slice.dy, From(p_.dy, start, column_), chunk_.length);
      FetchTile<kGradientThreads>(slice.dv, From(p_.dv, start, column_), chunk_.length);
      FetchTile<kGradientThreads>(slice.u, updates, chunk_.length);
      const int block = in_head / 16 * kHeadBlocks;
      FetchState(slice.state[0], StateAfter(p_, p_.states, start - kChunk, head) + block,
                 !chunk_.first);
      FetchState(slice.d_state[0], StateAfter(p_, p_.d_states, start, head) + block, !chunk_.last);
      if (in_head == kHeadDim - kSliceColumns) {
        if (const int token = ThreadIndex(); token < kChunk) {
          CopyAsync16(&gates_[parity_][token], p_.gate_rows + row + token, token < chunk_.length);
        }
        parity_ ^= 1;
      }
      column_ += kSliceColumns;
      if (column_ == end_column_) {
        index_ += BlockCount();
        StartItem();
      }
    }
    CommitCopies();
  }

  const Problem& p_;
  Slice* ring_;
  HeadGates* gates_;  // Two, which the block's heads use in turn.
  int size_;
  int items_;
  int current_ = 0;
  // What is fetched next.
  int index_;
  Chunk chunk_{};
  int column_ = 0;
  int end_column_ = 0;
  int parity_ = 0;
};

}  // namespace temper::kernels::gated_delta

#endif  // TEMPER_KERNELS_GATED_DELTA_GRADIENT_INPUTS_CUH_

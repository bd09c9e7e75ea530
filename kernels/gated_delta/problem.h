// What the stages of the gated delta rule hand to each other, and their launchers.
//
// An example is cut into chunks of 64 tokens. Within a chunk, q and k are normalised, c is the
// running sum of log decays, G[i][j] = exp(c[i] - c[j]), S is the state before the chunk, and
//
//   T = G o (I + diag(beta) strict_lower(K K^T))^-1 diag(beta)    P = (G o lower(Q K^T)) T
//   R = V - diag(exp c) K S                                       U = T R
//   Y = diag(exp c) Q S + P R          next S = exp(c[63]) S + K^T diag(exp(c[63] - c)) U
//
// Products take q and k as they are stored; their norms are folded into factors.
#ifndef TEMPER_KERNELS_GATED_DELTA_PROBLEM_H_
#define TEMPER_KERNELS_GATED_DELTA_PROBLEM_H_

#include <cstdint>

#include "kernels/gated_delta/device.h"

namespace temper::kernels::gated_delta {

inline constexpr int kChunk = 64;
inline constexpr int kHeadDim = 128;
inline constexpr int kStateBytes = kHeadDim * kHeadDim * 2;
inline constexpr float kQueryScale = 0.08838834764831845F;  // kHeadDim^-1/2

// The table is a Counts, then room for an Example a token, then for a Chunk a token.
struct alignas(16) Counts {
  int32_t examples;
  int32_t chunks;
};

struct alignas(8) Example {
  int32_t start;
  int32_t length;
};

struct alignas(8) Chunk {
  int32_t start;
  int16_t length;
  bool first;  // Of its example.
  bool last;
};

// All that the scans need of one token and value head, beside q, k and v. The size is an odd
// multiple of 16 bytes, so rows of these fall in different banks of shared memory.
struct alignas(16) ScanRow {
  // For a token in the chunk's block b of 16: blocks 0 to b of its row of T, and then blocks b to 3
  // of its column of P, in bf16.
  uint16_t triangles[kChunk + 16];
  float query_read;  // exp(c) / (|q| sqrt(kHeadDim))
  float key_read;    // exp(c) / |k|
  float key_write;   // exp(c[63] - c) / |k|
  float decay;       // exp(c[63])
};

// What the gradients need of one token and value head.
struct alignas(16) GateRow {
  float log2_decay_sum;  // c / ln 2
  float log_decay;
  float slope;  // d log_decay / d a
  float odds;   // (1 - beta) / beta
};

struct alignas(8) InverseNorms {
  float query;
  float key;
};

struct alignas(8) GateSums {
  float a_log;
  float dt_bias;
};

// bf16 rows.
template <typename Element>
struct Rows {
  Element* data;
  int64_t stride;
};

struct Problem {
  int tokens;
  int key_heads;
  int value_heads;
  int group;  // Value heads a key head.

  const Counts* counts;
  const Example* examples;  // Longest first.
  const Chunk* chunks;

  Rows<const uint16_t> q, k, v, a, b, dy;
  const float* a_log;
  const float* dt_bias;
  Rows<uint16_t> y, dq, dk, dv, da, db;
  float* d_a_log;
  float* d_dt_bias;

  ScanRow* scan_rows;   // [value_heads, tokens]
  GateRow* gate_rows;   // [value_heads, tokens]
  InverseNorms* norms;  // [key_heads, tokens]

  // The backward pass's scratch. A state is kept only between two chunks of one example, in slot
  // (the earlier chunk's start) / kChunk, which no other boundary shares.
  uint16_t* updates;    // U: [value_heads, tokens, kHeadDim]
  char* states;         // [slots, value_heads] of S^T, as 8 x 8 packed blocks (tiles.cuh)
  char* d_states;       // The same.
  GateSums* gate_sums;  // [value_heads, tokens], of which an entry a chunk is used.
};

// The least shared memory that every kernel fits in: that of sm_86 and sm_89.
inline constexpr int kLeastSharedBytes = 99 * 1024;

// Writes scan_rows, gate_rows and norms.
void LaunchPrepare(const Problem& problem, const Device& device);
// Writes y.
void LaunchForwardScan(const Problem& problem, const Device& device);
// Writes updates, states, d_states and dv.
void LaunchBackwardScans(const Problem& problem, const Device& device);
// Writes the other gradients.
void LaunchGradients(const Problem& problem, const Device& device);

}  // namespace temper::kernels::gated_delta

#endif  // TEMPER_KERNELS_GATED_DELTA_PROBLEM_H_

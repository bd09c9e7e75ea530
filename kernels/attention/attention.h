// Causal attention within the examples of a pack, for sm_90 alone. Consecutive query heads share a
// key head. Results are deterministic. docs/kernels.md describes the three kernels.
#ifndef TEMPER_KERNELS_ATTENTION_ATTENTION_H_
#define TEMPER_KERNELS_ATTENTION_ATTENTION_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/matrix.h"

namespace temper::kernels {

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
};

constexpr bool AttentionServes(int64_t head_dim) {
  return head_dim == 64 || head_dim == 128 || head_dim == 256;
}

// A pack's tiles, in the order in which to start them. The table opens with a counter that the
// kernels use and leave at zero, so its copy on the device must be writable.
using AttentionTable = std::vector<int32_t>;
// Example e is tokens bounds[e] to bounds[e + 1].
AttentionTable QueryTiles(const AttentionShape& shape, std::span<const int32_t> bounds);
AttentionTable KeyTiles(const AttentionShape& shape, std::span<const int32_t> bounds);
int64_t MaxAttentionTableSize(int64_t tokens);

struct AttentionProblem {
  AttentionShape shape;
  std::span<int32_t> query_tiles;  // On the device, as is all that follows.
  std::span<int32_t> key_tiles;
  Matrix q, k, v, y;
  float* log_sums = nullptr;  // [heads, tokens], written by the forward pass.
};

struct AttentionGradients {
  Matrix dy, dq, dk, dv;
  float* scratch = nullptr;  // [heads, tokens]
};

// These throw std::runtime_error if the driver refuses an operand's layout.
void Attention(const AttentionProblem& problem, cudaStream_t stream);
void AttentionBackward(const AttentionProblem& problem, const AttentionGradients& gradients,
                       cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_ATTENTION_ATTENTION_H_

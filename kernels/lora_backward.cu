// Both of LoRA's narrow GEMMs on dy, in one pass over it. A block takes a strip of 512 columns and
// a run of the tokens, and each of its warps 64 of those columns. A second kernel adds up the
// strips' parts of d_low and the runs' parts of d_b.
//
// dy needs no rearranging to be mma's operand. Lane (g, t) loads a vector of row g, so word j
// of all lanes is an 8 x 8 matrix whose columns 2t and 2t + 1 are dy's 8t + 2j and 8t + 2j + 1.
#include <cuda_pipeline.h>

#include "kernels/gated_delta/ptx.cuh"
#include "kernels/lora_backward.h"

namespace temper::kernels {
namespace {

using gated_delta::MultiplyMatrices;
using gated_delta::TransposeMatrix;

constexpr int kStep = 16;  // Tokens at a time.
constexpr int kStages = 4;
constexpr int kLoadCols = 4 * kVector;
constexpr int kLoads = 2;  // Side by side in a warp.
constexpr int kWords = 4 * kLoads;
constexpr int kWarps = kBlock / kWarp;
constexpr int kStripCols = kWarps * kLoads * kLoadCols;
constexpr int kSumThreads = 64;
constexpr int kFewestTokens = 1024;  // For which the partial sums must have room.

struct Layout {
  LoraBackwardProblem problem;
  int first_strips[kMaxLoraParts + 1];
  int run_tokens;
  int runs;
  float* of_d_b;    // [runs, strips * kStripCols, rank]
  float* of_d_low;  // [strips, tokens, rank]

  __host__ __device__ int strips() const { return first_strips[problem.count]; }
  __host__ __device__ int tokens() const { return problem.low.rows; }
  __host__ __device__ int64_t run_size() const {
    return int64_t{strips()} * kStripCols * problem.rank;
  }
  __device__ int PartOf(int strip) const {
    int part = 0;
    while (strip >= first_strips[part + 1]) ++part;
    return part;
  }
};

// One step's operands, each as two halves of the tokens. A thread reads only what it has fetched.
struct Stage {
  uint4 dy[2][kLoads][kBlock];
  uint32_t low[2][2][kBlock];

  // `col` is this thread's first.
  __device__ void Fetch(const Matrix& of_dy, const Matrix& of_low, int first, int end, int col) {
    const int lane = threadIdx.x % kWarp;
    const auto copy = [&](auto* to, const Matrix& from, int row, int at) {
      if (row < end && at < from.cols) {
        __pipeline_memcpy_async(to, Address(from, row, at), sizeof(*to));
      } else {
        *to = {};
      }
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + 8 * half + lane / 4;
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        copy(&dy[half][i][threadIdx.x], of_dy, row, col + i * kLoadCols);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        copy(&low[half][i][threadIdx.x], of_low, row, 8 * i + lane % 4 * 2);
    }
    __pipeline_commit();
  }
};

struct Shared {
  Stage stages[kStages];
  // Their parts of d_low. Steps use the two in turn, so that each one's barrier frees the other.
  float4 of_warps[2][kWarps][2][kWarp];
};

__global__ void __launch_bounds__(kBlock, 2) StripsKernel(const __grid_constant__ Layout layout) {
  FollowPrevious();
  extern __shared__ uint4 memory[];
  auto& [stages, of_warps] = *reinterpret_cast<Shared*>(memory);
  const int rank = layout.problem.rank;
  const int strip = blockIdx.x;
  const int index = layout.PartOf(strip);
  const LoraBackwardProblem::Part& part = layout.problem.parts[index];
  const Matrix& all_low = layout.problem.low;
  const Matrix low = {all_low.data + index * rank, all_low.rows, rank, all_low.stride};
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int in_strip = warp * kLoads * kLoadCols + lane % 4 * kVector;
  const int col = (strip - layout.first_strips[index]) * kStripCols + in_strip;
  const auto offset_of = [](int word) { return word / 4 * kLoadCols + word % 4 * 2; };
  const int begin = blockIdx.y * layout.run_tokens;
  const int end = min(begin + layout.run_tokens, layout.tokens());

  for (int step = 0; step < kStages - 1; ++step) {
    stages[step].Fetch(part.dy, low, begin + step * kStep, end, col);
  }
  uint32_t b[2][kWords] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int row = col + offset_of(word);
      if (row >= part.b.rows || 8 * i >= rank) continue;
      const uint16_t* from = Address<uint16_t>(part.b, row, 8 * i + lane / 4);
      b[i][word] = from[0] | uint32_t{from[part.b.stride]} << 16;
    }
  }

  float d_b[kWords][4] = {};  // Transposed: the rank, by a word's columns.
  for (int first = begin, step = 0; first < end; first += kStep, ++step) {
    stages[(step + kStages - 1) % kStages].Fetch(part.dy, low, first + (kStages - 1) * kStep, end,
                                                 col);
    __pipeline_wait_prior(kStages - 1);
    const Stage& stage = stages[step % kStages];
    uint32_t dy[2][kWords];
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      const uint4 bits = stage.dy[i / kLoads][i % kLoads][threadIdx.x];
      memcpy(&dy[i / kLoads][i % kLoads * 4], &bits, sizeof(bits));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float sums[4] = {};
#pragma unroll
      for (int word = 0; word < kWords; word += 2) {
        const uint32_t a[] = {dy[0][word], dy[1][word], dy[0][word + 1], dy[1][word + 1]};
        MultiplyMatrices<false>(sums, a, b[i][word], b[i][word + 1]);
      }
      of_warps[step % 2][warp][i][lane] = {sums[0], sums[1], sums[2], sums[3]};
    }
    uint32_t turned_low[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      turned_low[i] = TransposeMatrix(stage.low[i / 2][i % 2][threadIdx.x]);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      MultiplyMatrices<false>(d_b[word], turned_low, TransposeMatrix(dy[0][word]),
                              TransposeMatrix(dy[1][word]));
    }
    __syncthreads();
    const int at = threadIdx.x;
    float sum = 0;
#pragma unroll
    for (const auto& own : of_warps[step % 2]) sum += reinterpret_cast<const float*>(own)[at];
    const int token = first + at / 16 % 8 + at / 2 % 2 * 8;
    const int r = at / 128 * 8 + at / 4 % 4 * 2 + at % 2;
    if (token < end && r < rank) {
      layout.of_d_low[(int64_t{strip} * layout.tokens() + token) * rank + r] = sum;
    }
  }

  float* out = layout.of_d_b + blockIdx.y * layout.run_size() +
               (int64_t{strip} * kStripCols + in_strip) * rank;
#pragma unroll
  for (int i = 0; i < kWords * 4; ++i) {
    const int r = i / 2 % 2 * 8 + lane / 4;
    if (r < rank) out[(offset_of(i / 4) + i % 2) * rank + r] = d_b[i / 4][i % 4];
  }
}

__device__ Floats SumOf(const float* terms, int count, int64_t stride) {
  constexpr int kAtOnce = 12;
  Floats sum = {};
  for (int first = 0; first < count; first += kAtOnce) {
    Floats x[kAtOnce] = {};
#pragma unroll
    for (int term = 0; term < kAtOnce; ++term) {
      if (first + term < count) x[term] = LoadFloats(terms + (first + term) * stride);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kVector; ++i) sum[i % kVector] += x[i / kVector][i % kVector];
  }
  return sum;
}

// A thread for each vector of d_low, and then for each of the strips' d_b.
__global__ void __launch_bounds__(kSumThreads) SumsKernel(const __grid_constant__ Layout layout) {
  FollowPrevious();
  const LoraBackwardProblem& p = layout.problem;
  const int64_t of_part = int64_t{layout.tokens()} * p.rank;
  int64_t at = ThreadInGrid() * kVector;
  if (at < p.count * of_part) {
    const int index = at / of_part;
    const int first = layout.first_strips[index];
    at -= index * of_part;
    Floats sum = SumOf(layout.of_d_low + first * of_part + at,
                       layout.first_strips[index + 1] - first, of_part);
    for (int i = 0; i < kVector; ++i) sum[i] *= p.scale;
    return Store(p.d_low, at / p.rank, index * p.rank + at % p.rank, sum);
  }
  at -= p.count * of_part;
  if (at >= layout.run_size()) return;
  const int strip_size = kStripCols * p.rank;
  const int index = layout.PartOf(at / strip_size);
  const int64_t within = at - int64_t{layout.first_strips[index]} * strip_size;
  if (within >= p.parts[index].b.rows * p.rank) return;
  Floats total = LoadFloats(p.parts[index].d_b + within);
  const Floats sum = SumOf(layout.of_d_b + at, layout.runs, layout.run_size());
  for (int i = 0; i < kVector; ++i) total[i] += sum[i];
  StoreFloats(p.parts[index].d_b + within, total);
}

// With as many runs as can be resident, and without their length.
Layout LayOut(const LoraBackwardProblem& problem, Partials partials) {
  Layout layout = {problem};
  for (int i = 0; i < problem.count; ++i) {
    layout.first_strips[i + 1] =
        layout.first_strips[i] + DivideUp(problem.parts[i].dy.cols, kStripCols);
  }
  cudaFuncSetAttribute(StripsKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
  const int resident = ResidentBlocks(StripsKernel, kBlock, INT32_MAX, sizeof(Shared));
  layout.runs = std::max(1, resident / layout.strips());
  layout.of_d_b = partials.data;
  layout.of_d_low = partials.data + layout.runs * layout.run_size();
  return layout;
}

Matrix RowsOf(const Matrix& m, int64_t first, int64_t count) {
  return {m.data + first * m.stride, count, m.cols, m.stride};
}

}  // namespace

bool TryLoraBackward(const LoraBackwardProblem& problem, Partials partials, cudaStream_t stream) {
  constexpr int kShortestRun = 128;
  const Layout whole = LayOut(problem, partials);
  // How many tokens' parts of d_low have room.
  const int64_t most =
      (partials.data + partials.size - whole.of_d_low) / (whole.strips() * problem.rank);
  if (most < kFewestTokens) return false;
  const int64_t at_once = DivideUp(whole.tokens(), DivideUp(whole.tokens(), most));
  for (int64_t first = 0; first < whole.tokens(); first += at_once) {
    const int64_t tokens = std::min(at_once, whole.tokens() - first);
    Layout layout = whole;
    LoraBackwardProblem& p = layout.problem;
    for (int i = 0; i < p.count; ++i) p.parts[i].dy = RowsOf(p.parts[i].dy, first, tokens);
    p.low = RowsOf(p.low, first, tokens);
    p.d_low = RowsOf(p.d_low, first, tokens);
    layout.run_tokens = std::max<int>(kShortestRun, DivideUp(tokens, whole.runs * kStep) * kStep);
    layout.runs = DivideUp(tokens, layout.run_tokens);
    Launch(StripsKernel, {dim3(layout.strips(), layout.runs), kBlock, stream, sizeof(Shared)},
           layout);
    const int64_t sums = p.count * tokens * p.rank + layout.run_size();
    Launch(SumsKernel, {DivideUp(sums, kSumThreads * kVector), kSumThreads, stream}, layout);
  }
  return true;
}

}  // namespace temper::kernels

// y = softmax(scale q k^T) v, with a running maximum and sum for each query. A block's softmax is
// computed while the GEMM of the block before it with v still runs.
#include "kernels/attention/attention.h"
#include "kernels/attention/query_side.cuh"

namespace temper::kernels {
namespace attention {
namespace {

template <int kHeadDim>
struct RunningSoftmax {
  static constexpr float kFactor = kScale<kHeadDim> * kLog2E;
  FloatArray<2> max = {{-INFINITY, -INFINITY}};
  FloatArray<2> sum = {};  // Of this thread's columns.

  // Turns scores into weights, and returns the factors by which earlier weights shrink.
  template <int kCols>
  TEMPER_DEVICE FloatArray<2> Weigh(Accumulator<kCols>& scores) {
    FloatArray<2> raised = max;
    FloatArray<2> shrink;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) raised[HalfOf(i)] = fmaxf(raised[HalfOf(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raised[half] = fmaxf(raised[half], __shfl_xor_sync(kWholeWarp, raised[half], 1));
      raised[half] = fmaxf(raised[half], __shfl_xor_sync(kWholeWarp, raised[half], 2));
      shrink[half] = Exp2((max[half] - raised[half]) * kFactor);
      sum[half] *= shrink[half];
    }
    max = raised;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores[i] = Exp2(fmaf(scores[i], kFactor, -max[HalfOf(i)] * kFactor));
      sum[HalfOf(i)] += scores[i];
    }
    return shrink;
  }
};

template <int kHeadDim>
struct Forward {
  static constexpr bool kNeedsPrevious = true;
  static constexpr int kKeys = KeyBlockRows(kHeadDim);
  using Shared =
      Pipeline<kHeadDim, kQueryTileRows, 1, kHeadDim <= 128 ? 2 : 1, kKeys, /*kStreamedSlots=*/5>;

  CUtensorMap q;
  CUtensorMap k_v[2];
  Schedule schedule;
  int heads_per_key;
  Matrix y;
  float* log_sums;

  TEMPER_DEVICE void Load(Shared& shared) const {
    LoadKeyBlocks<kKeys>(typename Shared::Loader(shared, &q), schedule, k_v, heads_per_key);
  }

  TEMPER_DEVICE void Compute(Shared& shared, int group) const {
    typename Shared::Reader reader(shared, group);
    for (Work work; (work = reader.NextWork()).length > 0;) {
      const int row = work.offset + group * kGroupRows;
      const int blocks = SkipUnseenBlocks<kKeys>(reader, work, row);
      if (blocks == 0) {
        reader.ReleaseResident();
        continue;
      }
      RunningSoftmax<kHeadDim> softmax;
      Accumulator<kHeadDim> out = {};
      Attend(reader, group, row, blocks, softmax, out);
      Store(work, row, softmax, out);
    }
  }

  static TEMPER_DEVICE void Attend(typename Shared::Reader& reader, int group, int row, int blocks,
                                   RunningSoftmax<kHeadDim>& softmax, Accumulator<kHeadDim>& out) {
    Accumulator<kKeys> scores;
    RegisterOperand<kKeys> weights;
    const auto& first_keys = reader.WaitFor(0);
    reader.TakeTurn();
    StartGemm(reader.resident(0), group * kGroupRows, first_keys, scores);
    reader.PassTurn();
    Finish(scores);
    reader.Release(0);
    MaskLaterKeys(scores, row);
    softmax.Weigh(scores);
    weights.Round(scores);
    reader.WaitFor(1);

    for (int block = 1; block < blocks; ++block) {
      const auto& next_keys = reader.WaitFor(2);
      reader.TakeTurn();
      StartGemm(reader.resident(0), group * kGroupRows, next_keys, scores);
      StartAdding(weights, reader.streamed(1), out);
      reader.PassTurn();
      Finish<1>(scores);
      reader.Release(2);
      const FloatArray<2> shrink = softmax.Weigh(scores);
      scores.Pin();
      // This wait's loop also keeps the assembler from moving the next wait above the exponentials.
      reader.WaitFor(3);
      Finish(out);
      reader.Release(1);
      reader.NextStep();
#pragma unroll
      for (int i = 0; i < out.kSize; ++i) out[i] *= shrink[HalfOf(i)];
      weights.Round(scores);
    }

    reader.ReleaseResident();
    StartAdding(weights, reader.streamed(1), out);
    Finish(out);
    reader.Release(1);
    reader.NextStep();
  }

  TEMPER_DEVICE void Store(const Work& work, int row, const RunningSoftmax<kHeadDim>& softmax,
                           const Accumulator<kHeadDim>& out) const {
    FloatArray<2> factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = WarpSum(softmax.sum[half], 4);
      factors[half] = __fdividef(1, sum);
      if (threadIdx.x % 4 == 0 && row + RowOf(half) < work.length) {
        log_sums[work.head * y.rows + work.first + row + RowOf(half)] =
            softmax.max[half] * softmax.kFactor + __log2f(sum);
      }
    }
    StoreRows(out, factors, work.length - row, y, work.first + row, work.head * kHeadDim);
  }
};

}  // namespace
}  // namespace attention

void Attention(const AttentionProblem& p, cudaStream_t stream) {
  attention::WithHeadDim(p.shape.head_dim, [&](auto dim) {
    using attention::TileMap;
    using Pass = attention::Forward<dim()>;
    attention::Run(Pass{.q = TileMap(p.q, attention::kQueryTileRows, dim()),
                        .k_v = {TileMap(p.k, Pass::kKeys, dim()), TileMap(p.v, Pass::kKeys, dim())},
                        .schedule = {p.query_tiles, p.shape.heads},
                        .heads_per_key = p.shape.heads / p.shape.kv_heads,
                        .y = p.y,
                        .log_sums = p.log_sums},
                   stream);
  });
}

}  // namespace temper::kernels

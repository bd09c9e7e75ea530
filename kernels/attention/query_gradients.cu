// dq, by the formulas of backward.h. q and dy are resident, and v and k stream past.
#include "kernels/attention/backward.h"
#include "kernels/attention/query_side.cuh"

namespace temper::kernels::attention {
namespace {

template <int kHeadDim>
struct QueryPass {
  static constexpr bool kNeedsPrevious = false;
  static constexpr int kKeys = KeyBlockRows(kHeadDim);
  using Shared =
      Pipeline<kHeadDim, kQueryTileRows, 2, kHeadDim == 64 ? 2 : 1, kKeys, kHeadDim <= 128 ? 5 : 3>;

  CUtensorMap q_dy[2];
  CUtensorMap v_k[2];  // v comes first because it is released first.
  Schedule schedule;
  int heads_per_key;
  const float* log_sums;
  const float* means;
  Matrix dq;

  TEMPER_DEVICE void Load(Shared& shared) const {
    LoadKeyBlocks<kKeys>(typename Shared::Loader(shared, q_dy), schedule, v_k, heads_per_key);
    // Whatever is queued next waits only for this kernel, so this one outlasts the keys' kernel.
    FollowPrevious();
  }

  TEMPER_DEVICE void Compute(Shared& shared, int group) const {
    typename Shared::Reader reader(shared, group);
    for (Work work; (work = reader.NextWork()).length > 0;) {
      const int row = work.offset + group * kGroupRows;
      const FloatArray<2> log_sum = OfRows(log_sums, work, row);
      const FloatArray<2> mean = OfRows(means, work, row);
      const int blocks = SkipUnseenBlocks<kKeys>(reader, work, row);
      if (blocks == 0) {
        reader.ReleaseResident();
        continue;
      }
      Accumulator<kHeadDim> sum = {};
      for (int block = 0; block < blocks; ++block) {
        Accumulator<kKeys> scores, d_scores;
        const auto& values = reader.WaitFor(0);
        reader.TakeTurn();
        StartGemm(reader.resident(1), group * kGroupRows, values, d_scores);
        const auto& keys = reader.WaitFor(1);
        StartGemm(reader.resident(0), group * kGroupRows, keys, scores);
        reader.PassTurn();
        Finish<1>(d_scores);
        reader.Release(0);
        Finish(scores);
        if (block == blocks - 1) reader.ReleaseResident();

        if (block == 0) MaskLaterKeys(scores, row);
#pragma unroll
        for (int i = 0; i < scores.kSize; ++i) {
          const float p = Exp2(fmaf(scores[i], kScale<kHeadDim> * kLog2E, -log_sum[HalfOf(i)]));
          d_scores[i] = p * (d_scores[i] - mean[HalfOf(i)]);
        }
        RegisterOperand<kKeys> ds;
        ds.Round(d_scores);
        StartAdding(ds, keys, sum);
        Finish(sum);
        reader.Release(1);
        reader.NextStep();
      }
      StoreRows(sum, {{kScale<kHeadDim>, kScale<kHeadDim>}}, work.length - row, dq,
                work.first + row, work.head * kHeadDim);
    }
  }

  // This thread's two elements of a [heads, tokens] matrix.
  TEMPER_DEVICE FloatArray<2> OfRows(const float* matrix, const Work& work, int row) const {
    const float* example = matrix + work.head * dq.rows + work.first;
    return {{example[min(row + RowOf(0), work.length - 1)],
             example[min(row + RowOf(1), work.length - 1)]}};
  }
};

}  // namespace

void QueryGradients(const AttentionProblem& p, const AttentionGradients& g, cudaStream_t stream) {
  WithHeadDim(p.shape.head_dim, [&](auto dim) {
    using Pass = QueryPass<dim()>;
    Run(Pass{.q_dy = {TileMap(p.q, kQueryTileRows, dim()), TileMap(g.dy, kQueryTileRows, dim())},
             .v_k = {TileMap(p.v, Pass::kKeys, dim()), TileMap(p.k, Pass::kKeys, dim())},
             .schedule = {p.query_tiles, p.shape.heads},
             .heads_per_key = p.shape.heads / p.shape.kv_heads,
             .log_sums = p.log_sums,
             .means = g.scratch,
             .dq = g.dq},
        stream);
  });
}

}  // namespace temper::kernels::attention

// dk and dv, by the formulas of backward.h. k and v are resident, and blocks of 64 rows of q and dy
// stream past, for each query head that shares the key head. Everything is computed transposed, a
// key to a row, so that p and ds are left operands as they stand in registers.
//
// With heads of up to 128, each warpgroup has 64 keys of its own. With heads of 256 they share 64
// keys: one computes p and dv, and hands p to the other, which computes ds and dk.
#include "kernels/attention/backward.h"
#include "kernels/attention/pipeline.cuh"

namespace temper::kernels::attention {
namespace {

constexpr int kQueries = 64;
using Scores = Accumulator<kQueries>;

// For a block's queries, in pairs. Past the example the log sum is infinite, which makes p zero.
struct QueryStatistics {
  float2 log_sums[kQueries / 2];
  float2 means[kQueries / 2];

  static TEMPER_DEVICE float Of(const float2* pairs, int i) {
    const float2 pair = pairs[i / 4 * 4 + threadIdx.x % 4];
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

template <int kHeadDim>
TEMPER_DEVICE void ToWeights(Scores& scores, const QueryStatistics& queries, bool diagonal) {
  if (diagonal) Mask</*kAbove=*/false>(scores, 0);
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    scores[i] = Exp2(fmaf(scores[i], kScale<kHeadDim> * kLog2E, -queries.Of(queries.log_sums, i)));
  }
}

TEMPER_DEVICE void ToScoreGradients(Scores& d, const Scores& p, const QueryStatistics& queries) {
#pragma unroll
  for (int i = 0; i < d.kSize; ++i) d[i] = p[i] * (d[i] - queries.Of(queries.means, i));
}

// Passes p, in bf16, from each thread of one warpgroup to its twin in the other.
class Handover {
 public:
  TEMPER_DEVICE void Init() { ring_.Init(kWarpgroup, kWarpgroup); }

  TEMPER_DEVICE void Give(uint32_t n, const RegisterOperand<kQueries>& p) {
    ring_.empty.WaitForPrevious(n);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint32_t* pairs = p.pairs + 4 * v;
      slots_[n % kSlots][v][threadIdx.x % kWarpgroup] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    ring_.Fill(n);
  }

  TEMPER_DEVICE Scores Take(uint32_t n) {
    Scores p;
    ring_.full.Wait(n);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Floats values = Unpack(slots_[n % kSlots][v][threadIdx.x % kWarpgroup]);
      for (int i = 0; i < kVector; ++i) p[v * kVector + i] = values[i];
    }
    ring_.empty.Arrive(n);
    return p;
  }

 private:
  static constexpr int kSlots = 2;
  static constexpr int kVectors = Scores::kSize / kVector;
  uint4 slots_[kSlots][kVectors][kWarpgroup];
  Ring<kSlots> ring_;
};

struct NoHandover {
  TEMPER_DEVICE void Init() {}
};

template <int kHeadDim>
struct KeyPass {
  static constexpr bool kNeedsPrevious = true;
  static constexpr int kKeys = KeyTileRows(kHeadDim);
  static constexpr bool kShareKeys = kKeys == kGroupRows;
  static constexpr int kSlots = kShareKeys ? 4 : 6;
  using Tiles = Pipeline<kHeadDim, kKeys, 2, kShareKeys ? 1 : 2, kQueries, kSlots>;
  using Reader = typename Tiles::Reader;

  struct Shared {
    Tiles tiles;
    QueryStatistics statistics[kSlots / 2];  // Filled and released with a step's q.
    std::conditional_t<kShareKeys, Handover, NoHandover> handover;

    TEMPER_DEVICE void Init() {
      tiles.Init();
      handover.Init();
    }
  };

  CUtensorMap k_v[2];
  CUtensorMap q;
  CUtensorMap dy;
  Schedule schedule;
  int heads_per_key;
  const float* log_sums;
  const float* means;
  Matrix dk;
  Matrix dv;

  // Calls step(query head, first query), from the example's end back to the tile's diagonal.
  template <typename Step>
  TEMPER_DEVICE void ForEachStep(const Work& work, Step step) const {
    for (int h = 0; h < heads_per_key; ++h) {
      for (int row = (work.length - 1) / kQueries * kQueries; row >= work.offset; row -= kQueries) {
        step(work.head * heads_per_key + h, row);
      }
    }
  }

  TEMPER_DEVICE void Load(Shared& shared) const {
    typename Tiles::Loader loader(shared.tiles, k_v);
    for (Work work; (work = loader.Claim(schedule)).length > 0;) {
      bool announced = false;
      ForEachStep(work, [&](int head, int row) {
        const int query = row + 2 * threadIdx.x;
        const auto pair = [&](const float* matrix, float outside) {
          const float* at = matrix + head * dk.rows + work.first + query;
          return float2{query < work.length ? at[0] : outside,
                        query + 1 < work.length ? at[1] : outside};
        };
        const float2 log_sum = pair(log_sums, INFINITY);
        const float2 mean = pair(means, 0);
        QueryStatistics& statistics = shared.statistics[loader.WaitForSlot() / 2];
        statistics.log_sums[threadIdx.x] = log_sum;
        statistics.means[threadIdx.x] = mean;
        loader.Stream(q, work.first + row, head);
        loader.Stream(dy, work.first + row, head);
        // The streamed slots come free sooner than the resident ones.
        if (!announced) loader.Announce(work);
        announced = true;
      });
    }
    loader.Announce({});
  }

  TEMPER_DEVICE void Compute(Shared& shared, int group) const {
    Reader reader(shared.tiles, group);
    uint32_t steps = 0;
    for (Work work; (work = reader.NextWork()).length > 0;) {
      if constexpr (!kShareKeys) {
        BothGradients(shared, reader, work, group * kGroupRows);
      } else if (group == 0) {
        OneGradient<false>(shared, reader, work, steps);
      } else {
        OneGradient<true>(shared, reader, work, steps);
      }
    }
  }

  TEMPER_DEVICE void BothGradients(Shared& shared, Reader& reader, const Work& work,
                                   int tile_row) const {
    const int key = work.offset + tile_row;
    Accumulator<kHeadDim> dk_sum = {}, dv_sum = {};
    ForEachStep(work, [&](int /*head*/, int row) {
      if (row < key) return reader.SkipStep();
      Scores p, ds;
      const auto& queries = reader.WaitFor(0);
      const auto& dys = reader.WaitFor(1);
      const QueryStatistics& statistics = shared.statistics[reader.slot(0) / 2];
      reader.TakeTurn();
      StartGemm(reader.resident(0), tile_row, queries, p);
      StartGemm(reader.resident(1), tile_row, dys, ds);
      reader.PassTurn();
      Finish(p, ds);
      ToWeights<kHeadDim>(p, statistics, row == key);
      ToScoreGradients(ds, p, statistics);
      RegisterOperand<kQueries> p_operand, ds_operand;
      p_operand.Round(p);
      ds_operand.Round(ds);
      StartAdding(ds_operand, queries, dk_sum);
      StartAdding(p_operand, dys, dv_sum);
      Finish(dk_sum, dv_sum);
      reader.Release(0);
      reader.Release(1);
      reader.NextStep();
    });
    reader.ReleaseResident();
    Store(dk_sum, kScale<kHeadDim>, dk, work, key);
    Store(dv_sum, 1, dv, work, key);
  }

  // dv is (k q^T -> p) dy, and dk is (v dy^T -> ds) q.
  template <bool kOfKeys>
  TEMPER_DEVICE void OneGradient(Shared& shared, Reader& reader, const Work& work,
                                 uint32_t& steps) const {
    constexpr int kFirst = kOfKeys ? 1 : 0;
    Accumulator<kHeadDim> sum = {};
    ForEachStep(work, [&](int /*head*/, int row) {
      Scores scores;
      RegisterOperand<kQueries> operand;
      const auto& first = reader.WaitFor(kFirst);
      reader.TakeTurn();
      StartGemm(reader.resident(kFirst), 0, first, scores);
      reader.PassTurn();
      const auto& second = reader.WaitFor(1 - kFirst);
      const QueryStatistics& statistics = shared.statistics[reader.slot(0) / 2];
      Finish(scores);
      if constexpr (kOfKeys) {
        ToScoreGradients(scores, shared.handover.Take(steps++), statistics);
        operand.Round(scores);
      } else {
        ToWeights<kHeadDim>(scores, statistics, row == work.offset);
        operand.Round(scores);
        shared.handover.Give(steps++, operand);
      }
      reader.Release(kFirst);
      StartAdding(operand, second, sum);
      Finish(sum);
      reader.Release(1 - kFirst);
      reader.NextStep();
    });
    reader.ReleaseResident();
    Store(sum, kOfKeys ? kScale<kHeadDim> : 1, kOfKeys ? dk : dv, work, work.offset);
  }

  static TEMPER_DEVICE void Store(const Accumulator<kHeadDim>& sum, float factor, const Matrix& to,
                                  const Work& work, int key) {
    StoreRows(sum, {{factor, factor}}, work.length - key, to, work.first + key,
              work.head * kHeadDim);
  }
};

}  // namespace

void KeyGradients(const AttentionProblem& p, const AttentionGradients& g, cudaStream_t stream) {
  WithHeadDim(p.shape.head_dim, [&](auto dim) {
    using Pass = KeyPass<dim()>;
    Run(Pass{.k_v = {TileMap(p.k, Pass::kKeys, dim()), TileMap(p.v, Pass::kKeys, dim())},
             .q = TileMap(p.q, kQueries, dim()),
             .dy = TileMap(g.dy, kQueries, dim()),
             .schedule = {p.key_tiles, p.shape.kv_heads},
             .heads_per_key = p.shape.heads / p.shape.kv_heads,
             .log_sums = p.log_sums,
             .means = g.scratch,
             .dk = g.dk,
             .dv = g.dv},
        stream);
  });
}

}  // namespace temper::kernels::attention

// gemm.cuh's kernel on FP8 operands. TMA moves their bytes in pairs, so a step is 128 terms.
//
// The tensor cores keep only about 14 bits of an FP8 GEMM's running sum, so sums are promoted after
// each run of steps. A second fp32 tile would not fit the registers. Instead the upper half of each
// total's bits is set aside, and the rest stays in the accumulator, where it is small.
#ifndef TEMPER_KERNELS_GEMM_FP8_GEMM_CUH_
#define TEMPER_KERNELS_GEMM_FP8_GEMM_CUH_

#include "kernels/fp8/quantiser.cuh"
#include "kernels/gemm/gemm.cuh"

namespace temper::kernels::fp8 {

using namespace gemm;

inline constexpr int kRunSteps = 8;

// The backward GEMM has a gradient on the left, and LoRA's A on the right as it is stored.
template <Format kLeft>
constexpr Right kTermOf = kLeft == Format::kE4M3 ? Right::kTransposed : Right::kPlain;

struct Sums : Accumulator<kTileCols> {
  // nvcc leaves the base's loop rolled in nested loops, which puts the sums in local memory.
  TEMPER_DEVICE void Pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) PinRegister(values[i]);
  }
};

// A word serves two sums: its lower half the first, and all of it the second.
class Promoted {
 public:
  TEMPER_DEVICE void TakeFrom(Sums& sums) {
    AddTo(sums);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words_[i] =
          __byte_perm(__float_as_uint(sums[2 * i]), __float_as_uint(sums[2 * i + 1]), 0x7632);
      sums[2 * i] -= LowHalf(words_[i]);
      sums[2 * i + 1] -= __uint_as_float(words_[i]);
      PinRegister(words_[i]);
    }
  }

  TEMPER_DEVICE void AddTo(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      sums[2 * i] += LowHalf(words_[i]);
      sums[2 * i + 1] += __uint_as_float(words_[i]);
    }
  }

 private:
  static constexpr int kWords = Sums::kSize / 2;
  uint32_t words_[kWords] = {};
};

template <Format kLeft, typename Epilogue, int kHalves>
struct Fp8Gemm : Gemm<Right::kTransposed, Epilogue, kTermOf<kLeft>, kHalves> {
  using Base = Gemm<Right::kTransposed, Epilogue, kTermOf<kLeft>, kHalves>;
  using Base::kStages;
  using Shared = typename Base::Shared;
  static constexpr int kMultiplyingRegisters = kHalves == 2 ? 208 : 216;

  const float* scales[2];
  int term_depth;

  TEMPER_DEVICE void Multiply(Shared& shared, int group) const {
    const int steps = this->tiling.first_steps;
    const float scale = *scales[0] * *scales[1];
    Sums sums;
    RegisterOperand<kSideCols> waiting = {};
    uint32_t n = 0;
    for (uint32_t stage = 0; Uniform(shared.claims.Read(n)) < this->tiling.size(); ++n) {
      Run(shared, group, steps, false, stage, sums);
      if (kHalves == 1 && n > 0) HandOver(shared, 2 * n - 1, group, waiting);
      Promoted promoted;
#pragma unroll 1
      for (int left = steps - kRunSteps; left > 0; left -= kRunSteps) {
        promoted.TakeFrom(sums);
        Run(shared, group, left, true, stage, sums);
      }
      promoted.AddTo(sums);
#pragma unroll
      for (int i = 0; i < Sums::kSize; ++i) sums[i] *= scale;
      AddTerm(shared, group, stage, sums);
      HandOver(shared, 2 * n, group, RoundHalf<0>(sums));
      waiting = RoundHalf<1>(sums);
      if (kHalves == 2) HandOver(shared, 2 * n + 1, group, waiting);
    }
    if (kHalves == 1 && n > 0) HandOver(shared, 2 * n - 1, group, waiting);
  }

  TEMPER_DEVICE bool Needless() const {
    if constexpr (requires { this->epilogue.attempt; }) {
      return __syncthreads_or(this->epilogue.attempt.needless());
    }
    return false;
  }

  // An epilogue that keeps something from tile to tile makes a thread's own in Begin. One that goes
  // through a tile in another order has its own Run.
  TEMPER_DEVICE void RunEpilogue(Shared& shared) const {
    if constexpr (requires { this->epilogue.Run(shared, this->tiling); }) {
      this->epilogue.Run(shared, this->tiling);
    } else if constexpr (requires { this->epilogue.Begin(); }) {
      auto own = this->epilogue.Begin();
      Base::RunEpilogue(shared, own);
      own.End();
    } else {
      Base::RunEpilogue(shared);
    }
  }

 private:
  // Up to a run of the steps that are left.
  TEMPER_DEVICE void Run(Shared& shared, int group, int left, bool add, uint32_t& stage,
                         Sums& sums) const {
    using Instruction =
        std::conditional_t<kLeft == Format::kE4M3, gmma::MMA_64x256x32_F32E4M3E4M3_SS_TN<>,
                           gmma::MMA_64x256x32_F32E5M2E4M3_SS_TN<>>;
    sums.Pin();
    int step = 0;
#pragma unroll 1
    do {
      shared.stages.full.Wait(stage);
      BeginWgmmas();
#pragma unroll
      for (int part = 0; part < kPanelCols / kStepDepth; ++part) {
        Issue<Instruction>(sums.values, add || step > 0 || part > 0,
                           std::make_index_sequence<Sums::kSize>(),
                           shared.a[stage % kStages].AlongRows(group * kGroupRows, part),
                           shared.b[stage % kStages].AlongRows(0, part));
      }
      CommitWgmmas();
      if (step > 0) {
        WaitForWgmmas<1>();
        Base::ReleaseStage(shared, stage - 1);
      }
      ++stage;
    } while (++step < min(left, kRunSteps));
    Finish(sums);
    Base::ReleaseStage(shared, stage - 1);
  }

  // In bf16, and only as deep as the term is.
  TEMPER_DEVICE void AddTerm(Shared& shared, int group, uint32_t& stage, Sums& sums) const {
    constexpr bool kDown = kTermOf<kLeft> == Right::kPlain;
#pragma unroll 1
    for (int left = term_depth; left > 0; left -= kPanelCols, ++stage) {
      const auto& b = reinterpret_cast<RightTile<kTermOf<kLeft>>&>(shared.b[stage % kStages]);
      shared.stages.full.Wait(stage);
#pragma unroll 1
      for (int part = 0; part * kStepDepth < min(left, kPanelCols); ++part) {
        sums.Pin();
        BeginWgmmas();
        WgmmaFromShared<kTileCols, false, kDown>(
            sums.values, shared.a[stage % kStages].AlongRows(group * kGroupRows, part),
            kDown ? b.DownColumns(part) : b.AlongRows(0, part), true);
        CommitWgmmas();
        Finish(sums);
      }
      Base::ReleaseStage(shared, stage);
    }
  }
};

inline Matrix InPairs(const Bytes& bytes, int64_t rows, int64_t cols) {
  return {reinterpret_cast<uint16_t*>(bytes.data), rows, cols / 2, bytes.stride / 2};
}

// The first sides cover `cols` columns, `col_step` apart.
template <Format kLeft, int kHalves = 1, typename Epilogue>
void MultiplyInFp8(const Forms& a, const Forms& weight, const LowRank& low_rank, int cols,
                   int col_step, int second_side, const Epilogue& epilogue,
                   const GemmQueue& queue) {
  const Matrix& w = weight.plain;
  const Matrix b = kLeft == Format::kE4M3 ? InPairs(weight.values, w.rows, w.cols)
                                          : InPairs(weight.transposed, w.cols, w.rows);
  Start(
      Fp8Gemm<kLeft, Epilogue, kHalves>{Describe<Right::kTransposed, kTermOf<kLeft>, kHalves>(
                                            InPairs(a.values, a.plain.rows, a.plain.cols), b,
                                            low_rank, cols, col_step, second_side, epilogue, queue),
                                        {a.scale, weight.scale},
                                        static_cast<int>(low_rank.left.cols)},
      queue.stream);
}

}  // namespace temper::kernels::fp8

#endif  // TEMPER_KERNELS_GEMM_FP8_GEMM_CUH_

// A linear layer's GEMMs in FP8, and their epilogues.
#include "kernels/gates.cuh"
#include "kernels/gemm/epilogues.cuh"
#include "kernels/gemm/fp8.h"
#include "kernels/gemm/fp8_gemm.cuh"

namespace temper::kernels::fp8 {
namespace {

// The sides are the same columns of the gate and of up. This is SwiGlu's first launch.
struct Activation {
  Forms gate_up;
  Forms y;
  Search* search;

  struct OfThread : WithoutInputs {
    const Activation& to;
    Quantiser<Format::kE4M3> of_y, of_gate_up;

    TEMPER_DEVICE void Finish(int row, int col, const uint4 (&pair)[2], Inputs) {
      if (!Holds(to.y.plain, row, col)) return;
      for (int side = 0; side < 2; ++side) {
        const int at = col + side * static_cast<int>(to.y.plain.cols);
        Write(to.gate_up.plain, row, at, pair[side]);
        __stcs(At(to.gate_up.values, row, at), of_gate_up.Round(pair[side]));
      }
      const uint4 bits = Pack(SwiGluOf(Unpack(pair[0]), Unpack(pair[1])));
      if (to.y.plain.data) Write(to.y.plain, row, col, bits);
      __stcs(At(to.y.values, row, col), of_y.Round(bits));
    }

    TEMPER_DEVICE void End() const {
      Attempt{to.search, false}.EndWarp(gridDim.x * (kEpilogueThreads / kWarp), of_y, of_gate_up);
    }
  };

  TEMPER_DEVICE OfThread Begin() const {
    return {{}, *this, Quantiser<Format::kE4M3>(y.scale), Quantiser<Format::kE4M3>(gate_up.scale)};
  }
};

}  // namespace

void Linear(Forms x, Forms weight, LowRank low_rank, Matrix residual, Matrix y, GemmQueue queue) {
  const auto multiply = [&](const auto& epilogue) {
    MultiplyInFp8<Format::kE4M3>(x, weight, low_rank, y.cols, kTileCols, kSideCols, epilogue,
                                 queue);
  };
  residual.data == nullptr ? multiply(Plain{{}, y}) : multiply(Addition{residual, y});
}

void LinearBackwardInput(Forms dy, Forms weight, LowRank low_rank, Matrix dx, GemmQueue queue) {
  MultiplyInFp8<Format::kE5M2>(dy, weight, low_rank, dx.cols, kTileCols, kSideCols, Plain{{}, dx},
                               queue);
}

void LinearSwiGlu(Forms x, Forms weight, LowRank low_rank, Forms gate_up, Forms y, Search* search,
                  GemmQueue queue) {
  MultiplyInFp8<Format::kE4M3>(x, weight, low_rank, y.plain.cols, kSideCols, y.plain.cols,
                               Activation{gate_up, y, search}, queue);
  SwiGluIfMissed(gate_up, y, {search, queue.stream});
}

}  // namespace temper::kernels::fp8

// The RMS norm of rms_norm.cuh, with results in FP8. Blocks loop over rows.
#include "kernels/column_sums.h"
#include "kernels/fp8/quantiser.cuh"
#include "kernels/rms_norm.cuh"

namespace temper::kernels::fp8 {
namespace {

using namespace rms_norm;

template <Format kFormat>
struct Writer {
  const Forms& to;
  Quantiser<kFormat> quantiser;

  __device__ explicit Writer(const Forms& forms) : to(forms), quantiser(forms.scale) {}

  __device__ void operator()(int64_t row, int col, const Floats& x) {
    const uint4 bits = Pack(x);
    if (to.plain.data) *Address(to.plain, row, col) = bits;
    *At(to.values, row, col) = quantiser.Round(bits);
  }
};

__global__ void __launch_bounds__(ThreadsFor(kMaxNormWidth, kForward))
    RmsNormKernel(Matrix x, NormScale scale, Forms y, Attempt attempt) {
  FollowPrevious();
  if (attempt.needless()) return;
  // Rows use the two in turn, so that each one's barrier frees the other's slots.
  __shared__ float sums[2][kWarp];
  Writer<Format::kE4M3> writer(y);
  int turn = 0;
  RowPart<kForward> next(x, blockIdx.x);
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x, turn ^= 1) {
    const RowPart<kForward> part = next;
    next = {x, row + gridDim.x};
    NormaliseRow(part, x, scale, row, sums[turn], writer);
  }
  attempt.End(writer.quantiser);
}

__global__ void __launch_bounds__(ThreadsFor(kMaxNormWidth, kBackward))
    RmsNormBackwardKernel(Matrix dy, Matrix x, NormScale scale, Matrix d_residual, Forms dx,
                          float* partials, Attempt attempt) {
  FollowPrevious();
  Writer<Format::kE5M2> writer(dx);
  BackwardRows(dy, x, scale, d_residual, partials, writer);
  attempt.End(writer.quantiser);
}

}  // namespace

void RmsNorm(Matrix x, NormScale scale, Forms y, Queue queue) {
  const int threads = ThreadsFor(x.cols, kForward);
  // Every block ends with atomics on one address, so more blocks than this are slower.
  const int64_t limit =
      std::min<int64_t>(x.rows, 8 * DeviceAttribute(cudaDevAttrMultiProcessorCount));
  for (const bool second : {false, true}) {
    Launch(RmsNormKernel, {ResidentBlocks(RmsNormKernel, threads, limit), threads, queue.stream}, x,
           scale, y, Attempt{queue.search, second});
  }
  if (y.transposed.data) Transpose(y, queue.stream);
}

void RmsNormBackward(Matrix dy, Matrix x, NormScale scale, Matrix d_residual, Forms dx,
                     float* d_weight, Partials partials, Queue queue) {
  const int threads = ThreadsFor(x.cols, kBackward);
  const unsigned blocks =
      ResidentBlocks(RmsNormBackwardKernel, threads, std::min(x.rows, partials.size / x.cols));
  Launch(RmsNormBackwardKernel, {blocks, threads, queue.stream}, dy, x, scale, d_residual, dx,
         partials.data, Attempt{queue.search, false});
  AddPartialSums(partials.data, blocks, x.cols, d_weight, nullptr, queue.stream);
  QuantiseIfMissed({.plain = dx.plain, .values = dx.values, .scale = dx.scale}, Format::kE5M2,
                   queue);
  if (dx.transposed.data) Transpose(dx, queue.stream);
}

}  // namespace temper::kernels::fp8

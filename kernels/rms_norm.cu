// The RMS norm of rms_norm.cuh, with results in bf16.
#include "kernels/column_sums.h"
#include "kernels/rms_norm.cuh"

namespace temper::kernels {
namespace {

using namespace rms_norm;

__global__ void __launch_bounds__(ThreadsFor(kMaxNormWidth, kForward))
    RmsNormKernel(Matrix x, NormScale scale, Matrix y) {
  FollowPrevious();
  __shared__ float sums[kWarp];
  NormaliseRow({x, blockIdx.x}, x, scale, blockIdx.x, sums,
               [&](int64_t row, int col, const Floats& out) { Store(y, row, col, out); });
}

__global__ void __launch_bounds__(ThreadsFor(kMaxNormWidth, kBackward))
    RmsNormBackwardKernel(Matrix dy, Matrix x, NormScale scale, Matrix d_residual, Matrix dx,
                          float* partials) {
  FollowPrevious();
  BackwardRows(dy, x, scale, d_residual, partials,
               [&](int64_t row, int col, const Floats& out) { Store(dx, row, col, out); });
}

}  // namespace

void RmsNorm(Matrix x, NormScale scale, Matrix y, cudaStream_t stream) {
  Launch(RmsNormKernel, {x.rows, ThreadsFor(x.cols, kForward), stream}, x, scale, y);
}

void RmsNormBackward(Matrix dy, Matrix x, NormScale scale, Matrix d_residual, Matrix dx,
                     float* d_weight, Partials partials, cudaStream_t stream) {
  const int threads = ThreadsFor(x.cols, kBackward);
  const unsigned blocks =
      ResidentBlocks(RmsNormBackwardKernel, threads, std::min(x.rows, partials.size / x.cols));
  Launch(RmsNormBackwardKernel, {blocks, threads, stream}, dy, x, scale, d_residual, dx,
         partials.data);
  AddPartialSums(partials.data, blocks, x.cols, d_weight, nullptr, stream);
}

}  // namespace temper::kernels

// For each channel, with sums over the rows of t's own example:
//   z[t] = the sum over lags j of tap[j] x[t - j],   y = silu(z),   g = dy silu'(z)
//   dx[t] = the sum of tap[j] g[t + j],   d_tap[j] = the sum over t of g[t] x[t - j]
// A thread walks four channels down a strip of rows, with the last rows of x in registers, and
// loads eight rows at a time, which it asked the L2 cache for a batch earlier. A block's warps
// take consecutive strips of the same channels. Instructions are as scarce as bandwidth here, so a
// batch that is inside its strip and its example takes a path with no conditions.
#include "kernels/column_sums.h"
#include "kernels/conv_silu.h"
#include "kernels/device.cuh"

namespace temper::kernels {
namespace {

constexpr int kChannels = 4;
constexpr int kLags = kMaxConvWidth;
constexpr int kLastLag = kLags - 1;
constexpr int kBatch = 8;
constexpr int kStrips = 4;  // In a block.
constexpr int kForwardStrip = 4 * kBatch;
constexpr int kBackwardBatches = 9;

using Channels = FloatArray<kChannels>;

// A thread's channels of a matrix.
class Columns {
 public:
  __device__ Columns(const Matrix& m, int col)
      : top_(reinterpret_cast<char*>(m.data + col)),
        row_bytes_(m.stride * sizeof(*m.data)),
        last_row_(m.rows - 1) {}

  // Rows past the end repeat the last.
  __device__ uint2 Load(int row) const { return *At(min(row, last_row_)); }
  __device__ void Store(int row, const Channels& x) const {
    *At(row) = {PackPair(x[0], x[1]), PackPair(x[2], x[3])};
  }
  // A batch of the whole warp's channels. Each cache line has a lane for each of the rows.
  __device__ void Prefetch(int first, int end) const {
    const int row = min(first + static_cast<int>(threadIdx.x % kBatch), last_row_);
    if (row < end) FetchToL2(At(row));
  }

 private:
  __device__ uint2* At(int row) const {
    return reinterpret_cast<uint2*>(top_ + int64_t{row} * row_bytes_);
  }

  char* top_;
  int row_bytes_;
  int last_row_;
};

__device__ Channels Widen(uint2 bits) {
  return {{LowHalf(bits.x), HighHalf(bits.x), LowHalf(bits.y), HighHalf(bits.y)}};
}

// A row past the end is an example of its own.
__device__ int PositionOf(const ConvFilter& filter, const Matrix& x, int row) {
  return row < static_cast<int>(x.rows) ? filter.positions[row] : 0;
}

// Calls visit(b, its position, whether it is before `end`) for each row b of the batch from `row`.
// Inside a strip and an example, the last two are constants.
template <typename Visit>
__device__ void ForBatch(const ConvFilter& filter, const Matrix& x, int row, int end, Visit visit) {
  constexpr int kLastRow = kBatch - 1;
  if (row + kLastRow < end && filter.positions[row + kLastRow] >= kLastRow + kLastLag) {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) visit(b, kLastLag, true);
  } else {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) visit(b, PositionOf(filter, x, row + b), row + b < end);
  }
}

// The filter and the rows under it, both indexed by lag.
struct Window {
  Channels taps[kLags];
  Channels rows[kLags];

  // Ready for row `first`.
  __device__ Window(const Columns& x, const ConvFilter& filter, int first, int col) {
    const int position = filter.positions[first];
#pragma unroll
    for (int lag = 0; lag < kLags; ++lag) {
      for (int c = 0; c < kChannels; ++c) {
        taps[lag][c] = lag < filter.width ? filter.taps[(col + c + 1) * filter.width - 1 - lag] : 0;
      }
      rows[lag] = lag < kLastLag ? Widen(x.Load(max(first - 1 - lag, 0))) : Channels{};
      if (lag >= position) rows[lag] = {};
    }
  }

  // Moves on to the next row, and returns its z.
  __device__ Channels Advance(uint2 bits, int position) {
#pragma unroll
    for (int lag = kLastLag; lag > 0; --lag) rows[lag] = position == 0 ? Channels{} : rows[lag - 1];
    rows[0] = Widen(bits);
    Channels z = {};
#pragma unroll
    for (int lag = 0; lag < kLags; ++lag) {
      for (int c = 0; c < kChannels; ++c) z[c] += taps[lag][c] * rows[lag][c];
    }
    return z;
  }
};

__device__ int ThisColumn() { return (blockIdx.x * kWarp + threadIdx.x) * kChannels; }
__device__ int ThisStrip() { return blockIdx.y * kStrips + threadIdx.y; }

__global__ void __launch_bounds__(kWarp* kStrips, 6)
    ConvSiluKernel(Matrix x, ConvFilter filter, Matrix y) {
  FollowPrevious();
  const int col = ThisColumn();
  const int first = ThisStrip() * kForwardStrip;
  if (col >= x.cols || first >= x.rows) return;
  const int end = min(first + kForwardStrip, static_cast<int>(x.rows));
  const Columns inputs(x, col);
  const Columns outputs(y, col);
  inputs.Prefetch(first, end);
  Window window(inputs, filter, first, col);
  for (int row = first; row < end; row += kBatch) {
    inputs.Prefetch(row + kBatch, end);
    uint2 xs[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) xs[b] = inputs.Load(row + b);
    ForBatch(filter, x, row, end, [&](int b, int position, bool own) {
      Channels z = window.Advance(xs[b], position);
      for (int c = 0; c < kChannels; ++c) z[c] *= Sigmoid(z[c]);
      if (own) outputs.Store(row + b, z);
    });
  }
}

// Row t's gradient is complete only once g[t + 3] is known, so the walk runs three rows past `end`.
__device__ void WalkBackward(const Matrix& dy, const Matrix& x, const ConvFilter& filter,
                             const Matrix& dx, int first, int end, int col,
                             Channels (&d_taps)[kLags]) {
  const Columns inputs(x, col);
  const Columns d_outputs(dy, col);
  const Columns d_inputs(dx, col);
  const auto prefetch = [&](int row) {
    inputs.Prefetch(row, end + kLastLag);
    d_outputs.Prefetch(row, end + kLastLag);
  };
  prefetch(first);
  Window window(inputs, filter, first, col);
  Channels open[kLags] = {};  // dx so far, by lag.
  for (int row = first; row < end + kLastLag; row += kBatch) {
    prefetch(row + kBatch);
    uint2 xs[kBatch], dys[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      xs[b] = inputs.Load(row + b);
      dys[b] = d_outputs.Load(row + b);
    }
    ForBatch(filter, x, row, end, [&](int b, int position, bool own) {
      const Channels z = window.Advance(xs[b], position);
      Channels g = Widen(dys[b]);
      for (int c = 0; c < kChannels; ++c) g[c] *= SiluSlope(z[c], Sigmoid(z[c]));
#pragma unroll
      for (int lag = kLastLag; lag >= 0; --lag) {
        open[lag] = lag > 0 ? open[lag - 1] : Channels{};
        for (int c = 0; c < kChannels; ++c) {
          if (lag == 0 || lag <= position) open[lag][c] += window.taps[lag][c] * g[c];
          if (own) d_taps[lag][c] += window.rows[lag][c] * g[c];
        }
      }
      const int done = row + b - kLastLag;
      if (done >= first && done < end) d_inputs.Store(done, open[kLastLag]);
    });
  }
}

__global__ void __launch_bounds__(kWarp* kStrips, 3)
    ConvSiluBackwardKernel(Matrix dy, Matrix x, ConvFilter filter, Matrix dx, int strip_rows,
                           float* partials) {
  FollowPrevious();
  __shared__ float strip_sums[kStrips][kLags][kWarp * kChannels];
  const int col = ThisColumn();
  const int first = ThisStrip() * strip_rows;
  Channels d_taps[kLags] = {};
  if (col < x.cols && first < x.rows) {
    WalkBackward(dy, x, filter, dx, first, min(first + strip_rows, static_cast<int>(x.rows)), col,
                 d_taps);
  }
#pragma unroll
  for (int lag = 0; lag < kLags; ++lag) {
    for (int c = 0; c < kChannels; ++c) {
      strip_sums[threadIdx.y][lag][threadIdx.x * kChannels + c] = d_taps[lag][c];
    }
  }
  __syncthreads();

  static_assert(kStrips == kChannels, "a thread for each channel of the block");
  const int own = threadIdx.y * kWarp + threadIdx.x;
  const int channel = blockIdx.x * kWarp * kChannels + own;
  if (channel >= x.cols) return;
  for (int lag = 0; lag < filter.width; ++lag) {
    float sum = 0;
    for (int strip = 0; strip < kStrips; ++strip) sum += strip_sums[strip][lag][own];
    partials[(blockIdx.y * x.cols + channel + 1) * filter.width - 1 - lag] = sum;
  }
}

dim3 GridFor(const Matrix& x, int strip_rows) {
  return dim3(DivideUp(x.cols, kWarp * kChannels), DivideUp(x.rows, kStrips * strip_rows));
}

}  // namespace

void ConvSilu(Matrix x, ConvFilter filter, Matrix y, cudaStream_t stream) {
  Launch(ConvSiluKernel, {GridFor(x, kForwardStrip), dim3(kWarp, kStrips), stream}, x, filter, y);
}

void ConvSiluBackward(Matrix dy, Matrix x, ConvFilter filter, Matrix dx, float* d_taps,
                      Partials partials, cudaStream_t stream) {
  const int64_t taps = x.cols * filter.width;
  // Strips grow when there would be more partial sums than fit.
  const int strip_rows = std::max<int64_t>(kBackwardBatches * kBatch - kLastLag,
                                           DivideUp(x.rows, partials.size / taps * kStrips));
  const dim3 grid = GridFor(x, strip_rows);
  Launch(ConvSiluBackwardKernel, {grid, dim3(kWarp, kStrips), stream}, dy, x, filter, dx,
         strip_rows, partials.data);
  AddPartialSums(partials.data, grid.y, taps, d_taps, nullptr, stream);
}

}  // namespace temper::kernels

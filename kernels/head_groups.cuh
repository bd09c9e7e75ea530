// How kernels that normalise each head of a row divide their work. A group of neighbouring threads,
// a vector each, takes a few heads of one row. A group is a power of two and at most a warp, so
// its sums need only shuffles. A turn is the work of one block's groups.
#ifndef TEMPER_KERNELS_HEAD_GROUPS_CUH_
#define TEMPER_KERNELS_HEAD_GROUPS_CUH_

#include <bit>

#include "kernels/device.cuh"

namespace temper::kernels {

struct HeadWork {
  int64_t row;
  int first_head;
  int heads;  // From first_head to the row's end; none for a thread that only joins the shuffles.
};

template <int kHeads>
class HeadGroups {
 public:
  HeadGroups(const Matrix& m, int dim)
      : rows_(m.rows),
        heads_(m.cols / dim),
        dim_(dim),
        lanes_(std::bit_ceil(static_cast<unsigned>(dim / kVector))),
        groups_per_row_(DivideUp(heads_, kHeads)),
        turns_(DivideUp(m.rows * groups_per_row_ * lanes_, kBlock)) {}

  __host__ __device__ int turns() const { return turns_; }
  __host__ __device__ int dim() const { return dim_; }
  // This thread's first element in a head.
  __device__ int col() const { return (threadIdx.x & (lanes_ - 1)) * kVector; }
  __device__ bool has_col() const { return col() < dim_; }

  __device__ HeadWork Work(unsigned turn) const {
    const unsigned group = turn * (kBlock / lanes_) + threadIdx.x / lanes_;
    const unsigned row = group / groups_per_row_;
    const int first_head = (group - row * groups_per_row_) * kHeads;
    return {row, first_head, row < rows_ && has_col() ? heads_ - first_head : 0};
  }

  __device__ float Sum(float part) const { return WarpSum(part, lanes_); }
  __device__ float Mean(float part) const { return __fdividef(Sum(part), dim_); }

  __device__ float InverseRms(const Floats& x, float epsilon) const {
    return rsqrtf(Mean(SumOfSquares(x)) + epsilon);
  }

  // Turns `d_normed`, the gradient of normed = x r, into x's.
  __device__ void NormBackward(const Floats& normed, float r, Floats& d_normed) const {
    float dot = 0;
    for (int i = 0; i < kVector; ++i) dot += d_normed[i] * normed[i];
    dot = Mean(dot);
    for (int i = 0; i < kVector; ++i) d_normed[i] = r * (d_normed[i] - normed[i] * dot);
  }

  // Writes the sum over the block's groups to row blockIdx.x of `partials`.
  __device__ void StoreBlockSum(const Floats& x, float* partials) const {
    __shared__ __align__(16) float all[kBlock * kVector];
    StoreFloats(all + threadIdx.x * kVector, x);
    __syncthreads();
    if (threadIdx.x < dim_) {
      float sum = 0;
      for (int i = threadIdx.x; i < kBlock * kVector; i += lanes_ * kVector) sum += all[i];
      partials[blockIdx.x * dim_ + threadIdx.x] = sum;
    }
    __syncthreads();
  }

 private:
  unsigned rows_;
  int heads_;
  int dim_;
  unsigned lanes_;
  unsigned groups_per_row_;
  int turns_;
};

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_HEAD_GROUPS_CUH_

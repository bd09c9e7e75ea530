#include "bench/one_sm/load.h"

namespace temper {
namespace {

__device__ float sink;

__global__ void Load(int rounds) {
  float value = threadIdx.x;
  for (int round = 0; round < rounds; ++round) value = fmaf(value, 0.999F, 1.0F);
  // Never true, which the compiler cannot know.
  if (value < 0) sink = value;
}

}  // namespace

void QueueLoad(int blocks, int threads, int rounds) { Load<<<blocks, threads>>>(rounds); }

}  // namespace temper

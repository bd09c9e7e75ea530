#include "bench/kernels/timer.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

namespace temper::engine::bench {
namespace {

using cuda_ops::Check;

constexpr int64_t kMemoryBytes = int64_t{16} << 30;
constexpr int64_t kApartBytes = int64_t{2} << 30;
constexpr double kSampleSeconds = 0.004;

double Seconds(int runs, const Run& run, Operands& operands) {
  std::array<cudaEvent_t, 2> events = {};
  for (cudaEvent_t& event : events) Check(cudaEventCreate(&event));
  run(operands);  // Keeps the GPU busy while the first timed run is queued.
  Check(cudaEventRecord(events[0]));
  for (int i = 0; i < runs; ++i) run(operands);
  Check(cudaEventRecord(events[1]));
  Check(cudaEventSynchronize(events[1]));
  float milliseconds = 0;
  Check(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
  for (cudaEvent_t event : events) Check(cudaEventDestroy(event));
  return milliseconds / 1e3 / runs;
}

}  // namespace

Tensor Operands::Take(DType dtype, int64_t rows, int64_t cols, double passes) {
  return Cut(memory_.Cols(kApartBytes, memory_.cols - kApartBytes), next_,
             Tensor::Matrix(nullptr, dtype, rows, cols), passes);
}

Tensor Operands::TakeApart(DType dtype, int64_t rows, int64_t cols) {
  return Cut(memory_.Cols(0, kApartBytes), next_apart_, Tensor::Matrix(nullptr, dtype, rows, cols),
             1);
}

Tensor Operands::Cut(Tensor from, int64_t& next, Tensor like, double passes) {
  const int64_t bytes = RoundUp(like.bytes(), 256);
  if (next + bytes > from.bytes()) next = 0;
  like.data = from.data + next;
  next += bytes;
  moved_bytes_ += passes * like.bytes();
  return like;
}

Timer::Timer(std::string filter) : filter_(std::move(filter)), memory_(Allocate(kMemoryBytes)) {}

Tensor Timer::Allocate(int64_t bytes) {
  void* data = nullptr;
  Check(cudaMalloc(&data, bytes));
  allocations_.emplace_back(data);
  return Tensor::Vector(data, DType::kByte, bytes);
}

void Timer::Randomise(Ops& ops) const {
  constexpr int64_t kDrawn = kMemoryBytes / 32;  // Copying is quicker than drawing.
  ops.FillNormal(Tensor::Vector(memory_.data, DType::kBF16, kDrawn / 2), 1, 0, 1);
  for (int64_t at = kDrawn; at < kMemoryBytes; at += kDrawn) {
    Check(cudaMemcpyAsync(memory_.data + at, memory_.data, kDrawn, cudaMemcpyDeviceToDevice));
  }
}

Timer::Measurement Timer::Measure(const Run& run) {
  Operands operands(memory_);
  run(operands);
  const double bytes = operands.moved_bytes();
  const int runs = std::clamp(static_cast<int>(kSampleSeconds / Seconds(1, run, operands)), 1, 100);
  std::array<double, 5> samples = {};
  for (double& sample : samples) sample = Seconds(runs, run, operands);
  std::ranges::sort(samples);
  return {samples[samples.size() / 2], bytes};
}

void Timer::Calibrate(Ops& ops) {
  Randomise(ops);
  const Measurement copy = Measure([](Operands& o) {
    const Tensor from = o.Take(DType::kByte, 1, 1 << 30);
    Check(cudaMemcpyAsync(o.Take(DType::kByte, 1, 1 << 30).data, from.data, from.bytes(),
                          cudaMemcpyDeviceToDevice));
  });
  bytes_per_second_ = copy.bytes / copy.seconds;
  constexpr int64_t kSide = 8192;
  const Measurement gemm = Measure([&](Operands& o) {
    const auto square = [&] { return o.Take(DType::kBF16, kSide, kSide); };
    ops.Linear(square(), square(), {}, {}, square());
  });
  flops_per_second_ = 2.0 * kSide * kSide * kSide / gemm.seconds;
  std::printf("floors: a copy moves %.0f GB/s, and a GEMM runs at %.0f TFLOP/s\n",
              bytes_per_second_ / 1e9, flops_per_second_ / 1e12);
}

void Timer::Moving(const std::string& name, const Run& run) {
  if (name.find(filter_) == std::string::npos) return;
  const auto [seconds, bytes] = Measure(run);
  std::printf("  %-36s %9.1f us %6.0f GB/s    %4.0f%%\n", name.c_str(), seconds * 1e6,
              bytes / seconds / 1e9, 100 * bytes / seconds / bytes_per_second_);
}

void Timer::Computing(const std::string& name, double flops, const Run& run) {
  if (name.find(filter_) == std::string::npos) return;
  const double seconds = Measure(run).seconds;
  std::printf("  %-36s %9.1f us %6.0f TFLOP/s %4.0f%%\n", name.c_str(), seconds * 1e6,
              flops / seconds / 1e12, 100 * flops / seconds / flops_per_second_);
}

}  // namespace temper::engine::bench

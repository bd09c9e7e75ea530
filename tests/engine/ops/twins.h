// Runs operations in the CUDA form and in the portable form in fp64, on equal operands.
#ifndef TEMPER_TESTS_ENGINE_OPS_TWINS_H_
#define TEMPER_TESTS_ENGINE_OPS_TWINS_H_

#include <gtest/gtest.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/ops/cuda/cuda_ops.h"
#include "engine/ops/cuda/runtime.h"

namespace temper::engine::test {

// Limits on the relative error.
inline constexpr double kExact = 0;
inline constexpr double kFp32 = 1e-5;
inline constexpr double kOutput = 0.01;
inline constexpr double kGradient = 0.02;

class GpuTest : public testing::Test {
 protected:
  void SetUp() override;
};

struct Model {
  std::string name;
  OpsShape shape;
  bool qk_norm = false;
};
void PrintTo(const Model& model, std::ostream* out);

// Real head and hidden sizes, with few heads.
Model Llama();
Model Qwen3();
Model Qwen35();
Model Unusual();

// Lengths on both sides of each size of tile, strip and chunk.
std::vector<int> RaggedLengths();
// Ids repeat, and about two rows in three have a target.
Pack MakePack(const std::vector<int>& lengths, int64_t vocab);

// One operand in both forms. An empty one is an absent argument.
struct Twin {
  Tensor device;
  Tensor host;  // fp64, unless the device's is FP8

  Twin Rows(int64_t first, int64_t n) const { return {device.Rows(first, n), host.Rows(first, n)}; }
  Twin Cols(int64_t first, int64_t n) const { return {device.Cols(first, n), host.Cols(first, n)}; }
};
using Side = Tensor Twin::*;

// Memory that no operand has a value for is poisoned with NaN: outputs, scratch, a gap after each
// activation's row, and a row after each operand.
class Twins {
 public:
  // The shape's max_tokens is raised to the lengths' sum.
  Twins(OpsShape shape, const std::vector<int>& lengths, CudaKernels choice = BestCudaKernels(),
        bool deterministic = false);
  ~Twins();

  const OpsShape& shape() const { return shape_; }
  const Pack& pack() const { return pack_; }
  Ops& cuda() { return *cuda_; }
  cudaStream_t stream() const { return stream_.get(); }
  void SetPack(const Pack& pack);

  // bf16 activations, with a row for each token unless `rows` is given.
  Twin Input(int64_t cols, float deviation = 1, int64_t rows = 0);
  Twin Output(int64_t cols, int64_t rows = 0);
  // Contiguous, and poisoned if the deviation is NaN.
  Twin Dense(DType dtype, int64_t rows, int64_t cols, float deviation, float mean = 0);
  Twin Parameter(int64_t size, float deviation = 0.3F, float mean = 0) {
    return Dense(DType::kF32, 1, size, deviation, mean);
  }
  // Poisoned, and only on the device.
  Tensor DeviceOnly(DType dtype, int64_t size);
  Twin Saved(int64_t bytes) { return {DeviceOnly(DType::kByte, bytes), {}}; }
  // Sets each element, rounded to the device's type.
  void Fill(const Twin& twin, const std::function<double(int64_t row, int64_t col)>& value);

  void Run(const std::function<void(Ops&, Side)>& operations);
  template <typename Method, typename... Arguments>
  void Call(Method method, const Arguments&... arguments) {
    Run([&](Ops& ops, Side side) { (ops.*method)(Pick(arguments, side)...); });
  }

  // The device's elements, row by row.
  std::vector<double> Read(const Tensor& tensor) const;
  // Expects the error within `limit` and no row's far above it, and poison wherever the reference
  // has it. `floor` is the size below which an element's error counts as absolute.
  void ExpectClose(const std::string& name, const Twin& twin, double limit, double floor = 0) const;
  // The same for each operand with its surroundings.
  void ExpectAllClose(double limit) const;

 private:
  static Tensor Pick(const Twin& twin, Side side) { return twin.*side; }
  static auto Pick(const auto& other, Side /*side*/) { return other; }
  Twin Make(DType dtype, int64_t rows, int64_t cols, int64_t stride, float deviation, float mean);

  OpsShape shape_;
  Pack pack_;
  cuda_ops::Owned<cudaStream_t, cudaStreamDestroy> stream_;
  std::vector<cuda_ops::Owned<void*, cudaFree>> device_memory_;
  std::deque<std::vector<double>> host_memory_;
  std::vector<Twin> surroundings_;
  std::unique_ptr<Ops> cuda_;
  std::unique_ptr<Ops> portable_;
};

}  // namespace temper::engine::test

#endif  // TEMPER_TESTS_ENGINE_OPS_TWINS_H_

#include "engine/tasks/check.h"

#include <format>
#include <vector>

#include "engine/core/error.h"
#include "engine/ops/forms.h"
#include "engine/state/master.h"
#include "engine/tasks/task.h"

namespace temper::engine {
namespace {

// Every term is -1, 0 or 1, so bf16 holds each sum of this many exactly.
constexpr int64_t kDepth = 256;
// The two operands' rows repeat after these.
constexpr int kLeftPeriod = 17;
constexpr int kRightPeriod = 19;

float Term(int64_t row, int period, int64_t k) {
  return static_cast<float>((row % period * k + k * k / period) % 3) - 1;
}

void Multiply(Device& device, bool gpu) {
  const int64_t size = gpu ? 4096 : 64;
  const OpsShape shape{.max_tokens = 128,
                       .vocab = 256,
                       .hidden = kDepth,
                       .intermediate = size,
                       .heads = 2,
                       .kv_heads = 2,
                       .head_dim = 128,
                       .rotary_frequencies = std::vector<float>(64)};
  const auto ops = MakeOps(device, shape, false,
                           device.Allocate(gpu ? GpuOpsMemory(shape, false, true).scratch : 0));
  const auto matrix = [&](int64_t cols) {
    return Tensor::Matrix(device.Allocate(2 * size * cols).data, DType::kBF16, size, cols);
  };
  const auto operand = [&](int period) {
    std::vector<uint16_t> bits(size * kDepth);
    for (int64_t i = 0; i < size * kDepth; ++i) {
      bits[i] = Split(Term(i / kDepth, period, i % kDepth)).weight;
    }
    const Tensor made = matrix(kDepth);
    device.CopyIn(bits.data(), made);
    return made;
  };
  const Tensor product = matrix(size);
  ops->Linear(operand(kLeftPeriod), operand(kRightPeriod), {}, {}, product);
  std::vector<uint16_t> found(product.size());
  device.CopyOut(product, found.data());

  float expected[kLeftPeriod][kRightPeriod] = {};
  for (int i = 0; i < kLeftPeriod * kRightPeriod * kDepth; ++i) {
    const int row = i % kLeftPeriod;
    const int col = i / kLeftPeriod % kRightPeriod;
    const int k = i / kLeftPeriod / kRightPeriod;
    expected[row][col] += Term(row, kLeftPeriod, k) * Term(col, kRightPeriod, k);
  }
  int64_t wrong = 0;
  for (int64_t i = 0; i < product.size(); ++i) {
    if (Join({found[i], 0}) != expected[i / size % kLeftPeriod][i % size % kRightPeriod]) ++wrong;
  }
  if (wrong > 0) {
    throw std::runtime_error(std::format("{} got {} of a GEMM's {} results wrong", device.Name(),
                                         wrong, product.size()));
  }
}

}  // namespace

void CheckDevice(bool gpu, int gpu_index) {
  try {
    Multiply(*OpenDevice(gpu, gpu_index, 1), gpu);
  } catch (const std::exception& error) {
    throw Error(Owner::kHost, Cause::kDevice, error.what());
  }
}

}  // namespace temper::engine

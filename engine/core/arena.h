#ifndef TEMPER_ENGINE_CORE_ARENA_H_
#define TEMPER_ENGINE_CORE_ARENA_H_

#include <algorithm>
#include <cstdint>

#include "engine/core/tensor.h"

namespace temper::engine {

// Lays tensors out one after another. Without memory it only measures, so the planner and the
// trainer share one description of each pool.
class Arena {
 public:
  Arena() = default;
  explicit Arena(Tensor memory) : base_(memory.data) {}

  Tensor Vector(DType dtype, int64_t size) {
    std::byte* data = base_ != nullptr && size > 0 ? base_ + used_ : nullptr;
    used_ += RoundUp(size * SizeOf(dtype), 256);
    bytes_ = std::max(bytes_, used_);
    return Tensor::Vector(data, dtype, size);
  }
  // Rows are padded to whole cache lines.
  Tensor Matrix(DType dtype, int64_t rows, int64_t cols) {
    const int64_t stride = RoundUp(cols, 64);
    return {Vector(dtype, rows * stride).data, dtype, rows, cols, stride};
  }

  // Tensors laid out after Rewind(mark) share memory with those laid out since Mark().
  int64_t Mark() const { return used_; }
  void Rewind(int64_t mark) { used_ = mark; }

  int64_t bytes() const { return bytes_; }

 private:
  std::byte* base_ = nullptr;
  int64_t used_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_ARENA_H_

#ifndef TEMPER_ENGINE_CORE_TENSOR_H_
#define TEMPER_ENGINE_CORE_TENSOR_H_

#include <cstddef>
#include <cstdint>

namespace temper::engine {

enum class DType : uint8_t { kF32, kBF16, kF64, kI32, kI16, kByte, kE4M3, kE5M2 };

constexpr int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kF64:
      return 8;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kBF16:
    case DType::kI16:
      return 2;
    case DType::kByte:
    case DType::kE4M3:
    case DType::kE5M2:
      break;
  }
  return 1;
}

constexpr int64_t CeilDiv(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return CeilDiv(value, unit) * unit; }

// A row-major view of memory that something else owns. A vector is one row.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  static Tensor Matrix(void* data, DType dtype, int64_t rows, int64_t cols) {
    return {static_cast<std::byte*>(data), dtype, rows, cols, cols};
  }
  static Tensor Vector(void* data, DType dtype, int64_t size) {
    return Matrix(data, dtype, 1, size);
  }

  bool empty() const { return size() == 0; }
  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * SizeOf(dtype); }
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  Tensor Rows(int64_t first, int64_t count) const {
    return {data + first * stride * SizeOf(dtype), dtype, count, cols, stride};
  }
  Tensor Cols(int64_t first, int64_t count) const {
    return {data + first * SizeOf(dtype), dtype, rows, count, stride};
  }
  // The same memory in another shape. The view must have no gaps.
  Tensor Reshaped(int64_t new_rows, int64_t new_cols) const {
    return Matrix(data, dtype, new_rows, new_cols);
  }
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_TENSOR_H_

#include "tests/kernels/gated_delta/run_kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/gated_delta/device.h"
#include "kernels/gated_delta/gated_delta.h"
#include "tests/kernels/gated_delta/bf16.h"

namespace temper::kernels {
namespace {

using gated_delta::Check;

// Device memory, with a guard after it.
class Buffer {
 public:
  Buffer(int64_t bytes, uint8_t poison) : bytes_(bytes), poison_(poison) {
    Check(cudaMalloc(&data_, bytes + kGuardBytes));
    Spoil();
  }
  template <typename T>
  explicit Buffer(const std::vector<T>& values) : Buffer(values.size() * sizeof(T), 0xFF) {
    Write(values.data());
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    std::vector<uint8_t> guard(kGuardBytes);
    cudaMemcpy(guard.data(), get<char>() + bytes_, kGuardBytes, cudaMemcpyDeviceToHost);
    EXPECT_EQ(std::ranges::count(guard, poison_), kGuardBytes) << "a write past a buffer's end";
    cudaFree(data_);
  }

  template <typename T = void>
  T* get() const {
    return static_cast<T*>(data_);
  }
  void Spoil() { Check(cudaMemset(data_, poison_, bytes_ + kGuardBytes)); }
  void Write(const void* values) {
    Check(cudaMemcpy(data_, values, bytes_, cudaMemcpyHostToDevice));
  }
  template <typename T>
  std::vector<T> Read() const {
    std::vector<T> values(bytes_ / sizeof(T));
    Check(cudaMemcpy(values.data(), data_, bytes_, cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  static constexpr int64_t kGuardBytes = 4096;
  void* data_ = nullptr;
  int64_t bytes_;
  uint8_t poison_;
};

// A bf16 matrix: parts side by side, with a margin of columns on both sides.
class Matrix {
 public:
  Matrix(int64_t rows, std::vector<int64_t> widths, int64_t margin, uint8_t poison)
      : rows_(rows),
        starts_(Starts(std::move(widths), margin)),
        stride_(starts_.back() + margin),
        poison_(poison * 0x101),
        buffer_(rows * stride_ * 2, poison) {}

  template <typename Void>
  GatedDeltaColumns<Void> Columns(int part = 0) const {
    return {buffer_.get<uint16_t>() + starts_[part], stride_};
  }

  void Write(const std::vector<const Numbers*>& parts) {
    std::vector<uint16_t> bits(rows_ * stride_, poison_);
    ForEach([&](int part, int64_t from, int64_t to) { bits[to] = ToBf16((*parts[part])[from]); });
    buffer_.Write(bits.data());
  }

  void Read(const std::vector<Numbers*>& parts) const {
    std::vector<uint16_t> bits = buffer_.Read<uint16_t>();
    ForEach([&](int part, int64_t /*to*/, int64_t from) {
      parts[part]->push_back(FromBf16(bits[from]));
      bits[from] = poison_;
    });
    EXPECT_EQ(std::ranges::count(bits, poison_), std::ssize(bits)) << "a write in a margin";
  }

 private:
  static std::vector<int64_t> Starts(std::vector<int64_t> widths, int64_t margin) {
    widths.insert(widths.begin(), margin);
    for (size_t n = 1; n < widths.size(); ++n) widths[n] += widths[n - 1];
    return widths;
  }

  // Calls visit(part, index in the part, index in the matrix).
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (int part = 0; part + 1 < std::ssize(starts_); ++part) {
      int64_t index = 0;
      for (int64_t row = 0; row < rows_; ++row) {
        for (int64_t column = starts_[part]; column < starts_[part + 1]; ++column) {
          visit(part, index++, row * stride_ + column);
        }
      }
    }
  }

  int64_t rows_;
  std::vector<int64_t> starts_;
  int64_t stride_;
  uint16_t poison_;
  Buffer buffer_;
};

std::vector<float> ToFloats(const Numbers& numbers) { return {numbers.begin(), numbers.end()}; }

Numbers ReadFloats(const Buffer& buffer) {
  const std::vector<float> values = buffer.Read<float>();
  return {values.begin(), values.end()};
}

}  // namespace

DeltaResult RunKernels(const DeltaCase& c, const RunOptions& options) {
  const GatedDeltaShape shape{c.tokens(), c.key_heads, c.value_heads, kDim, kDim, options.hopper};
  std::vector<int32_t> host_table(GatedDeltaTableSize(shape));
  const int cut_examples = FillGatedDeltaTable(shape, c.bounds, host_table);
  const Buffer table(host_table);
  Buffer scratch(GatedDeltaScratchBytes(shape), options.poison);
  const Buffer saved(GatedDeltaSavedBytes(shape), options.poison);
  const GatedDeltaContext context{.shape = shape,
                                  .table = table.get<int32_t>(),
                                  .scratch = scratch.get(),
                                  .shared_memory_limit = options.shared_memory_limit,
                                  .cut_examples = options.cuts ? cut_examples : 0};

  const int64_t keys = c.key_heads * kDim;
  const int64_t values = c.value_heads * kDim;
  const auto matrix = [&](std::vector<int64_t> widths, int64_t margin) {
    return Matrix(c.tokens(), std::move(widths), margin, options.poison);
  };
  Matrix qkv = matrix({keys, keys, values}, 8);
  Matrix gates = matrix({c.value_heads, c.value_heads}, 1);
  Matrix dy = matrix({values}, 16);
  qkv.Write({&c.in.q, &c.in.k, &c.in.v});
  gates.Write({&c.in.a, &c.in.b});
  dy.Write({&c.dy});
  const Buffer a_log(ToFloats(c.in.a_log));
  const Buffer dt_bias(ToFloats(c.in.dt_bias));
  const GatedDeltaInputs in{qkv.Columns<const void>(), gates.Columns<const void>(0),
                            gates.Columns<const void>(1), a_log.get<float>(), dt_bias.get<float>()};

  const Matrix y = matrix({values}, 24);
  const Matrix d_qkv = matrix({keys, keys, values}, 32);
  const Matrix d_gates = matrix({c.value_heads, c.value_heads}, 3);
  const Buffer d_a_log(std::vector<float>(c.value_heads));
  const Buffer d_dt_bias(std::vector<float>(c.value_heads));
  GatedDeltaForward(context, in, y.Columns<void>(), options.saves ? saved.get() : nullptr);
  for (int pass = 0; pass < options.backward_passes; ++pass) {
    scratch.Spoil();
    GatedDeltaBackward(context, in, dy.Columns<const void>(), options.saves ? saved.get() : nullptr,
                       {d_qkv.Columns<void>(), d_gates.Columns<void>(0), d_gates.Columns<void>(1),
                        d_a_log.get<float>(), d_dt_bias.get<float>()});
  }

  DeltaResult out;
  y.Read({&out.y});
  d_qkv.Read({&out.d.q, &out.d.k, &out.d.v});
  d_gates.Read({&out.d.a, &out.d.b});
  out.d.a_log = ReadFloats(d_a_log);
  out.d.dt_bias = ReadFloats(d_dt_bias);
  return out;
}

}  // namespace temper::kernels

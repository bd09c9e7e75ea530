#include "tests/engine/ops/twins.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "engine/ops/portable/portable_ops.h"
#include "kernels/seeded_normal.h"

namespace temper::engine::test {
namespace {

using cuda_ops::Check;

// One row may be this many times further off than its whole tensor.
constexpr double kRowAllowance = 5;

std::vector<float> Frequencies(int pairs, double theta) {
  std::vector<float> frequencies(pairs);
  for (int i = 0; i < pairs; ++i) frequencies[i] = std::pow(theta, -1.0 * i / pairs);
  return frequencies;
}

template <typename T>
T ReadAs(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

// A sign, an exponent and 3 or 2 bits of fraction. E4M3 has no infinity, and one NaN.
double DecodeFp8(DType dtype, uint8_t bits) {
  const int fraction_bits = dtype == DType::kE4M3 ? 3 : 2;
  const int bias = dtype == DType::kE4M3 ? 7 : 15;
  const int magnitude = bits & 0x7F;
  if (magnitude >= (dtype == DType::kE4M3 ? 0x7F : 0x7C)) return NAN;
  const int exponent = std::max(magnitude >> fraction_bits, 1);
  const int significand = magnitude - ((exponent - 1) << fraction_bits);
  return std::ldexp(bits < 0x80 ? significand : -significand, exponent - bias - fraction_bits);
}

double Decode(DType dtype, const std::byte* from) {
  if (SizeOf(dtype) == 1) return DecodeFp8(dtype, ReadAs<uint8_t>(from));
  if (dtype == DType::kBF16) return std::bit_cast<float>(uint32_t{ReadAs<uint16_t>(from)} << 16);
  if (dtype == DType::kI16) return ReadAs<int16_t>(from);
  return dtype == DType::kF32 ? ReadAs<float>(from) : ReadAs<double>(from);
}

void Encode(DType dtype, double value, std::byte* to) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  const auto half = static_cast<uint16_t>((bits + 0x8000) >> 16);
  if (dtype == DType::kBF16) std::memcpy(to, &half, sizeof(half));
  if (dtype == DType::kF32) std::memcpy(to, &bits, sizeof(bits));
  if (dtype == DType::kF64) std::memcpy(to, &value, sizeof(value));
}

}  // namespace

void GpuTest::SetUp() {
  // References are many small operations, whose threads would wait for each other on a busy host.
  at::set_num_threads(1);
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "no GPU";
}

void PrintTo(const Model& model, std::ostream* out) { *out << model.name; }

Model Llama() {
  return {"Llama",
          {.vocab = 1001,
           .hidden = 576,
           .intermediate = 1536,
           .norm_epsilon = 1e-5F,
           .heads = 9,
           .kv_heads = 3,
           .head_dim = 64,
           .rotary_frequencies = Frequencies(32, 1e4)}};
}

Model Qwen3() {
  return {"Qwen3",
          {.vocab = 512,
           .padding_id = 3,
           .hidden = 2048,
           .intermediate = 768,
           .norm_epsilon = 1e-6F,
           .heads = 4,
           .kv_heads = 2,
           .head_dim = 128,
           .rotary_frequencies = Frequencies(64, 1e6)},
          true};
}

Model Qwen35() {
  return {"Qwen35",
          {.vocab = 264,
           .hidden = 5120,
           .intermediate = 1088,
           .norm_epsilon = 1e-6F,
           .norm_offset = 1,
           .heads = 6,
           .kv_heads = 1,
           .head_dim = 256,
           .attention_gate = true,
           .rotary_frequencies = Frequencies(32, 1e7),
           .key_heads = 2,
           .value_heads = 6,
           .key_dim = 128,
           .value_dim = 128,
           .conv_width = 4},
          true};
}

Model Unusual() {
  return {"Unusual",
          {.vocab = 7,
           .hidden = 8192,
           .intermediate = 24,
           .norm_epsilon = 0.1F,
           .norm_offset = 1,
           .heads = 3,
           .kv_heads = 3,
           .head_dim = 96,
           .attention_gate = true,
           .rotary_frequencies = Frequencies(24, 1e4),
           .key_heads = 1,
           .value_heads = 3,
           .key_dim = 128,
           .value_dim = 128,
           .conv_width = 3},
          true};
}

std::vector<int> RaggedLengths() { return {1, 2, 3, 4, 63, 64, 65, 1, 127, 128, 129, 300, 2}; }

Pack MakePack(const std::vector<int>& lengths, int64_t vocab) {
  Pack pack = {.bounds = {0}};
  for (const int length : lengths) pack.bounds.push_back(pack.bounds.back() + length);
  for (int32_t t = 0; t < pack.bounds.back(); ++t) {
    pack.ids.push_back(kernels::SeededBits(1, t) % (t % 4 == 0 ? 5 : vocab));
    pack.keys.push_back(static_cast<int32_t>(kernels::SeededBits(4, t)));
    if (kernels::SeededBits(2, t) % 3 == 0) continue;
    pack.target_rows.push_back(t);
    pack.target_ids.push_back(t % 5 == 0 ? vocab - 1 : kernels::SeededBits(3, t) % vocab);
  }
  return pack;
}

Twins::Twins(OpsShape shape, const std::vector<int>& lengths, CudaKernels choice,
             bool deterministic)
    : shape_(std::move(shape)) {
  shape_.max_tokens =
      std::max<int64_t>(shape_.max_tokens, std::accumulate(lengths.begin(), lengths.end(), 0));
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  stream_.reset(stream);
  const int64_t scratch = CudaOpsMemory(shape_, deterministic, choice).scratch;
  cuda_ = MakeCudaOps(shape_, deterministic, DeviceOnly(DType::kByte, scratch), stream, choice);
  portable_ = MakePortableOps(shape_, DType::kF64);
  SetPack(MakePack(lengths, shape_.vocab));
}

Twins::~Twins() { EXPECT_EQ(cudaStreamSynchronize(stream()), cudaSuccess); }

void Twins::SetPack(const Pack& pack) {
  pack_ = pack;
  Call(&Ops::SetPack, pack);
}

Twin Twins::Input(int64_t cols, float deviation, int64_t rows) {
  return Make(DType::kBF16, rows > 0 ? rows : std::ssize(pack_.ids), cols, RoundUp(cols + 1, 64),
              deviation, 0);
}

Twin Twins::Output(int64_t cols, int64_t rows) { return Input(cols, NAN, rows); }

Twin Twins::Dense(DType dtype, int64_t rows, int64_t cols, float deviation, float mean) {
  return Make(dtype, rows, cols, cols, deviation, mean);
}

Tensor Twins::DeviceOnly(DType dtype, int64_t size) {
  void* data = nullptr;
  Check(cudaMalloc(&data, size * SizeOf(dtype)));
  device_memory_.emplace_back(data);
  Check(cudaMemsetAsync(data, 0xFF, size * SizeOf(dtype), stream()));
  return Tensor::Vector(data, dtype, size);
}

Twin Twins::Make(DType dtype, int64_t rows, int64_t cols, int64_t stride, float deviation,
                 float mean) {
  const int64_t size = (rows + 1) * stride;
  double* host = host_memory_.emplace_back(size, NAN).data();
  const bool fp8 = SizeOf(dtype) == 1;
  if (fp8) std::memset(host, 0xFF, size);
  surroundings_.push_back({DeviceOnly(dtype, size).Reshaped(rows + 1, stride),
                           Tensor::Matrix(host, fp8 ? dtype : DType::kF64, rows + 1, stride)});
  const Twin twin = surroundings_.back().Rows(0, rows).Cols(0, cols);
  if (std::isnan(deviation)) return twin;
  Fill(twin, [&](int64_t row, int64_t col) {
    return mean + deviation * kernels::SeededNormal(surroundings_.size() << 32, row * cols + col);
  });
  return twin;
}

void Twins::Fill(const Twin& twin, const std::function<double(int64_t, int64_t)>& value) {
  const Tensor& to = twin.device;
  const int64_t size = SizeOf(to.dtype);
  std::vector<std::byte> bytes(to.bytes());
  for (int64_t row = 0; row < to.rows; ++row) {
    for (int64_t col = 0; col < to.cols; ++col) {
      std::byte* element = &bytes[(row * to.cols + col) * size];
      Encode(to.dtype, value(row, col), element);
      twin.host.Rows(row, 1).as<double>()[col] = Decode(to.dtype, element);
    }
  }
  Check(cudaMemcpy2DAsync(to.data, to.stride * size, bytes.data(), to.cols * size, to.cols * size,
                          to.rows, cudaMemcpyHostToDevice, stream()));
  Check(cudaStreamSynchronize(stream()));
}

void Twins::Run(const std::function<void(Ops&, Side)>& operations) {
  operations(*cuda_, &Twin::device);
  operations(*portable_, &Twin::host);
}

std::vector<double> Twins::Read(const Tensor& tensor) const {
  const int64_t size = SizeOf(tensor.dtype);
  std::vector<std::byte> bytes(tensor.bytes());
  Check(cudaMemcpy2DAsync(bytes.data(), tensor.cols * size, tensor.data, tensor.stride * size,
                          tensor.cols * size, tensor.rows, cudaMemcpyDeviceToHost, stream()));
  Check(cudaStreamSynchronize(stream()));
  std::vector<double> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) values[i] = Decode(tensor.dtype, &bytes[i * size]);
  return values;
}

void Twins::ExpectClose(const std::string& name, const Twin& twin, double limit,
                        double floor) const {
  const std::vector<double> actual = Read(twin.device);
  const int64_t rows = twin.host.rows;
  const int64_t cols = twin.host.cols;
  std::vector<double> errors(rows);  // Squared, as are the norms.
  std::vector<double> norms(rows);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      const double expected = Decode(twin.host.dtype, twin.host.Rows(row, 1).Cols(col, 1).data);
      const double got = actual[row * cols + col];
      if (std::isnan(expected) != std::isnan(got)) {
        FAIL() << name << "[" << row << ", " << col << "] is " << got << ", not " << expected;
      }
      if (std::isnan(expected)) continue;
      errors[row] += (got - expected) * (got - expected);
      norms[row] += expected * expected + floor * floor;
    }
  }
  const double error = std::accumulate(errors.begin(), errors.end(), 0.0);
  const double norm = std::accumulate(norms.begin(), norms.end(), 0.0);
  EXPECT_LE(std::sqrt(error), limit * std::sqrt(norm)) << name << ": " << std::sqrt(error / norm);
  for (int64_t row = 0; row < rows; ++row) {
    ASSERT_LE(std::sqrt(errors[row]),
              kRowAllowance * limit * std::sqrt(std::max(norms[row], norm / rows)))
        << name << ", row " << row;
  }
}

void Twins::ExpectAllClose(double limit) const {
  for (size_t i = 0; i < surroundings_.size(); ++i) {
    ExpectClose("operand " + std::to_string(i), surroundings_[i], limit);
  }
}

}  // namespace temper::engine::test

// The gated delta rule as its definition, a token at a time in fp64.
#ifndef TEMPER_TESTS_KERNELS_GATED_DELTA_REFERENCE_H_
#define TEMPER_TESTS_KERNELS_GATED_DELTA_REFERENCE_H_

#include <cstdint>
#include <vector>

namespace temper::kernels {

inline constexpr int64_t kDim = 128;

using Numbers = std::vector<double>;

// The inputs, or their gradients.
struct DeltaOperands {
  Numbers q, k;            // [tokens, key_heads, kDim]
  Numbers v;               // [tokens, value_heads, kDim]
  Numbers a, b;            // [tokens, value_heads]
  Numbers a_log, dt_bias;  // [value_heads]

  bool operator==(const DeltaOperands&) const = default;
};

struct DeltaCase {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  std::vector<int32_t> bounds;
  DeltaOperands in;
  Numbers dy;

  int64_t tokens() const { return bounds.back(); }
};

struct DeltaResult {
  Numbers y;
  DeltaOperands d;

  bool operator==(const DeltaResult&) const = default;
};

// Normal numbers that bf16 holds exactly. exp(a_log) rises over the heads from 0.01 to 1.
DeltaCase RandomCase(int key_heads, int value_heads, const std::vector<int>& lengths);

DeltaResult RunReference(const DeltaCase& c);

}  // namespace temper::kernels

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_REFERENCE_H_

// In an 8 x 8 matrix, lane l holds columns 2 (l % 4) and the next of row l / 4.
#include "tests/kernels/gated_delta/emulator/instructions.h"

#include <bit>

#include "tests/kernels/gated_delta/bf16.h"
#include "tests/kernels/gated_delta/emulator/emulator.h"

namespace temper::emulator {
namespace {

constexpr int kLanes = 32;

// Calls the operation once, with a function from a lane to its operands.
template <typename Operands, typename Operation>
void Meet(Operands& own, Operation /*operation*/) {
  MeetWarp(
      [](void* const* all) {
        Operation()([all](int lane) -> Operands& { return *static_cast<Operands*>(all[lane]); });
        return true;
      },
      &own);
}

template <typename Element>
uint32_t Gather(int lane, Element element) {
  return element(lane / 4, lane % 4 * 2) | uint32_t{element(lane / 4, lane % 4 * 2 + 1)} << 16;
}

}  // namespace

uint32_t Narrow(float x, bool fp16) {
  return fp16 ? std::bit_cast<uint16_t>(static_cast<_Float16>(x)) : kernels::ToBf16(x);
}

float Widen(uint16_t bits, bool fp16) {
  return fp16 ? static_cast<float>(std::bit_cast<_Float16>(bits)) : kernels::FromBf16(bits);
}

void SyncWarp() {
  MeetWarp([](void* const*) { return true; }, nullptr);
}

float Shuffle(float x, int lane) {
  struct {
    float value;
    int source;
    float result;
  } own{x, lane};
  Meet(own, [](auto of) {
    for (int l = 0; l < kLanes; ++l) of(l).result = of(of(l).source).value;
  });
  return own.result;
}

std::array<uint32_t, 4> LoadMatrices(const void* row, bool transpose) {
  struct {
    const uint16_t* row;
    bool transpose;
    std::array<uint32_t, 4> result;
  } own{static_cast<const uint16_t*>(row), transpose};
  Meet(own, [](auto of) {
    for (int l = 0; l < kLanes; ++l) {
      for (int m = 0; m < 4; ++m) {
        of(l).result[m] = Gather(l, [&](int r, int c) {
          return of(l).transpose ? of(8 * m + c).row[r] : of(8 * m + r).row[c];
        });
      }
    }
  });
  return own.result;
}

void StoreMatrices(void* row, const uint32_t* matrices, bool transpose) {
  struct {
    uint16_t* row;
    const uint32_t* matrices;
    bool transpose;
  } own{static_cast<uint16_t*>(row), matrices, transpose};
  Meet(own, [](auto of) {
    for (int l = 0; l < kLanes; ++l) {
      for (int n = 0; n < 8; ++n) {
        const int m = n / 2;
        const int c = l % 4 * 2 + n % 2;
        (of(l).transpose ? of(8 * m + c).row[l / 4] : of(8 * m + l / 4).row[c]) =
            of(l).matrices[m] >> (n % 2 * 16);
      }
    }
  });
}

uint32_t TransposeMatrix(uint32_t matrix) {
  struct {
    uint32_t value;
    uint32_t result;
  } own{matrix};
  Meet(own, [](auto of) {
    for (int l = 0; l < kLanes; ++l) {
      of(l).result = Gather(l, [&](int r, int c) {
        return static_cast<uint16_t>(of(4 * c + r / 2).value >> (r % 2 * 16));
      });
    }
  });
  return own.result;
}

void MultiplyMatrices(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, bool fp16) {
  struct {
    float* c;
    const uint32_t* a;
    uint32_t b[2];
    bool fp16;
  } own{c, a, {b0, b1}, fp16};
  Meet(own, [](auto of) {
    float left[16][16];
    float right[16][8];
    for (int l = 0; l < kLanes; ++l) {
      for (int half = 0; half < 2; ++half) {
        const auto widen = [&](uint32_t pair) { return Widen(pair >> 16 * half, of(l).fp16); };
        const int k = l % 4 * 2 + half;
        for (int m = 0; m < 4; ++m) left[l / 4 + m % 2 * 8][k + m / 2 * 8] = widen(of(l).a[m]);
        for (int m = 0; m < 2; ++m) right[k + m * 8][l / 4] = widen(of(l).b[m]);
      }
    }
    for (int row = 0; row < 16; ++row) {
      float sums[8] = {};
      for (int k = 0; k < 16; ++k) {
        for (int n = 0; n < 8; ++n) sums[n] += left[row][k] * right[k][n];
      }
      for (int n = 0; n < 8; ++n) of(row % 8 * 4 + n / 2).c[row / 8 * 2 + n % 2] += sums[n];
    }
  });
}

}  // namespace temper::emulator

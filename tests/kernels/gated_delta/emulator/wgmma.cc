// A warp's 16 rows of a wgmma need nothing from the other warps' registers, so each warp is
// emulated alone.
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "tests/kernels/gated_delta/bf16.h"
#include "tests/kernels/gated_delta/emulator/emulator.h"
#include "tests/kernels/gated_delta/emulator/hopper.h"

namespace temper::emulator {
namespace {

constexpr int kLanes = 32;
constexpr int kDepth = 16;
constexpr int kMostColumns = 128;

using Elements = std::vector<uint16_t>;  // [depth, rows]

struct Running {
  Wgmma wgmma;  // Lane 0's.
  std::array<float*, kLanes> sums;
  Elements left, right;
};

struct Queue {
  std::vector<Running> uncommitted;
  std::deque<std::vector<Running>> groups;
};

Queue& OwnQueue() {
  static std::map<int, Queue> queues;
  return queues[ThreadIndex() / kLanes];
}

// Reads some rows of the operand that a descriptor names, by PTX's canonical layouts.
Elements Read(uint64_t descriptor, bool transposed, int first, int rows) {
  const auto field = [&](int bit) {
    return static_cast<uint32_t>(descriptor >> bit & 0x3FFF) * 16;
  };
  const uint32_t leading = field(16);
  const uint32_t stride = field(32);
  const bool swizzled = descriptor >> 62 == 1;
  Require(swizzled || descriptor >> 62 == 0, "a descriptor has another swizzle");
  Elements elements(kDepth * rows);
  const char* shared = SharedMemory();
  // Eight elements lie together: along the rows if transposed, else along the depth.
  for (int k = 0; k < kDepth; k += transposed ? 1 : 8) {
    for (int r = first; r < first + rows; r += transposed ? 8 : 1) {
      uint32_t at = field(0);
      if (!swizzled) {
        at += r / 8 * stride + k / 8 * leading + (transposed ? k : r) % 8 * 16;
      } else if (transposed) {
        at = Swizzle(at + r / 64 * leading + r % 64 * 2 + k / 8 * stride + k % 8 * 128);
      } else {
        at = Swizzle(at + r / 8 * stride + r % 8 * 128 + k * 2);
      }
      const auto* from = reinterpret_cast<const uint16_t*>(shared + at);
      for (int n = 0; n < 8; ++n)
        elements[k * rows + r - first + n * (transposed ? 1 : rows)] = from[n];
    }
  }
  return elements;
}

Elements ReadLeft(const Wgmma& p) {
  return Read(p.left, p.left_transposed, ThreadIndex() / kLanes % 4 * 16, 16);
}

Elements ReadRight(const Wgmma& p) { return Read(p.right, p.right_transposed, 0, p.columns); }

void Complete(const Running& running) {
  const Wgmma& p = running.wgmma;
  Require(
      ReadRight(p) == running.right && (p.left_registers != nullptr || ReadLeft(p) == running.left),
      "a wgmma's operand changed while it ran");
  float right[kDepth * kMostColumns];
  for (int n = 0; n < kDepth * p.columns; ++n) right[n] = kernels::FromBf16(running.right[n]);
  for (int row = 0; row < 16; ++row) {
    for (int block = 0; block < p.columns / 16; ++block) {
      float sums[16] = {};
      for (int k = 0; k < kDepth; ++k) {
        const float left = kernels::FromBf16(running.left[k * 16 + row]);
#pragma GCC unroll 1
        for (int n = 0; n < 16; ++n) sums[n] += left * right[k * p.columns + 16 * block + n];
      }
      for (int n = 0; n < 16; ++n) {
        float& sum =
            running.sums[row % 8 * 4 + n % 8 / 2][8 * block + n / 8 * 4 + row / 8 * 2 + n % 2];
        sum = p.add ? sum + sums[n] : sums[n];
      }
    }
  }
}

}  // namespace

void StartWgmma(Wgmma wgmma) {
  MeetWarp(
      [](void* const* all) {
        const auto of = [&](int lane) { return *static_cast<Wgmma*>(all[lane]); };
        const bool in_registers = of(0).left_registers != nullptr;
        Running running{.wgmma = of(0),
                        .left = in_registers ? Elements(kDepth * 16) : ReadLeft(of(0)),
                        .right = ReadRight(of(0))};
        for (int l = 0; l < kLanes; ++l) {
          Require(of(l).left == of(0).left && of(l).right == of(0).right,
                  "a warp's descriptors differ");
          running.sums[l] = of(l).sums;
          for (int e = 0; e < 8 && in_registers; ++e) {
            const int k = e / 4 * 8 + l % 4 * 2 + e % 2;
            running.left[k * 16 + e / 2 % 2 * 8 + l / 4] =
                of(l).left_registers[e / 2] >> (e % 2 * 16);
          }
        }
        OwnQueue().uncommitted.push_back(std::move(running));
        return true;
      },
      &wgmma);
}

void CommitWgmmas() {
  MeetWarp(
      [](void* const*) {
        OwnQueue().groups.emplace_back().swap(OwnQueue().uncommitted);
        return true;
      },
      nullptr);
}

void WaitForWgmmas(int pending_groups) {
  MeetWarp(
      [](void* const* all) {
        auto& groups = OwnQueue().groups;
        for (; std::ssize(groups) > *static_cast<int*>(all[0]); groups.pop_front()) {
          for (const Running& running : groups.front()) Complete(running);
        }
        return true;
      },
      &pending_groups);
}

}  // namespace temper::emulator

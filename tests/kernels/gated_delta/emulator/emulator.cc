#include "tests/kernels/gated_delta/emulator/emulator.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

// Saves the caller's stack pointer and resumes another stack. swapcontext would make a system call
// at each of millions of switches.
extern "C" void TemperSwitchStack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl TemperSwitchStack
TemperSwitchStack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace temper::emulator {
namespace {

constexpr int kLanes = 32;
constexpr int kSavedRegisters = 6;
constexpr int kStackWords = 8200;  // Not a power of two, so that stacks spread over the cache.
constexpr int kSharedBytes = 227 * 1024;
// Few, so that small problems give each block of a persistent kernel several items.
constexpr int kSms = 2;

struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  int bytes;
};

enum class Waits { kForWarp, kForBlock, kForever };

struct Fiber {
  std::unique_ptr<void*[]> stack = std::make_unique_for_overwrite<void*[]>(kStackWords);
  void* stack_pointer = nullptr;
  Waits waits = Waits::kForever;
  WarpOperation operation = nullptr;
  void* operands = nullptr;
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> groups;
};

struct Grid {
  const std::function<void()>* body = nullptr;
  int blocks = 0;
  int block = 0;
  int thread = 0;
  int shared_bytes = 0;
  std::vector<Fiber> fibers;
  void* scheduler = nullptr;
  std::minstd_rand random{1};  // NOLINT(bugprone-random-generator-seed): runs must repeat.
} grid;

alignas(1024) char shared_memory[kSharedBytes];
std::map<const char*, size_t, std::greater<>> allocations;

// Each lane hands over to the next, and the last to the scheduler.
void Yield(Waits waits) {
  Fiber& fiber = grid.fibers[grid.thread];
  fiber.waits = waits;
  const bool last = grid.thread % kLanes == kLanes - 1;
  TemperSwitchStack(&fiber.stack_pointer,
                    last ? grid.scheduler : grid.fibers[++grid.thread].stack_pointer);
}

void RunFiber() {
  (*grid.body)();
  Yield(Waits::kForever);
}

// Runs a warp until it must wait for others, or ends. Returns whether it moved at all.
bool RunWarp(int warp) {
  Fiber* lanes = &grid.fibers[warp * kLanes];
  bool moved = false;
  for (; lanes[0].waits == Waits::kForWarp; moved = true) {
    grid.thread = warp * kLanes;
    std::array<void*, kLanes> operands;
    for (int lane = 0; lane < kLanes; ++lane) operands[lane] = lanes[lane].operands;
    if (!lanes[0].operation(operands.data())) break;
    TemperSwitchStack(&grid.scheduler, lanes[0].stack_pointer);
    for (int lane = 0; lane < kLanes; ++lane) {
      Require(lanes[lane].waits == lanes[0].waits && lanes[lane].operation == lanes[0].operation,
              "a warp's lanes wait at different places");
    }
  }
  return moved;
}

bool AllWait(Waits waits) {
  return std::ranges::all_of(grid.fibers, [&](const Fiber& fiber) { return fiber.waits == waits; });
}

void ReleaseBlock() {
  for (Fiber& fiber : grid.fibers) {
    fiber.waits = Waits::kForWarp;
    fiber.operation = [](void* const*) { return true; };
  }
}

void RunBlock() {
  std::memset(shared_memory, 0xFF, grid.shared_bytes);
  for (Fiber& fiber : grid.fibers) {
    // As if RunFiber had been called, with the stack aligned to 16 bytes.
    void** entry = &fiber.stack[kStackWords - 2];
    *entry = reinterpret_cast<void*>(&RunFiber);
    fiber.stack_pointer = static_cast<void*>(entry - kSavedRegisters);
    fiber.uncommitted.clear();
    fiber.groups.clear();
  }
  // The earlier of two warps runs whenever it can, so it gets as far ahead as barriers allow.
  std::vector<int> warps(grid.fibers.size() / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  std::ranges::shuffle(warps, grid.random);
  ReleaseBlock();
  while (!AllWait(Waits::kForever)) {
    if (std::ranges::any_of(warps, RunWarp)) continue;
    Require(AllWait(Waits::kForBlock), "the warps wait for each other for ever");
    ReleaseBlock();
  }
}

}  // namespace

void Require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "block %d, thread %d: %s\n", grid.block, grid.thread, fault);
  std::abort();
}

void RequireGlobal(const void* first, int bytes) {
  const char* start = static_cast<const char*>(first);
  const auto below = allocations.lower_bound(start);
  Require(below != allocations.end() && start + bytes <= below->first + below->second,
          "a copy leaves every allocation");
}

void RequireShared(const void* first, int bytes) {
  const int64_t offset = static_cast<const char*>(first) - shared_memory;
  Require(offset >= 0 && offset + bytes <= grid.shared_bytes, "a copy leaves shared memory");
}

void RunGrid(int blocks, int threads, int shared_bytes, const std::function<void()>& thread) {
  Require(shared_bytes <= kSharedBytes && threads % kLanes == 0, "a bad launch");
  grid.body = &thread;
  grid.blocks = blocks;
  grid.shared_bytes = shared_bytes;
  grid.fibers.resize(threads);
  for (grid.block = 0; grid.block < blocks; ++grid.block) RunBlock();
}

int ThreadIndex() { return grid.thread; }
int BlockIndex() { return grid.block; }
int BlockCount() { return grid.blocks; }
char* SharedMemory() { return shared_memory; }
void SyncBlock() { Yield(Waits::kForBlock); }

void MeetWarp(WarpOperation operation, void* operands) {
  grid.fibers[grid.thread].operation = operation;
  grid.fibers[grid.thread].operands = operands;
  Yield(Waits::kForWarp);
}

void CopyAsync(void* to, const void* from, int bytes, bool valid) {
  RequireShared(to, bytes);
  if (valid) RequireGlobal(from, bytes);
  Require((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes == 0,
          "a copy is misaligned");
  std::memset(to, 0xFF, bytes);
  grid.fibers[grid.thread].uncommitted.push_back({to, valid ? from : nullptr, bytes});
}

void CommitCopies() {
  Fiber& fiber = grid.fibers[grid.thread];
  fiber.groups.emplace_back().swap(fiber.uncommitted);
}

void WaitForCopies(int pending_groups) {
  auto& groups = grid.fibers[grid.thread].groups;
  for (; std::ssize(groups) > pending_groups; groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      if (copy.from == nullptr) {
        std::memset(copy.to, 0, copy.bytes);
      } else {
        std::memcpy(copy.to, copy.from, copy.bytes);
      }
    }
  }
}

}  // namespace temper::emulator

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  if (attribute == cudaDevAttrMultiProcessorCount) {
    *value = temper::emulator::kSms;
  } else if (attribute == cudaDevAttrComputeCapabilityMajor) {
    *value = 9;
  } else if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) {
    *value = temper::emulator::kSharedBytes;
  } else {
    return cudaErrorNotSupported;
  }
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return "not emulated"; }

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = operator new(bytes, std::align_val_t{256});
  temper::emulator::allocations[static_cast<char*>(*pointer)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  temper::emulator::allocations.erase(static_cast<char*>(pointer));
  operator delete(pointer, std::align_val_t{256});
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  std::memset(to, value, bytes);
  return cudaSuccess;
}

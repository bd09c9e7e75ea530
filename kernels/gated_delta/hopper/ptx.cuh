// The instructions that only Hopper has. The tests have a header of the same name, which runs the
// same kernels on the CPU.
#ifndef TEMPER_KERNELS_GATED_DELTA_HOPPER_PTX_CUH_
#define TEMPER_KERNELS_GATED_DELTA_HOPPER_PTX_CUH_

#include <cuda.h>

#include <cute/arch/mma_sm90_gmma.hpp>
#include <tuple>
#include <utility>

#include "kernels/gated_delta/ptx.cuh"

#define TEMPER_GRID_CONSTANT __grid_constant__

namespace temper::kernels::gated_delta::hopper {

// Lane 0's value, which the compiler then knows to be the whole warp's.
TEMPER_DEVICE int Uniform(int x) { return __shfl_sync(~0U, x, 0); }

template <int kRegisters>
TEMPER_DEVICE void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TEMPER_DEVICE void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The inverse of LoadMatrices.
template <bool kTranspose>
TEMPER_DEVICE void StoreMatrices(void* row, const uint32_t* m) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     SharedAddress(row)),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     SharedAddress(row)),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  }
}

// Lets products and the copy engine see what this thread has stored in shared memory.
TEMPER_DEVICE void FenceSharedStores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Barriers in shared memory. A phase ends when all have arrived, and all expected bytes too.

TEMPER_DEVICE void InitBarrier(uint64_t& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(&barrier)),
               "r"(arrivals)
               : "memory");
}

TEMPER_DEVICE void ArriveAt(uint64_t& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(&barrier))
               : "memory");
}

TEMPER_DEVICE void ExpectBytes(uint64_t& barrier, int bytes) {
  asm volatile(
      "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(&barrier)),
      "r"(bytes)
      : "memory");
}

// For a whole warp.
TEMPER_DEVICE void WaitForPhase(uint64_t& barrier, int parity) {
  asm volatile(
      "{.reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; "
      "@!ended bra again;}" ::"r"(SharedAddress(&barrier)),
      "r"(parity)
      : "memory");
}

// The copy engine. Addresses and sizes are multiples of 16 bytes.

TEMPER_DEVICE void LoadBytes(void* to, const void* from, int bytes, uint64_t& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(SharedAddress(to)),
      "l"(from), "r"(bytes), "r"(SharedAddress(&barrier))
      : "memory");
}

// As far as the L2 cache.
TEMPER_DEVICE void PrefetchBytes(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

TEMPER_DEVICE void StoreBytes(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(SharedAddress(from)), "r"(bytes)
               : "memory");
}

TEMPER_DEVICE void LoadBox(void* to, const CUtensorMap& map, int3 at, uint64_t& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(SharedAddress(&barrier))
      : "memory");
}

TEMPER_DEVICE void StoreBox(const CUtensorMap& map, int3 at, const void* from, bool add) {
  if (add) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group "
        "[%0, {%1, %2, %3}], [%4];" ::"l"(&map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(SharedAddress(from))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(SharedAddress(from))
        : "memory");
  }
}

// Waits until this thread's stores have read shared memory.
TEMPER_DEVICE void WaitForStoresToLeave() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Counters in global memory.

TEMPER_DEVICE int Increment(int* counter) { return atomicAdd(counter, 1); }

// Sets a counter once this thread's stores, which have left, have landed.
TEMPER_DEVICE void PublishStores(int* counter, int value) {
  asm volatile(
      "cp.async.bulk.wait_group 0; fence.proxy.async.global; "
      "st.release.gpu.global.s32 [%0], %1;" ::"l"(counter),
      "r"(value)
      : "memory");
}

// Orders this thread's next stores after those that published `least` or more.
TEMPER_DEVICE void WaitForCounter(const int* counter, int least) {
  int value = 0;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  } while (value < least);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// A warpgroup's products.

TEMPER_DEVICE void BeginProducts() { cute::warpgroup_arrive(); }
TEMPER_DEVICE void CommitProducts() { cute::warpgroup_commit_batch(); }

// Waits for all but the latest kPending groups of products.
template <int kPending>
TEMPER_DEVICE void WaitForProducts() {
  cute::warpgroup_wait<kPending>();
}

// Keeps the compiler from moving a register's uses across the start or the end of a product.
template <typename Register>
TEMPER_DEVICE void PinRegister(Register& x) {
  cute::warpgroup_fence_operand(x);
}

namespace gmma = cute::SM90::GMMA;

template <bool kDown>
inline constexpr gmma::Major kMajor = kDown ? gmma::Major::MN : gmma::Major::K;

TEMPER_DEVICE void Renew(float& x) { asm volatile("" : "=f"(x)); }

template <typename Instruction, typename Block, size_t... kIndices, typename... Operands>
TEMPER_DEVICE void Issue(Block* sums, bool add, std::index_sequence<kIndices...>,
                         Operands... operands) {
  // Left undefined, new sums would take over the registers of older ones, in another shape.
  if (!add) (Renew(sums[kIndices / 8].x[kIndices % 8]), ...);
  Instruction::fma(operands..., sums[kIndices / 8].x[kIndices % 8]...,
                   add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Starts sums (+)= a b^T, where a is 64 x 16 and b is (16 kBlocks) x 16. The operands are registers
// or descriptors. kDown says that an operand is stored transposed.
template <int kBlocks, bool kDown, typename Block>
TEMPER_DEVICE void MultiplyRegisters(Block* sums, const uint32_t* a, uint64_t b, bool add) {
  using Widths = std::tuple<gmma::MMA_64x16x16_F32BF16BF16_RS<kMajor<false>, kMajor<kDown>>,
                            gmma::MMA_64x64x16_F32BF16BF16_RS<kMajor<false>, kMajor<kDown>>,
                            gmma::MMA_64x128x16_F32BF16BF16_RS<kMajor<false>, kMajor<kDown>>>;
  Issue<std::tuple_element_t<kBlocks / 4, Widths>>(
      sums, add, std::make_index_sequence<8 * kBlocks>(), a[0], a[1], a[2], a[3], b);
}

template <int kBlocks, bool kDownA, bool kDownB, typename Block>
TEMPER_DEVICE void MultiplyShared(Block* sums, uint64_t a, uint64_t b, bool add) {
  using Widths = std::tuple<gmma::MMA_64x64x16_F32BF16BF16_SS<kMajor<kDownA>, kMajor<kDownB>>,
                            gmma::MMA_64x128x16_F32BF16BF16_SS<kMajor<kDownA>, kMajor<kDownB>>>;
  Issue<std::tuple_element_t<kBlocks / 8, Widths>>(sums, add,
                                                   std::make_index_sequence<8 * kBlocks>(), a, b);
}

}  // namespace temper::kernels::gated_delta::hopper

#endif  // TEMPER_KERNELS_GATED_DELTA_HOPPER_PTX_CUH_

// Runs CUDA blocks on the CPU, one after another, with a fiber a thread.
//
// It is hostile to missing synchronisation. A warp runs alone until the block's next barrier, and
// warps take turns in an order that changes from block to block. Shared memory starts as NaNs. An
// asynchronous copy spoils its target at once, and fills it only when it is waited for.
//
// emulator.cc also stands in for the few functions of CUDA's runtime that the kernels' host code
// and the tests call. Not thread-safe.
#ifndef TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_EMULATOR_H_
#define TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_EMULATOR_H_

#include <functional>

namespace temper::emulator {

void RunGrid(int blocks, int threads, int shared_bytes, const std::function<void()>& thread);

// The rest are for a running thread.

int ThreadIndex();
int BlockIndex();
int BlockCount();
char* SharedMemory();
void SyncBlock();

// Waits for the warp's lanes, and calls `operation` once, with the operands of each.
using WarpOperation = void (*)(void* const* operands);
void MeetWarp(WarpOperation operation, void* operands);

void CopyAsync(void* to, const void* from, int bytes, bool valid);
void CommitCopies();
void WaitForCopies(int pending_groups);

}  // namespace temper::emulator

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_EMULATOR_H_

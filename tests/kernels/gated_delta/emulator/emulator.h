// Runs CUDA blocks on the CPU, one after another, with a fiber a thread.
//
// It is hostile to missing synchronisation. A warp runs alone until it must wait for others, and
// warps have priorities that change from block to block. Shared memory starts as NaNs. An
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

// Each ends the program if the kernel is at fault.
void Require(bool condition, const char* fault);
void RequireGlobal(const void* first, int bytes);
void RequireShared(const void* first, int bytes);

int ThreadIndex();
int BlockIndex();
int BlockCount();
char* SharedMemory();
void SyncBlock();

// Waits for the warp's lanes, and calls `operation` with the operands of each. Until that returns
// true, other warps run, and it is called again.
using WarpOperation = bool (*)(void* const* operands);
void MeetWarp(WarpOperation operation, void* operands);

void CopyAsync(void* to, const void* from, int bytes, bool valid);
void CommitCopies();
void WaitForCopies(int pending_groups);

}  // namespace temper::emulator

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_EMULATOR_EMULATOR_H_

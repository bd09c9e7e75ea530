#ifndef TEMPER_BENCH_ONE_SM_LOAD_H_
#define TEMPER_BENCH_ONE_SM_LOAD_H_

namespace temper {

// Queues a kernel on the default stream in which each thread makes `rounds` multiply-adds.
void QueueLoad(int blocks, int threads, int rounds);

}  // namespace temper

#endif  // TEMPER_BENCH_ONE_SM_LOAD_H_

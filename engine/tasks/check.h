#ifndef TEMPER_ENGINE_TASKS_CHECK_H_
#define TEMPER_ENGINE_TASKS_CHECK_H_

namespace temper::engine {

// Runs a GEMM with a known answer on all of a GPU's SMs, or on the CPU. Throws an Error of the
// host's if that fails or the answer is wrong.
void CheckDevice(bool gpu, int gpu_index);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_CHECK_H_

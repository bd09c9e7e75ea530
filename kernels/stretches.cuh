// Runs a kernel over vectors of any size and alignment, four elements a thread wherever it can.
#ifndef TEMPER_KERNELS_STRETCHES_CUH_
#define TEMPER_KERNELS_STRETCHES_CUH_

#include <type_traits>

#include "kernels/device.cuh"

namespace temper::kernels {

inline constexpr int kWide = 4;

// kWidth elements that move as one.
template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Lanes {
  T values[kWidth];

  static __device__ Lanes& At(const T* data) {
    return *reinterpret_cast<Lanes*>(const_cast<T*>(data));
  }
  __device__ T& operator[](int i) { return values[i]; }
  __device__ T operator[](int i) const { return values[i]; }
};

template <typename T>
int64_t ElementsBeforeAlignment(const T* data) {
  return (kWide - reinterpret_cast<uintptr_t>(data) / sizeof(T) % kWide) % kWide;
}

// Calls launch(width, first, count) for stretches that cover `size` elements. `width` is an
// integral constant: kWide for the stretch on which all the vectors are aligned, otherwise 1.
template <typename Launch, typename First, typename... Rest>
void ForEachStretch(int64_t size, Launch launch, const First* data, const Rest*... others) {
  const int64_t lead = ElementsBeforeAlignment(data);
  const bool alike = ((ElementsBeforeAlignment(others) == lead) && ...);
  const int64_t head = alike ? std::min(lead, size) : size;
  const int64_t body = (size - head) / kWide * kWide;
  const int64_t tail = size - head - body;
  if (head > 0) launch(std::integral_constant<int, 1>{}, 0, head);
  if (body > 0) launch(std::integral_constant<int, kWide>{}, head, body);
  if (tail > 0) launch(std::integral_constant<int, 1>{}, head + body, tail);
}

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_STRETCHES_CUH_

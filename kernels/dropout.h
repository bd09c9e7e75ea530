#ifndef TEMPER_KERNELS_DROPOUT_H_
#define TEMPER_KERNELS_DROPOUT_H_

#include "kernels/matrix.h"

namespace temper::kernels {

// Row r has the key keys[tokens[first + r]], or without `tokens`, keys[first + r]. The key is 0 if
// first + r is `count` or more.
struct DropoutRows {
  const int32_t* keys = nullptr;
  const int32_t* tokens = nullptr;
  int64_t first = 0;
  int64_t count = 0;
};

// y = x * kept / (1 - rate), or with `add`, +=. DropoutDraws decides what is kept. y may be x.
void Dropout(Matrix x, DropoutRows rows, float rate, uint64_t seed, bool add, Matrix y,
             cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_DROPOUT_H_

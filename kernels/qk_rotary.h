#ifndef TEMPER_KERNELS_QK_ROTARY_H_
#define TEMPER_KERNELS_QK_ROTARY_H_

#include "kernels/matrix.h"

namespace temper::kernels {

// Turns elements i and i + pairs of a head by the row's position times frequencies[i].
struct Rotary {
  const int32_t* positions = nullptr;
  const float* frequencies = nullptr;
  int pairs = 0;  // A multiple of kVector.
  int head_dim = 0;
  float scale = 1;  // Of the cosines and sines.
};

// The queries, or the keys. In the backward pass `turned` holds its gradient.
struct RotaryHeads {
  Matrix projected;    // From the first head's column.
  int head_step = 0;   // Columns from one head of `projected` to the next.
  NormScale scale;     // Heads are normalised only if this has a weight, for both or for neither.
  Matrix turned;       // [rows, heads * head_dim]
  Matrix d_projected;  // Backward only, laid out as `projected`.
  float* d_weight = nullptr;  // Backward only, added to.
};

void QkRotary(Rotary rotary, RotaryHeads q, RotaryHeads k, cudaStream_t stream);
void QkRotaryBackward(Rotary rotary, RotaryHeads q, RotaryHeads k, Partials partials,
                      cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_QK_ROTARY_H_

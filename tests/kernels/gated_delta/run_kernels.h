#ifndef TEMPER_TESTS_KERNELS_GATED_DELTA_RUN_KERNELS_H_
#define TEMPER_TESTS_KERNELS_GATED_DELTA_RUN_KERNELS_H_

#include <cstdint>

#include "tests/kernels/gated_delta/reference.h"

namespace temper::kernels {

struct RunOptions {
  bool hopper = false;
  bool saves = true;
  int shared_memory_limit = 0;
  uint8_t poison = 0xFF;  // The bytes of every buffer beforehand. These make NaNs.
  // With more than one, the parameters' gradients add up.
  int backward_passes = 1;
  bool cuts = true;  // Long examples, into segments.
};

// Runs both passes on columns of wider matrices, and fails the test if a byte beside them changes.
DeltaResult RunKernels(const DeltaCase& c, const RunOptions& options = {});

}  // namespace temper::kernels

#endif  // TEMPER_TESTS_KERNELS_GATED_DELTA_RUN_KERNELS_H_

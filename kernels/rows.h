#ifndef TEMPER_KERNELS_ROWS_H_
#define TEMPER_KERNELS_ROWS_H_

#include "kernels/matrix.h"

namespace temper::kernels {

void CopyRows(Matrix x, Matrix y, cudaStream_t stream);

// y[i] = x[sources[i]]. A row is zero from row `count` on, and where its source is negative.
void GatherRows(Matrix x, const int32_t* sources, int64_t count, Matrix y, cudaStream_t stream);

// Rows grouped by id: run r is rows[starts[r]] up to rows[starts[r + 1]].
struct RowRuns {
  const int32_t* ids = nullptr;  // Each row's id.
  const int32_t* rows = nullptr;
  const int32_t* starts = nullptr;
  int64_t count = 0;
};

// table[ids[t] - first_id] += x[t], where the table is fp32, contiguous and as wide as x. Ids that
// its `ids` rows do not cover are skipped.
void AddRowsById(Matrix x, RowRuns runs, int64_t first_id, int64_t ids, float* table,
                 cudaStream_t stream);

// x *= factor, for a narrow matrix of any width and alignment.
void ScaleRows(Matrix x, float factor, cudaStream_t stream);

}  // namespace temper::kernels

#endif  // TEMPER_KERNELS_ROWS_H_

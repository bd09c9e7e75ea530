// With p = softmax(scale q k^T), and for each query mean = dy . y, which is the mean of dy v^T
// under p:
//   ds = p (dy v^T - mean),   dq = scale ds k,   dk = scale ds^T q,   dv = p^T dy
// One kernel sums over keys and another over queries, and each computes p and ds for itself. That
// is seven GEMMs where five would do, but no sum crosses blocks: there are no atomics, no fp32
// copies of the gradients and no passes to clear and round them.
#ifndef TEMPER_KERNELS_ATTENTION_BACKWARD_H_
#define TEMPER_KERNELS_ATTENTION_BACKWARD_H_

#include "kernels/attention/attention.h"

namespace temper::kernels::attention {

// Both read the means from `scratch`. The second must be queued right after the first, and fills
// the SMs that the first's longest tiles leave idle.
void KeyGradients(const AttentionProblem& p, const AttentionGradients& g, cudaStream_t stream);
void QueryGradients(const AttentionProblem& p, const AttentionGradients& g, cudaStream_t stream);

}  // namespace temper::kernels::attention

#endif  // TEMPER_KERNELS_ATTENTION_BACKWARD_H_

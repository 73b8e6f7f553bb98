// A top-k mean as a weighted sum by rank.
#ifndef ORDPOOL_CUDA_RUNTIME_RANK_COEFFICIENTS_CUH_
#define ORDPOOL_CUDA_RUNTIME_RANK_COEFFICIENTS_CUH_

#include "core/rank_boundary.h"

namespace ordpool::cuda {

// The coefficient of the ranks before `threshold`, at it and after it. A mean of all `n` values has
// the threshold `n`, which no rank reaches.
template <class R>
struct RankCoefficients {
  int threshold;
  R before, at, after;

  static ORDPOOL_INLINE RankCoefficients ForCount(const TopCount& count, int n) {
    if (n == 0) return {};
    const RankBoundary boundary = GetCountBoundary(count, n);
    const R whole = 1 / boundary.size<R>(),
            last = boundary.part ? boundary.fraction<R>() * whole : whole;
    if (boundary.whole == n) return {n, whole, 0, 0};
    if (count.smallest) return {int(n - boundary.covered_count()), 0, last, whole};
    return {int(boundary.covered_count() - 1), whole, last, 0};
  }

  ORDPOOL_INLINE R operator()(int rank) const {
    return rank < threshold ? before : rank == threshold ? at : after;
  }
};

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_RUNTIME_RANK_COEFFICIENTS_CUH_

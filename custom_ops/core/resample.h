// Area resampling of weights to a window of `n` valid values, and of their gradient back.
#ifndef ORDPOOL_CORE_RESAMPLE_H_
#define ORDPOOL_CORE_RESAMPLE_H_

#include "core/geometry.h"

namespace ordpool {

// Divide one interval into `from` source cells and into `to` target cells. This returns the sum,
// over the source cells `j`, of load(j) times their overlap with target cell `i`, in units of
// 1 / (from * to), divided by `n`. So rank `i` has the weight Resample(weight, ranks, n, i, n), and
// weight `k` has the gradient Resample(rank_gradient, n, ranks, k, n). Requires from, to, n > 0.
template <class T, class F>
ORDPOOL_INLINE auto Resample(F&& load, int64_t from, int64_t to, int64_t i, int64_t n) {
  const int64_t begin = i * from, end = begin + from;
  decltype(load(0) * T{}) sum{};
  for (int64_t j = begin / to; j * to < end; ++j) {
    const int64_t low = j * to > begin ? j * to : begin;
    const int64_t high = (j + 1) * to < end ? (j + 1) * to : end;
    sum += load(j) * (static_cast<T>(high - low) / static_cast<T>(n));
  }
  return sum;
}

}  // namespace ordpool

#endif  // ORDPOOL_CORE_RESAMPLE_H_

// Rank boundaries: where a top count or a resampled weight ends in a ranking of `n` values. They
// are computed in integers, so that all back ends agree.
#ifndef ORDPOOL_CORE_RANK_BOUNDARY_H_
#define ORDPOOL_CORE_RANK_BOUNDARY_H_

#include "core/geometry.h"

namespace ordpool {

// Covers the first `whole` values of a ranking, and `part / denominator` of the next one.
struct RankBoundary {
  int64_t whole = 0, part = 0, denominator = 1;

  // The number of values covered at least in part. The last of them is the boundary's threshold.
  ORDPOOL_INLINE int64_t covered_count() const { return whole + (part > 0); }
  template <class T>
  ORDPOOL_INLINE T fraction() const {
    return static_cast<T>(part) / static_cast<T>(denominator);
  }
  // The divisor that turns the sum of the covered values into their mean.
  template <class T>
  ORDPOOL_INLINE T size() const {
    return static_cast<T>(whole) + fraction<T>();
  }
};

// The boundary between weights `index - 1` and `index`, when `ranks` weights are resampled to `n`.
ORDPOOL_INLINE RankBoundary GetWeightBoundary(int64_t index, int64_t ranks, int64_t n) {
  return {index * n / ranks, index * n % ranks, ranks};
}

// round(n ** (thirds / 3)), which is the largest m with (m - 1/2) ** 3 <= n ** thirds.
ORDPOOL_INLINE int64_t RoundPower(int64_t n, int64_t thirds) {
  if (thirds == 0) return n > 0;
  if (thirds == 3) return n;
  const int64_t eight_times_cube = 8 * (thirds == 1 ? n : n * n);
  static_assert(kMaxWindow <= int64_t{1} << 22, "the root must fit in 15 bits");
  int64_t root = 0;
  for (int64_t bit = 1 << 14; bit > 0; bit /= 2) {
    const int64_t odd = 2 * (root + bit) - 1;
    if (odd * odd * odd <= eight_times_cube) root += bit;
  }
  return root;
}

// The values that `count` selects, from its own end of the ranking. Empty only if `n` is 0.
ORDPOOL_INLINE RankBoundary GetCountBoundary(const TopCount& count, int64_t n) {
  if (count.rule == ORDPOOL_RULE_POWER) return {RoundPower(n, count.numerator)};
  if (count.rule == ORDPOOL_RULE_FIXED) return {count.numerator < n ? count.numerator : n};
  if (count.numerator * n < count.denominator) return {n > 0};
  return GetWeightBoundary(count.numerator, count.denominator, n);
}

}  // namespace ordpool

#endif  // ORDPOOL_CORE_RANK_BOUNDARY_H_

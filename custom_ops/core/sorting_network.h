// Batcher's sorting and merging networks, for CPU vector lanes and CUDA threads.
//
// Cost: O(n log^2 n) comparators for a sort and O(n log n) for a merge, without branches.
// Invariant: a comparator permutes its operands, even if one is NaN.
//
// `L` supplies a `Value` type and its operations. `Scalar` is the implementation for one lane.
#ifndef ORDPOOL_CORE_SORTING_NETWORK_H_
#define ORDPOOL_CORE_SORTING_NETWORK_H_

#include <utility>

#include "core/geometry.h"

namespace ordpool {

template <class T>
struct Scalar {
  using Value = T;
  using Mask = bool;
  static ORDPOOL_INLINE Mask Greater(T a, T b) { return a > b; }
  static ORDPOOL_INLINE T Select(Mask mask, T a, T b) { return mask ? a : b; }
  // Both return `b` on a tie or NaN, as x86 does.
  static ORDPOOL_INLINE T Max(T a, T b) { return a > b ? a : b; }
  static ORDPOOL_INLINE T Min(T a, T b) { return a < b ? a : b; }
};

// Puts the larger value first. The operand order makes this a permutation even with a NaN, which
// therefore propagates through any network to the weighted sum.
template <class L, class V>
ORDPOOL_INLINE void CompareExchange(V& first, V& second) {
  const V larger = L::Max(second, first);
  second = L::Min(first, second);
  first = larger;
}

template <class L, class V>
ORDPOOL_INLINE void SwapIf(typename L::Mask swap, V& a, V& b) {
  const V old_a = a;
  a = L::Select(swap, b, a);
  b = L::Select(swap, old_a, b);
}

struct Comparator {
  int first, second;
};

// Batcher's merge exchange, which sorts any `n`. Optimal up to 8 values, one extra comparator at 9.
struct MergeExchange {
  template <class F>
  static constexpr void ForEach(int n, F&& compare) {
    int top = 1;
    while (2 * top < n) top *= 2;
    for (int p = top; p > 0; p /= 2) {
      for (int q = top, start = 0, gap = p; gap > 0; gap = q - p, q /= 2, start = p) {
        for (int block = start; block + gap < n; block += 2 * p) {
          const int end = block + p < n - gap ? block + p : n - gap;
          for (int i = block; i < end; ++i) compare(i, i + gap);
        }
      }
    }
  }
};

// Batcher's odd-even merge of the first `Left` values with the rest, both already sorted.
template <int Left>
struct OddEvenMerge {
  static_assert(Left <= 32);

  template <class F>
  static constexpr void ForEach(int n, F&& compare) {
    // Stage by stage, so that neighbouring comparators are independent.
    for (int stage = 32; stage > 0; stage /= 2) {
      const auto in_stage = [&](int step, int first, int second) {
        if (step == stage) compare(first, second);
      };
      Merge(0, Left, Left, n - Left, 1, in_stage);
    }
  }

 private:
  // Merges `m` values from `a` with `n` from `b`, both `step` apart.
  template <class F>
  static constexpr void Merge(int a, int m, int b, int n, int step, F& compare) {
    if (m == 0 || n == 0) return;
    if (m == 1 && n == 1) return compare(step, a, b);
    Merge(a, (m + 1) / 2, b, (n + 1) / 2, 2 * step, compare);
    Merge(a + step, m / 2, b + step, n / 2, 2 * step, compare);
    const auto at = [=](int i) { return i < m ? a + i * step : b + (i - m) * step; };
    for (int i = 1; i + 1 < m + n; i += 2) compare(step, at(i), at(i + 1));
  }
};

// A network as a compile-time table, so that the values it sorts stay in registers.
template <class Generator, int N>
struct Network {
  Comparator at[N * N] = {};
  int size = 0;
  constexpr Network() {
    Generator::ForEach(N, [this](int first, int second) { at[size++] = {first, second}; });
  }
};

template <class Generator, int N>
inline constexpr Network<Generator, N> kNetwork{};
template <class Generator, int N>
using Steps = std::make_integer_sequence<int, kNetwork<Generator, N>.size>;
template <class Generator, int N, int Step>
inline constexpr int kFirst = kNetwork<Generator, N>.at[Step].first;
template <class Generator, int N, int Step>
inline constexpr int kSecond = kNetwork<Generator, N>.at[Step].second;

template <class L, class Generator, class V, int N, int... S>
ORDPOOL_INLINE void RunSteps(V (&values)[N], std::integer_sequence<int, S...>) {
  (CompareExchange<L>(values[kFirst<Generator, N, S>], values[kSecond<Generator, N, S>]), ...);
}

template <class L, class Generator, class V, int N>
ORDPOOL_INLINE void RunNetwork(V (&values)[N]) {
  RunSteps<L, Generator>(values, Steps<Generator, N>{});
}

// Sorts in descending order. Not stable, which suffices for the forward pass: ties do not change
// its sum.
template <class L, class V, int N>
ORDPOOL_INLINE void Sort(V (&values)[N]) {
  RunNetwork<L, MergeExchange>(values);
}

}  // namespace ordpool

#endif  // ORDPOOL_CORE_SORTING_NETWORK_H_

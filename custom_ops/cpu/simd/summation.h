// Blocked summation, which keeps the rounding error of long sums small.
#ifndef ORDPOOL_CPU_SIMD_SUMMATION_H_
#define ORDPOOL_CPU_SIMD_SUMMATION_H_

#include <algorithm>
#include <functional>

#include "cpu/simd/lanes.h"

namespace ordpool::cpu {

// The sum of `term(i)` over `range`, for up to thousands of vectors.
template <class F>
ORDPOOL_INLINE auto SumVectors(Range range, F&& term) {
  decltype(term(0)) sum{};
  int64_t i = range.begin;
  for (; i + 8 <= range.end; i += 8) {
    const auto pair = [&](int j) ORDPOOL_INLINE_LAMBDA { return term(i + j) + term(i + j + 1); };
    sum += (pair(0) + pair(2)) + (pair(4) + pair(6));
  }
  for (; i < range.end; ++i) sum += term(i);
  return sum;
}

// Accumulates all lanes of any number of vectors, in double precision.
template <class T>
class DoubleAccumulator {
  static constexpr int kLanes = Lanes<T>::kCount;

 public:
  ORDPOOL_INLINE void Add(typename Lanes<T>::Value values) {
    const Doubles wide = __builtin_convertvector(values, Doubles);
    Part parts[kLanes / Lanes<double>::kCount];
    std::memcpy(parts, &wide, sizeof wide);
    for (const Part& part : parts) sums_ += part;
  }
  ORDPOOL_INLINE double GetTotal() const { return Lanes<double>::Reduce(sums_, std::plus()); }

 private:
  using Doubles = Vector<double, kLanes>;
  using Part = Lanes<double>::Value;
  Part sums_ = {};
};

// The sum of `count` elements, loaded a vector at a time by `load(first)`. The remainder comes
// from `load(first, remainder_count)`, padded with zeros.
template <class T, class F>
ORDPOOL_INLINE double SumElements(int64_t count, F&& load) {
  constexpr int kLanes = Lanes<T>::kCount, kBlockVectors = 256;
  const int64_t vectors = count / kLanes;
  DoubleAccumulator<T> total;
  for (int64_t begin = 0; begin < vectors; begin += kBlockVectors) {
    total.Add(SumVectors({begin, std::min(begin + kBlockVectors, vectors)},
                         [&](int64_t i) { return load(i * kLanes); }));
  }
  total.Add(load(vectors * kLanes, int(count % kLanes)));
  return total.GetTotal();
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SIMD_SUMMATION_H_

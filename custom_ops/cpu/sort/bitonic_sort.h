// Bitonic sort and partial sort, in descending order, of more rows than the registers hold. A row
// is one vector, so each lane is a sequence.
//
// Cost: O(n log^2 k) comparators for the top k of n rows. Invariant: every comparator moves the
// larger value to the earlier row, so rows past the end can be omitted.
#ifndef ORDPOOL_CPU_SORT_BITONIC_SORT_H_
#define ORDPOOL_CPU_SORT_BITONIC_SORT_H_

#include <functional>

#include "core/sorting_network.h"
#include "cpu/runtime/scratch.h"
#include "cpu/simd/ordered_keys.h"

namespace ordpool::cpu {

// The number of rows that are sorted in registers. A sort may overwrite as many after the last one.
constexpr int kSortBlock = 16;

// Sorts each bitonic run of `2 * Distance` values.
template <class L, int Distance, class Row, int N>
ORDPOOL_INLINE void SortBitonic(Row (&values)[N]) {
  Unrolled<N / 2>([&](int pair) {
    const int i = pair / Distance * 2 * Distance + pair % Distance;
    CompareExchange<L>(values[i], values[i + Distance]);
  });
  if constexpr (Distance > 1) SortBitonic<L, Distance / 2>(values);
}

// A row of a stable sort.
template <class T>
struct Indexed {
  typename Lanes<T>::Value value;
  typename Lanes<T>::Index index;  // In tie order.
};

// A row is a vector of values that meet the precondition of `ClampedLanes`, `Indexed<double>` or,
// for `SortLanes` only, `Int8Row`.
template <class Row>
struct Sorter {
  using LoadBlock = std::function<void(Row* first, Row* end)>;

  // Moves the `top_count` largest values of each lane to the front, in order. The others follow in
  // any order. A lane that holds a NaN is only permuted. An optional `load` is called to write each
  // block of rows just before it is sorted, so that memory reads overlap with the sort.
  static void SortLanes(Row* rows, int64_t count, int64_t top_count, const LoadBlock& load = {});

  // Sorts all lanes as one sequence, stored in lane 0, then lane 1, and so on. `count` must be a
  // power of two, and no value may be NaN.
  static void SortAcrossLanes(Row* rows, int64_t count);
};

// A stable sort of values and their indices in tie order, which are below `kMaxWindow`.
template <class T>
class IndexedSorter;

template <>
class IndexedSorter<double> {
  using Row = Indexed<double>;

 public:
  void Begin(int64_t count, bool across_lanes) {
    rows_ = scratch_.Reserve(count + kSortBlock);
    count_ = count;
    across_lanes_ = across_lanes;
  }
  ORDPOOL_INLINE void Set(int64_t i, const Row& row) const { rows_[i] = row; }
  void Sort() const {
    across_lanes_ ? Sorter<Row>::SortAcrossLanes(rows_, count_) : PartialSort(count_, count_);
  }
  // Moves the `top_count` largest of each lane's first `count` rows to the front, in order.
  void PartialSort(int64_t count, int64_t top_count) const {
    Sorter<Row>::SortLanes(rows_, count, top_count);
  }
  ORDPOOL_INLINE Row Get(int64_t i) const { return rows_[i]; }

 private:
  Scratch<Row> scratch_;
  Row* rows_ = nullptr;
  int64_t count_ = 0;
  bool across_lanes_ = false;
};

// A value's key and its index fit in the bits of one positive double, which sorts twice as fast as
// the pair. The even and the odd lanes of a row make one row of doubles each.
template <>
class IndexedSorter<float> {
  using L = Lanes<float>;
  using Row = Lanes<double>::Value;
  using Pairs = Lanes<double>::Bits;
  static constexpr int kIndexBits = 22;
  static_assert(kMaxWindow == 1 << kIndexBits);
  static constexpr uint64_t kIndexMask = kMaxWindow - 1, kLowHalf = 0xFFFFFFFF;
  // Makes the double normal, the key unsigned, and a lower index the larger.
  static constexpr uint64_t kFlippedBits =
      uint64_t{1} << 61 | uint64_t{1} << (31 + kIndexBits) | kIndexMask;

 public:
  void Begin(int64_t count, bool across_lanes) {
    even_ = scratch_.Reserve(2 * (count + kSortBlock));
    odd_ = even_ + count + (across_lanes ? 0 : kSortBlock);
    count_ = count;
    across_lanes_ = across_lanes;
  }
  ORDPOOL_INLINE void Set(int64_t i, const Indexed<float>& row) const {
    const Pairs keys = (Pairs)OrderedKeys<float>::FromValues(row.value), indices = (Pairs)row.index;
    even_[i] = (Row)(((keys & kLowHalf) << kIndexBits | (indices & kIndexMask)) ^ kFlippedBits);
    odd_[i] = (Row)((keys >> 32 << kIndexBits | indices >> 32) ^ kFlippedBits);
  }
  void Sort() const {
    across_lanes_ ? Sorter<Row>::SortAcrossLanes(even_, 2 * count_) : PartialSort(count_, count_);
  }
  void PartialSort(int64_t count, int64_t top_count) const {
    for (Row* rows : {even_, odd_}) Sorter<Row>::SortLanes(rows, count, top_count);
  }
  ORDPOOL_INLINE Indexed<float> Get(int64_t i) const {
    const Pairs even = (Pairs)even_[i] ^ kFlippedBits, odd = (Pairs)odd_[i] ^ kFlippedBits;
    return {OrderedKeys<float>::ToValues((L::Index)(even >> kIndexBits | odd >> kIndexBits << 32)),
            (L::Index)((even & kIndexMask) | (odd & kIndexMask) << 32)};
  }

 private:
  Scratch<Row> scratch_;
  Row *even_ = nullptr, *odd_ = nullptr;
  int64_t count_ = 0;
  bool across_lanes_ = false;
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SORT_BITONIC_SORT_H_

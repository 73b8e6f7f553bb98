// Multiple quickselect: summarizes one plane by three-way partitioning, and recurses only into the
// parts that contain a threshold.
//
// Cost: O(n log thresholds) expected. Invariant: runs of values are added in descending order, and
// `rank_` counts the values added so far.
#ifndef ORDPOOL_CPU_GLOBAL_QUICKSELECT_H_
#define ORDPOOL_CPU_GLOBAL_QUICKSELECT_H_

#include <limits>

#include "cpu/global/rank_intervals.h"
#include "cpu/global/sampler.h"
#include "cpu/simd/compress.h"
#include "cpu/simd/summation.h"

namespace ordpool::cpu {

template <class T>
class Quickselect {
  using L = Lanes<T>;
  using V = typename L::Value;
  static constexpr int kBatch = 4, kSampleSize = 16;
  static constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

 public:
  // The number of elements past a run that may be overwritten.
  static constexpr int64_t kSlack = std::max(kBatch * L::kCount, kSampleSize);

  void Begin(const RankIntervals<T>& intervals, const SummaryLayout& layout, T* summary) {
    intervals_ = &intervals;
    summary_ = summary;
    earlier_ties_ = summary + layout.GetTieCountIndex(0);
    rank_ = threshold_ = 0;
    gap_sum_ = 0;
    sampler_ = {};
    std::fill(summary, earlier_ties_, kNaN);
    std::fill_n(earlier_ties_, layout.thresholds, 0);
  }

  // Whether the next `count` values contain no threshold, so that their sum suffices.
  bool IsInGap(int64_t count) const {
    return rank_ + count <= intervals_->GetGapRanks(threshold_).end;
  }

  // The sum is of values times the scale of the intervals.
  void AddSum(int64_t count, double sum) {
    assert(IsInGap(count));
    rank_ += count;
    gap_sum_ += sum;
  }

  void AddEqual(int64_t count, T value) {
    const int64_t begin = rank_, end = rank_ + count;
    const auto advance_to = [&](int64_t rank) {
      if (rank > rank_) AddSum(rank - rank_, double(value) * intervals_->scale() * (rank - rank_));
    };
    while (!IsInGap(end - rank_)) {
      advance_to(intervals_->thresholds()[threshold_]);
      EndGap();
      summary_[SummaryLayout::GetThresholdIndex(threshold_)] = value;
      earlier_ties_[threshold_++] = rank_++ - begin;
    }
    advance_to(end);
  }

  // Overwrites `values`, which hold no NaN, and as many elements of `buffer`.
  void AddUnsorted(int64_t count, T* values, T* buffer) {
    while (count > 0) {
      if (IsInGap(count)) {
        const auto load = [values, scale = intervals_->scale()](int64_t i, auto... partial) {
          return Load(values + i, partial...) * scale;
        };
        return AddSum(count, SumElements<T>(count, load));
      }
      // NaN is neither above nor below a pivot, so the last vector needs no special case.
      for (int i = 0; i < kSlack; i += L::kCount) Store(values + count + i, V{} + kNaN);
      const T pivot = ChoosePivot(values, count);
      const auto [above, below] = Partition(values, count, pivot, buffer);
      AddUnsorted(above, values, buffer + below);
      AddEqual(count - above - below, pivot);
      count = below;
      std::swap(values, buffer);
    }
  }

  void End() {
    assert(rank_ == intervals_->values() && threshold_ == intervals_->thresholds().size());
    EndGap();
  }

 private:
  void EndGap() { summary_[SummaryLayout::GetGapIndex(threshold_)] = std::exchange(gap_sum_, 0); }

  // A value near the median threshold among `values`, or exactly that threshold if `count` is
  // small.
  T ChoosePivot(const T* values, int64_t count) {
    const auto& thresholds = intervals_->thresholds();
    size_t end = threshold_;
    while (end < thresholds.size() && thresholds[end] < rank_ + count) ++end;
    int64_t target = thresholds[(threshold_ + end) / 2] - rank_;
    if (count <= kSampleSize) return FindByRank(values, target);
    T sample[kSampleSize];
    const int64_t offset = sampler_.DrawBelow(count);
    Unrolled<kSampleSize>(
        [&](int i) { sample[i] = values[uint64_t(i * count + offset) / kSampleSize]; });
    // A bias towards the median leaves the threshold in the smaller part.
    target = uint32_t(target * kSampleSize) / uint32_t(count);
    return FindByRank(sample, target + (target < kSampleSize / 2 ? 1 : -1));
  }

  // The smallest of `kSampleSize` values, ignoring NaN, that at most `rank` others exceed.
  static T FindByRank(const T* values, int64_t rank) {
    using Index = typename L::Index;
    V lowest = V{} + std::numeric_limits<T>::infinity();
    Unrolled<kSampleSize / L::kCount>([&](int part) {
      const V candidates = Load(values + part * L::kCount);
      const Index greater_counts = SumVectors({0, kSampleSize}, [&](int64_t i) {
        return L::Select(L::Greater(values[i] - V{}, candidates), Index{} + 1, Index{});
      });
      const auto is_within_rank = L::Less(greater_counts, Index{} + int(rank + 1));
      lowest = L::Select(is_within_rank, L::Min(candidates, lowest), lowest);
    });
    return L::Reduce(lowest, [](V a, V b) { return L::Min(a, b); });
  }

  // Compacts the values above `pivot` in place and moves those below to `buffer`. Returns both
  // counts.
  static std::pair<int64_t, int64_t> Partition(T* values, int64_t count, T pivot, T* buffer) {
    const V pivots = pivot - V{};
    T *above = values, *below = buffer;
    for (int64_t i = 0; i < count; i += kBatch * L::kCount) {
      LoadsBeforeStores<kBatch>([&](int j) { return Load(values + i + j * L::kCount); },
                                [&](int, V vector) {
                                  above = Compress(L::Greater(vector, pivots), vector, above);
                                  below = Compress(L::Greater(pivots, vector), vector, below);
                                });
    }
    return {above - values, below - buffer};
  }

  const RankIntervals<T>* intervals_ = nullptr;
  T *summary_ = nullptr, *earlier_ties_ = nullptr;
  int64_t rank_ = 0;      // Of the next value.
  size_t threshold_ = 0;  // The first at or after that.
  double gap_sum_ = 0;
  Sampler sampler_;
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_GLOBAL_QUICKSELECT_H_

// Floyd-Rivest selection. A sorted sample of each plane brackets its thresholds. One pass keeps the
// values inside the bracket for quickselect, and only counts and sums the others. If the kept
// values would exceed the memory budget, each of several passes takes one slice of the bracket.
//
// Cost: O(n) expected. Invariant: the sample affects only the time and the rounding. In the rare
// case that the bracket misses a threshold, the whole plane is partitioned.
#ifndef ORDPOOL_CPU_GLOBAL_SAMPLED_SELECT_H_
#define ORDPOOL_CPU_GLOBAL_SAMPLED_SELECT_H_

#include <cmath>

#include "cpu/global/quickselect.h"
#include "cpu/runtime/memory_budget.h"
#include "cpu/runtime/shards.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/transpose.h"
#include "cpu/sort/bitonic_sort.h"

namespace ordpool::cpu {

// Vectors of each plane that are read at a time.
constexpr int kChunkVectors = 16;

// About four standard deviations of a Poisson count with mean `expected`.
inline double GetMargin(double expected) { return 4 * std::sqrt(expected) + 4; }

// The indices in a sorted sample of `size` that enclose the thresholds. -1 and `size` stand for no
// bound.
template <class T>
Range GetBracket(const RankIntervals<T>& intervals, int64_t size) {
  const auto get_index = [&](int64_t rank, int side) {
    const double expected = (rank + 0.5) * size / intervals.values();
    const double limit = expected + side * GetMargin(std::min(expected, size - expected));
    return std::clamp<int64_t>(std::floor(limit), -1, size);
  };
  if (intervals.thresholds().empty()) return {-1, -1};
  return {get_index(intervals.thresholds().front(), -1),
          get_index(intervals.thresholds().back(), 1)};
}

// The capacity for those of `n` values that lie between two values `distance` apart in a sorted
// sample of `size`.
inline int64_t GetCapacity(int64_t distance, int64_t size, int64_t n) {
  return std::min<int64_t>((distance + GetMargin(distance)) * n / size + 1, n);
}

// A job is some consecutive channels of one batch element.
struct SamplingPlan {
  std::vector<int32_t> sampled;
  int64_t capacity;  // Values that can be kept of each plane.
  int64_t jobs_per_batch_element;
  int64_t thread_bytes;
};

template <class T>
SamplingPlan MakeSamplingPlan(const Call& call) {
  const Geometry& geometry = call.geometry;
  const int64_t positions = geometry.input_positions();
  const std::vector<int32_t> sampled = SamplePositions(positions);
  const int64_t sample_size = sampled.size();
  RankIntervals<T> intervals(geometry);
  intervals.Resize(positions);
  const int64_t full_capacity =
      GetCapacity(GetBracket(intervals, sample_size).size(), sample_size, positions);
  // For each of two threads. Partitioning needs a buffer for one more plane.
  const int64_t budget = GetBudgetBytes(call.geometry, call.dtype) / 2 / sizeof(T);
  const int64_t max_width = std::clamp<int64_t>(budget / full_capacity - 1, 1, Lanes<T>::kCount);
  int64_t jobs = CeilDiv(geometry.channels, max_width);
  if (geometry.batch == 1) jobs = std::min(jobs + jobs % 2, geometry.channels);
  const int64_t width = CeilDiv(geometry.channels, jobs);
  const int64_t capacity = std::min(full_capacity, budget / (width + 1));
  return {sampled, capacity, jobs, (width + 1) * capacity * int64_t{sizeof(T)}};
}

// Partitions the values of a plane at two bounds.
template <class T>
class BracketFilter {
  using L = Lanes<T>;
  using V = typename L::Value;
  using Counts = typename L::Bits;

 public:
  // The number of elements past the capacity that may be overwritten.
  static constexpr int64_t kSlack = kChunkVectors * L::kCount + Quickselect<T>::kSlack;

  BracketFilter() = default;
  BracketFilter(T high, T low, T* kept, int64_t capacity)
      : high_(high), low_(low), kept_(kept), capacity_(capacity) {}

  // Adds `kChunkVectors` vectors, `step` apart. `nan_mask` holds 0, or NaN to mask a value.
  // Sums are of values times `scale`.
  ORDPOOL_INLINE void Add(const V* values, int64_t step, const V* nan_mask, T scale) {
    const V high = high_ - V{}, low = low_ - V{};
    V sum_above{}, sum_below{};
    Counts above{}, at_high{}, at_low{}, below{};
    T *const begin = kept_ + std::min(inside_, capacity_), *end = begin;
#pragma GCC unroll 1
    for (int i = 0; i < kChunkVectors; i += 8) {
      LoadsBeforeStores<8>([&](int j) { return values[(i + j) * step] + nan_mask[i + j]; },
                           [&](int, V vector) {
                             const auto is_above = L::Greater(vector, high);
                             const auto is_below = L::Greater(low, vector);
                             sum_above = L::AddWhere(is_above, sum_above, vector * scale);
                             sum_below = L::AddWhere(is_below, sum_below, vector * scale);
                             above = L::AddWhere(is_above, above, 1);
                             below = L::AddWhere(is_below, below, 1);
                             at_high = L::AddWhere(L::Equal(vector, high), at_high, 1);
                             at_low = L::AddWhere(L::Equal(vector, low), at_low, 1);
                             end = Compress(L::GreaterWhere(L::Greater(vector, low), high, vector),
                                            vector, end);
                           });
    }
    inside_ += end - begin;
    sum_above_.Add(sum_above);
    sum_below_.Add(sum_below);
    above_ += above;
    at_high_ += at_high;
    at_low_ += at_low;
    below_ += below;
  }

  // The number of values that were not NaN.
  int64_t number_count() const {
    return SumCounts(above_ + at_high_ + below_) + inside_ +
           (low_ < high_ ? SumCounts(at_low_) : 0);
  }

  // Adds to `select` the values inside the bounds and at the lower one, those above if this is the
  // `first` slice, and those below if it is the `last`. Returns false if the bracket missed.
  bool AddTo(Quickselect<T>& select, bool first, bool last, T* buffer) const {
    const auto add_sum = [&](Counts counts, const DoubleAccumulator<T>& sum) {
      if (!select.IsInGap(SumCounts(counts))) return false;
      select.AddSum(SumCounts(counts), sum.GetTotal());
      return true;
    };
    if (inside_ > capacity_ || (first && !add_sum(above_, sum_above_))) return false;
    if (first) select.AddEqual(SumCounts(at_high_), high_);
    select.AddUnsorted(inside_, kept_, buffer);
    if (low_ < high_) select.AddEqual(SumCounts(at_low_), low_);
    return !last || add_sum(below_, sum_below_);
  }

 private:
  static int64_t SumCounts(Counts counts) { return L::Reduce(counts, std::plus()); }

  T high_ = 0, low_ = 0;
  T* kept_ = nullptr;
  int64_t capacity_ = 0, inside_ = 0;
  Counts above_ = {}, at_high_ = {}, at_low_ = {}, below_ = {};
  DoubleAccumulator<T> sum_above_, sum_below_;
};

template <class T>
class SampledSelect {
  using L = Lanes<T>;
  using V = typename L::Value;
  static constexpr int kLanes = L::kCount, kChunk = kChunkVectors * kLanes;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

 public:
  SampledSelect(const Call& call, const SamplingPlan& plan, const int32_t* valid_counts,
                T* summaries)
      : call_(call),
        sampled_(plan.sampled),
        position_count_(call.geometry.input_positions()),
        position_step_(call.geometry.channels_first ? 1 : call.geometry.channels),
        channel_step_(call.geometry.channels_first ? position_count_ : 1),
        layout_(call.geometry),
        valid_counts_(valid_counts),
        summaries_(summaries),
        intervals_(call.geometry) {}

  void Summarize(int64_t batch_index, Range channels, int64_t capacity) {
    const int width = channels.size();
    const int64_t n = valid_counts_[batch_index];
    assert(0 < width && width <= kLanes);
    intervals_.Resize(n);
    mask_ = call_.mask ? call_.mask + batch_index * position_count_ : nullptr;
    start_ =
        batch_index * call_.geometry.channels * position_count_ + channels.begin * channel_step_;

    const int64_t sample_size = n > capacity ? SortSample(width) : 0;
    const Range bracket = sample_size > 0 ? GetBracket(intervals_, sample_size) : Range{-1, 0};
    int64_t slices = 1;
    while (slices < bracket.size() &&
           GetCapacity(CeilDiv(bracket.size(), slices), sample_size, n) > capacity)
      ++slices;
    const auto get_bound = [&](int64_t index, int lane) {
      index += bracket.begin;
      return index < 0 ? kInfinity : index < sample_size ? sample_.data()[index][lane] : -kInfinity;
    };

    const int64_t plane_step = CeilDiv(capacity + BracketFilter<T>::kSlack, kLanes) * kLanes;
    T* kept = kept_.Reserve((width + 1) * plane_step);
    const auto get_summary = [&](int lane) {
      return summaries_ +
             (batch_index * call_.geometry.channels + channels.begin + lane) * layout_.size();
    };
    enum { kSelecting, kMissed, kHasNaN } states[kLanes] = {};
    for (int lane = 0; lane < width; ++lane)
      selects_[lane].Begin(intervals_, layout_, get_summary(lane));
    for (int64_t slice = 0; slice < slices; ++slice) {
      const auto [high, low] = GetPart(bracket.size(), slices, slice);
      for (int lane = 0; lane < width; ++lane)
        filters_[lane] = {get_bound(high, lane), get_bound(low, lane), kept + lane * plane_step,
                          capacity};
      FilterPlanes(width);
      for (int lane = 0; lane < width; ++lane) {
        if (filters_[lane].number_count() < n) states[lane] = kHasNaN;
        if (states[lane] == kSelecting &&
            !filters_[lane].AddTo(selects_[lane], slice == 0, slice + 1 == slices,
                                  kept + width * plane_step))
          states[lane] = kMissed;
      }
    }
    for (int lane = 0; lane < width; ++lane) {
      if (states[lane] == kSelecting) selects_[lane].End();
    }
    for (int lane = 0; lane < width; ++lane) {
      assert(states[lane] != kMissed || capacity < n);
      if (states[lane] == kMissed)
        Summarize(batch_index, {channels.begin + lane, channels.begin + lane + 1}, n);
    }
  }

 private:
  // Puts each plane's sample in a lane of `sample_`, and returns its size.
  int64_t SortSample(int width) {
    V* rows = sample_.Reserve(sampled_.size() + kSortBlock);
    int64_t size = 0;
    VisitElements<T>(call_.dtype, call_.input, [&](auto* input) {
      for (const int64_t position : sampled_) {
        if (mask_ && !mask_[position]) continue;
        const auto* from = input + start_ + position * position_step_;
        std::remove_pointer_t<decltype(input)> gathered[kLanes] = {};
        if (channel_step_ > 1) {
          for (int lane = 0; lane < width; ++lane) gathered[lane] = from[lane * channel_step_];
          from = gathered;
        }
        rows[size++] = L::Max(Load(from, width), V{} - kInfinity);  // NaN has no order.
      }
    });
    Sorter<V>::SortLanes(rows, size, std::min(GetBracket(intervals_, size).end + 1, size));
    return size;
  }

  void FilterPlanes(int width) {
    V nan_mask[kChunkVectors] = {};
    for (int64_t begin = 0; begin < position_count_; begin += kChunk) {
      const int count = std::min<int64_t>(position_count_ - begin, kChunk);
      if ((mask_ || count < kChunk) && !SetNaNMask(begin, count, nan_mask)) continue;
      V* chunk = ReadChunk(begin, count, width);
      for (int lane = 0; lane < width; ++lane)
        filters_[lane].Add(chunk + lane, kChunkStep, nan_mask, intervals_.scale());
    }
  }

  // Returns whether any of the `count` positions from `begin` is valid.
  bool SetNaNMask(int64_t begin, int count, V* nan_mask) const {
    static constexpr uint8_t kAllMasked[kChunk] = {};
    Vector<uint8_t, kLanes> valid[kChunkVectors] = {};
    mask_ ? std::memcpy(valid, mask_ + begin, count) : std::memset(valid, 1, count);
    if (std::memcmp(valid, kAllMasked, kChunk) == 0) return false;
    for (int i = 0; i < kChunkVectors; ++i) {
      using Index = typename L::Index;
      const auto is_valid = L::Less(Index{}, __builtin_convertvector(valid[i] != 0, Index) & 1);
      nan_mask[i] = L::Select(is_valid, V{}, V{} + std::numeric_limits<T>::quiet_NaN());
    }
    return true;
  }

  // Vector `i` of a plane is at `i * kChunkStep + lane`.
  V* ReadChunk(int64_t begin, int count, int width) {
    V* chunk = chunk_.data() ? chunk_.data() : chunk_.ReserveZeroed(kChunkVectors * kChunkStep);
    VisitElements<T>(call_.dtype, call_.input, [&](auto* input) ORDPOOL_INLINE_LAMBDA {
      const int64_t total = call_.geometry.batch * call_.geometry.channels * position_count_;
      int64_t rows[kLanes];
      for (int i = 0; i < kLanes; ++i) rows[i] = i * position_step_;
      for (int done = 0; done < count; done += kLanes) {
        const int64_t first = start_ + (begin + done) * position_step_;
        const int left = std::min(count - done, kLanes);
        V* to = chunk + done / kLanes * kChunkStep;
        if (position_step_ == 1) {
          for (int lane = 0; lane < width; ++lane) {
            const auto* from = input + first + lane * channel_step_;
            to[lane] = left == kLanes ? Load(from) : Load(from, left);
            Prefetch(from, kChunk);
          }
          continue;
        }
        std::fill(rows + left, rows + kLanes, 0);
        // Whole vectors load faster, where they stay within the tensor.
        const bool whole = first + rows[left - 1] + kLanes <= total;
        GatherLanes(input + first, rows, whole ? kLanes : width, to, kChunk * position_step_);
      }
    });
    return chunk;
  }

  // The extra vector avoids cache set conflicts between a plane's vectors.
  static constexpr int kChunkStep = kLanes + 1;

  const Call& call_;
  const std::vector<int32_t>& sampled_;
  const int64_t position_count_, position_step_, channel_step_;
  const SummaryLayout layout_;
  const int32_t* valid_counts_;
  T* summaries_;
  RankIntervals<T> intervals_;
  const uint8_t* mask_ = nullptr;
  int64_t start_ = 0;  // The first element of the job.
  BracketFilter<T> filters_[kLanes];
  Quickselect<T> selects_[kLanes];
  Scratch<V> sample_, chunk_;
  Scratch<T> kept_;
};

// `describe(job)` returns the job's batch index and channels.
template <class T, class F>
void RunSampledSelect(const Call& call, const ExecutionContext& context, const SamplingPlan& plan,
                      const int32_t* valid_counts, T* summaries, int64_t jobs, F&& describe) {
  ForEachShard(jobs, LimitThreads(context, call, plan.thread_bytes), [&](const NextShard& next) {
    SampledSelect<T> worker(call, plan, valid_counts, summaries);
    while (const auto job = next()) {
      const auto [batch_index, channels] = describe(*job);
      worker.Summarize(batch_index, channels, plan.capacity);
    }
  });
}

// Writes the summary of every plane. `valid_counts` has an entry for each batch element.
template <class T>
void SummarizeBySampling(const Call& call, const ExecutionContext& context,
                         const int32_t* valid_counts, T* summaries) {
  const SamplingPlan plan = MakeSamplingPlan<T>(call);
  const int64_t parts = plan.jobs_per_batch_element;
  RunSampledSelect(
      call, context, plan, valid_counts, summaries, call.geometry.batch * parts, [&](int64_t job) {
        return std::pair(job / parts, GetPart(call.geometry.channels, parts, job % parts));
      });
}

// The same for `planes` only.
template <class T>
void SummarizePlanesBySampling(const Call& call, const ExecutionContext& context,
                               const int32_t* valid_counts, const std::vector<int64_t>& planes,
                               T* summaries) {
  RunSampledSelect(call, context, MakeSamplingPlan<T>(call), valid_counts, summaries, planes.size(),
                   [&](int64_t job) {
                     const int64_t channel = planes[job] % call.geometry.channels;
                     return std::pair(planes[job] / call.geometry.channels,
                                      Range{channel, channel + 1});
                   });
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_GLOBAL_SAMPLED_SELECT_H_

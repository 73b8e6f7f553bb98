// Two-stage bucketed top-k, in one pass with no transpose. The positions are partitioned into
// groups (candidate_layout.h). Each group keeps its 16 largest values as candidates and sums the
// others, and only the candidates are sorted.
//
// Cost: O(n), plus the sort of the candidates. Invariant: a summary is exact unless some group's
// smallest candidate exceeds the last threshold. Such a plane is reported as missed.
#ifndef ORDPOOL_CPU_GLOBAL_TOP_K_CANDIDATES_H_
#define ORDPOOL_CPU_GLOBAL_TOP_K_CANDIDATES_H_

#include <cmath>

#include "core/sorting_network.h"
#include "cpu/global/candidate_layout.h"
#include "cpu/global/sampler.h"
#include "cpu/global/sorted_summary.h"
#include "cpu/runtime/shards.h"
#include "cpu/simd/elements.h"
#include "cpu/sort/bitonic_sort.h"

namespace ordpool::cpu {

// Vectors below which a part of the work is not worth waking a thread.
constexpr int64_t kMinPartRows = 4096;

// Runs `work(part)` over [0, count), in enough parts to share `rows` of work among the threads.
template <class F>
void ForEachPart(int64_t count, int64_t rows, const ExecutionContext& context, F&& work) {
  const int64_t max_parts = context.threads > 1 ? 4 * context.threads : 1;
  const int64_t parts = std::min({count, max_parts, rows / kMinPartRows + 1});
  ForEachShard(parts, context, [&](const NextShard& next) {
    while (const auto part = next()) work(GetPart(count, parts, *part));
  });
}

template <class T>
class TopKCandidates {
  using L = ClampedLanes<T>;
  using V = typename L::Value;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  static constexpr int kBlock = CandidateLayout::kBlock;
  static_assert(kBlock >= kSortBlock, "`capacity` must include the rows that a sort overwrites");
  // The candidates that are updated at a time should stay in the L2 cache.
  static constexpr int64_t kCachedBytes = 256 << 10;
  static constexpr int64_t kPrefetchVectors = 8;

  // The candidates of one vector of channels.
  struct CandidateList {
    int64_t channel;
    V* rows;
    V* remainders;  // For each group, the scaled sum of the values that are not candidates.
  };

 public:
  TopKCandidates(const Call& call, const CandidateLayout& grouping, const int32_t* valid_counts,
                 T* summaries, uint8_t* is_missed)
      : call_(call),
        channels_(call.geometry.channels),
        layout_(call.geometry),
        valid_counts_(valid_counts),
        summaries_(summaries),
        is_missed_(is_missed),
        intervals_(call.geometry),
        grouping_(grouping) {}

  void Summarize(int64_t sample, Range vectors, const ExecutionContext& context) {
    intervals_.Resize(valid_counts_[sample]);
    if (grouping_.values != valid_counts_[sample]) grouping_ = CandidateLayout(intervals_);
    width_ = vectors.size();
    V* next = rows_.Reserve(width_ * grouping_.capacity());
    CandidateList* lists = lists_.Reserve(width_);
    for (int64_t i = 0; i < width_; ++i, next += grouping_.capacity()) {
      // The last vector overlaps the one before it, so that every load is whole.
      const int64_t channel = std::min((vectors.begin + i) * L::kCount, channels_ - L::kCount);
      lists[i] = {channel, next + grouping_.groups, next};
    }
    const int32_t* valid = ListValidPositions(sample);
    VisitElements<T>(call_.dtype, call_.input, [&](auto* input) {
      input += sample * call_.geometry.input_positions() * channels_;
      const auto get_address = [=, step = channels_](int64_t i) {
        return input + (valid ? valid[i] : i) * step;
      };
      ForEachPart(grouping_.groups, width_ * grouping_.grouped_count(), context, [&](Range groups) {
        const int64_t runs = CeilDiv(groups.size() * width_ * kBlock * sizeof(V), kCachedBytes);
        for (int64_t run = 0; run < runs; ++run) {
          const auto [begin, end] = GetPart(groups.size(), runs, run);
          CollectCandidates(get_address, {groups.begin + begin, groups.begin + end});
        }
      });
      for (int64_t i = grouping_.grouped_count(), row = grouping_.groups * kBlock;
           i < grouping_.values; ++i, ++row) {
        for (CandidateList* list = lists; list < lists + width_; ++list)
          list->rows[row] = Load(get_address(i) + list->channel);
      }
    });
    ForEachPart(width_, width_ * grouping_.values, context, [&](Range part) {
      Scratch<V> summary;
      for (int64_t i = part.begin; i < part.end; ++i) {
        const int first_lane = (vectors.begin + i) * L::kCount - lists[i].channel;
        WriteSummaries(lists[i], sample, first_lane, summary.ReserveZeroed(layout_.size()));
      }
    });
  }

 private:
  // Returns the unmasked positions, or null if none is masked.
  const int32_t* ListValidPositions(int64_t sample) {
    const int64_t positions = call_.geometry.input_positions();
    if (valid_counts_[sample] == positions) return nullptr;
    int32_t* end = valid_positions_.Reserve(positions);
    const uint8_t* mask = GetSampleMask(call_, sample);
    for (int32_t position = 0; position < positions; ++position) {
      *end = position;
      end += mask[position] != 0;
    }
    return valid_positions_.data();
  }

  // Reads a block of the table's rows concurrently, each in memory order.
  template <class F>
  __attribute__((noinline)) void CollectCandidates(F get_address, Range part) const {
    const int64_t groups = grouping_.groups,
                  prefetch_offset = channels_ * CeilDiv(kPrefetchVectors, width_);
    // Each row is rotated randomly, so that periodic peaks do not fall into one group.
    Sampler sampler;
    for (int64_t block = 0; block < grouping_.blocks; ++block) {
      int64_t shifts[kBlock];
      for (int64_t& shift : shifts) shift = sampler.DrawBelow(groups);
      for (int64_t group = part.begin; group < part.end; ++group) {
        decltype(get_address(0)) members[kBlock];
        Unrolled<kBlock>([&](int i) {
          const int64_t column = group + shifts[i], start = (block * kBlock + i) * groups;
          members[i] = get_address(start + (column < groups ? column : column - groups));
        });
        for (const CandidateList* list = lists_.data(); list < lists_.data() + width_; ++list)
          KeepLargest(members, prefetch_offset, block == 0, group, *list);
      }
    }
  }

  // A NaN becomes a candidate, or ends up in the sum.
  template <class S>
  ORDPOOL_INLINE void KeepLargest(S* const* members, int64_t prefetch_offset, bool is_first,
                                  int64_t group, const CandidateList list) const {
    V *top = list.rows + group * kBlock, values[kBlock], remainder{};
    Unrolled<kBlock>([&](int i) {
      values[i] = L::Max(V{} - kInfinity, Load(members[i] + list.channel));
      Prefetch(members[i] + list.channel, prefetch_offset);
    });
    Sort<L>(values);
    if (!is_first) {
      V sums[] = {list.remainders[group], V{}};
      Unrolled<kBlock>([&, scale = intervals_.scale()](int i) {
        V smaller = top[kBlock - 1 - i];
        CompareExchange<L>(values[i], smaller);
        sums[i % 2] += smaller * scale;
      });
      remainder = sums[0] + sums[1];
      SortBitonic<L, kBlock / 2>(values);
    }
    Unrolled<kBlock>([&](int i) { top[i] = values[i]; });
    list.remainders[group] = remainder;
  }

  void WriteSummaries(const CandidateList& list, int64_t sample, int first_lane, V* summary) const {
    const int64_t count = grouping_.candidate_count(), thresholds = intervals_.thresholds().size();
    V upper_bound = V{} - kInfinity;  // An upper bound of the values that are not candidates.
    Vector<double, L::kCount> remainders{};
    for (int64_t group = 0; group < grouping_.groups; ++group) {
      upper_bound = L::Max(upper_bound, list.rows[(group + 1) * kBlock - 1]);
      remainders += __builtin_convertvector(list.remainders[group], decltype(remainders));
    }
    const V number_count = ReplaceNaNs(list.rows, count),
            remainder = __builtin_convertvector(remainders, V);
    Sorter<V>::SortLanes(list.rows, count, intervals_.sorted_count());
    SummarizeSorted(intervals_, layout_, list.rows, count, /*counts_ties=*/true, summary);
    summary[layout_.GetGapIndex(thresholds)] += remainder;
    for (int lane = first_lane; lane < L::kCount; ++lane) {
      const int64_t plane = sample * channels_ + list.channel + lane;
      T* to = summaries_ + plane * layout_.size();
      for (int64_t i = 0; i < layout_.size(); ++i) to[i] = summary[i][lane];
      // Infinities of both signs also make the sum NaN.
      const bool remainder_is_nan = std::isnan(remainder[lane]);
      const bool has_nan =
          number_count[lane] < count || (remainder_is_nan && upper_bound[lane] < kInfinity);
      const bool is_inexact =
          thresholds > 0 && upper_bound[lane] > to[layout_.GetThresholdIndex(thresholds - 1)];
      if (has_nan) std::fill_n(to, layout_.intervals(), std::numeric_limits<T>::quiet_NaN());
      is_missed_[plane] = !has_nan && (is_inexact || remainder_is_nan);
    }
  }

  const Call& call_;
  const int64_t channels_;
  const SummaryLayout layout_;
  const int32_t* valid_counts_;
  T* summaries_;
  uint8_t* is_missed_;
  RankIntervals<T> intervals_;
  CandidateLayout grouping_;
  int64_t width_ = 0;
  Scratch<int32_t> valid_positions_;
  Scratch<V> rows_;
  Scratch<CandidateList> lists_;
};

// Writes the summary of every plane, except for the missed planes that it returns. `valid_counts`
// has an entry for each sample. Requires channels last, and at least a vector of them.
template <class T>
std::vector<int64_t> SummarizeByCandidates(const Call& call, const ExecutionContext& context,
                                           const int32_t* valid_counts, T* summaries) {
  const Geometry& geometry = call.geometry;
  assert(!geometry.channels_first && geometry.channels >= Lanes<T>::kCount);
  // Reading fewer vectors of each position at a time wastes memory bandwidth.
  constexpr int64_t kMinWidth = 4;
  const CandidateLayout grouping = CandidateLayout::ForUnmasked(geometry);
  const int64_t vectors = CeilDiv(geometry.channels, Lanes<T>::kCount);
  const int64_t max_lists = grouping.CountFittingLists(geometry, call.dtype),
                rows = vectors * grouping.values;
  // Threads take a sample each, unless more of them can be used within one sample.
  ExecutionContext outer = context, inner = context;
  outer.threads = std::clamp<int64_t>(max_lists / std::min(vectors, kMinWidth), 1,
                                      std::min<int64_t>(context.threads, geometry.batch));
  inner.threads = std::clamp<int64_t>(rows / kMinPartRows, 1, context.threads);
  (outer.threads < inner.threads ? outer : inner).threads = 1;
  const int64_t parts = CeilDiv(vectors, max_lists / outer.threads);
  std::vector<uint8_t> is_missed(geometry.batch * geometry.channels);
  ForEachPart(geometry.batch, geometry.batch * rows, outer, [&](Range samples) {
    TopKCandidates<T> worker(call, grouping, valid_counts, summaries, is_missed.data());
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      for (int64_t part = 0; part < parts; ++part)
        worker.Summarize(sample, GetPart(vectors, parts, part), inner);
    }
  });
  std::vector<int64_t> missed;
  for (size_t plane = 0; plane < is_missed.size(); ++plane) {
    if (is_missed[plane]) missed.push_back(plane);
  }
  return missed;
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_GLOBAL_TOP_K_CANDIDATES_H_

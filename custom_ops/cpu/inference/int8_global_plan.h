// Global pooling in int8, channels last: a partial bitonic sort of the bytes, with one channel in
// each lane, and then prefix sums. Every result is made of means over intervals of ranks.
//
// Cost: O(n log^2 k) comparators for each `kInt8Lanes` channels, where k is the last boundary of an
// interval before rank n. Invariant: the prefix sums are exact integers.
#ifndef ORDPOOL_CPU_INFERENCE_INT8_GLOBAL_PLAN_H_
#define ORDPOOL_CPU_INFERENCE_INT8_GLOBAL_PLAN_H_

#include <vector>

#include "core/rank_boundary.h"
#include "cpu/runtime/indexing.h"
#include "cpu/runtime/plan.h"
#include "cpu/simd/int8_lanes.h"
#include "cpu/sort/bitonic_sort.h"

namespace ordpool::cpu {

class Int8GlobalPlan : public Plan {
 public:
  explicit Int8GlobalPlan(const PlanOptions& options)
      : options_(options),
        padded_channels_(CeilDiv(geometry_.channels, kInt8Lanes) * kInt8Lanes),
        weights_(geometry_.ranks * padded_channels_),
        rows_(geometry_.input_positions() + kSortBlock),
        prefix_sums_(geometry_.input_positions() + 2) {
    for (int64_t channel = 0; channel < geometry_.channels; ++channel) {
      const int64_t row = geometry_.shared_weights ? 0 : channel;
      for (int64_t rank = 0; rank < geometry_.ranks; ++rank) {
        weights_[rank * padded_channels_ + channel] = options.weights[row * geometry_.ranks + rank];
      }
    }
  }

  void Run(const void* input, const uint8_t* mask, void* output) override {
    const int64_t positions = geometry_.input_positions(), channels = geometry_.channels;
    for (int64_t sample = 0; sample < geometry_.batch; ++sample) {
      const int8_t* source = static_cast<const int8_t*>(input) + sample * positions * channels;
      int8_t* target = static_cast<int8_t*>(output) + sample * geometry_.plane_outputs * channels;
      for (int64_t first = 0; first < channels; first += kInt8Lanes) {
        const int64_t valid_count =
            LoadRows(source, first, mask ? mask + sample * positions : nullptr);
        if (valid_count != valid_count_) SetIntervals(valid_count);
        Sorter<Int8Row>::SortLanes(rows_.data(), valid_count, sorted_count_);
        const int lane_count = std::min<int64_t>(kInt8Lanes, channels - first);
        for (int lane = 0; lane < lane_count; lane += kGroupLanes) {
          ComputePrefixSums(lane);
          StoreResults(first + lane, std::min(kGroupLanes, lane_count - lane), target);
        }
      }
    }
  }

 private:
  // The ranks from `begin + begin_fraction` to `end + end_fraction`.
  struct Interval {
    int32_t begin = 0, end = 0;
    float begin_fraction = 0, end_fraction = 0;
    float scale = 0;  // Converts their sum to their mean, in steps of the output.
  };

  // Copies the unmasked positions, and returns their number. Lanes past the last channel are
  // unused.
  int64_t LoadRows(const int8_t* sample, int64_t first_channel, const uint8_t* mask) {
    const int64_t channels = geometry_.channels, size = geometry_.input_positions() * channels;
    Int8Row *const rows = rows_.data(), *row = rows;
    for (int64_t offset = first_channel; offset < size; offset += channels) {
      if (offset + kInt8Lanes <= size) {
        *row = LoadUnaligned<Int8Row>(sample + offset);
      } else {
        std::memcpy(row, sample + offset, size - offset);
      }
      row += !mask || *mask++;
    }
    return row - rows;
  }

  void SetIntervals(int64_t n) {
    intervals_.clear();
    valid_count_ = n;
    sorted_count_ = 0;
    for (int64_t i = 0; i < geometry_.ranks; ++i) {
      AddInterval(GetWeightBoundary(i, geometry_.ranks, n),
                  GetWeightBoundary(i + 1, geometry_.ranks, n), /*is_from_smallest=*/false);
    }
    if (geometry_.kind == Kind::kOrdinal) return;
    for (int64_t i = 0; i < geometry_.plane_outputs; ++i) {
      if (geometry_.kind == Kind::kKMax) {
        AddInterval({std::min(i, n)}, {std::min(i + 1, n)}, geometry_.counts->smallest);
      } else {
        AddInterval({}, GetCountBoundary(geometry_.counts[i], n), geometry_.counts[i].smallest);
      }
    }
  }

  void AddInterval(RankBoundary begin, RankBoundary end, bool is_from_smallest) {
    const double length = end.size<double>() - begin.size<double>();
    if (is_from_smallest) {
      const auto reflect = [&](const RankBoundary& boundary) -> RankBoundary {
        const int64_t part = boundary.part > 0 ? boundary.denominator - boundary.part : 0;
        return {valid_count_ - boundary.covered_count(), part, boundary.denominator};
      };
      end = reflect(std::exchange(begin, reflect(end)));
    }
    for (const RankBoundary& boundary : {begin, end}) {
      if (boundary.whole < valid_count_)
        sorted_count_ = std::max(sorted_count_, boundary.covered_count());
    }
    const double ratio = double{options_.input->scale} / options_.output->scale;
    intervals_.push_back({int32_t(begin.whole), int32_t(end.whole), begin.fraction<float>(),
                          end.fraction<float>(), float(length > 0 ? ratio / length : 0)});
  }

  void ComputePrefixSums(int lane) {
    const int8_t* values = reinterpret_cast<const int8_t*>(rows_.data()) + lane;
    const IntGroup zero_point = IntGroup{} + options_.input->zero_point;
    IntGroup *const sums = prefix_sums_.data(), sum{};
    const int64_t count = valid_count_;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      sums[i + 1] = sum += LoadInt8(values + i * kInt8Lanes) - zero_point;
    }
    sums[count + 1] = sum;
  }

  ORDPOOL_INLINE FloatGroup GetMean(const Interval& interval) const {
    const IntGroup *begin = &prefix_sums_[interval.begin], *end = &prefix_sums_[interval.end];
    return (ToFloat(end[0] - begin[0]) + interval.end_fraction * ToFloat(end[1] - end[0]) -
            interval.begin_fraction * ToFloat(begin[1] - begin[0])) *
           interval.scale;
  }

  void StoreResults(int64_t first_channel, int lane_count, int8_t* sample) const {
    const auto store = [&](int64_t index, FloatGroup result) {
      int8_t bytes[kGroupLanes];
      StoreInt8(result + float(options_.output->zero_point), bytes);
      std::memcpy(sample + index * geometry_.channels + first_channel, bytes, lane_count);
    };
    if (geometry_.kind != Kind::kOrdinal) {
      for (size_t i = 0; i < intervals_.size(); ++i) store(i, GetMean(intervals_[i]));
      return;
    }
    FloatGroup sum{};
    for (size_t i = 0; i < intervals_.size(); ++i) {
      const float* weights = &weights_[i * padded_channels_ + first_channel];
      sum += LoadUnaligned<FloatGroup>(weights) * GetMean(intervals_[i]);
    }
    store(0, sum);
  }

  const PlanOptions options_;
  const Geometry& geometry_ = options_.geometry;
  const int64_t padded_channels_;
  std::vector<float> weights_;  // [rank][channel]
  std::vector<Int8Row> rows_;
  std::vector<IntGroup> prefix_sums_;  // Of one group. The last is repeated.
  // The intervals for `valid_count_` values, which need the first `sorted_count_` in order.
  std::vector<Interval> intervals_;
  int64_t valid_count_ = -1, sorted_count_ = 0;
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_INFERENCE_INT8_GLOBAL_PLAN_H_

// The input gradient of selection: a linear search gives each value the gradient of the rank
// interval (rank_intervals.h) that it is in.
//
// Cost: O(thresholds) for each value. Invariant: values arrive in tie order. One that equals a
// threshold is compared under a tie key, which starts above the threshold's key by the number of
// earlier ties and decreases by one with each use.
#ifndef ORDPOOL_CPU_GLOBAL_INTERVAL_LOOKUP_H_
#define ORDPOOL_CPU_GLOBAL_INTERVAL_LOOKUP_H_

#include "cpu/global/rank_intervals.h"
#include "cpu/runtime/scratch.h"
#include "cpu/simd/ordered_keys.h"

namespace ordpool::cpu {

template <class T>
class IntervalLookup {
  using L = Lanes<T>;
  using V = typename L::Value;
  using Index = typename L::Index;
  using Bits = typename L::Bits;

 public:
  // Rows that stay in registers during the loop over the thresholds.
  static constexpr int kBlock = 4;

  void Begin(const SummaryLayout& layout, const V* summary, const V* grads_by_interval) {
    count_ = layout.thresholds;
    Threshold* thresholds = thresholds_.Reserve(count_);
    last_gap_ = grads_by_interval[layout.intervals() - 1];
    Index differences{};
    for (int64_t i = 0; i < count_; ++i) {
      const Index key = OrderedKeys<T>::FromValues(summary[layout.GetThresholdIndex(i)]);
      const Index ties = __builtin_convertvector(summary[layout.GetTieCountIndex(i)], Index);
      thresholds[i] = {key, (Bits)key + (Bits)ties, grads_by_interval[layout.GetGapIndex(i)],
                       grads_by_interval[layout.GetThresholdIndex(i)]};
      differences |= (Index)thresholds[i].grad_before ^ (Index)thresholds[i].grad_at;
    }
    thresholds_differ_ = L::Any((Bits)differences);
  }

  // Replaces the next `count` rows, and the rest of their last block, by their gradients. A NaN's
  // is zero.
  void Replace(V* rows, int64_t count) const {
    thresholds_differ_ ? ReplaceBlocks<true>(rows, count) : ReplaceBlocks<false>(rows, count);
  }

 private:
  struct Threshold {
    Index key;
    Bits tie_key;
    V grad_before, grad_at;
  };

  template <bool ThresholdsDiffer>
  void ReplaceBlocks(V* rows, int64_t count) const {
    Threshold *const first = thresholds_.data(), *const end = first + count_;
    for (V* block = rows; block < rows + count; block += kBlock) {
      Index keys[kBlock];
      V grads[kBlock];
      Unrolled<kBlock>([&](int i) {
        keys[i] = OrderedKeys<T>::FromValues(block[i]);
        grads[i] = last_gap_;
      });
      for (Threshold* next = end; next > first; --next) {
        Threshold threshold = next[-1];
        Unrolled<kBlock>([&](int i) {
          const auto tied = L::Equal(keys[i], threshold.key);
          const Index key = L::Select(tied, (Index)threshold.tie_key, keys[i]);
          threshold.tie_key = L::AddWhere(tied, threshold.tie_key, -1);
          if constexpr (ThresholdsDiffer) {
            grads[i] = L::Select(L::Less(threshold.key, key), threshold.grad_before, grads[i]);
            grads[i] = L::Select(L::Equal(threshold.key, key), threshold.grad_at, grads[i]);
          } else {
            grads[i] = L::Select(L::Less(key, threshold.key), grads[i], threshold.grad_before);
          }
        });
        next[-1].tie_key = threshold.tie_key;
      }
      Unrolled<kBlock>(
          [&](int i) { block[i] = L::Select(L::Equal(block[i], block[i]), grads[i], V{}); });
    }
  }

  Scratch<Threshold> thresholds_;
  int64_t count_ = 0;
  V last_gap_ = {};
  // Whether a threshold's gradient differs from that of the gap before it.
  bool thresholds_differ_ = false;
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_GLOBAL_INTERVAL_LOOKUP_H_

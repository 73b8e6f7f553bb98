// Transposes the weights of a job's channels into lanes, resamples them for clipped windows, and
// backpropagates their gradient to the rows of the channels.
#ifndef ORDPOOL_CPU_SLIDING_LANE_WEIGHTS_H_
#define ORDPOOL_CPU_SLIDING_LANE_WEIGHTS_H_

#include "core/resample.h"
#include "cpu/runtime/weight_gradient.h"
#include "cpu/simd/transpose.h"
#include "cpu/sliding/tiling.h"

namespace ordpool::cpu {

template <class T>
class LaneWeights {
  using L = Lanes<T>;
  using V = typename L::Value;

 public:
  LaneWeights(const Call& call, bool transposed, WeightGradient<T>& gradient)
      : call_(call), ranks_(call.geometry.ranks), transposed_(transposed), gradient_(gradient) {}

  void BeginJob(const Job& job, int64_t shard) {
    const bool same_channels = job.groups == job_.groups && job.lanes == job_.lanes &&
                               job.channels.end == job_.channels.end &&
                               std::equal(job.channel, job.channel + job.lanes, job_.channel);
    if (!same_channels || pending_windows_ > kMaxPendingWindows) Flush();
    shard_ = shard;
    if (!same_channels) GatherWeights(job);
    if (call_.backward) pending_windows_ += GetVolume(job.shape->windows);
  }

  // Both are [group][value]. The forward pass has no `grads`.
  struct Resampled {
    V *weights, *grads;
  };

  // The weights for windows of `n` valid values. The next call invalidates them. Location pooling
  // also passes their `positions` in the window, which must not change before it calls
  // `Backpropagate`.
  Resampled ResampleTo(int64_t n, const int64_t* positions) {
    if (n == ranks_) return {weights_.data(), grads_.data()};
    const int64_t size = job_.groups * n;
    const auto at = [&](int64_t start) {
      return Resampled{resampled_.data() + start,
                       call_.backward ? resampled_grads_.data() + start : nullptr};
    };
    for (const CacheEntry& entry : cache_) {
      if (entry.n == n) return at(entry.start);
    }
    if (cache_size_ + size > cache_capacity_) Backpropagate();
    if (cache_.empty()) {
      cache_capacity_ =
          std::max(size, std::min(kTypicalSizeCount * job_.groups * ranks_, kMaxCachedVectors));
      resampled_.Reserve(cache_capacity_);
      if (call_.backward) resampled_grads_.Reserve(cache_capacity_);
    }
    cache_.push_back({n, cache_size_, positions});
    const Resampled resampled = at(std::exchange(cache_size_, cache_size_ + size));
    std::fill_n(resampled.weights, size, V{});
    if (call_.backward) std::fill_n(resampled.grads, size, V{});
    AddResampled</*Backward=*/false>(weights_.data(), resampled.weights, n, positions);
    return resampled;
  }

  // Adds the gradients of the resampled weights to that of the weights, and clears the cache.
  void Backpropagate() {
    for (const CacheEntry& entry : cache_) {
      if (call_.backward)
        AddResampled</*Backward=*/true>(resampled_grads_.data() + entry.start, grads_.data(),
                                        entry.n, entry.positions);
    }
    cache_.clear();
    cache_size_ = 0;
  }

  void Flush() {
    Backpropagate();
    if (std::exchange(pending_windows_, 0) == 0) return;
    for (int group = 0; group < job_.groups; ++group) {
      V* grads = grads_.data() + group * ranks_;
      // The lanes in which the last group overlaps the previous one are accumulated there.
      const int first = transposed_ ? 0 : group * L::kCount - GetChannelOffset(group);
      T* rows[L::kCount];
      for (int lane = first; lane < job_.lanes; ++lane)
        rows[lane] = gradient_.GetRow(shard_, GetChannel(group, lane));
      for (int64_t k = 0; k < ranks_; k += L::kCount) {
        const int count = std::min<int64_t>(ranks_ - k, L::kCount);
        V block[L::kCount] = {};
        std::copy_n(grads + k, count, block);
        L::Transpose(block);
        for (int lane = first; lane < job_.lanes; ++lane) {
          Store(rows[lane] + k, Load(rows[lane] + k, count) + block[lane], count);
        }
      }
      std::fill_n(grads, ranks_, V{});
    }
  }

 private:
  // Longer sums in one register would lose precision.
  static constexpr int64_t kMaxPendingWindows = 2048;
  // Resampled weights are cached: borders repeat a few sizes, and resampling costs more than a
  // window.
  static constexpr int64_t kTypicalSizeCount = 12, kMaxCachedVectors = 1024;

  struct CacheEntry {
    int64_t n, start;
    const int64_t* positions;
  };

  int64_t GetChannelOffset(int group) const {
    return transposed_ ? group
                       : std::min<int64_t>(group * L::kCount, job_.channels.size() - job_.lanes);
  }
  int64_t GetChannel(int group, int lane) const {
    return job_.channel[lane] + GetChannelOffset(group);
  }

  void GatherWeights(const Job& job) {
    job_ = job;
    V* weights = weights_.Reserve(job.groups * ranks_ + L::kCount);
    for (int group = 0; group < job.groups; ++group) {
      int64_t rows[L::kCount];
      for (int lane = 0; lane < L::kCount; ++lane) {
        rows[lane] = call_.geometry.shared_weights ? 0 : GetChannel(group, lane) * ranks_;
      }
      GatherLanes(static_cast<const T*>(call_.weights), rows, ranks_, weights + group * ranks_);
    }
    if (call_.backward) grads_.ReserveZeroed(job.groups * ranks_);
  }

  // Resamples the weights to `n` values, or backpropagates their gradient.
  template <bool Backward>
  void AddResampled(const V* from, V* to, int64_t n, const int64_t* positions) const {
    const int64_t from_count = Backward ? n : ranks_, to_count = Backward ? ranks_ : n;
    for (int group = 0; group < job_.groups; ++group, from += from_count, to += to_count) {
      if (positions) {
        for (int64_t i = 0; i < n; ++i)
          to[Backward ? positions[i] : i] += from[Backward ? i : positions[i]] * (T(ranks_) / n);
        continue;
      }
      for (int64_t i = 0; i < to_count; ++i) {
        to[i] += Resample<T>([from](int64_t j) { return from[j]; }, from_count, to_count, i, n);
      }
    }
  }

  const Call& call_;
  const int64_t ranks_;
  const bool transposed_;
  WeightGradient<T>& gradient_;
  Job job_ = {};  // The job that the weights were gathered for.
  int64_t shard_ = 0, pending_windows_ = 0;
  std::vector<CacheEntry> cache_;
  int64_t cache_size_ = 0, cache_capacity_ = 0;
  Scratch<V> weights_, grads_, resampled_, resampled_grads_;
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SLIDING_LANE_WEIGHTS_H_

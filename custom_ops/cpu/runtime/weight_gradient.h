// A deterministic reduction of the weight gradient over shards.
#ifndef ORDPOOL_CPU_RUNTIME_WEIGHT_GRADIENT_H_
#define ORDPOOL_CPU_RUNTIME_WEIGHT_GRADIENT_H_

#include <vector>

#include "cpu/runtime/shards.h"

namespace ordpool::cpu {

// The first shard that uses a row accumulates into the zeroed result. Later ones get a private row,
// and `Reduce` adds those in shard order.
template <class T>
class WeightGradient {
 public:
  WeightGradient(const Call& call, const std::vector<Shard>& shards)
      : result_(static_cast<T*>(call.weight_grad)),
        ranks_(call.geometry.ranks),
        shared_(call.geometry.shared_weights) {
    if (!call.backward) return;
    int64_t used_rows = 0, size = 0;
    for (const Shard& shard : shards) {
      const Range rows = shared_ ? Range{0, 1} : shard.channels;
      private_.push_back({{rows.begin, std::clamp(used_rows, rows.begin, rows.end)}, size});
      size += private_.back().rows.size() * ranks_;
      used_rows = std::max(used_rows, rows.end);
    }
    storage_.ReserveZeroed(size);
  }

  T* GetRow(int64_t shard, int64_t channel) {
    const int64_t row = shared_ ? 0 : channel;
    const auto& [rows, start] = private_[shard];
    return row < rows.end ? storage_.data() + start + (row - rows.begin) * ranks_
                          : result_ + row * ranks_;
  }

  void Reduce() {
    for (const auto& [rows, start] : private_) {
      T* sum = result_ + rows.begin * ranks_;
      for (int64_t i = 0; i < rows.size() * ranks_; ++i) sum[i] += storage_.data()[start + i];
    }
  }

 private:
  struct PrivateRows {
    Range rows;
    int64_t start;
  };

  T* result_;
  int64_t ranks_;
  bool shared_;
  std::vector<PrivateRows> private_;
  Scratch<T> storage_;
};

// Runs `Worker(call, gradient, arguments...).Run(index, shards[index])` for each shard, with one
// worker on each thread. `Worker` is instantiated for the compute type.
template <template <class> class Worker, class... Arguments>
void RunWorkers(const Call& call, const std::vector<Shard>& shards, const ExecutionContext& context,
                const Arguments&... arguments) {
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    WeightGradient<T> gradient(call, shards);
    ForEachShard(shards.size(), context, [&](const NextShard& next) {
      Worker<T> worker(call, gradient, arguments...);
      while (const auto index = next()) worker.Run(*index, shards[*index]);
    });
    gradient.Reduce();
  };
  call.dtype == DType::kFloat64 ? run(0.0) : run(0.0f);
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_RUNTIME_WEIGHT_GRADIENT_H_

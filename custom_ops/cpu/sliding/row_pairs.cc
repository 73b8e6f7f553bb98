// Sorting networks for channels-first windows of 2 or 2×2 values, with the lanes along each row.
// Deinterleaving a row costs less than transposing channels into lanes.
//
// Cost: one sequential pass over each tensor. Invariant: windows tile the plane from its origin,
// with no padding, overlap or gap.
#include "cpu/algorithms.h"
#include "cpu/runtime/memory_budget.h"
#include "cpu/runtime/weight_gradient.h"
#include "cpu/simd/elements.h"
#include "cpu/sort/register_sort.h"

namespace ordpool::cpu {
namespace {

// The minimum number of contiguous inputs in a shard. Fewer are not worth waking a thread.
constexpr int64_t kMinShardInputs = 1 << 15;
// Longer sums in one register would lose precision.
constexpr int64_t kMaxPendingWindows = 1 << 14;
constexpr int64_t kPrefetchBytes = 4096, kPendingBytes = 8192;

// Returns where to write the next elements of a tensor. If `pending` is not null, they are buffered
// there, because non-temporal stores need whole cache lines.
template <class S>
class SequentialWriter {
 public:
  SequentialWriter(S* tensor, S* pending) : tensor_(tensor), pending_(pending) {}

  ORDPOOL_INLINE S* Advance(int64_t count) {
    if (pending_ && count_ * int64_t{sizeof(S)} >= kPendingBytes) Flush();
    return (pending_ ? pending_ : tensor_) + std::exchange(count_, count_ + count);
  }

  void Flush() {
    if (pending_) StreamBytes(pending_, tensor_, count_ * sizeof(S));
    tensor_ += std::exchange(count_, 0);
  }

 private:
  S *tensor_, *pending_;
  int64_t count_ = 0;
};

// Up to a vector's length of consecutive windows, `Rows` high and two wide.
template <class S, int Rows>
struct WindowRun {
  using L = ClampedLanes<Wide<S>>;
  using V = typename L::Value;

  int64_t width;  // Of the plane.
  int count;

  // In tie order.
  ORDPOOL_INLINE void Read(const S* input, V lower_bound, V (&values)[2 * Rows]) const {
    Unrolled<Rows>([&](int row) ORDPOOL_INLINE_LAMBDA {
      const S* from = input + row * width;
      Prefetch(from, kPrefetchBytes / sizeof(S));
      Prefetch(from, kPrefetchBytes / sizeof(S) + L::kCount);
      const V low = Load(from, low_count());
      const V high = high_count() > 0 ? Load(from + L::kCount, high_count()) : V{};
      values[row] = L::Max(lower_bound, L::template Shuffle<EveryOther<0>>(low, high));
      values[Rows + row] = L::Max(lower_bound, L::template Shuffle<EveryOther<1>>(low, high));
    });
  }

  ORDPOOL_INLINE void Write(const V (&values)[2 * Rows], S* output) const {
    Unrolled<Rows>([&](int row) ORDPOOL_INLINE_LAMBDA {
      S* to = output + row * width;
      const V left = values[row], right = values[Rows + row];
      Store(to, L::template Shuffle<Interleave<0>>(left, right), low_count());
      if (high_count() > 0)
        Store(to + L::kCount, L::template Shuffle<Interleave<L::kCount / 2>>(left, right),
              high_count());
    });
  }

 private:
  int low_count() const { return std::min(2 * count, L::kCount); }
  int high_count() const { return 2 * count - L::kCount; }

  template <int First>
  struct EveryOther {
    static constexpr int At(int lane) { return First + 2 * lane; }
  };
  template <int First>
  struct Interleave {
    static constexpr int At(int lane) { return First + lane / 2 + lane % 2 * L::kCount; }
  };
};

// Calls `visit(run, its first window)` along a row of `x`.
template <class S, int Rows, class F>
ORDPOOL_INLINE void ForEachRun(const Axis& x, F&& visit) {
  constexpr int kLanes = Lanes<Wide<S>>::kCount;
  int64_t first = 0;
  for (; first + kLanes <= x.output; first += kLanes)
    visit(WindowRun<S, Rows>{x.input, kLanes}, first);
  if (first < x.output) visit(WindowRun<S, Rows>{x.input, int(x.output - first)}, first);
}

// A shard's jobs are samples, of which it processes its channels.
std::vector<Shard> MakeShards(const Geometry& geometry) {
  const int64_t plane = geometry.input_positions(), channels = geometry.channels;
  const int64_t blocks =
      std::clamp<int64_t>(channels * plane / kMinShardInputs, 1, std::min(channels, kMaxShards));
  const int64_t runs = geometry.batch * channels * plane / blocks / kMinShardInputs;
  const int64_t parts = std::clamp<int64_t>(runs, 1, std::min(geometry.batch, kMaxShards / blocks));
  std::vector<Shard> shards;
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t part = 0; part < parts; ++part)
      shards.push_back({GetPart(geometry.batch, parts, part), GetPart(channels, blocks, block)});
  }
  return shards;
}

template <class T>
class RowWorker {
 public:
  RowWorker(const Call& call, WeightGradient<T>& gradient, bool exceeds_cache)
      : call_(call), gradient_(gradient), exceeds_cache_(exceeds_cache) {}

  void Run(int64_t shard_index, const Shard& shard) {
    VisitElements<T>(call_.dtype, call_.input, [&](const auto* input) {
      for (int64_t sample = shard.jobs.begin; sample < shard.jobs.end; ++sample) {
        call_.geometry.axes[1].window == 1
            ? RunPlanes<1>(shard_index, sample, shard.channels, input)
            : RunPlanes<2>(shard_index, sample, shard.channels, input);
      }
    });
    FinishStreaming();
  }

 private:
  template <int Rows, class S>
  __attribute__((noinline)) void RunPlanes(int64_t shard_index, int64_t sample, Range channels,
                                           const S* input);

  const Call& call_;
  WeightGradient<T>& gradient_;
  const bool exceeds_cache_;
  Scratch<char> pending_;
};

template <class T>
template <int Rows, class S>
void RowWorker<T>::RunPlanes(int64_t shard_index, int64_t sample, Range channels, const S* input) {
  using L = ClampedLanes<T>;
  using V = typename L::Value;
  constexpr int kValues = 2 * Rows;
  const Geometry geometry = call_.geometry;
  const Axis &y = geometry.axes[1], &x = geometry.axes[2];
  const int64_t first_plane = sample * geometry.channels + channels.begin;
  const V lower_bound = L::GetLowerBound(geometry.relu);
  V weights[kValues];
  const auto begin_plane = [&](int64_t channel) {
    const T* row =
        static_cast<const T*>(call_.weights) + (geometry.shared_weights ? 0 : channel * kValues);
    Unrolled<kValues>([&](int i) { weights[i] = V{} + row[i]; });
  };
  input += first_plane * geometry.input_positions();
  const int64_t uncovered_count = (y.input - y.output * Rows) * x.input;

  if (!call_.backward) {
    S* output = static_cast<S*>(call_.output) + first_plane * geometry.output_positions();
    for (int64_t channel = channels.begin; channel < channels.end;
         ++channel, input += uncovered_count) {
      begin_plane(channel);
      for (int64_t row = 0; row < y.output; ++row, input += Rows * x.input, output += x.output) {
        ForEachRun<S, Rows>(x, [&](const auto run, int64_t first) ORDPOOL_INLINE_LAMBDA {
          V values[kValues];
          run.Read(input + 2 * first, lower_bound, values);
          Store(output + first, SumSorted<L>(values, weights), run.count);
        });
      }
    }
    return;
  }

  const S* output_grad =
      static_cast<const S*>(call_.output_grad) + first_plane * geometry.output_positions();
  char* pending =
      exceeds_cache_ ? pending_.Reserve(kPendingBytes + Rows * x.input * sizeof(S)) : nullptr;
  SequentialWriter<S> writer(
      static_cast<S*>(call_.input_grad) + first_plane * geometry.input_positions(),
      reinterpret_cast<S*>(pending));
  const int64_t rows_per_sum = std::max<int64_t>(kMaxPendingWindows / x.output, 1);
  for (int64_t channel = channels.begin; channel < channels.end;
       ++channel, input += uncovered_count) {
    begin_plane(channel);
    for (int64_t row = 0; row < y.output;) {
      V weight_grads[kValues] = {};
      for (const int64_t end = std::min(row + rows_per_sum, y.output); row < end; ++row) {
        S* input_grad = writer.Advance(Rows * x.input);
        ForEachRun<S, Rows>(x, [&](const auto run, int64_t first) ORDPOOL_INLINE_LAMBDA {
          V values[kValues], grads[kValues];
          run.Read(input + 2 * first, lower_bound, values);
          const V dy = Load(output_grad + first, run.count);
          const MergeTree<L, kValues> tree(values);
          tree.Route(weights, grads);
          Unrolled<kValues>([&](int i) {
            weight_grads[i] += dy * tree.sorted[i];
            grads[i] = geometry.relu ? L::GetReluGradient(values[i], dy * grads[i]) : dy * grads[i];
          });
          run.Write(grads, input_grad + 2 * first);
        });
        if (x.input % 2) Unrolled<Rows>([&](int i) { input_grad[(i + 1) * x.input - 1] = S{}; });
        input += Rows * x.input;
        output_grad += x.output;
      }
      T* sums = gradient_.GetRow(shard_index, channel);
      Unrolled<kValues>(
          [&](int i) { sums[i] += L::Reduce(weight_grads[i], [](V a, V b) { return a + b; }); });
    }
    if (uncovered_count > 0) std::fill_n(writer.Advance(uncovered_count), uncovered_count, S{});
  }
  writer.Flush();
}

}  // namespace

void RunRowPairs(const Call& call, const ExecutionContext& context) {
  RunWorkers<RowWorker>(call, MakeShards(call.geometry), context, ExceedsCache(call, context));
}

}  // namespace ordpool::cpu

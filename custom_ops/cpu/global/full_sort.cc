// Bitonic sort of one window across all lanes, for global pooling with many weights and for very
// large sliding windows. A plane, which is one channel of one sample, is processed at a time.
//
// Cost: O(n log^2 n) for a window of n values, and scratch memory for one plane. Invariant: the
// padding to a power of two has the lowest value and the highest indices, so it ranks last.
#include <limits>

#include "core/resample.h"
#include "cpu/algorithms.h"
#include "cpu/runtime/weight_gradient.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/summation.h"
#include "cpu/sort/bitonic_sort.h"

namespace ordpool::cpu {
namespace {

// Job `i` is sample `i % batch` of channel `i / batch`.
std::vector<Shard> MakeShards(const Geometry& geometry) {
  // A shard that shares a row of weights needs a copy of it, which is as large as a plane.
  constexpr int64_t kMinPlanesPerCopy = 8;
  const int64_t batch = geometry.batch, planes = batch * geometry.channels;
  const int64_t unit =
      geometry.shared_weights ? kMinPlanesPerCopy : std::min(batch, kMinPlanesPerCopy);
  const int64_t size = unit * CeilDiv(planes, unit * kMaxShards);
  std::vector<Shard> shards;
  for (int64_t begin = 0; begin < planes; begin += size) {
    const int64_t end = std::min(begin + size, planes);
    shards.push_back({{begin, end}, {begin / batch, CeilDiv(end, batch)}});
  }
  return shards;
}

template <class T>
class PlaneWorker {
  using L = Lanes<T>;
  using V = typename L::Value;
  using Int = typename L::Int;

 public:
  PlaneWorker(const Call& call, WeightGradient<T>& gradient)
      : call_(call), geometry_(call.geometry), gradient_(gradient) {}

  void Run(int64_t shard_index, const Shard& shard);

 private:
  void Forward();
  void Backward(T* weight_grad);
  template <class F>
  __attribute__((noinline)) void ForEachWindow(F&& visit);
  bool SortWindow(const T* input, int64_t n);
  const T* GetWeights(int64_t n);
  template <class F>
  void ForEachVector(const void* tensor, int64_t positions, F&& move) const;
  const T* ReadPlane(const void* tensor, int64_t positions, Scratch<T>& scratch) const;
  void WritePlane(const T* plane, int64_t positions, void* tensor) const;

  const Call& call_;
  const Geometry& geometry_;
  WeightGradient<T>& gradient_;
  int64_t sample_ = 0, channel_ = 0;
  Scratch<T> input_, pooled_, input_grad_;
  // Cached, each with the key that it was computed for.
  Scratch<int64_t> taps_;
  Point taps_size_ = {};
  Scratch<T> resampled_;
  std::pair<const T*, int64_t> resampled_key_ = {};
  // The window sorted last: its values and, in the backward pass, their indices in tie order.
  Scratch<T> sorted_;
  Scratch<Int> indices_;
  Scratch<V> rows_;
  IndexedSorter<T> indexed_;
};

template <class T>
void PlaneWorker<T>::Run(int64_t shard_index, const Shard& shard) {
  for (int64_t job = shard.jobs.begin; job < shard.jobs.end; ++job) {
    sample_ = job % geometry_.batch;
    channel_ = job / geometry_.batch;
    call_.backward ? Backward(gradient_.GetRow(shard_index, channel_)) : Forward();
  }
}

template <class T>
void PlaneWorker<T>::Forward() {
  T* pooled = pooled_.ReserveZeroed(geometry_.output_positions() + L::kCount);
  ForEachWindow([&](int64_t window, int64_t, int64_t n, T nan_or_one) {
    const T *weights = GetWeights(n), *sorted = sorted_.data();
    pooled[window] = nan_or_one * SumElements<T>(n, [&](int64_t i, auto... partial) {
                       return Load(weights + i, partial...) * Load(sorted + i, partial...);
                     });
  });
  WritePlane(pooled, geometry_.output_positions(), call_.output);
}

template <class T>
void PlaneWorker<T>::Backward(T* weight_grad) {
  const T* pooled = ReadPlane(call_.output_grad, geometry_.output_positions(), pooled_);
  T* input_grad = input_grad_.ReserveZeroed(geometry_.input_positions() + L::kCount);
  ForEachWindow([&](int64_t window, int64_t origin, int64_t n, T nan_or_one) {
    const T dy = pooled[window], scale = dy * nan_or_one, *weights = GetWeights(n);
    const T* sorted = sorted_.data();
    const Int* indices = indices_.data();
    const int64_t* taps = taps_.data();
    const auto get_target = [&](int64_t rank) { return input_grad + origin + taps[indices[rank]]; };
    int64_t rank = 0;
    for (; rank + 8 <= n; rank += 8) {
      LoadsBeforeStores<8>([&](int i) { return get_target(rank + i); },
                           [&](int i, T* grad) { *grad += dy * weights[rank + i]; });
    }
    for (; rank < n; ++rank) *get_target(rank) += dy * weights[rank];
    for (int64_t k = 0; n != geometry_.ranks && k < geometry_.ranks; ++k) {
      weight_grad[k] +=
          scale * Resample<T>([sorted](int64_t i) { return sorted[i]; }, n, geometry_.ranks, k, n);
    }
    for (int64_t k = 0; n == geometry_.ranks && k < n; k += L::kCount) {
      const int count = std::min<int64_t>(n - k, L::kCount);
      Store(weight_grad + k, Load(weight_grad + k, count) + scale * Load(sorted + k), count);
    }
  });
  for (int64_t i = 0; geometry_.relu && i < geometry_.input_positions(); i += L::kCount)
    Store(input_grad + i, L::GetReluGradient(Load(input_.data() + i), Load(input_grad + i)));
  WritePlane(input_grad, geometry_.input_positions(), call_.input_grad);
}

// Sorts each window that has valid values, and calls `visit(window, origin, n, nan_or_one)`, where
// `nan_or_one` is NaN if the window holds a NaN.
template <class T>
template <class F>
void PlaneWorker<T>::ForEachWindow(F&& visit) {
  const T* input = ReadPlane(call_.input, geometry_.input_positions(), input_);
  const auto& [z, y, x] = geometry_.axes;
  const Point step = GetDenseSteps({z.input, y.input, x.input}, 1);
  for (int64_t window = 0; window < geometry_.output_positions(); ++window) {
    const Range ranges[] = {z.GetInputRange(window / x.output / y.output),
                            y.GetInputRange(window / x.output % y.output),
                            x.GetInputRange(window % x.output)};
    const Point size = {ranges[0].size(), ranges[1].size(), ranges[2].size()};
    const int64_t origin = Dot({ranges[0].begin, ranges[1].begin, ranges[2].begin}, step);
    int64_t n = GetVolume(size);
    if (std::exchange(taps_size_, size) != size || call_.mask)
      n = ListTaps(size, step, GetSampleMask(call_, sample_), taps_.Reserve(n));
    if (n == 0) continue;
    const bool has_nan = SortWindow(input + origin, n);
    visit(window, origin, n, has_nan ? std::numeric_limits<T>::quiet_NaN() : 1);
  }
}

// Returns whether the window holds a NaN, which sorts as the lowest value.
template <class T>
bool PlaneWorker<T>::SortWindow(const T* input, int64_t n) {
  constexpr T kLowest = -std::numeric_limits<T>::infinity();
  int64_t count = kSortBlock;
  while (count * L::kCount < n) count *= 2;
  T* sorted = sorted_.Reserve(count * L::kCount);
  const int64_t* taps = taps_.data();
  for (int64_t i = 0; i < n; ++i) sorted[i] = input[taps[i]];
  std::fill(sorted + n, sorted + count * L::kCount, kLowest);

  V* rows = call_.backward ? nullptr : rows_.Reserve(count + kSortBlock);
  if (call_.backward) indexed_.Begin(count, /*across_lanes=*/true);
  const V lower_bound = V{} + (geometry_.relu ? 0 : kLowest);
  typename L::Bits nans{};
  for (int64_t i = 0; i < count; ++i) {
    const V values = Load(sorted + i * L::kCount), clamped = L::Max(values, lower_bound);
    nans |= L::Select(L::Equal(values, values), typename L::Bits{}, typename L::Bits{} + 1);
    if (call_.backward)
      indexed_.Set(i, {clamped, L::Iota() + Int(i * L::kCount)});
    else
      rows[i] = clamped;
  }
  call_.backward ? indexed_.Sort() : Sorter<V>::SortAcrossLanes(rows, count);

  Int* indices = call_.backward ? indices_.Reserve(count * L::kCount) : nullptr;
  const auto write_lanes = [&](int64_t first, void* to, auto row) {
    V block[L::kCount];
    Unrolled<L::kCount>([&](int i) { block[i] = row(first + i); });
    L::Transpose(block);
    Unrolled<L::kCount>([&](int i) { Store(static_cast<T*>(to) + i * count + first, block[i]); });
  };
  for (int64_t first = 0; first < count; first += L::kCount) {
    write_lanes(first, sorted, [&](int64_t i) { return rows ? rows[i] : indexed_.Get(i).value; });
    if (indices) write_lanes(first, indices, [&](int64_t i) { return (V)indexed_.Get(i).index; });
  }
  return L::Any(nans);
}

template <class T>
const T* PlaneWorker<T>::GetWeights(int64_t n) {
  const T* row = static_cast<const T*>(call_.weights) +
                 (geometry_.shared_weights ? 0 : channel_ * geometry_.ranks);
  if (n == geometry_.ranks) return row;
  T* resampled = resampled_.Reserve(n);
  if (std::exchange(resampled_key_, {row, n}) != std::pair(row, n)) {
    for (int64_t rank = 0; rank < n; ++rank)
      resampled[rank] =
          Resample<T>([row](int64_t k) { return row[k]; }, geometry_.ranks, n, rank, n);
  }
  return resampled;
}

// Calls `move(first position, count, its element in `tensor`, step)` a vector at a time.
template <class T>
template <class F>
void PlaneWorker<T>::ForEachVector(const void* tensor, int64_t positions, F&& move) const {
  const int64_t step = geometry_.channels_first ? 1 : geometry_.channels;
  const int64_t start = sample_ * geometry_.channels * positions +
                        channel_ * (geometry_.channels_first ? positions : 1);
  VisitElements<T>(call_.dtype, tensor, [&](auto* elements) {
    for (int64_t i = 0; i < positions; i += L::kCount)
      move(i, std::min<int64_t>(positions - i, L::kCount), elements + start + i * step, step);
  });
}

template <class T>
const T* PlaneWorker<T>::ReadPlane(const void* tensor, int64_t positions,
                                   Scratch<T>& scratch) const {
  T* plane = scratch.Reserve(positions + L::kCount);
  ForEachVector(tensor, positions, [&](int64_t position, int count, auto* from, int64_t step) {
    if (step == 1) return Store(plane + position, Load(from, count));
    // Half types are gathered into the destination, and then widened in place.
    auto* stored = reinterpret_cast<decltype(from)>(plane + position);
    for (int i = 0; i < count; ++i) stored[i] = from[i * step];
    if (sizeof *from < sizeof(T)) Store(plane + position, Load(stored));
  });
  return plane;
}

template <class T>
void PlaneWorker<T>::WritePlane(const T* plane, int64_t positions, void* tensor) const {
  ForEachVector(tensor, positions, [&](int64_t position, int count, auto* to, int64_t step) {
    if (step == 1) return Store(to, Load(plane + position), count);
    std::remove_pointer_t<decltype(to)> stored[L::kCount];
    Store(stored, Load(plane + position));
    for (int i = 0; i < count; ++i) to[i * step] = stored[i];
  });
}

}  // namespace

void RunFullSort(const Call& call, const ExecutionContext& context) {
  RunWorkers<PlaneWorker>(call, MakeShards(call.geometry), context);
}

}  // namespace ordpool::cpu

// Batcher's merge-exchange sorting network, on several windows of N <= 9 values per thread.
//
// Cost: O(N log^2 N) comparisons per window, and N (N - 1) / 2 more for the input gradient.
// Invariant: slots are in tie order, so a value outranks an earlier one only if it is greater.
#include <cmath>

#include "cuda/algorithms.cuh"
#include "cuda/register_sort/regions.cuh"
#include "cuda/runtime/tensors.cuh"

namespace ordpool::cuda {
namespace {

constexpr int kMaxSlots = kPackedSortMaxWindow;

enum class Pass { kForward, kWeightGrad, kBothGrads };

// A thread sorts V windows of up to N values. They are in consecutive channels or, with `Pairs`,
// consecutive along the last axis of one channel and two values wide.
template <class T, int N, int V, bool Pairs = false>
struct Shape {
  using Element = T;
  static constexpr int kSlots = N, kWindows = V, kChannels = Pairs ? 1 : V;
  static constexpr bool kPairs = Pairs;
  static constexpr int kMaxLanes = std::min(64, kThreads / kChannels);
  static constexpr int kPacks = Pairs ? N / 2 : N, kPackSize = Pairs ? 2 * V : V;

  // The pack that holds slot `j`, and the index of window `v`'s element in it.
  static constexpr int GetPackIndex(int j) { return j % kPacks; }
  static constexpr int GetElementIndex(int j, int v) { return Pairs ? 2 * v + j / kPacks : v; }
};

using SlotOffsets = uint32_t[kMaxSlots];

template <class T>
struct Params {
  Tensors<T> tensors;
  Regions<kMaxSlots> regions;
  bool relu;
  SlotOffsets slots[kMaxSlots] = {};  // By region.
  Partials<Accumulator<T>> partials = {};
  Tiling tiling = {};
};

// The block's resampled weights, as [rank][channel within a lane][lane].
template <class S>
using Table = Accumulator<typename S::Element>[S::kSlots][kThreads];

template <class S, class R>
ORDPOOL_DEVICE void FillTable(Table<S>& table, const Weights<R>& weights, const Tiling& tiling,
                              const ThreadCoordinates& thread, int n) {
#pragma unroll 1
  for (int i = thread.row; thread.active && i < S::kChannels * S::kSlots; i += tiling.rows) {
    const int rank = i % S::kSlots, c = i / S::kSlots;
    table[rank][c * S::kMaxLanes + thread.lane] =
        rank < n ? weights(thread.channel + c, n, rank) : 0;
  }
  __syncthreads();
}

// One thread's V windows.
template <class S, bool Relu>
class WindowGroup {
  using T = typename S::Element;
  using R = Accumulator<T>;
  using Inputs = Pack<T, S::kPackSize>;
  using L = LanesFor<T, S::kChannels>;
  static constexpr int N = S::kSlots, V = S::kWindows;

 public:
  // The windows lie at the start of `tensors`.
  ORDPOOL_DEVICE WindowGroup(const Tensors<T>& tensors, const SlotOffsets& slots, int n)
      : tensors_(tensors), slots_(slots), n_(S::kPairs ? N : n) {
#pragma unroll
    for (int j = 0; j < S::kPacks; ++j) packs_[j] = Inputs::Load(tensors.input + slots[j]);
    if constexpr (Relu) {
#pragma unroll
      for (Inputs& pack : packs_) pack.ApplyRelu();
    }
    // Empty slots are last in tie order, so they rank below a valid minus infinity.
    if (n_ == N) return;
#pragma unroll
    for (int j = 1; j < S::kPacks; ++j) {
      if (j >= n_) packs_[j] = Inputs::Broadcast(-INFINITY);
    }
  }

  ORDPOOL_DEVICE void StoreOutputs(const Table<S>& weights, int lane) const {
    R outputs[V] = {};
    ForEachSorted([&](int v, int rank, R value) {
      if (rank < n_) outputs[v] += weights[rank][GetColumn(v, lane)] * value;
    });
    Pack<T, V>::FromValues(outputs).Store(tensors_.output);
  }

  // The sums of the ranks past `n` are not meaningful.
  ORDPOOL_DEVICE void AddRankGrads(const Pack<T, V>& output_grads,
                                   R (&sums)[S::kChannels][N]) const {
    ForEachSorted(
        [&](int v, int rank, R value) { sums[v % S::kChannels][rank] += output_grads[v] * value; });
  }

  ORDPOOL_DEVICE void StoreInputGrads(const Pack<T, V>& output_grads, const Table<S>& weights,
                                      int lane) const {
    R grads[S::kPacks][S::kPackSize];
    ForEachRank([&](int v, int j, int rank) {
      const R grad = weights[rank][GetColumn(v, lane)] * output_grads[v];
      const bool has_grad = !Relu || packs_[S::GetPackIndex(j)][S::GetElementIndex(j, v)] > 0;
      grads[S::GetPackIndex(j)][S::GetElementIndex(j, v)] = has_grad ? grad : 0;
    });
#pragma unroll
    for (int j = 0; j < S::kPacks; ++j) {
      if (j == 0 || j < n_) Inputs::FromValues(grads[j]).Store(tensors_.input_grad + slots_[j]);
    }
  }

 private:
  static ORDPOOL_DEVICE int GetColumn(int v, int lane) {
    return v % S::kChannels * S::kMaxLanes + lane;
  }

  // Slot `j` of the windows from `v` on.
  ORDPOOL_DEVICE typename L::Value GetValues(int j, int v) const {
    return packs_[S::GetPackIndex(j)].template GetLanes<L>(S::GetElementIndex(j, v));
  }

  // Calls visit(window, rank, value).
  template <class F>
  ORDPOOL_DEVICE void ForEachSorted(F&& visit) const {
#pragma unroll
    for (int v = 0; v < V; v += L::kSize) {
      typename L::Value values[N];
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = GetValues(j, v);
      Sort<L>(values);
#pragma unroll
      for (int i = 0; i < N * L::kSize; ++i) visit(v + i / N, i % N, L::Get(values[i % N], i / N));
    }
  }

  // Calls visit(window, slot, rank). Ranks are counted, since a stable network would need more
  // predicate registers than there are.
  template <class F>
  ORDPOOL_DEVICE void ForEachRank(F&& visit) const {
#pragma unroll
    for (int v = 0; v < V; v += L::kSize) {
      typename L::Count ranks[N];
#pragma unroll
      for (int j = 0; j < N; ++j) {
        ranks[j] = L::MakeCount(j);
#pragma unroll
        for (int i = 0; i < j; ++i) {
          const auto outranks = L::CountIfAbove(GetValues(j, v), GetValues(i, v), false);
          ranks[i] += outranks;
          ranks[j] -= outranks;
        }
      }
#pragma unroll
      for (int i = 0; i < N * L::kSize; ++i) visit(v + i / N, i % N, L::Get(ranks[i % N], i / N));
    }
  }

  const Tensors<T>& tensors_;
  const SlotOffsets& slots_;
  const int n_;

  Inputs packs_[S::kPacks];
};

template <class S, Pass kPass>
__global__ void __launch_bounds__(kThreads, 2)
    PackedSortKernel(const __grid_constant__ Params<typename S::Element> params) {
  using T = typename S::Element;
  __shared__ Table<S> weights;
  const Tiling& tiling = params.tiling;
  const ThreadCoordinates thread = tiling.GetThreadCoordinates();
  const int index = params.regions.FindRegionOfPart(thread.part);
  const Region& region = params.regions[index];

  if constexpr (kPass != Pass::kWeightGrad) {
    FillTable<S>(weights, params.tensors.weights, tiling, thread, region.size);
  }

  Accumulator<T> rank_grads[S::kChannels][S::kSlots] = {};
  const auto pool = [&](auto relu) {
    using Windows = WindowGroup<S, decltype(relu)::value>;
    params.regions.ForEachGroup(region, tiling, thread, [&](uint64_t input, uint64_t output) {
      const Tensors<T> tensors = params.tensors.WithOffsets(input, output);
      if constexpr (kPass == Pass::kForward) {
        Windows(tensors, params.slots[index], region.size).StoreOutputs(weights, thread.lane);
      } else {
        const auto output_grads = Pack<T, S::kWindows>::Load(tensors.output_grad);
        const Windows windows(tensors, params.slots[index], region.size);
        windows.AddRankGrads(output_grads, rank_grads);
        if constexpr (kPass == Pass::kBothGrads) {
          windows.StoreInputGrads(output_grads, weights, thread.lane);
        }
      }
    });
  };
  // Two loops, so that the one without a ReLU executes no predicated ReLU instructions.
  params.relu ? pool(std::true_type{}) : pool(std::false_type{});

  if constexpr (kPass != Pass::kForward) {
    constexpr int N = S::kSlots, kChannelsPerStore = std::min(S::kChannels, N > 4 ? 2 : 4);
    __shared__ Accumulator<T> shared[kThreads][N * kChannelsPerStore | 1];
#pragma unroll
    for (int c = 0; c < S::kChannels; c += kChannelsPerStore) {
#pragma unroll
      for (int i = 0; i < N * kChannelsPerStore; ++i)
        shared[threadIdx.x][i] = rank_grads[c + i / N][i % N];
      StorePartials<N, kChannelsPerStore, kThreads>(
          shared, thread.active ? params.partials.GetRow(thread.part, thread.channel + c) : nullptr,
          params.partials.bins, region.size, thread.lane, tiling.lanes, thread.row, tiling.rows);
    }
  }
}

template <class S, Pass kPass>
void Launch(const Call& call, Queue& queue) {
  using T = typename S::Element;
  const Geometry& geometry = call.geometry;
  Params<T> params = {Tensors<T>(call), {geometry, S::kWindows / S::kChannels}, geometry.relu};
  for (int b = 0; b < params.regions.count(); ++b) {
    for (int j = 0; j < kMaxSlots; ++j)
      params.slots[b][j] = params.regions.GetSlotOffset(params.regions[b], j);
  }
  LaunchOnRegions(PackedSortKernel<S, kPass>, params, {kThreads, S::kMaxLanes, S::kChannels},
                  S::kSlots, call, queue);
}

// Whether unclipped windows of `slots` values tile contiguous rows, `pack` pairs at a time.
template <class T>
bool CanPackPairs(const Call& call, int slots, int pack) {
  const Geometry& geometry = call.geometry;
  const Axis& last = geometry.axes[kAxes - 1];
  const auto is_unclipped = [](const Axis& axis) {
    return axis.pad == 0 && axis.GetInputRange(axis.output - 1).size() == axis.window;
  };
  return Strides::ForInput(geometry).axes[kAxes - 1] == 1 && geometry.window() == slots &&
         last.window == 2 && last.stride == 2 && last.input % (2 * pack) == 0 &&
         std::all_of(geometry.axes, geometry.axes + kAxes, is_unclipped) &&
         IsAligned<T>(call, 2 * pack, pack);
}

template <class T, int N, Pass kPass>
void LaunchWidestPack(const Call& call, Queue& queue) {
  // float64 serves gradient checks, and has no vectorized variants.
  if constexpr (!std::is_same_v<T, double>) {
    // 16-byte accesses where the registers suffice.
    constexpr int kFull = 16 / sizeof(T);
    constexpr int kPack = N <= 4 ? kFull : kPass == Pass::kBothGrads ? 2 : 4;
    if (CanPackChannels<T>(call, kPack)) return Launch<Shape<T, N, kPack>, kPass>(call, queue);
    if constexpr (N <= 4 && kPass != Pass::kWeightGrad) {
      using Pairs = Shape<T, N, kFull / 2, true>;
      if (CanPackPairs<T>(call, N, Pairs::kWindows)) return Launch<Pairs, kPass>(call, queue);
    }
  }
  Launch<Shape<T, N, 1>, kPass>(call, queue);
}

template <class T, int N>
void LaunchPass(const Call& call, Queue& queue) {
  if (!call.backward) return LaunchWidestPack<T, N, Pass::kForward>(call, queue);
  if (ScattersInputGrad(call)) return LaunchWidestPack<T, N, Pass::kBothGrads>(call, queue);
  LaunchWidestPack<T, N, Pass::kWeightGrad>(call, queue);
}

}  // namespace

void RunPackedSort(const Call& call, Queue& queue) {
  VisitElementType(call.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t window = call.geometry.window();
    if (window <= 2) return LaunchPass<T, 2>(call, queue);
    if (window <= 4) return LaunchPass<T, 4>(call, queue);
    LaunchPass<T, kMaxSlots>(call, queue);
  });
}

}  // namespace ordpool::cuda

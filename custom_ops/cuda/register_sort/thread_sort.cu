// Batcher's merge-exchange sorting network, on one window of N <= 64 values per thread. For the
// input gradient, each value finds its rank by binary search in the sorted window.
//
// Cost: O(N log^2 N) comparisons per window. Invariant: ranks are looked up in tie order, so equal
// values take consecutive ranks.
#include <cmath>

#include "cuda/algorithms.cuh"
#include "cuda/register_sort/regions.cuh"
#include "cuda/runtime/rank_coefficients.cuh"
#include "cuda/runtime/tensors.cuh"

namespace ordpool::cuda {
namespace {

constexpr int kMaxSlots = kThreadSortMaxWindow, kBlock = 128, kLanes = 32,
              kMaxCounts = kThreadSortMaxCounts;

struct Params {
  UntypedTensors<float> tensors;
  Regions<kMaxSlots> regions;
  bool relu, scatters;
  int counts;  // Of top-k means, or 0.
  uint32_t channels;
  RankCoefficients<float> coefficients[kMaxCounts] = {};
  Partials<float> partials = {};
  Tiling tiling = {};
};
static_assert(sizeof(Params) <= 4096, "the limit of a kernel's parameters");

// The offsets and weights that all of a block's windows of `n` values have in common.
template <int N>
struct Tables {
  uint32_t offsets[N];
  float weights[N * kLanes];  // [rank][lane], or for top-k means [count][rank]; 0 from rank n on.

  ORDPOOL_DEVICE void Fill(const Params& params, const Region& region,
                           const ThreadCoordinates& thread) {
    const int n = region.size, index = threadIdx.x;
    if (index < N) offsets[index] = params.regions.GetSlotOffset(region, index);
    if (params.counts) {
#pragma unroll 1
      for (int i = index; i < kMaxCounts * N; i += kBlock) {
        weights[i] = i % N < n ? params.coefficients[i / N](i % N) : 0;
      }
    } else {
#pragma unroll 1
      for (int rank = thread.row; thread.active && rank < N; rank += params.tiling.rows) {
        weights[rank * kLanes + thread.lane] =
            rank < n ? params.tensors.weights(thread.channel, n, rank) : 0;
      }
    }
    __syncthreads();
  }
};

// The window at `input` in descending order, with minus infinity from `n` on.
template <int N>
ORDPOOL_DEVICE void LoadSorted(const Params& params, const Tables<N>& tables, uint64_t input, int n,
                               float (&values)[N]) {
  params.tensors.VisitElementType([&](auto element) {
    using T = decltype(element);
    const T* window = HidePointer(static_cast<const T*>(params.tensors.input) + input);
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = Pack<T, 1>::Load(window + tables.offsets[j])[0];
  });
  if (params.relu) {
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = ApplyRelu(values[j]);
  }
  if (n < N) {
#pragma unroll
    for (int j = 1; j < N; ++j) values[j] = j < n ? values[j] : -INFINITY;
  }
  Sort<OneLane<float>>(values);
}

template <int N>
__global__ void __launch_bounds__(kBlock, 4)
    ThreadSortKernel(const __grid_constant__ Params params) {
  __shared__ Tables<N> tables;
  const ThreadCoordinates thread = params.tiling.GetThreadCoordinates();
  const Region& region = params.regions[params.regions.FindRegionOfPart(thread.part)];
  tables.Fill(params, region, thread);

  params.regions.ForEachGroup(region, params.tiling, thread, [&](uint64_t input, uint64_t output) {
    const int n = HideValue(region.size);
    float sorted[N];
    LoadSorted(params, tables, input, n, sorted);
    if (!params.counts) {
      float sum = 0;
#pragma unroll
      for (int rank = 0; rank < N; ++rank) {
        if (rank < n) sum += tables.weights[rank * kLanes + thread.lane] * sorted[rank];
      }
      params.tensors.Store(params.tensors.output, output, sum);
    }
#pragma unroll 1
    for (int count = 0; count < params.counts; ++count) {
      float mean = 0;
#pragma unroll
      for (int rank = 0; rank < N; ++rank) {
        // A NaN outside the count propagates; an infinity does not.
        const float coefficient = tables.weights[count * N + rank], value = sorted[rank];
        if (coefficient != 0 || value != value) mean += coefficient * value;
      }
      params.tensors.Store(params.tensors.output, output + count * params.channels, mean);
    }
  });
}

// Returns the ranks of a window's values, which must be queried in tie order.
template <int N>
class RankFinder {
  using Bits = std::conditional_t<N <= 32, uint32_t, uint64_t>;

 public:
  // The sorted window is every kBlock'th entry of `column`.
  ORDPOOL_DEVICE explicit RankFinder(const float* column) : column_(column) {}

  ORDPOOL_DEVICE int operator()(float value) {
    const int greater = CountGreater<N>(value, 0);
    // Earlier equal values hold the ranks from `greater` on. A NaN may find no free rank.
    const Bits free_ranks = free_ & (~Bits{0} << greater);
    free_ ^= free_ranks & -free_ranks;
    const int rank = (N <= 32 ? __ffs(free_ranks) : __ffsll(free_ranks)) - 1;
    return std::min<unsigned>(rank, N - 1);
  }

 private:
  template <int Candidates>
  ORDPOOL_DEVICE int CountGreater(float value, int at_least) const {
    if constexpr (Candidates == 1) {
      return at_least;
    } else {
      constexpr int kHalf = Candidates / 2;
      if (column_[(at_least + kHalf - 1) * kBlock] > value) at_least += kHalf;
      return CountGreater<Candidates - kHalf>(value, at_least);
    }
  }

  const float* column_;
  Bits free_ = ~Bits{0};
};

// Reads the window at `input` again, and writes grad_of_rank(rank) for each value.
template <int N, class F>
ORDPOOL_DEVICE void StoreInputGrads(const Params& params, const Tables<N>& tables, uint64_t input,
                                    int n, RankFinder<N> find_rank, F&& grad_of_rank) {
  params.tensors.VisitElementType([&](auto element) {
    using T = decltype(element);
    const T* window = HidePointer(static_cast<const T*>(params.tensors.input) + input);
    T* grads = HidePointer(static_cast<T*>(params.tensors.input_grad) + input);
#pragma unroll 2
    for (int j = 0; j < n; ++j) {
      const float value = Pack<T, 1>::Load(window + tables.offsets[j])[0];
      // A ReLU does not change the ranks of positive values, which alone get a gradient.
      const float grad = grad_of_rank(find_rank(value));
      grads[tables.offsets[j]] = T(!params.relu || value > 0 ? grad : 0);
    }
  });
}

template <int N>
__global__ void __launch_bounds__(kBlock, N > 32 ? 3 : 4)
    ThreadSortGradKernel(const __grid_constant__ Params params) {
  __shared__ Tables<N> tables;
  __shared__ union {
    float columns[N][kBlock];
    float rank_grads[kBlock][N | 1];
  } shared;
  const Tiling& tiling = params.tiling;
  const ThreadCoordinates thread = tiling.GetThreadCoordinates();
  const Region& region = params.regions[params.regions.FindRegionOfPart(thread.part)];
  tables.Fill(params, region, thread);

  float rank_grads[N] = {};
  params.regions.ForEachGroup(region, tiling, thread, [&](uint64_t input, uint64_t output) {
    const int n = HideValue(region.size);
    float output_grads[kMaxCounts] = {}, sorted[N];
#pragma unroll
    for (int count = 0; count < kMaxCounts; ++count) {
      if (count > 0 && count >= params.counts) break;
      output_grads[count] =
          params.tensors.Load(params.tensors.output_grad, output + count * params.channels);
    }
    LoadSorted(params, tables, input, n, sorted);
#pragma unroll
    for (int rank = 0; rank < N; ++rank) rank_grads[rank] += output_grads[0] * sorted[rank];
    if (!params.scatters) return;

#pragma unroll
    for (int rank = 0; rank < N; ++rank) shared.columns[rank][threadIdx.x] = sorted[rank];
    const RankFinder<N> find_rank(&shared.columns[0][threadIdx.x]);
    StoreInputGrads(params, tables, input, n, find_rank, [&](int rank) {
      if (!params.counts) return tables.weights[rank * kLanes + thread.lane] * output_grads[0];
      float grad = 0;
#pragma unroll
      for (int count = 0; count < kMaxCounts; ++count) {
        grad += tables.weights[count * N + rank] * output_grads[count];
      }
      return grad;
    });
  });
  if (params.counts) return;

  __syncthreads();
#pragma unroll
  for (int rank = 0; rank < N; ++rank) shared.rank_grads[threadIdx.x][rank] = rank_grads[rank];
  StorePartials<N, 1, kBlock>(
      shared.rank_grads,
      thread.active ? params.partials.GetRow(thread.part, thread.channel) : nullptr,
      params.partials.bins, region.size, thread.lane, tiling.lanes, thread.row, tiling.rows);
}

template <int N>
void Launch(const Call& call, Queue& queue) {
  const Geometry& geometry = call.geometry;
  Params params = {
      UntypedTensors<float>(call), Regions<kMaxSlots>(geometry, 1), geometry.relu,
      ScattersInputGrad(call),     int(geometry.num_counts),        uint32_t(geometry.channels)};
  for (int count = 0; count < params.counts; ++count) {
    params.coefficients[count] =
        RankCoefficients<float>::ForCount(geometry.counts[count], geometry.window());
  }
  LaunchOnRegions(call.backward ? ThreadSortGradKernel<N> : ThreadSortKernel<N>, params,
                  {kBlock, kLanes, 1}, N, call, queue);
}

}  // namespace

void RunThreadSort(const Call& call, Queue& queue) {
  const int64_t window = call.geometry.window();
  (window <= 25 ? Launch<25> : window <= 49 ? Launch<49> : Launch<kMaxSlots>)(call, queue);
}

}  // namespace ordpool::cuda

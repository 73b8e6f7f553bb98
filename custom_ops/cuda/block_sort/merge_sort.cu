// Merge sort with merge-path partitioning, for windows of any size. Blocks sort runs of a batch of
// segments, the runs are merged pairwise in scratch memory, and a last kernel applies the ranks.
//
// Cost: O(n log n) for a window of n values, in log2(n / run size) passes over scratch memory.
// Invariant: an empty slot is item 0, so the valid values are a prefix of the sorted segment.

#include "cuda/algorithms.cuh"
#include "cuda/block_sort/segment.cuh"
#include "cuda/runtime/partial_sums.cuh"

namespace ordpool::cuda {
namespace {

constexpr int kSlotBits = 22;
static_assert(kMaxWindow <= 1 << kSlotBits);

// The largest tile within the default limit of 48 KB of shared memory.
template <class Item>
using Run = Tile<Item, (sizeof(Item) > 8 ? 11 : 12)>;

template <class T, bool Scatters>
struct Params {
  using Codec = cuda::Codec<T, Scatters ? kSlotBits : 0>;
  using Item = typename Codec::Item;

  Tensors<T> tensors;
  Windows windows;
  Partials<Accumulator<T>> partials =
      {};  // A part is a window of the batch. Forward, it has no sums.
  int64_t first_window = 0;
  int segments = 0, runs = 0;          // In the batch, and per segment.
  Item* items = nullptr;               // [segment][window size]
  Accumulator<T>* run_sums = nullptr;  // [segment][run], for the forward pass.

  // Consecutive segments are consecutive channels, which share sectors in channels-last order.
  ORDPOOL_DEVICE int64_t GetPart(int segment) const { return segment / partials.channels.size(); }
  ORDPOOL_DEVICE int64_t GetChannel(int segment) const {
    return partials.channels.begin + segment % partials.channels.size();
  }
  ORDPOOL_DEVICE Segment GetSegment(int segment) const {
    return {windows, first_window + GetPart(segment), GetChannel(segment)};
  }
  ORDPOOL_DEVICE Item* GetItems(int segment) const {
    return items + int64_t{segment} * windows.size;
  }
};

// Copies the tile to `start` in a segment of `size` items.
template <class Item>
ORDPOOL_DEVICE void StoreTile(Run<Item>& tile, Item* segment, int start, int size) {
#pragma unroll
  for (int e = 0, i = threadIdx.x; e < kItems; ++e, i += Run<Item>::kThreads) {
    if (start + i < size) segment[start + i] = tile[i];
  }
}

template <class P>
__global__ void __launch_bounds__(Run<typename P::Item>::kThreads)
    SortRunsKernel(const __grid_constant__ P params) {
  using Item = typename P::Item;
  __shared__ Run<Item> tile;
  const int index = blockIdx.x % params.segments;
  const int start = blockIdx.x / params.segments * Run<Item>::kSize;
  const Segment segment = params.GetSegment(index);
  const ThreadSlots<int64_t> slots(params.windows, start + threadIdx.x * kItems);
  Item items[kItems];
  slots.Read<typename P::Codec>(params.tensors.input + segment.corner(),
                                segment.GetValidSlots(slots.first()), params.windows.geometry.relu,
                                items);
  tile.SortRuns(items, threadIdx.x * kItems, Run<Item>::kBits);
  StoreTile(tile, params.GetItems(index), start, params.windows.size);
}

template <class Item>
struct Merge {
  const Item* source;
  Item* target;
  int size, run;  // Of a segment, and of the sorted runs in `from`.
};

// A block produces one output tile: it finds the tile's range in both runs, loads the first range
// in descending and the second in ascending order, and sorts that bitonic sequence.
template <class Item>
__global__ void __launch_bounds__(Run<Item>::kThreads) MergeKernel(const Merge<Item> merge) {
  constexpr int kSize = Run<Item>::kSize;
  __shared__ Run<Item> tile;
  __shared__ int consumed[2]
                         [2];  // [before the tile, up to its end][from the first run, the second]
  const int tiles = CeilDiv(merge.size, kSize), start = blockIdx.x % tiles * kSize;
  const int64_t segment = int64_t{blockIdx.x / tiles} * merge.size;
  const int pair = start & -2 * merge.run, pair_size = std::min(merge.size - pair, 2 * merge.run);
  const int first_size = std::min(pair_size, merge.run);
  const Item *first = merge.source + segment + pair, *second = first + first_size;

  if (threadIdx.x < 2) {
    const int count = std::min<int>(start - pair + threadIdx.x * kSize, pair_size);
    const int min_from_first = std::max(count - (pair_size - first_size), 0);
    const int from_first =
        min_from_first +
        FindPartitionPoint(std::min(count, first_size) - min_from_first, [&](int i) {
          return first[min_from_first + i] >= second[count - 1 - min_from_first - i];
        });
    consumed[threadIdx.x][0] = from_first;
    consumed[threadIdx.x][1] = count - from_first;
  }
  __syncthreads();
  Item items[kItems];
#pragma unroll
  for (int e = 0, i = threadIdx.x; e < kItems; ++e, i += Run<Item>::kThreads) {
    const int a = consumed[0][0] + i, b = consumed[0][1] + (kSize - 1 - i);
    const bool is_first = a < consumed[1][0];
    items[e] = is_first || b < consumed[1][1] ? first[is_first ? a : first_size + b] : 0;
  }
#pragma unroll
  for (int e = 0; e < kItems; ++e) tile[threadIdx.x + e * Run<Item>::kThreads] = items[e];
  tile.SortBitonic();
  StoreTile(tile, merge.target + segment, start, merge.size);
}

template <class T, bool Scatters>
__global__ void __launch_bounds__(kThreads)
    RankKernel(const __grid_constant__ Params<T, Scatters> params) {
  const int index = blockIdx.x % params.segments, run = blockIdx.x / params.segments;
  const auto ranking = MakeRanking<typename Params<T, Scatters>::Codec>(
      [items = params.GetItems(index)](int i) { return items[i]; }, params.windows.size,
      run * kThreads + threadIdx.x, params.runs * kThreads);
  const Tensors<T>& tensors = params.tensors;
  const int64_t channel = params.GetChannel(index);

  if (!Scatters && !params.partials.sums) {
    __shared__ Accumulator<T> sums[kThreads];
    sums[threadIdx.x] = ranking.ComputeWeightedSum(tensors.weights, channel);
    ReduceGroups(sums, threadIdx.x, kThreads, 1);
    if (threadIdx.x == 0) params.run_sums[int64_t{index} * params.runs + run] = sums[0];
    return;
  }
  const Segment segment = params.GetSegment(index);
  const Accumulator<T> output_grad(tensors.output_grad[segment.output()]);
  ranking.AddWeightGrad(output_grad, params.partials.GetRow(params.GetPart(index), channel),
                        params.partials.bins);
  if constexpr (Scatters) {
    ranking.ForEachSlot(
        tensors.weights, channel, output_grad, params.windows.geometry.relu,
        [&](int slot, Accumulator<T> grad) {
          tensors.input_grad[segment.corner() + params.windows.GetSlotOffset(slot)] = T(grad);
        });
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    OutputKernel(const __grid_constant__ Params<T, false> params) {
  const int segment = blockIdx.x * kThreads + threadIdx.x;
  if (segment >= params.segments) return;
  double sum = 0;
  for (int run = 0; run < params.runs; ++run) {
    sum += params.run_sums[int64_t{segment} * params.runs + run];
  }
  params.tensors.output[params.GetSegment(segment).output()] = T(Accumulator<T>(sum));
}

template <class T, bool Scatters, class Item>
void LaunchBatch(Params<T, Scatters> params, Item* merge_buffer, Queue& queue) {
  const int size = params.windows.size;
  const int64_t blocks = int64_t{params.segments} * params.runs;
  queue.Launch(SortRunsKernel<Params<T, Scatters>>, blocks, params, Run<Item>::kThreads);
  for (int run = Run<Item>::kSize; run < size; run *= 2) {
    queue.Launch(MergeKernel<Item>, blocks, Merge<Item>{params.items, merge_buffer, size, run},
                 Run<Item>::kThreads);
    std::swap(params.items, merge_buffer);
  }
  params.run_sums = reinterpret_cast<Accumulator<T>*>(merge_buffer);
  queue.Launch(RankKernel<T, Scatters>, blocks, params);
  if constexpr (!Scatters) {
    if (params.partials.sums) return;
    queue.Launch(OutputKernel<T>, CeilDiv(params.segments, kThreads), params);
  }
}

template <class T, bool Scatters>
void Launch(const Call& call, Queue& queue) {
  using Item = typename Params<T, Scatters>::Item;
  const Geometry& geometry = call.geometry;
  Params<T, Scatters> params = {Tensors<T>(call), Windows(call)};
  const Windows& windows = params.windows;
  Partials<Accumulator<T>>& partials = params.partials;
  params.runs = CeilDiv(windows.size, Run<Item>::kSize);
  partials.bins = call.backward ? windows.bins() : 0;

  const int64_t bytes = 2 * sizeof(Item) * windows.size + sizeof(Accumulator<T>) * partials.bins;
  const int64_t max_segments = std::max<int64_t>(GetScratchBudget(call) / bytes, 1);
  const int64_t slab = CeilDiv(geometry.channels, CeilDiv(geometry.channels, max_segments));
  partials.parts = std::min(max_segments / slab, windows.count);
  const int64_t items = partials.parts * slab * windows.size;
  params.items =
      reinterpret_cast<Item*>(queue.AllocateScratch<char>(partials.parts * slab * bytes));
  if (!params.items) return;
  if (call.backward) partials.sums = reinterpret_cast<Accumulator<T>*>(params.items + 2 * items);

  ForEachSlab(geometry.channels, slab, [&](Range channels) {
    partials.channels = channels;
    queue.Clear(partials.sums, partials.bytes());
    ForEachSlab(windows.count, partials.parts, [&](Range batch) {
      params.first_window = batch.begin;
      params.segments = batch.size() * channels.size();
      LaunchBatch(params, params.items + items, queue);
    });
    if (call.backward) SumPartials(partials, call, queue);
  });
}

}  // namespace

void RunMergeSort(const Call& call, Queue& queue) {
  VisitElementType(call.dtype, [&](auto element) {
    using T = decltype(element);
    (ScattersInputGrad(call) ? Launch<T, true> : Launch<T, false>)(call, queue);
  });
}

}  // namespace ordpool::cuda

// Bitonic sort of windows that fit one block's tile. A tile holds `depth` windows of `lanes`
// channels.
//
// Cost: O(n log^2 n) comparisons for a window padded to n, a power of two. Invariant: a block's
// channels are fixed, so no other block adds to its partial sums.

#include "cuda/algorithms.cuh"
#include "cuda/block_sort/segment.cuh"
#include "cuda/runtime/partial_sums.cuh"

namespace ordpool::cuda {
namespace {

// Several waves of blocks, which keeps the tail effect small.
constexpr int kBlocksPerMultiprocessor = 32;

constexpr int kTileBits = 11;
static_assert(1 << kTileBits == kBlockSortMaxWindow);

// Only the scatter of the input gradient needs each value's slot.
template <class T, bool Scatters>
using TileCodec = Codec<T, Scatters ? kTileBits : 0>;
template <class T, bool Scatters>
using SortTile = Tile<typename TileCodec<T, Scatters>::Item, kTileBits>;

template <class T>
struct Params {
  Tensors<T> tensors;
  Windows windows;
  Partials<Accumulator<T>> partials = {};  // The forward pass uses its shape, and has no sums.
  int bits = 0;                            // A segment takes 2^bits items.
  int lanes = 0, depth = 0, tiles = 0;
};

// A thread's segment within the tile, and its index among that segment's threads.
struct SegmentThread {
  int first_item, member;
  int64_t part, channel;
  bool active;

  template <class T>
  ORDPOOL_DEVICE SegmentThread(const Params<T>& params, int segment, int member)
      : first_item(segment << params.bits), member(member) {
    const Range& channels = params.partials.channels;
    part = int64_t{blockIdx.x / params.tiles} * params.depth + segment / params.lanes;
    channel =
        channels.begin + int64_t{blockIdx.x % params.tiles} * params.lanes + segment % params.lanes;
    active = segment < params.lanes * params.depth && channel < channels.end;
  }

  ORDPOOL_DEVICE bool HasWindow(const Windows& windows, int64_t first_window) const {
    return active && first_window + part < windows.count;
  }
  ORDPOOL_DEVICE Segment GetSegment(const Windows& windows, int64_t first_window) const {
    return {windows, first_window + part, channel};
  }
};

template <class T, bool Scatters>
__global__ void __launch_bounds__(SortTile<T, Scatters>::kThreads, sizeof(T) > 4 ? 2 : 4)
    BlockSortKernel(const __grid_constant__ Params<T> params) {
  using C = TileCodec<T, Scatters>;
  constexpr int kBlock = SortTile<T, Scatters>::kThreads;
  __shared__ SortTile<T, Scatters> tile;
  __shared__ int64_t outputs[kBlock];  // By segment.
  const Tensors<T>& tensors = params.tensors;
  const Windows& windows = params.windows;
  const Partials<Accumulator<T>>& partials = params.partials;
  const int members = 1 << (params.bits - kItemBits), segments = kBlock / members;

  // Consecutive threads read consecutive channels, and after the sort take consecutive ranks.
  const int thread = threadIdx.x;
  const SegmentThread reader(params, thread % segments, thread / segments);
  const SegmentThread ranker(params, thread / members, thread % members);
  const ThreadSlots<uint32_t> slots(windows, reader.member * kItems);
  const int first_read = reader.first_item + slots.first();

  const int64_t first_part = int64_t{blockIdx.x / params.tiles} * params.depth;
  for (int64_t first_window = 0; first_window + first_part < windows.count;
       first_window += partials.parts) {
    const Segment read = reader.GetSegment(windows, first_window);
    const uint32_t valid =
        reader.HasWindow(windows, first_window) ? read.GetValidSlots(slots.first()) : 0;
    typename C::Item items[kItems];
    slots.Read<C>(tensors.input + read.corner(), valid, windows.geometry.relu, items);
    __syncthreads();
    if (reader.member == 0) outputs[thread] = read.output();
    tile.SortRuns(items, first_read, params.bits);

    const auto ranking = MakeRanking<C>([&](int i) { return tile[ranker.first_item + i]; },
                                        windows.size, ranker.member, members);
    const int64_t output = outputs[thread / members];
    if constexpr (!Scatters) {
      if (!partials.sums) {
        __shared__ Accumulator<T> sums[kBlock];
        sums[thread] = ranking.ComputeWeightedSum(tensors.weights, ranker.channel);
        ReduceGroups(sums, ranker.member, members, 1);
        if (ranker.member == 0 && ranker.HasWindow(windows, first_window))
          tensors.output[output] = T(sums[thread]);
        continue;
      }
    }
    Accumulator<T> output_grad = 0;
    if (ranker.HasWindow(windows, first_window)) {
      output_grad = Accumulator<T>(tensors.output_grad[output]);
      ranking.AddWeightGrad(output_grad, partials.GetRow(ranker.part, ranker.channel),
                            partials.bins);
    }
    if constexpr (Scatters) {
      // Each gradient is passed through the tile to the thread that read its value.
      __syncthreads();
      ranking.ForEachSlot(tensors.weights, ranker.channel, output_grad, windows.geometry.relu,
                          [&](int slot, Accumulator<T> grad) {
                            tile[ranker.first_item + slot] = BitCast<Key<Accumulator<T>>>(grad);
                          });
      __syncthreads();
      slots.Write(tensors.input_grad + read.corner(), valid, [&](int e) {
        return BitCast<Accumulator<T>>(Key<Accumulator<T>>(tile.At(first_read, e)));
      });
    }
  }
}

template <class T, bool Scatters>
void Launch(const Call& call, Queue& queue) {
  using Tile = SortTile<T, Scatters>;
  const Geometry& geometry = call.geometry;
  Params<T> params = {Tensors<T>(call), Windows(call)};
  Partials<Accumulator<T>>& partials = params.partials;
  partials.bins = params.windows.bins();
  params.bits = std::max(CeilLog2(geometry.window()), kItemBits);

  // Each segment in flight has a row of partial sums.
  const int64_t row_bytes = partials.bins * sizeof(Accumulator<T>);
  const int64_t rows =
      call.backward ? std::max<int64_t>(GetScratchBudget(call) / row_bytes, 1) : INT32_MAX;
  const int64_t slab = std::min(geometry.channels, rows);
  const int64_t segments = Tile::kSize >> params.bits;
  params.lanes = CeilDiv(slab, CeilDiv(slab, segments));
  params.depth = std::min({segments / params.lanes, rows / slab, params.windows.count});
  const int64_t groups =
      std::min({CeilDiv(queue.multiprocessor_count() * kBlocksPerMultiprocessor,
                        CeilDiv(slab, params.lanes)),
                CeilDiv(params.windows.count, params.depth), rows / slab / params.depth});
  partials.parts = groups * params.depth;
  if (call.backward)
    partials.sums = queue.AllocateScratch<Accumulator<T>>(partials.parts * slab * partials.bins);

  ForEachSlab(geometry.channels, slab, [&](Range channels) {
    partials.channels = channels;
    params.tiles = CeilDiv(channels.size(), params.lanes);
    if (call.backward) queue.Clear(partials.sums, partials.bytes());
    queue.Launch(BlockSortKernel<T, Scatters>, groups * params.tiles, params, Tile::kThreads);
    if (call.backward) SumPartials(partials, call, queue);
  });
}

}  // namespace

void RunBlockSort(const Call& call, Queue& queue) {
  VisitElementType(call.dtype, [&](auto element) {
    using T = decltype(element);
    (ScattersInputGrad(call) ? Launch<T, true> : Launch<T, false>)(call, queue);
  });
}

}  // namespace ordpool::cuda

// Partitions the windows into regions in which the borders clip all windows equally. A block stays
// within one region, so its loop needs no bounds checks and resamples the weights once.
#ifndef ORDPOOL_CUDA_REGISTER_SORT_REGIONS_CUH_
#define ORDPOOL_CUDA_REGISTER_SORT_REGIONS_CUH_

#include <vector>

#include "core/resample.h"
#include "cuda/runtime/partial_sums.cuh"
#include "cuda/runtime/tiling.cuh"

namespace ordpool::cuda {

// Offsets are in elements within one sample. A group is the windows of one loop iteration.
struct Region {
  uint32_t first_part, groups;
  Divider counts[kAxes];
  uint32_t input, output;      // Of the first window.
  uint8_t size, sides[kAxes];  // Valid values per window, and along each axis.
};

// Returns the unclipped windows of `axis` as one range, and each clipped window as its own.
inline std::vector<Range> SplitByClipping(const Axis& axis) {
  std::vector<Range> ranges;
  for (int64_t o = 0; o < axis.output; o = ranges.back().end) {
    const bool is_unclipped = axis.GetInputRange(o).size() == axis.window;
    const int64_t last = is_unclipped ? (axis.input + axis.pad - axis.window) / axis.stride : o;
    ranges.push_back({o, std::min(last + 1, axis.output)});
  }
  return ranges;
}

inline int64_t CountRegions(const Geometry& geometry) {
  int64_t count = 1;
  for (const Axis& axis : geometry.axes) count *= SplitByClipping(axis).size();
  return count;
}

template <int MaxRegions>
class Regions {
 public:
  // `group_width` consecutive windows along the last axis form one group.
  Regions(const Geometry& geometry, int group_width)
      : input_(Strides::ForInput(geometry)), output_(Strides::ForOutput(geometry)) {
    for (int a = 0; a < kAxes; ++a) {
      const int windows = a == kAxes - 1 ? group_width : 1;
      input_steps_[a] = windows * geometry.axes[a].stride * input_.axes[a];
      output_steps_[a] = windows * output_.axes[a];
    }
    for (const Range& first : SplitByClipping(geometry.axes[0])) {
      for (const Range& second : SplitByClipping(geometry.axes[1])) {
        for (const Range& third : SplitByClipping(geometry.axes[2])) {
          ORDPOOL_CUDA_ASSERT(count_ < MaxRegions);
          regions_[count_++] = MakeRegion(geometry, {first, second, third}, group_width);
        }
      }
    }
  }

  int count() const { return count_; }
  ORDPOOL_INLINE const Region& operator[](int index) const { return regions_[index]; }

  // The offset of `slot`, an index in tie order, from a window's first value; 0 past the last slot.
  ORDPOOL_INLINE uint32_t GetSlotOffset(const Region& region, int slot) const {
    if (slot >= region.size) return 0;
    uint32_t offset = 0;
    for (int a = 0; a < kAxes; slot /= region.sides[a++])
      offset += slot % region.sides[a] * input_.axes[a];
    return offset;
  }

  // Assigns runs of groups to each region. Returns the number of runs, at most `max_parts`.
  int64_t AssignParts(Tiling& tiling, int lane_weights, int64_t max_parts, const Queue& queue) {
    int64_t groups = 0, parts = 0;
    for (int b = 0; b < count_; ++b) groups += regions_[b].groups;
    tiling.SplitPositions(groups, lane_weights, queue, max_parts - (count_ - 1));
    for (int b = 0; b < count_; ++b) {
      regions_[b].first_part = parts;
      parts += CeilDiv(regions_[b].groups, tiling.run);
    }
    ORDPOOL_CUDA_ASSERT(parts <= max_parts);
    return parts;
  }

  ORDPOOL_DEVICE int FindRegionOfPart(uint32_t part) const {
    int index = count_ - 1;
#pragma unroll 1
    while (regions_[index].first_part > part) --index;
    return index;
  }

  // Calls visit(input, output) with the offsets in the tensors of each of this thread's groups.
  template <class F>
  ORDPOOL_DEVICE void ForEachGroup(const Region& region, const Tiling& tiling,
                                   const ThreadCoordinates& thread, F&& visit) const {
    const uint32_t begin = (thread.part - region.first_part) * tiling.run;
    const uint32_t end = thread.active ? std::min(begin + tiling.run, region.groups) : 0;
    const uint32_t first_input = region.input + thread.channel * input_.channel;
    const uint32_t first_output = region.output + thread.channel * output_.channel;
#pragma unroll 1
    for (uint32_t group = begin + thread.row; group < end; group += tiling.rows) {
      uint32_t sample = group, input = first_input, output = first_output;
#pragma unroll
      for (int a = kAxes - 1; a >= 0; --a) {
        const uint32_t index = region.counts[a].DivMod(sample);
        input += index * input_steps_[a];
        output += index * output_steps_[a];
      }
      visit(input_.GetSampleOffset(sample) + input, output_.GetSampleOffset(sample) + output);
    }
  }

 private:
  Region MakeRegion(const Geometry& geometry, const Range (&outputs)[kAxes],
                    int group_width) const {
    Region region = {};
    region.groups = geometry.batch;
    region.size = 1;
    for (int a = 0; a < kAxes; ++a) {
      const int64_t count = outputs[a].size() / (a == kAxes - 1 ? group_width : 1);
      const Range inputs = geometry.axes[a].GetInputRange(outputs[a].begin);
      region.groups *= count;
      region.counts[a] = Divider(count);
      region.input += inputs.begin * input_.axes[a];
      region.output += outputs[a].begin * output_.axes[a];
      region.sides[a] = inputs.size();
      region.size *= inputs.size();
    }
    return region;
  }

  Strides32 input_, output_;
  uint32_t input_steps_[kAxes], output_steps_[kAxes];
  int count_ = 0;
  Region regions_[MaxRegions] = {};
};

// Launches `kernel` on all regions and reduces the weight gradient, if any. Sets `params.tiling`
// and `params.partials`. A thread sorts windows of up to `slots` values.
template <class Params>
void LaunchOnRegions(void (*kernel)(Params), Params& params, const BlockShape& shape, int slots,
                     const Call& call, Queue& queue) {
  const Geometry& geometry = call.geometry;
  auto& partials = params.partials;
  const auto plan = [&](Range channels, int64_t max_parts) {
    params.tiling = Tiling(geometry, channels, shape);
    partials.channels = channels;
    partials.parts =
        params.regions.AssignParts(params.tiling, slots * shape.lane_channels, max_parts, queue);
  };
  const auto launch = [&](Range channels, int64_t max_parts) {
    plan(channels, max_parts);
    queue.Launch(kernel, partials.parts * params.tiling.tiles, params, shape.threads);
  };
  if (!call.backward || geometry.ranks == 0) return launch({0, geometry.channels}, INT32_MAX);

  // Each region needs at least one part, so very many channels are processed in slabs.
  const int64_t rows = GetScratchBudget(call) / (geometry.ranks * sizeof(*partials.sums));
  const int64_t max_channels =
      rows / params.regions.count() / shape.lane_channels * shape.lane_channels;
  const int64_t slab = std::min(max_channels, geometry.channels);
  plan({0, slab}, rows / slab);
  const int64_t max_parts = partials.parts;
  partials.bins = geometry.ranks;
  partials.sums = queue.AllocateScratch<std::remove_pointer_t<decltype(partials.sums)>>(
      max_parts * slab * geometry.ranks);
  ForEachSlab(geometry.channels, slab, [&](Range channels) {
    launch(channels, max_parts);
    SumPartials(partials, call, queue);
  });
}

// Sums the rank gradients of the block's rows and resamples them to `ranks` weights, for `Channels`
// channels per lane. Each thread has a row of `shared`, whose odd length avoids bank conflicts.
template <int N, int Channels, int Threads, class R>
__device__ __noinline__ void StorePartials(R (*shared)[N * Channels | 1], R* sums, int ranks, int n,
                                           int lane, int lanes, int row, int rows) {
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < lanes * N * Channels; i += Threads) {
    const int first = i / (N * Channels), column = i % (N * Channels);
    R sum = 0;
#pragma unroll 8
    for (int r = 0; r < rows; ++r) sum += shared[first + r * lanes][column];
    shared[first][column] = sum;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = row; sums && i < Channels * ranks; i += rows) {
    const auto rank_grad = [&](int64_t rank) { return shared[lane][i / ranks * N + rank]; };
    sums[i] = n == ranks ? rank_grad(i % ranks) : Resample<R>(rank_grad, n, ranks, i % ranks, n);
  }
  __syncthreads();
}

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_REGISTER_SORT_REGIONS_CUH_

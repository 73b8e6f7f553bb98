// The thread layout of the register-sort and stencil kernels. A block is `rows` by `lanes` threads:
// a lane has fixed channels, and the rows divide a run of positions.
#ifndef ORDPOOL_CUDA_RUNTIME_TILING_CUH_
#define ORDPOOL_CUDA_RUNTIME_TILING_CUH_

#include "cuda/runtime/indexing.cuh"
#include "cuda/runtime/queue.cuh"
#include "cuda/simd/lanes.cuh"

namespace ordpool::cuda {

// These kernels index positions, and elements within one sample, in 31 bits. The margin is for
// indices that pass a border or are rounded up to whole strips.
inline bool Fits32BitIndexing(const Geometry& geometry) {
  const int64_t positions = std::max(geometry.input_positions(), geometry.num_counts);
  return std::max(geometry.batch, geometry.channels) * positions < INT32_MAX / 8 * 7;
}

struct Strides32 {
  uint32_t sample, channel, axes[kAxes];

  Strides32() = default;
  explicit Strides32(const Strides& wide) : sample(wide.sample), channel(wide.channel) {
    std::copy_n(wide.axes, kAxes, axes);
  }
  ORDPOOL_DEVICE uint64_t GetSampleOffset(uint32_t index) const { return uint64_t{index} * sample; }
};

inline bool IsAligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Whether the tensors can be read in packs of `input_pack` and `output_pack` elements.
template <class T>
bool IsAligned(const Call& call, int input_pack, int output_pack) {
  const size_t input = input_pack * sizeof(T), output = output_pack * sizeof(T);
  return IsAligned(call.input, input) && IsAligned(call.input_grad, input) &&
         IsAligned(call.output, output) && IsAligned(call.output_grad, output);
}

template <class T>
bool CanPackChannels(const Call& call, int pack) {
  const Geometry& geometry = call.geometry;
  return !geometry.channels_first && geometry.channels % pack == 0 &&
         IsAligned<T>(call, pack, pack);
}

// A thread's coordinates in the grid.
struct ThreadCoordinates {
  int lane, row;
  uint32_t part;           // The index of the block's run of positions.
  uint32_t first_channel;  // Of lane 0.
  uint32_t channel;        // The first of this lane.
  bool active;
};

struct BlockShape {
  int threads, max_lanes, lane_channels;
};

struct Tiling {
  Range channels;
  int lane_channels, lanes, rows, tiles;
  uint32_t run = 0;  // Positions per block.

  Tiling() = default;
  Tiling(const Geometry& geometry, Range channels, const BlockShape& shape)
      : channels(channels), lane_channels(shape.lane_channels) {
    ORDPOOL_CUDA_ASSERT(channels.size() > 0 && channels.size() % lane_channels == 0);
    const int64_t groups = channels.size() / lane_channels;
    tiles = CeilDiv(groups, geometry.channels_first ? 1 : shape.max_lanes);
    lanes = CeilDiv(groups, tiles);
    rows = shape.threads / lanes;
  }

  // Splits `positions` into at most `max_parts` runs. More blocks balance the load better, but each
  // must first load `lane_weights` weights per lane.
  void SplitPositions(int64_t positions, int lane_weights, const Queue& queue,
                      int64_t max_parts = INT32_MAX) {
    constexpr int64_t kMinPositionsPerThread = 4;
    const int64_t blocks = queue.multiprocessor_count() * std::clamp(256 / lane_weights, 8, 64);
    const int64_t parts = std::min(CeilDiv(blocks, tiles), max_parts);
    run = std::max(CeilDiv(positions, parts * rows), kMinPositionsPerThread) * rows;
  }

  ORDPOOL_DEVICE ThreadCoordinates GetThreadCoordinates() const {
    ThreadCoordinates thread;
    thread.lane = threadIdx.x % lanes;
    thread.row = threadIdx.x / lanes;
    thread.part = blockIdx.x / tiles;
    thread.first_channel = channels.begin + blockIdx.x % tiles * lanes * lane_channels;
    thread.channel = thread.first_channel + thread.lane * lane_channels;
    thread.active = thread.row < rows && thread.channel < channels.end;
    return thread;
  }
};

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_RUNTIME_TILING_CUH_

// The thread layout of the selection kernels. A plane is one channel of one sample. A block has a
// lane for each plane of its tile, and its rows divide one part of the positions.
#ifndef ORDPOOL_CUDA_SELECTION_PLANES_CUH_
#define ORDPOOL_CUDA_SELECTION_PLANES_CUH_

#include "cuda/runtime/indexing.cuh"
#include "cuda/runtime/queue.cuh"
#include "cuda/runtime/tensors.cuh"

namespace ordpool::cuda {

constexpr int kWordBits = 32;  // A thread tracks its positions with one bit each.

// key * positions + (number of later positions in tie order). The items of a plane are distinct,
// nonzero, and ordered by rank.
template <class R>
using Item = std::conditional_t<sizeof(R) == 4, uint64_t, unsigned __int128>;

// float64 needs twice the shared memory per thread.
template <class R>
constexpr int kPlaneThreads = sizeof(R) == 4 ? kThreads : kThreads / 2;

template <class R>
struct Planes {
  UntypedTensors<R> tensors;
  const uint8_t* mask;
  Strides strides;
  int64_t count, channels, tiles;
  int positions, tie_index_bits, element_bytes;
  int unused_key_bits;  // The low bits of a float that a half type leaves zero.
  bool channels_first, is_in_tie_order;
  Divider sides[kAxes], by_tiles;
  int lane_bits, row_bits;
  int parts, words;  // Blocks per tile, and words per thread.

  Planes(const Call& call, int max_lanes, const Queue& queue)
      : tensors(call),
        mask(call.mask),
        strides(Strides::ForInput(call.geometry)),
        count(call.geometry.batch * call.geometry.channels),
        channels(call.geometry.channels),
        positions(call.geometry.input_positions()),
        tie_index_bits(CeilLog2(positions)),
        element_bytes(GetElementBytes(call.dtype)),
        unused_key_bits(call.dtype == DType::kFloat16    ? 13
                        : call.dtype == DType::kBFloat16 ? 16
                                                         : 0),
        channels_first(strides.axes[kAxes - 1] == 1),
        is_in_tie_order(false) {
    for (int a = 0; a < kAxes; ++a) {
      sides[a] = Divider(call.geometry.axes[a].input);
      is_in_tie_order |= call.geometry.axes[a].input == positions;
    }

    // Short planes need many lanes to occupy all threads. Long planes use the fewest lanes that
    // fill a memory transaction, since each lane then has more histogram bins.
    constexpr int kTransactionBytes = 64;
    const int thread_bits = CeilLog2(kPlaneThreads<R>);
    const int min_lanes = channels_first ? 8 : kTransactionBytes / element_bytes;
    const int64_t lanes =
        std::min(std::max(kPlaneThreads<R> * kWordBits / positions, min_lanes), max_lanes);
    lane_bits = CeilLog2(std::min(lanes, count));
    row_bits = thread_bits - lane_bits;
    tiles = CeilDiv(count, 1 << lane_bits);
    by_tiles = Divider(tiles);

    // kMaxWords bounds the rounding error of a thread's serial sum. Splitting a tile among blocks
    // needs a reduction in scratch memory, so it is done only to occupy idle multiprocessors.
    constexpr int kMinWords = 4, kMaxWords = 16, kBlocksPerMultiprocessor = 4;
    const int64_t all_words = CeilDiv(positions, kWordBits << row_bits);
    const int64_t target_parts =
        CeilDiv(queue.multiprocessor_count() * kBlocksPerMultiprocessor, tiles);
    const int64_t useful_parts =
        std::max<int64_t>(std::min(target_parts, all_words / kMinWords), 1);
    words = std::min<int64_t>(CeilDiv(all_words, useful_parts), kMaxWords);
    parts = CeilDiv(all_words, words);
  }

  ORDPOOL_INLINE int64_t blocks() const { return tiles * parts; }
  ORDPOOL_INLINE int lanes() const { return 1 << lane_bits; }
  ORDPOOL_INLINE int rows() const { return 1 << row_bits; }

  // Consecutive blocks have consecutive channels, which share cache lines.
  ORDPOOL_DEVICE int part() const {
    uint32_t block = blockIdx.x;
    by_tiles.DivMod(block);
    return block;
  }
  ORDPOOL_DEVICE int64_t tile() const { return blockIdx.x - part() * by_tiles.divisor(); }
  ORDPOOL_DEVICE int64_t GetPlane(int lane) const { return (tile() << lane_bits) + lane; }
  ORDPOOL_DEVICE int GetThread(int lane, int row) const {
    return channels_first ? (lane << row_bits) + row : (row << lane_bits) + lane;
  }

  // Calls visit(entry, lane), in parallel, for `entries` entries of each lane that has a plane.
  template <class F>
  ORDPOOL_DEVICE void ForEachEntry(int entries, F&& visit) const {
    const int lane = threadIdx.x & (lanes() - 1);
    if (GetPlane(lane) >= count) return;
#pragma unroll 1
    for (int entry = threadIdx.x >> lane_bits; entry < entries; entry += rows()) visit(entry, lane);
  }
};

// The values that a thread has in flight. From `count` on, they repeat the first.
template <class R>
struct Batch {
  static constexpr int kSize = 8;
  int count, word, bits[kSize];
  R values[kSize];
};

// The positions of one thread: every `rows`th in its block's part of its lane's plane.
template <class R>
class ThreadPositions {
 public:
  ORDPOOL_DEVICE explicit ThreadPositions(const Planes<R>& planes) : planes_(planes) {
    const int thread = threadIdx.x;
    lane_ = planes.channels_first ? thread >> planes.row_bits : thread & (planes.lanes() - 1);
    const int row =
        planes.channels_first ? thread & (planes.rows() - 1) : thread >> planes.lane_bits;
    int64_t sample = planes.GetPlane(lane_);
    first_ = sample < planes.count
                 ? (planes.part() * planes.words * kWordBits << planes.row_bits) + row
                 : planes.positions;
    const int64_t channel = DivMod(sample, planes.channels);
    plane_offset_ = sample * planes.strides.sample + channel * planes.strides.channel;
    mask_offset_ = sample * planes.positions;
  }

  ORDPOOL_DEVICE int lane() const { return lane_; }

  // The bits of `word` that denote a position, and those that denote an unmasked one.
  ORDPOOL_DEVICE uint32_t GetPositionBits(int word) const {
    const int count =
        (planes_.positions - GetPosition(word, 0) + planes_.rows() - 1) >> planes_.row_bits;
    return count >= kWordBits ? ~0u : (1u << std::max(count, 0)) - 1;
  }
  ORDPOOL_DEVICE uint32_t GetValidBits(int word) const {
    if (!planes_.mask) return GetPositionBits(word);
    uint32_t bits = 0;
    const int count = __popc(GetPositionBits(word));
#pragma unroll 8
    for (int bit = 0; bit < count; ++bit) {
      bits |= uint32_t{__ldg(planes_.mask + mask_offset_ + GetPosition(word, bit)) != 0} << bit;
    }
    return bits;
  }

  // The offset in the input and in its gradient.
  ORDPOOL_DEVICE int64_t GetOffset(int word, int bit) const {
    return plane_offset_ + GetPosition(word, bit) * planes_.strides.axes[kAxes - 1];
  }

  ORDPOOL_DEVICE Key<R> GetKey(R value) const {
    return ToOrderedKey(value) >> planes_.unused_key_bits;
  }

  ORDPOOL_DEVICE void MakeItems(const Batch<R>& batch, Item<R> (&items)[Batch<R>::kSize]) const {
    uint32_t tie_indices[Batch<R>::kSize];
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i)
      tie_indices[i] = GetPosition(batch.word, 0) + batch.bits[i] * planes_.rows();
    if (!planes_.is_in_tie_order) {
      const Divider* sides = planes_.sides;
#pragma unroll
      for (uint32_t& tie_index : tie_indices) {
        const uint32_t third = sides[2].DivMod(tie_index), second = sides[1].DivMod(tie_index);
        tie_index += sides[0].divisor() * (second + sides[1].divisor() * third);
      }
    }
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i) {
      const uint32_t positions = planes_.positions;
      items[i] = Item<R>{GetKey(batch.values[i])} * positions + (positions - 1 - tie_indices[i]);
    }
  }

  // Calls visit(i, element) with a reference to each of the batch's elements in `tensor`.
  template <class F>
  ORDPOOL_DEVICE void ForEachElement(const Batch<R>& batch, const void* tensor, F&& visit) const {
    const uint64_t step = planes_.strides.axes[kAxes - 1] * planes_.element_bytes
                          << planes_.row_bits;
    char* first = HidePointer(static_cast<char*>(const_cast<void*>(tensor)) +
                              GetOffset(batch.word, 0) * planes_.element_bytes);
    planes_.tensors.VisitElementType([&](auto element) {
#pragma unroll
      for (int i = 0; i < batch.kSize; ++i) {
        visit(i, *reinterpret_cast<decltype(element)*>(first + uint32_t(batch.bits[i]) * step));
      }
    });
  }

  // Loads the values of the set `bits` of `word`, and calls visit(batch) for each batch of them.
  template <class F>
  ORDPOOL_DEVICE void ForEachBatch(int word, uint32_t bits, F&& visit) const {
    constexpr uint32_t kRun = (1 << Batch<R>::kSize) - 1;
#pragma unroll 1
    while (bits) {
      Batch<R> batch;
      batch.word = word;
      batch.count = __popc(bits);
      const int first = __ffs(bits) - 1;
      if ((bits >> first & kRun) == kRun) {
#pragma unroll
        for (int i = 0; i < batch.kSize; ++i) batch.bits[i] = first + i;
        bits ^= kRun << first;
      } else {
#pragma unroll
        for (int i = 0; i < batch.kSize; ++i, bits &= bits - 1)
          batch.bits[i] = bits ? __ffs(bits) - 1 : first;
      }
      ForEachElement(batch, planes_.tensors.input,
                     [&](int i, auto& element) { batch.values[i] = R(element); });
      visit(batch);
    }
  }

 private:
  ORDPOOL_DEVICE int GetPosition(int word, int bit) const {
    return first_ + ((word * kWordBits + bit) << planes_.row_bits);
  }

  const Planes<R>& planes_;
  int lane_, first_;
  int64_t plane_offset_, mask_offset_;
};

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_SELECTION_PLANES_CUH_

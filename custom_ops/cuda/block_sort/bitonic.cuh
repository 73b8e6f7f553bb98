// Bitonic sort of many runs in shared memory, four stages at a time in registers.
#ifndef ORDPOOL_CUDA_BLOCK_SORT_BITONIC_CUH_
#define ORDPOOL_CUDA_BLOCK_SORT_BITONIC_CUH_

#include "cuda/simd/ordered_keys.cuh"

namespace ordpool::cuda {

constexpr int kItemBits = 4, kItems = 1 << kItemBits;  // Per thread.

// Encodes values as unsigned items of the same order, with NaN as the maximum and 0 for an empty
// slot. The low `SlotBits` hold the value's index in tie order, which breaks ties.
template <class T, int SlotBits>
struct Codec {
  using R = Accumulator<T>;
  using Key = cuda::Key<R>;
  // A half type leaves the low 13 bits of a float unused.
  static constexpr int kKeyBits = 8 * sizeof(Key),
                       kBits = (sizeof(T) == 2 ? 19 : kKeyBits) + SlotBits;
  using Item = std::conditional_t<kBits <= 32, uint32_t,
                                  std::conditional_t<kBits <= 64, uint64_t, unsigned __int128>>;
  static constexpr int kShift = 8 * sizeof(Item) - kKeyBits;
  static constexpr Key kSign = Key{1} << (kKeyBits - 1);
  static constexpr Item kSlotMask = (Item{1} << SlotBits) - 1;

  static ORDPOOL_DEVICE Item Encode(R value, int slot) {
    return (Item{ToOrderedKey(value)} << kShift | kSlotMask) ^ (slot & kSlotMask);
  }
  static ORDPOOL_DEVICE R DecodeValue(Item item) {
    const Key key = item >> kShift;
    return BitCast<R>(Key((key & kSign ? key ^ kSign : ~key) & ~Key(kSlotMask >> kShift)));
  }
  static ORDPOOL_DEVICE int DecodeSlot(Item item) { return ~item & kSlotMask; }
};

// Orders items of more than one register with one comparison, where `Scalar` compiles to two.
template <class Item>
struct ItemOrder : Scalar<Item> {
  static ORDPOOL_DEVICE Item Min(Item a, Item b) {
    return sizeof(Item) > 4 ? a ^ b ^ Scalar<Item>::Max(b, a) : Scalar<Item>::Min(a, b);
  }
};

// The 2^Bits items of a block, in shared memory.
template <class Item, int Bits>
class Tile {
 public:
  static constexpr int kBits = Bits;
  static constexpr int kSize = 1 << kBits, kThreads = kSize / kItems;

  // One padding item after each thread's items avoids bank conflicts.
  ORDPOOL_DEVICE Item& operator[](int i) { return items_[i + (i >> kItemBits)]; }

  // Item `first + e`, where `first` is a multiple of kItems and `e` is less.
  ORDPOOL_DEVICE Item& At(int first, int e) { return (&(*this)[first])[e]; }

  // Sorts every aligned run of 2^bits items in descending order. `own_items` are the caller's items
  // from index `first` on. All threads must call it, after their last read of the tile.
  ORDPOOL_DEVICE void SortRuns(Item (&own_items)[kItems], int first, int bits) {
    Sort<ItemOrder<Item>>(own_items);
#pragma unroll
    for (int e = 0; e < kItems; ++e) At(first, e) = own_items[e];
    __syncthreads();
    // Exchanges across the low eight bits of the index stay within a warp.
#pragma unroll 1
    for (int top = kItemBits; top < bits; ++top) {
      if (top < 2 * kItemBits) {
        StartMerge<kItemBits>(top);
      } else {
        __syncthreads();
        StartMerge<kBits - kItemBits>(top);
        __syncthreads();
        Exchange<kItemBits>();
      }
      __syncwarp();
      Exchange<0>();
      __syncwarp();
    }
    __syncthreads();
  }

  // Sorts a tile whose items first descend and then ascend. All threads must call it.
  ORDPOOL_DEVICE void SortBitonic() {
    __syncthreads();
    Exchange<kBits - kItemBits>();
    __syncthreads();
    Exchange<kItemBits>();
    __syncwarp();
    Exchange<0>();
    __syncthreads();
  }

 private:
  template <int Low, int Top = 0>
  ORDPOOL_DEVICE void StartMerge(int top) {
    if (top == Low + Top) return Exchange<Low, Top, true>();
    if constexpr (Top + 1 < kItemBits) StartMerge<Low, Top + 1>(top);
  }

  // Each thread loads the items whose indices differ in the four bits from `Low` on, and runs the
  // stages that compare across bits `Low + Top` down to `Low`. The first stage of a merge compares
  // mirrored indices, so that all runs descend. All offsets from the two base addresses are
  // constant.
  template <int Low, int Top = kItemBits - 1, bool Mirrors = false>
  ORDPOOL_DEVICE void Exchange() {
    constexpr int kLow = (1 << Low) - 1, kStep = (1 << Low) + (1 << Low) / kItems;
    const int thread = threadIdx.x, index = (thread & ~kLow) << kItemBits | (thread & kLow);
    Item* const halves[2] = {&(*this)[index], &(*this)[Mirrors ? index ^ kLow : index]};
    Item items[kItems];
#pragma unroll
    for (int e = 0; e < kItems; ++e) items[e] = halves[e >> Top & 1][e * kStep];
#pragma unroll
    for (int bit = Top; bit >= 0; --bit) {
      const int flipped = Mirrors && bit == Top ? (2 << bit) - 1 : 1 << bit;
#pragma unroll
      for (int e = 0; e < kItems; ++e) {
        if (!(e >> bit & 1)) CompareExchange<ItemOrder<Item>>(items[e], items[e ^ flipped]);
      }
    }
#pragma unroll
    for (int e = 0; e < kItems; ++e) halves[e >> Top & 1][e * kStep] = items[e];
  }

  Item items_[kSize + kThreads];
};

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_BLOCK_SORT_BITONIC_CUH_

// Radix select of all of a plane's thresholds at once: the forward pass of selection. A pass builds
// a histogram of each threshold's interval of items, and narrows the interval to the bin that holds
// the threshold's rank. An item outside all intervals is added to its group's sum and not read
// again.
//
// Cost: two passes over the input, then at most (item bits / digit bits) over the remaining
// candidates. Invariant: the intervals of two thresholds are equal or disjoint. Atomics are used
// only on integers.
#include <limits>

#include "cuda/selection/thresholds.cuh"

namespace ordpool::cuda {
namespace {

// A lane has 2^GetBinBits counters, and one more for its number of valid values.
constexpr int kBlockBinBits = 12, kMaxBinBits = 9;
constexpr int kCounters = ((1 << kMaxBinBits) + 1) * ((1 << (kBlockBinBits - kMaxBinBits)) + 1);

template <class R>
ORDPOOL_INLINE int GetBinBits(const Planes<R>& planes) {
  return std::min(kBlockBinBits - planes.lane_bits, +kMaxBinBits);
}

// After the first pass, the thresholds divide the counters among them.
template <int S, class R>
ORDPOOL_INLINE int GetDigitBits(const Planes<R>& planes) {
  static_assert(S == 4 || S == 16);
  return GetBinBits(planes) - (S == 4 ? 2 : 4);
}

ORDPOOL_DEVICE int GetBitWidth(uint64_t x) { return 64 - __clzll(x); }
ORDPOOL_DEVICE int GetBitWidth(unsigned __int128 x) {
  return x >> 64 ? 64 + GetBitWidth(uint64_t(x >> 64)) : GetBitWidth(uint64_t(x));
}

// The bins of the first pass, in descending order: NaN, positive values, zero, negative values.
// A key's leading bits would spend most bins on exponents that never occur. These divide the
// magnitudes from 2^-9 to 2^7 evenly. Others share the outer bins, and take a pass or two more.
template <class R>
class FirstBins {
 public:
  ORDPOOL_DEVICE explicit FirstBins(const Planes<R>& planes) {
    constexpr int kLowestExponent = -9, kLogExponents = 4;
    constexpr int kBias = std::numeric_limits<R>::max_exponent - 1;
    const int mantissa_bits = std::numeric_limits<R>::digits - 1 - planes.unused_key_bits;
    nan_ = ~Key<R>{0} >> planes.unused_key_bits;
    zero_ = nan_ / 2 + 1;
    smallest_ = Key<R>{kBias + kLowestExponent} << mantissa_bits;
    steps_ = (1 << (GetBinBits(planes) - 1)) - 1;
    shift_ = mantissa_bits + kLogExponents - (GetBinBits(planes) - 1);
  }

  ORDPOOL_DEVICE int GetBin(Key<R> key) const {
    const Key<R> magnitude = key >= zero_ ? key - zero_ : zero_ - 1 - key;
    const int step =
        std::min<Key<R>>((std::max(magnitude, smallest_) - smallest_) >> shift_, steps_ - 1);
    const int bin = key > zero_ ? steps_ - step : key == zero_ ? steps_ + 1 : steps_ + 2 + step;
    return key == nan_ ? 0 : bin;
  }

  // The smallest key of `bin`, or for bin -1 the first past all keys.
  ORDPOOL_DEVICE Item<R> GetLowestKey(int bin) const {
    if (bin <= 0) return Item<R>{nan_} - bin;
    if (bin < steps_) return zero_ + smallest_ + (Key<R>(steps_ - bin) << shift_);
    if (bin <= steps_ + 1) return zero_ + (bin == steps_);
    const int next_step = bin - steps_ - 1;
    return next_step == steps_ ? 0 : zero_ - smallest_ - (Key<R>(next_step) << shift_);
  }

 private:
  Key<R> nan_, zero_, smallest_;
  int steps_, shift_;
};

// The state of the search for a tile's thresholds.
template <class R, int S>
struct Search {
  static constexpr int kFound = -1;

  LaneTable<Item<R>, R, S> lowest, highest;
  LaneTable<int, R, S> above;      // How many items lie above the interval.
  LaneTable<int8_t, R, S> shifts;  // From an item's distance below `highest` to its bin, or kFound.
  ThresholdRanks<R, S> thresholds;
  bool has_nan[kMaxPlaneLanes<R, S>];
};

// The range of the keys in each interval. Without it, equal or clustered values would cost a pass
// for each digit that they share. Both ends are stored as maxima, so zero initializes them.
template <class R, int S>
struct KeyRanges {
  using Word = std::conditional_t<sizeof(R) == 4, unsigned, unsigned long long>;
  LaneTable<Word, R, S, 2> ends;

  ORDPOOL_DEVICE void Include(int s, int lane, Word key) {
    atomicMax(&ends(2 * s, lane), key);
    atomicMax(&ends(2 * s + 1, lane), ~key);
  }
  ORDPOOL_DEVICE Item<R> GetHighest(int s, int lane) { return ends(2 * s, lane); }
  ORDPOOL_DEVICE Item<R> GetLowest(int s, int lane) { return Word(~ends(2 * s + 1, lane)); }
};

enum class Stage { kCounting, kLastPass, kDone };

// The global state of a tile that has several blocks. Each pass is then a separate launch, and the
// last block to finish narrows the intervals. Zero-initialized.
template <class R, int S>
struct SharedTile {
  Search<R, S> search;
  KeyRanges<R, S> keys;
  uint32_t counters[kCounters], blocks_done;
  Stage stage;
};

template <class R, int S>
using GroupSums = LaneTable<R, R, S, 2>;

template <class R, int S>
struct Params {
  Selection<R> selection;
  R gap_scale;  // A power of two for the terms of the even groups' sums, which would overflow.
  SharedTile<R, S>* tiles = nullptr;
  GroupSums<R, S>* block_sums = nullptr;
  uint32_t* candidates = nullptr;  // [block][word][thread]; null if one register holds them.
  int first_pass = 0;
};

template <class R, int S>
struct BlockMemory {
  Search<R, S> search;
  GroupSums<R, S> sums;
  R thread_sums[S][kPlaneThreads<R>];  // Of the groups between the thresholds.
  KeyRanges<R, S> keys;
  uint32_t counters[kCounters];
};

// All threads of the block must call each method.
template <class R, int S>
class BlockSearch {
  static constexpr int kBlock = kPlaneThreads<R>, kFound = Search<R, S>::kFound;

 public:
  ORDPOOL_DEVICE BlockSearch(const Params<R, S>& params, BlockMemory<R, S>& memory)
      : params_(params),
        selection_(params.selection),
        planes_(selection_.planes),
        positions_(planes_),
        memory_(memory),
        search_(memory.search) {
#pragma unroll
    for (int s = 0; s < S; ++s) memory.thread_sums[s][threadIdx.x] = 0;
    planes_.ForEachEntry(2 * S, [&](int group, int lane) { GetSum(group, lane) = 0; });
  }

  ORDPOOL_DEVICE void RunPass(int pass) {
    for (int i = threadIdx.x; i < used_counters(); i += kBlock) memory_.counters[i] = 0;
    planes_.ForEachEntry(2 * S, [&](int end, int lane) { memory_.keys.ends(end, lane) = 0; });
    __syncthreads();
#pragma unroll 1
    for (int word = 0; word < planes_.words; ++word) {
      const int64_t index = (int64_t{blockIdx.x} * planes_.words + word) * kBlock + threadIdx.x;
      if (pass == 0) {
        candidates_ = CountAll(word);
      } else {
        candidates_ =
            CountOrAccumulate(word, params_.candidates ? params_.candidates[index] : candidates_);
      }
      if (params_.candidates) params_.candidates[index] = candidates_;
    }
    __syncthreads();
  }

  // Narrows the intervals by the histograms of `pass`, and returns the stage of the next pass.
  ORDPOOL_DEVICE Stage Narrow(int pass) {
    if (pass == 0) {
      planes_.ForEachEntry(1, [&](int, int lane) {
        search_.thresholds.sizes[lane] = GetCounter(1 << GetBinBits(planes_), lane);
        search_.has_nan[lane] = GetCounter(0, lane) > 0;
      });
      search_.thresholds.Compute(selection_, search_.above);
    }
    bool is_unresolved = false;
    planes_.ForEachEntry(S,
                         [&](int s, int lane) { is_unresolved |= NarrowOne(s, lane, pass == 0); });
    return __syncthreads_or(is_unresolved) ? Stage::kCounting : Stage::kLastPass;
  }

  ORDPOOL_DEVICE void AddThreadSums() {
    planes_.ForEachEntry(S, [&](int s, int lane) {
      R sum = 0;
#pragma unroll 4
      for (int row = 0; row < planes_.rows(); ++row) {
        sum += memory_.thread_sums[s][planes_.GetThread(lane, row)];
      }
      GetSum(2 * s, lane) = sum;
    });
    __syncthreads();
  }

  // Adds this block's counts and sums to its tile's. The last block to do so gets true, and the
  // whole tile's counts, or after the last pass its sums.
  ORDPOOL_DEVICE bool ReduceAcrossBlocks(SharedTile<R, S>& tile, Stage stage) {
    AddThreadSums();
    planes_.ForEachEntry(2 * S, [&](int group, int lane) {
      params_.block_sums[blockIdx.x](group, lane) += GetSum(group, lane);
    });
    planes_.ForEachEntry(2 * S, [&](int end, int lane) {
      atomicMax(&tile.keys.ends(end, lane), memory_.keys.ends(end, lane));
    });
    for (int i = threadIdx.x; i < used_counters(); i += kBlock) {
      if (memory_.counters[i]) atomicAdd(&tile.counters[i], memory_.counters[i]);
    }
    __threadfence();
    __syncthreads();
    const uint32_t others = planes_.parts - 1;
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(&tile.blocks_done, others) == others)) {
      return false;
    }
    __threadfence();
    for (int i = threadIdx.x; i < used_counters(); i += kBlock) {
      memory_.counters[i] = atomicExch(&tile.counters[i], 0);
    }
    planes_.ForEachEntry(2 * S, [&](int end, int lane) {
      memory_.keys.ends(end, lane) = atomicExch(&tile.keys.ends(end, lane), 0);
    });
    planes_.ForEachEntry(stage == Stage::kLastPass ? 2 * S : 0, [&](int group, int lane) {
      GroupSums<R, S>* first = params_.block_sums + planes_.tile();
      double sum = 0;
#pragma unroll 4
      for (int part = 0; part < planes_.parts; ++part) {
        sum += __ldcg(&first[part * planes_.tiles](group, lane));
      }
      GetSum(group, lane) = sum;
    });
    __syncthreads();
    return true;
  }

  ORDPOOL_DEVICE void StoreResults() {
    if (selection_.residual.sizes) StoreResidual();
    if (!planes_.tensors.output) return;
    if (selection_.ranks) return StoreWeightedSums();
    planes_.ForEachEntry(selection_.num_counts, [&](int count, int lane) {
      const RankCoefficients<R> coefficients =
          selection_.GetCoefficients(count, search_.thresholds.sizes[lane]);
      R mean = search_.has_nan[lane] ? NAN : 0;
#pragma unroll 1
      for (int group = 0; group < 2 * S; ++group) {
        const int rank = search_.thresholds.GetRankInGroup(group, lane);
        if (rank >= 0 && coefficients(rank) != 0)
          mean += GetProduct(coefficients(rank), group, lane);
      }
      const int64_t offset = selection_.GetOutputOffset(count, planes_.GetPlane(lane));
      planes_.tensors.Store(planes_.tensors.output, offset, mean);
    });
  }

 private:
  // Where a warp has few lanes, an odd pitch avoids bank conflicts.
  ORDPOOL_DEVICE int counter_pitch() const { return planes_.lanes() | planes_.channels_first; }
  ORDPOOL_DEVICE int used_counters() const {
    return ((1 << GetBinBits(planes_)) + 1) * counter_pitch();
  }
  ORDPOOL_DEVICE uint32_t& GetCounter(int bin, int lane) const {
    ORDPOOL_CUDA_ASSERT(bin >= 0 && bin <= 1 << GetBinBits(planes_) &&
                        used_counters() <= kCounters);
    return memory_.counters[bin * counter_pitch() + lane];
  }
  ORDPOOL_DEVICE R& GetSum(int group, int lane) const { return memory_.sums(group, lane); }
  // `factor` times the unscaled sum of `group`.
  ORDPOOL_DEVICE R GetProduct(R factor, int group, int lane) const {
    return (group % 2 ? factor : factor / params_.gap_scale) * GetSum(group, lane);
  }
  ORDPOOL_DEVICE int GetRank(int s, int lane) const { return search_.thresholds.ranks(s, lane); }

  // Whether an interval with this shift is wider than the items of one key.
  ORDPOOL_DEVICE bool SpansKeys(int shift) const {
    return shift + GetDigitBits<S>(planes_) > planes_.tie_index_bits;
  }

  // These two return the bits of the values that the next pass must read.
  ORDPOOL_DEVICE uint32_t CountAll(int word) const {
    const FirstBins<R> bins(planes_);
    const uint32_t valid = positions_.GetValidBits(word);
    if (valid) atomicAdd(&GetCounter(1 << GetBinBits(planes_), positions_.lane()), __popc(valid));
    positions_.ForEachBatch(word, valid, [&](const Batch<R>& batch) {
#pragma unroll
      for (int i = 0; i < batch.kSize; ++i) {
        uint32_t& counter =
            GetCounter(bins.GetBin(positions_.GetKey(batch.values[i])), positions_.lane());
        if (i < batch.count) atomicAdd(&counter, 1);
      }
    });
    return valid;
  }

  ORDPOOL_DEVICE uint32_t CountOrAccumulate(int word, uint32_t bits) const {
    uint32_t candidates = 0;
    positions_.ForEachBatch(word, bits, [&](const Batch<R>& batch) {
      Item<R> items[Batch<R>::kSize];
      positions_.MakeItems(batch, items);
#pragma unroll
      for (int i = 0; i < batch.kSize && i < batch.count; ++i) {
        if (CountOrAccumulate(items[i], batch.values[i])) candidates |= 1u << batch.bits[i];
      }
    });
    return candidates;
  }

  // Returns whether `item` is still a candidate.
  ORDPOOL_DEVICE bool CountOrAccumulate(Item<R> item, R value) const {
    const int lane = positions_.lane(), s = FindFirstNotAbove(search_.lowest, lane, item);
    const Item<R> highest = search_.highest(s, lane);
    if (item > highest) {
      memory_.thread_sums[s][thread_] += value * params_.gap_scale;
      return false;
    }
    const int shift = search_.shifts(s, lane);
    if (shift == kFound) {
      GetSum(2 * s + 1, lane) = value;
      if (selection_.residual.sizes) selection_.GetSavedThreshold(s, lane) = item;
      return false;
    }
    atomicAdd(&GetCounter((s << GetDigitBits<S>(planes_)) + int((highest - item) >> shift), lane),
              1);
    if (SpansKeys(shift)) memory_.keys.Include(s, lane, positions_.GetKey(value));
    return true;
  }

  // Returns whether the interval still holds several items.
  ORDPOOL_DEVICE bool NarrowOne(int s, int lane, bool is_first) const {
    Item<R>&lowest = search_.lowest(s, lane), &highest = search_.highest(s, lane);
    int8_t& shift = search_.shifts(s, lane);
    const int rank = GetRank(s, lane);
    if (rank == search_.thresholds.sizes[lane]) {
      lowest = highest = 0;
      shift = kFound;
      return false;
    }
    if (!is_first && shift == kFound) return false;

    // Thresholds with equal intervals all use the counters of the first among them.
    int above = is_first ? 0 : search_.above(s, lane), first = s;
    while (first > 0 && GetRank(first - 1, lane) >= above) --first;
    const int bin_bits = is_first ? GetBinBits(planes_) : GetDigitBits<S>(planes_);
    const uint32_t* counters = &GetCounter(first << bin_bits, lane);
    int bin = 0;
#pragma unroll 8
    for (int i = 0, total = above; i < 1 << bin_bits; ++i) {
      total += counters[i * counter_pitch()];
      if (total <= rank) {
        above = total;
        bin = i + 1;
      }
    }
    ORDPOOL_CUDA_ASSERT(bin < 1 << bin_bits);
    search_.above(s, lane) = above;

    if (is_first) {
      const FirstBins<R> bins(planes_);
      lowest = bins.GetLowestKey(bin) * planes_.positions;
      highest = bins.GetLowestKey(bin - 1) * planes_.positions - 1;
    } else {
      highest -= Item<R>(bin) << shift;
      lowest = highest - std::min(highest - lowest, (Item<R>{1} << shift) - 1);
      if (SpansKeys(shift)) {
        lowest = std::max(lowest, memory_.keys.GetLowest(first, lane) * planes_.positions);
        highest =
            std::min(highest, (memory_.keys.GetHighest(first, lane) + 1) * planes_.positions - 1);
      }
    }
    ORDPOOL_CUDA_ASSERT(lowest <= highest);
    const bool is_unresolved = counters[bin * counter_pitch()] > 1;
    shift = is_unresolved ? std::max(GetBitWidth(highest - lowest) - GetDigitBits<S>(planes_), 0)
                          : kFound;
    return is_unresolved;
  }

  ORDPOOL_DEVICE void StoreResidual() const {
    const Residual<R>& residual = selection_.residual;
    const int ranks = selection_.ranks;
    planes_.ForEachEntry(1, [&](int, int lane) {
      residual.sizes[planes_.GetPlane(lane)] = search_.thresholds.sizes[lane];
    });
    // Weight k has all of group 2k, and of each threshold the part that `Resample` gives it.
    planes_.ForEachEntry(ranks, [&](int k, int lane) {
      const int n = search_.thresholds.sizes[lane];
      R sum = GetProduct(R(ranks) / n, 2 * k, lane);
#pragma unroll 1
      for (int s = 0; s <= k; ++s) {
        const int start = GetRank(s, lane) * ranks;
        const int overlap = std::min(start + ranks, (k + 1) * n) - std::max(start, k * n);
        if (overlap > 0) sum += GetProduct(R(overlap) / n, 2 * s + 1, lane);
      }
      residual.weight_factors[planes_.GetPlane(lane) * ranks + k] = n ? sum : 0;
    });
  }

  ORDPOOL_DEVICE void StoreWeightedSums() const {
    __syncthreads();
    planes_.ForEachEntry(2 * S, [&](int group, int lane) {
      const int rank = search_.thresholds.GetRankInGroup(group, lane);
      if (rank < 0) return;
      const int64_t channel = planes_.GetPlane(lane) % planes_.channels;
      const R weight = planes_.tensors.weights(channel, search_.thresholds.sizes[lane], rank);
      GetSum(group, lane) = GetProduct(weight, group, lane);
    });
    __syncthreads();
    planes_.ForEachEntry(1, [&](int, int lane) {
      R sum = 0;
      for (int group = 0; group < 2 * S; ++group) sum += GetSum(group, lane);
      planes_.tensors.Store(planes_.tensors.output, planes_.GetPlane(lane), sum);
    });
  }

  const Params<R, S>& params_;
  const Selection<R>& selection_;
  const Planes<R>& planes_;
  const ThreadPositions<R> positions_;
  BlockMemory<R, S>& memory_;
  Search<R, S>& search_;
  const int thread_ = HideValue(threadIdx.x);
  uint32_t candidates_ = 0;
};

template <class R, int S>
ORDPOOL_DEVICE void CopyByBlock(const Search<R, S>& source, Search<R, S>& target) {
#pragma unroll 4
  for (size_t i = threadIdx.x; i < sizeof source / sizeof(uint64_t); i += kPlaneThreads<R>) {
    reinterpret_cast<uint64_t*>(&target)[i] = reinterpret_cast<const uint64_t*>(&source)[i];
  }
}

template <class R, int S>
__global__ void __launch_bounds__(kPlaneThreads<R>, 3)
    RadixSelectKernel(const __grid_constant__ Params<R, S> params) {
  __shared__ BlockMemory<R, S> memory;
  SharedTile<R, S>* tile = params.tiles ? params.tiles + params.selection.planes.tile() : nullptr;
  Stage stage = tile ? tile->stage : Stage::kCounting;
  if (stage == Stage::kDone) return;
  if (tile) CopyByBlock(tile->search, memory.search);

  BlockSearch<R, S> block(params, memory);
#pragma unroll 1
  for (int pass = params.first_pass;; ++pass) {
    block.RunPass(pass);
    if (tile && !block.ReduceAcrossBlocks(*tile, stage)) return;
    if (stage == Stage::kLastPass) break;
    stage = block.Narrow(pass);
    if (tile) {
      CopyByBlock(memory.search, tile->search);
      if (threadIdx.x == 0) tile->stage = stage;
      return;
    }
  }
  if (!tile) block.AddThreadSums();
  if (tile && threadIdx.x == 0) tile->stage = Stage::kDone;
  block.StoreResults();
}

template <class R, int S>
int64_t GetReductionBytes(const Planes<R>& planes) {
  if (planes.parts == 1) return 0;
  return planes.tiles * sizeof(SharedTile<R, S>) + planes.blocks() * sizeof(GroupSums<R, S>);
}

}  // namespace

template <class R, int S>
int64_t GetSearchScratchBytes(const Planes<R>& planes) {
  if (planes.parts == 1 && planes.words == 1) return 0;
  return GetReductionBytes<R, S>(planes) +
         planes.blocks() * planes.words * kPlaneThreads<R> * sizeof(uint32_t);
}

template <class R, int S>
void FindThresholds(const Selection<R>& selection, char* scratch, Queue& queue) {
  const Planes<R>& planes = selection.planes;
  Params<R, S> params = {selection, R{1} / (2 << CeilLog2(planes.positions))};
  if (GetSearchScratchBytes<R, S>(planes)) {
    params.candidates = reinterpret_cast<uint32_t*>(scratch + GetReductionBytes<R, S>(planes));
  }
  int launches = 1;
  if (planes.parts > 1) {
    params.tiles = reinterpret_cast<SharedTile<R, S>*>(scratch);
    params.block_sums = reinterpret_cast<GroupSums<R, S>*>(params.tiles + planes.tiles);
    queue.Clear(scratch, GetReductionBytes<R, S>(planes));
    // The worst case. The blocks of a finished tile return immediately.
    const int item_bits = 8 * sizeof(R) - planes.unused_key_bits + planes.tie_index_bits;
    launches = 1 + CeilDiv(item_bits, GetDigitBits<S>(planes)) + 1;
  }
  for (; params.first_pass < launches; ++params.first_pass) {
    queue.Launch(RadixSelectKernel<R, S>, planes.blocks(), params, kPlaneThreads<R>);
  }
}

template int64_t GetSearchScratchBytes<float, kMinThresholds>(const Planes<float>&);
template int64_t GetSearchScratchBytes<float, kMaxThresholds>(const Planes<float>&);
template int64_t GetSearchScratchBytes<double, kMaxThresholds>(const Planes<double>&);
template void FindThresholds<float, kMinThresholds>(const Selection<float>&, char*, Queue&);
template void FindThresholds<float, kMaxThresholds>(const Selection<float>&, char*, Queue&);
template void FindThresholds<double, kMaxThresholds>(const Selection<double>&, char*, Queue&);

}  // namespace ordpool::cuda

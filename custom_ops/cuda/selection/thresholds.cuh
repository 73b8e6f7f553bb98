// The thresholds that split a plane's ranking into groups of equal weight. Group 2s is the values
// between thresholds s - 1 and s, and group 2s + 1 is threshold s. Unused thresholds, which always
// include the last, have rank n and item 0.
#ifndef ORDPOOL_CUDA_SELECTION_THRESHOLDS_CUH_
#define ORDPOOL_CUDA_SELECTION_THRESHOLDS_CUH_

#include "cuda/algorithms.cuh"
#include "cuda/runtime/rank_coefficients.cuh"
#include "cuda/selection/planes.cuh"

namespace ordpool::cuda {

// The two numbers of thresholds that the kernels are compiled for.
constexpr int kMinThresholds = 4, kMaxThresholds = kSelectionMaxRanks;

// The forward pass's results that the backward pass reads.
template <class R>
struct Residual {
  Item<R>* thresholds;  // [threshold][plane], where the rank is below n.
  R* weight_factors;    // [plane][weight]: the output's derivative by each weight.
  int* sizes;           // [plane]: n.
};

// One launch: all the weights of ordinal pooling, or some of the counts of top-k means.
template <class R>
struct Selection {
  Planes<R> planes;
  Residual<R> residual;  // Null where no backward pass follows.
  int ranks;
  int64_t all_counts, first_count = 0;
  int num_counts = 0;
  TopCount counts[kMaxThresholds] = {};

  ORDPOOL_DEVICE RankCoefficients<R> GetCoefficients(int count, int n) const {
    return RankCoefficients<R>::ForCount(counts[count], n);
  }

  // The rank at which weight or count `index` changes, or n.
  ORDPOOL_DEVICE int GetThresholdRank(int index, int n) const {
    if (index < num_counts) return GetCoefficients(index, n).threshold;
    return index + 1 < ranks && n > 0 ? GetWeightBoundary(index + 1, ranks, n).covered_count() - 1
                                      : n;
  }

  ORDPOOL_DEVICE int64_t GetOutputOffset(int count, int64_t plane) const {
    const int64_t channel = DivMod(plane, planes.channels);
    return (plane * all_counts + first_count + count) * planes.channels + channel;
  }

  ORDPOOL_DEVICE Item<R>& GetSavedThreshold(int threshold, int lane) const {
    return residual.thresholds[(first_count + threshold) * planes.count + planes.GetPlane(lane)];
  }
};

// The number of lanes that fit the shared memory.
template <class R, int S>
constexpr int kMaxPlaneLanes = sizeof(R) == 8        ? 8
                               : S == kMinThresholds ? 32
                                                     : 16;

// `PerThreshold` values for each of the S thresholds of each lane of a block.
template <class T, class R, int S, int PerThreshold = 1>
struct LaneTable {
  T values[S * PerThreshold][kMaxPlaneLanes<R, S>];

  ORDPOOL_DEVICE T& operator()(int entry, int lane) {
    ORDPOOL_CUDA_ASSERT(entry >= 0 && entry < S * PerThreshold && lane < (kMaxPlaneLanes<R, S>));
    return values[entry][lane];
  }
};

// The ranks of each lane's thresholds, in ascending order.
template <class R, int S>
struct ThresholdRanks {
  int sizes[kMaxPlaneLanes<R, S>];
  LaneTable<int, R, S> ranks;

  // Computes `ranks` from `sizes`. All threads of the block must call it.
  ORDPOOL_DEVICE void Compute(const Selection<R>& selection, LaneTable<int, R, S>& unsorted) {
    const Planes<R>& planes = selection.planes;
    __syncthreads();
    planes.ForEachEntry(S, [&](int index, int lane) {
      unsorted(index, lane) = selection.GetThresholdRank(index, sizes[lane]);
    });
    __syncthreads();
    planes.ForEachEntry(S, [&](int index, int lane) {
      const int rank = unsorted(index, lane);
      int sorted_index = 0;
#pragma unroll
      for (int other = 0; other < S; ++other) {
        sorted_index += unsorted(other, lane) < rank + (other < index);
      }
      ORDPOOL_CUDA_ASSERT(sorted_index < S - 1 || rank == sizes[lane]);
      ranks(sorted_index, lane) = rank;
    });
    __syncthreads();
  }

  // Returns a rank in `group`, or -1 if it is empty. Of equal thresholds, the first holds the
  // value.
  ORDPOOL_DEVICE int GetRankInGroup(int group, int lane) {
    const int previous = group < 2 ? -1 : ranks(group / 2 - 1, lane);
    const int rank = ranks(group / 2, lane) - 1 + group % 2;
    return previous < rank && rank < sizes[lane] ? rank : -1;
  }
};

// The first of a lane's S descending `items` that is not above `item`. The last is 0.
template <int S, class R>
ORDPOOL_DEVICE int FindFirstNotAbove(LaneTable<Item<R>, R, S>& items, int lane, Item<R> item) {
  int index = 0;
#pragma unroll
  for (int step = S / 2; step > 0; step /= 2) {
    if (items(index + step - 1, lane) > item) index += step;
  }
  return index;
}

// `FindThresholds` is the forward pass. It writes the output, if there is one.
template <class R, int S>
int64_t GetSearchScratchBytes(const Planes<R>& planes);
template <class R, int S>
void FindThresholds(const Selection<R>& selection, char* scratch, Queue& queue);

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_SELECTION_THRESHOLDS_CUH_

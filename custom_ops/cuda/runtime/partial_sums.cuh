// Deterministic reductions across threads and blocks: the order of the additions is fixed.
#ifndef ORDPOOL_CUDA_RUNTIME_PARTIAL_SUMS_CUH_
#define ORDPOOL_CUDA_RUNTIME_PARTIAL_SUMS_CUH_

#include "cuda/runtime/indexing.cuh"
#include "cuda/runtime/queue.cuh"
#include "cuda/simd/lanes.cuh"

namespace ordpool::cuda {

// Tree reduction. Threads `step` apart form groups of `members`, a power of two; each group's
// entries of `shared` are summed into that of member 0. All threads of the block must call it.
template <class R>
ORDPOOL_DEVICE void ReduceGroups(R* shared, int member, int members, int step) {
  __syncthreads();
  while (members /= 2) {
    if (member < members) shared[threadIdx.x] += shared[threadIdx.x + members * step];
    __syncthreads();
  }
}

// The scratch bytes that a pass may plan with. Only the minimum for one window can exceed it.
inline int64_t GetScratchBudget(const Call& call) {
  return std::max<int64_t>(CountInputElements(call.geometry) * GetElementBytes(call.dtype) / 2,
                           1 << 20);
}

// The weight gradient of `channels` before its final reduction, as sums[part][channel][bin]. A
// rank's gradient is the mean of bins / ranks consecutive bins.
template <class R>
struct Partials {
  R* sums;
  int64_t parts;
  Range channels;
  int bins;

  ORDPOOL_DEVICE R* GetRow(int64_t part, int64_t channel) const {
    return sums + (part * channels.size() + channel - channels.begin) * bins;
  }
  size_t bytes() const { return parts * channels.size() * bins * sizeof(R); }
};

// Reduces `partials`, in place, to the weight gradient. Channel ranges must ascend between calls.
template <class R>
void SumPartials(const Partials<R>& partials, const Call& call, Queue& queue);

// Calls `visit` with consecutive ranges of at most `size` indices that cover [0, count).
template <class F>
void ForEachSlab(int64_t count, int64_t size, F&& visit) {
  for (int64_t i = 0; i < count; i += size) visit(Range{i, std::min(i + size, count)});
}

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_RUNTIME_PARTIAL_SUMS_CUH_

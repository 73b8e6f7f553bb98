// The entry points of the kernel families, and the sizes that they are compiled for. dispatch.cu
// chooses among them. All require a nonempty input.
#ifndef ORDPOOL_CUDA_ALGORITHMS_CUH_
#define ORDPOOL_CUDA_ALGORITHMS_CUH_

#include "cuda/runtime/indexing.cuh"
#include "cuda/runtime/queue.cuh"

namespace ordpool::cuda {

// A sort computes the output or both gradients. It writes the input gradient only where one window
// covers the input, and not at all if windows overlap.
inline bool ScattersInputGrad(const Call& call) {
  return call.backward && !HasOverlap(call.geometry);
}

// register_sort/. Both need `Fits32BitIndexing` and no mask. The limits apply to the ranks
// and to `CountRegions` too.
constexpr int kPackedSortMaxWindow = 9;
void RunPackedSort(const Call& call, Queue& queue);
constexpr int kThreadSortMaxWindow = 64, kThreadSortMaxCounts = 4;
void RunThreadSort(const Call& call, Queue& queue);

// block_sort/. `RunBlockSort` needs offsets within a window to fit 32 bits.
constexpr int kBlockSortMaxWindow = 2048;
void RunBlockSort(const Call& call, Queue& queue);
void RunMergeSort(const Call& call, Queue& queue);

// selection/. Global pooling only. Writes the whole input gradient.
constexpr int kSelectionMaxRanks = 16;
void RunSelection(const Call& call, Queue& queue);
int64_t GetSelectionResidualBytes(const Geometry& geometry, DType dtype);

// gather/. The part of the input gradient that a sort does not write. A stencil needs
// `Fits32BitIndexing` and at most two spatial axes, and has no float64 kernel. It
// tabulates weights for window / 2 consecutive sizes of clipped windows along an axis.
template <int RowWindow, int RowStride, int ColumnWindow, int ColumnStride>
void RunStencilGather(const Call& call, Queue& queue);
void RunGeneralGather(const Call& call, Queue& queue);
void ClearUncoveredInputGrad(const Call& call, Queue& queue);

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_ALGORITHMS_CUH_

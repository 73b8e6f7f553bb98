// Chooses the algorithms for a call. Every condition that decides between two of them is here.
#include <array>

#include "cuda/algorithms.cuh"
#include "cuda/dispatch.h"
#include "cuda/register_sort/regions.cuh"

namespace ordpool::cuda {
namespace {

using Algorithm = void (*)(const Call&, Queue&);

// Below this a sort is no slower than selection, whose residual would approach the input's size.
constexpr int kSelectionMinValuesPerRank = 16;

// The offset of a window's last value from its first, in elements.
int64_t GetWindowExtent(const Geometry& geometry) {
  const Strides strides = Strides::ForInput(geometry);
  int64_t extent = 0;
  for (int a = 0; a < kAxes; ++a) extent += (geometry.axes[a].window - 1) * strides.axes[a];
  return extent;
}

Algorithm ChooseAlgorithm(const Call& call) {
  const Geometry& geometry = call.geometry;
  const int64_t window = geometry.window(), slots = std::max(window, geometry.ranks);
  if (!call.mask && Fits32BitIndexing(geometry) && slots <= kThreadSortMaxWindow) {
    // Only explicit padding makes more regions than a window has values.
    const int64_t size = std::max(slots, CountRegions(geometry));
    if (size <= kPackedSortMaxWindow && geometry.kind == Kind::kOrdinal) return RunPackedSort;
    if (size <= kThreadSortMaxWindow && geometry.num_counts <= kThreadSortMaxCounts &&
        call.dtype != DType::kFloat64) {
      return RunThreadSort;
    }
  }
  // Top-k means have no ranks, so they always meet this condition.
  if (geometry.global && geometry.ranks <= kSelectionMaxRanks &&
      window >= kSelectionMinValuesPerRank * geometry.ranks) {
    return RunSelection;
  }
  if (window <= kBlockSortMaxWindow && GetWindowExtent(geometry) <= UINT32_MAX) return RunBlockSort;
  return RunMergeSort;
}

struct Stencil {
  std::array<int64_t, 4> shape;  // The window and stride of the rows, then of the columns.
  Algorithm algorithm;
};

template <int... Shape>
constexpr Stencil kStencil = {{Shape...}, RunStencilGather<Shape...>};

constexpr Stencil kStencils[] = {kStencil<1, 1, 3, 1>, kStencil<1, 1, 3, 2>, kStencil<2, 1, 2, 1>,
                                 kStencil<3, 1, 3, 1>, kStencil<3, 2, 3, 2>, kStencil<5, 1, 5, 1>,
                                 kStencil<5, 2, 5, 2>};

// False only under explicit padding.
bool HasFewClippedSizes(const Axis& axis) {
  const int64_t min_size =
      std::min(axis.GetInputRange(0).size(), axis.GetInputRange(axis.output - 1).size());
  return std::min(axis.window - 1, axis.input) - min_size < axis.window / 2;
}

// For the part of the input gradient that a sort does not write.
Algorithm ChooseGather(const Call& call) {
  if (!HasOverlap(call.geometry)) return ClearUncoveredInputGrad;
  const auto& [depth, rows, columns] = call.geometry.axes;
  if (depth.input * depth.window == 1 && HasFewClippedSizes(rows) && HasFewClippedSizes(columns) &&
      call.dtype != DType::kFloat64 && Fits32BitIndexing(call.geometry)) {
    const std::array shape = {rows.window, rows.stride, columns.window, columns.stride};
    for (const Stencil& stencil : kStencils) {
      if (stencil.shape == shape) return stencil.algorithm;
    }
  }
  return RunGeneralGather;
}

void ClearResults(const Call& call, Queue& queue) {
  const Geometry& geometry = call.geometry;
  const int element_bytes = GetElementBytes(call.dtype), weight_bytes = std::max(element_bytes, 4);
  if (call.backward) {
    queue.Clear(call.weight_grad, geometry.weight_rows() * geometry.ranks * weight_bytes);
  } else {
    queue.Clear(call.output, geometry.output_elements() * element_bytes);
  }
}

}  // namespace

// Location pooling needs no kernel: it has no sort, so XLA fuses its built-in ops.
bool Supports(Kind kind, bool) { return kind == Kind::kOrdinal || kind == Kind::kTopKMeans; }

// Ignores the mask. Small planes that use selection only if masked therefore select in both passes.
int64_t ResidualBytes(const Geometry& geometry, DType dtype) {
  const bool uses_selection =
      CountInputElements(geometry) > 0 && ChooseAlgorithm({geometry, dtype}) == RunSelection;
  return uses_selection ? GetSelectionResidualBytes(geometry, dtype) : 0;
}

std::string Run(const Call& call, void* stream, const Allocate& allocate) {
  Queue queue(static_cast<cudaStream_t>(stream), allocate);
  if (CountInputElements(call.geometry) == 0) {
    ClearResults(call, queue);
  } else {
    const Algorithm algorithm = ChooseAlgorithm(call);
    if (call.backward && algorithm != RunSelection) ChooseGather(call)(call, queue);
    algorithm(call, queue);
  }
  return queue.error();
}

}  // namespace ordpool::cuda

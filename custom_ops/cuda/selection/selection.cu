// Top-k means and global pooling with few ranks, by selection. The forward pass finds the
// thresholds between groups of equal weight; the backward pass, here, finds each value's group by
// binary search.
//
// Cost: log2(thresholds) comparisons per value. Invariant: the thresholds' items are in descending
// order, and the last is 0.

#include "cuda/runtime/partial_sums.cuh"
#include "cuda/selection/thresholds.cuh"

namespace ordpool::cuda {
namespace {

template <class R>
struct Params {
  Selection<R> selection;
  R* weight_grads;  // [plane][weight], which may be the residual's `weight_factors`.
};

// Each lane's thresholds, and the input gradient of each of its groups.
template <class R, int S>
struct GroupGrads {
  LaneTable<Item<R>, R, S> items;
  LaneTable<R, R, S, 2> grads;

  // All threads of the block must call it.
  ORDPOOL_DEVICE void Fill(const Params<R>& params) {
    const Selection<R>& selection = params.selection;
    const Planes<R>& planes = selection.planes;
    const UntypedTensors<R>& tensors = planes.tensors;
    __shared__ ThresholdRanks<R, S> thresholds;
    __shared__ LaneTable<int, R, S> unsorted;
    __shared__ LaneTable<RankCoefficients<R>, R, S> count_grads;

    planes.ForEachEntry(1, [&](int, int lane) {
      thresholds.sizes[lane] = selection.residual.sizes[planes.GetPlane(lane)];
    });
    thresholds.Compute(selection, unsorted);
    planes.ForEachEntry(selection.num_counts, [&](int count, int lane) {
      const R grad = tensors.Load(tensors.output_grad,
                                  selection.GetOutputOffset(count, planes.GetPlane(lane)));
      const auto [threshold, before, at, after] =
          selection.GetCoefficients(count, thresholds.sizes[lane]);
      count_grads(count, lane) = {threshold, before * grad, at * grad, after * grad};
    });
    planes.ForEachEntry(S, [&](int s, int lane) {
      int first = s;  // Of equal thresholds, only the first is saved.
      const int rank = thresholds.ranks(s, lane);
      while (first > 0 && thresholds.ranks(first - 1, lane) == rank) --first;
      items(s, lane) = rank < thresholds.sizes[lane] ? selection.GetSavedThreshold(first, lane) : 0;
    });
    __syncthreads();
    planes.ForEachEntry(2 * S, [&](int group, int lane) {
      const int rank = thresholds.GetRankInGroup(group, lane);
      if (rank < 0) return;
      const int64_t plane = planes.GetPlane(lane);
      R grad = 0;
      if (selection.ranks) {
        grad = tensors.Load(tensors.output_grad, plane) *
               tensors.weights(plane % planes.channels, thresholds.sizes[lane], rank);
      }
#pragma unroll 1
      for (int count = 0; count < selection.num_counts; ++count) {
        grad += count_grads(count, lane)(rank);
      }
      grads(group, lane) = grad;
    });
    __syncthreads();
  }
};

template <class R, int S>
__global__ void __launch_bounds__(kPlaneThreads<R>, 3)
    SelectionGradKernel(const __grid_constant__ Params<R> params) {
  const Selection<R>& selection = params.selection;
  const Planes<R>& planes = selection.planes;
  const UntypedTensors<R>& tensors = planes.tensors;
  planes.ForEachEntry(planes.part() == 0 ? selection.ranks : 0, [&](int k, int lane) {
    const int64_t plane = planes.GetPlane(lane), index = plane * selection.ranks + k;
    const R grad = tensors.Load(tensors.output_grad, plane);
    params.weight_grads[index] =
        selection.residual.sizes[plane] ? selection.residual.weight_factors[index] * grad : 0;
  });
  __shared__ GroupGrads<R, S> groups;
  groups.Fill(params);

  const ThreadPositions<R> positions(planes);
  const int lane = positions.lane();
#pragma unroll 1
  for (int word = 0; word < planes.words; ++word) {
    const uint32_t valid = positions.GetValidBits(word);
    positions.ForEachBatch(word, valid, [&](const Batch<R>& batch) {
      Item<R> items[Batch<R>::kSize];
      R grads[Batch<R>::kSize];
      positions.MakeItems(batch, items);
#pragma unroll
      for (int i = 0; i < batch.kSize; ++i) {
        const int s = FindFirstNotAbove(groups.items, lane, items[i]);
        grads[i] = groups.grads(2 * s + (items[i] == groups.items(s, lane)), lane);
      }
      if (S == kMaxThresholds && selection.first_count > 0) {
        positions.ForEachElement(batch, tensors.input_grad,
                                 [&](int i, auto& grad) { grads[i] += R(grad); });
      }
      positions.ForEachElement(batch, tensors.input_grad,
                               [&](int i, auto& grad) { grad = grads[i]; });
    });
#pragma unroll 1
    for (uint32_t masked = positions.GetPositionBits(word) & ~valid; masked; masked &= masked - 1) {
      tensors.Store(tensors.input_grad, positions.GetOffset(word, __ffs(masked) - 1), 0);
    }
  }
}

// The end offset of each array of a `Residual`, in bytes.
template <class R>
struct ResidualLayout {
  int64_t thresholds, weight_factors, sizes;

  explicit ResidualLayout(const Geometry& geometry) {
    const int64_t planes = geometry.batch * geometry.channels;
    const int64_t per_plane = geometry.ranks ? geometry.ranks - 1 : geometry.num_counts;
    thresholds = planes * per_plane * sizeof(Item<R>);
    weight_factors = thresholds + planes * geometry.ranks * sizeof(R);
    sizes = CeilDiv(weight_factors + planes * sizeof(int), sizeof(Item<R>)) * sizeof(Item<R>);
  }

  Residual<R> GetPointers(char* bytes) const {
    if (!bytes) return {};
    return {reinterpret_cast<Item<R>*>(bytes), reinterpret_cast<R*>(bytes + thresholds),
            reinterpret_cast<int*>(bytes + weight_factors)};
  }
};

template <class R, int S>
void Launch(const Call& call, Queue& queue) {
  const Geometry& geometry = call.geometry;
  const Planes<R> planes(call, kMaxPlaneLanes<R, S>, queue);
  const ResidualLayout<R> layout(geometry);

  // A backward pass without a residual recomputes it in scratch memory.
  const bool searches = !call.backward || !call.residual;
  const int64_t own_bytes = !call.backward  ? 0
                            : call.residual ? layout.weight_factors - layout.thresholds
                                            : layout.sizes;
  const int64_t bytes = own_bytes + (searches ? GetSearchScratchBytes<R, S>(planes) : 0);
  char* const scratch = bytes ? queue.AllocateScratch<char>(bytes) : nullptr;
  if (bytes && !scratch) return;
  const Residual<R> residual =
      layout.GetPointers(call.backward && searches ? scratch : static_cast<char*>(call.residual));
  Params<R> params = {{planes, residual, int(geometry.ranks), geometry.num_counts},
                      searches ? residual.weight_factors : reinterpret_cast<R*>(scratch)};

  Selection<R>& selection = params.selection;
  do {
    selection.num_counts = std::min<int64_t>(geometry.num_counts - selection.first_count,
                                             S == kMinThresholds ? S : S - 1);
    std::copy_n(geometry.counts + selection.first_count, selection.num_counts, selection.counts);
    if (searches) FindThresholds<R, S>(selection, scratch + own_bytes, queue);
    if (call.backward) {
      queue.Launch(SelectionGradKernel<R, S>, planes.blocks(), params, kPlaneThreads<R>);
    }
    selection.first_count += selection.num_counts;
  } while (selection.first_count < geometry.num_counts);

  if (call.backward && geometry.ranks) {
    SumPartials<R>({params.weight_grads, geometry.batch, {0, geometry.channels}, selection.ranks},
                   call, queue);
  }
}

// The last threshold is unused, so it can represent the last weight or a mean of all values.
bool FitsMinThresholds(const Geometry& geometry) {
  const auto takes_all = [](const TopCount& count) {
    return count.rule != ORDPOOL_RULE_FIXED && count.numerator == count.denominator;
  };
  const bool has_mean =
      std::any_of(geometry.counts, geometry.counts + geometry.num_counts, takes_all);
  return std::max(geometry.ranks, geometry.num_counts + !has_mean) <= kMinThresholds;
}

}  // namespace

int64_t GetSelectionResidualBytes(const Geometry& geometry, DType dtype) {
  return dtype == DType::kFloat64 ? ResidualLayout<double>(geometry).sizes
                                  : ResidualLayout<float>(geometry).sizes;
}

void RunSelection(const Call& call, Queue& queue) {
  if (call.dtype == DType::kFloat64) return Launch<double, kMaxThresholds>(call, queue);
  if (FitsMinThresholds(call.geometry)) return Launch<float, kMinThresholds>(call, queue);
  Launch<float, kMaxThresholds>(call, queue);
}

}  // namespace ordpool::cuda

// Tree reduction of the blocks' partial weight gradients, in O(terms) work for each output.
// Invariant: the order of the additions depends only on the shapes.
#include <vector>

#include "cuda/runtime/partial_sums.cuh"

namespace ordpool::cuda {
namespace {

// to[i] = sum over t of from[i * output_stride + t * term_stride], divided by `divisor`.
template <class R>
struct Sum {
  const R* source;
  R* target;
  int64_t outputs, output_stride, terms, term_stride;
  R divisor = 1;
  bool adds_to_result = false;
  int lanes = 0;  // Outputs per block.
};

template <class R>
__global__ void __launch_bounds__(kThreads) SumKernel(const Sum<R> sum) {
  __shared__ R shared[kThreads];
  const int member = threadIdx.x / sum.lanes, members = kThreads / sum.lanes;
  const int64_t i = int64_t{blockIdx.x} * sum.lanes + threadIdx.x % sum.lanes;
  R total = 0;
  if (i < sum.outputs) {
#pragma unroll 8
    for (int64_t t = member; t < sum.terms; t += members) {
      total += sum.source[i * sum.output_stride + t * sum.term_stride];
    }
  }
  shared[threadIdx.x] = total;
  ReduceGroups(shared, member, members, sum.lanes);
  if (member == 0 && i < sum.outputs) {
    sum.target[i] = shared[threadIdx.x] / sum.divisor + (sum.adds_to_result ? sum.target[i] : 0);
  }
}

}  // namespace

template <class R>
void SumPartials(const Partials<R>& partials, const Call& call, Queue& queue) {
  const Geometry& geometry = call.geometry;
  R* const sums = partials.sums;
  const int64_t channels = partials.channels.size(), bins = partials.bins;
  const int64_t rows = geometry.shared_weights ? 1 : channels,
                bins_per_rank = bins / geometry.ranks;

  // Over parts and channels in place, then over each rank's bins. The last step writes the result.
  std::vector<Sum<R>> steps{{sums, sums, channels * bins, 1, partials.parts, channels * bins}};
  if (rows < channels) steps.push_back({sums, sums, bins, 1, channels, bins});
  if (bins_per_rank > 1)
    steps.push_back(
        {sums, sums, rows * geometry.ranks, bins_per_rank, bins_per_rank, 1, R(bins_per_rank)});
  const int64_t first_row = geometry.shared_weights ? 0 : partials.channels.begin;
  steps.back().target = static_cast<R*>(call.weight_grad) + first_row * geometry.ranks;
  steps.back().adds_to_result = geometry.shared_weights && partials.channels.begin > 0;

  for (Sum<R>& step : steps) {
    const int min_lanes = step.term_stride == 1 ? 1 : 4;
    step.lanes = std::max<int64_t>(int64_t{kThreads} >> CeilLog2(step.terms / 8), min_lanes);
    queue.Launch(SumKernel<R>, CeilDiv(step.outputs, step.lanes), step);
  }
}

template void SumPartials(const Partials<float>&, const Call&, Queue&);
template void SumPartials(const Partials<double>&, const Call&, Queue&);

}  // namespace ordpool::cuda

// The input gradient of overlapping windows of any geometry, by rank counting: a value's rank is
// the number of values above it.
//
// Cost: for each input, one comparison with every value of the windows that cover it, shared along
// the last axis. Invariant: a thread writes only its own inputs' gradients, so no atomics are
// needed. A ReLU does not change the ranks of positive values, which alone get a gradient.

#include "cuda/algorithms.cuh"
#include "cuda/runtime/tensors.cuh"
#include "cuda/runtime/tiling.cuh"

namespace ordpool::cuda {
namespace {

template <class T>
struct GatherParams {
  Tensors<T> tensors;
  Geometry geometry;
  Strides input, output;
  int64_t elements;
};

// V channels of one input position, and their gradient from the windows that cover it.
template <class T, int V>
class InputRanker {
 public:
  ORDPOOL_DEVICE InputRanker(const GatherParams<T>& params, int64_t element)
      : params_(params),
        values_(params.tensors.input + element),
        own_values_(Pack<T, V>::Load(values_)) {
    const Geometry& geometry = params.geometry;
    if (!geometry.channels_first) channel_ = DivMod(element, geometry.channels);
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) coordinates_[a] = DivMod(element, geometry.axes[a].input);
    if (geometry.channels_first) channel_ = DivMod(element, geometry.channels);
    output_grad_ = params.tensors.output_grad + element * params.output.sample +
                   channel_ * params.output.channel;
  }

  ORDPOOL_DEVICE Pack<T, V> ComputeGradient() const {
    const Axis* axes = params_.geometry.axes;
    const int64_t* strides = params_.output.axes;
    const Range first = axes[0].GetOutputRange(coordinates_[0]),
                second = axes[1].GetOutputRange(coordinates_[1]);
    const Range third = axes[2].GetOutputRange(coordinates_[2]);
    Accumulator<T> sums[V] = {};
    for (int64_t o0 = first.begin; o0 < first.end; ++o0) {
      for (int64_t o1 = second.begin; o1 < second.end; ++o1) {
        AddAlongLastAxis(GetSpan(0, o0), GetSpan(1, o1), third,
                         output_grad_ + o0 * strides[0] + o1 * strides[1], sums);
      }
    }
    if (params_.geometry.relu) own_values_.ApplyReluGrad(sums);
    return Pack<T, V>::FromValues(sums);
  }

 private:
  // A range of positions relative to this input's.
  struct Span {
    int begin, end;
  };

  ORDPOOL_DEVICE Span GetSpan(int a, int64_t o) const {
    const Range inputs = params_.geometry.axes[a].GetInputRange(o);
    return {int(inputs.begin - coordinates_[a]), int(inputs.end - coordinates_[a])};
  }

  // Updates the ranks incrementally, by the values that enter and leave the sliding window.
  ORDPOOL_DEVICE void AddAlongLastAxis(Span first, Span second, Range outputs, const T* output_grad,
                                       Accumulator<T> (&sums)[V]) const {
    const int cross_section = (first.end - first.begin) * (second.end - second.begin);
    const int start = GetSpan(2, outputs.begin).begin;
    Span counted = {start, start};
    float ranks[V] = {};  // Exact, since kMaxWindow is below 2^23.
    for (int64_t o = outputs.begin; o < outputs.end; ++o) {
      const auto output_grads = Pack<T, V>::Load(output_grad + o * params_.output.axes[2]);
      const Span window = GetSpan(2, o);
      Count(first, second, {counted.begin, window.begin}, -1, ranks);
      Count(first, second, {counted.end, window.end}, 1, ranks);
      counted = window;
      const int n = cross_section * (window.end - window.begin);
#pragma unroll
      for (int v = 0; v < V; ++v) {
        sums[v] += params_.tensors.weights(channel_ + v, n, ranks[v]) * output_grads[v];
      }
    }
  }

  // Adds `sign` for each value in the three spans that ranks above this input.
  ORDPOOL_DEVICE void Count(Span first, Span second, Span third, float sign,
                            float (&ranks)[V]) const {
    const int64_t* strides = params_.input.axes;
#pragma unroll 1
    for (int d2 = third.begin; d2 < third.end; ++d2) {
#pragma unroll 1
      for (int d0 = first.begin; d0 < first.end; ++d0) {
        const int first_later = d2 < 0 ? second.end : d2 > 0 ? second.begin : d0 < 0;
        const T* line = values_ + d0 * strides[0] + d2 * strides[2];
        CountLine<true>(line, {second.begin, first_later}, sign, ranks);
        CountLine<false>(line, {first_later, second.end}, sign, ranks);
      }
    }
  }

  template <bool Earlier>
  ORDPOOL_DEVICE void CountLine(const T* line, Span span, float sign, float (&ranks)[V]) const {
#pragma unroll 2
    for (int d1 = span.begin; d1 < span.end; ++d1) {
      const auto others = Pack<T, V>::Load(line + d1 * params_.input.axes[1]);
#pragma unroll
      for (int v = 0; v < V; ++v) ranks[v] += sign * RanksAbove(others[v], own_values_[v], Earlier);
    }
  }

  const GatherParams<T>& params_;
  const T *values_, *output_grad_;
  Pack<T, V> own_values_;
  int64_t channel_ = 0, coordinates_[kAxes];
};

template <class T, int V>
__global__ void __launch_bounds__(kThreads, 2)
    GatherKernel(const __grid_constant__ GatherParams<T> params) {
  const int64_t element = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * V;
  if (element >= params.elements) return;
  InputRanker<T, V>(params, element).ComputeGradient().Store(params.tensors.input_grad + element);
}

template <class T, int V>
void Launch(const Call& call, Queue& queue) {
  const Geometry& geometry = call.geometry;
  const GatherParams<T> params = {Tensors<T>(call), geometry, Strides::ForInput(geometry),
                                  Strides::ForOutput(geometry), CountInputElements(geometry)};
  queue.Launch(GatherKernel<T, V>, CeilDiv(params.elements / V, kThreads), params);
}

}  // namespace

void RunGeneralGather(const Call& call, Queue& queue) {
  VisitElementType(call.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kPack = 16 / sizeof(T);
    (CanPackChannels<T>(call, kPack) ? Launch<T, kPack> : Launch<T, 1>)(call, queue);
  });
}

}  // namespace ordpool::cuda

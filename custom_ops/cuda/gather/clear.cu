// Zeroes the gradient of the inputs that no window covers. Clearing the whole tensor would add
// almost half to the traffic of 2x2 pooling, so the margins are cleared separately.

#include "cuda/algorithms.cuh"
#include "cuda/runtime/tensors.cuh"

namespace ordpool::cuda {
namespace {

// `rows` ranges of `width` elements, `pitch` apart.
template <class T>
struct StridedRange {
  T* first;
  int64_t rows, width, pitch;
};

template <class T>
__global__ void __launch_bounds__(kThreads) ClearKernel(const StridedRange<T> range) {
  int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t column = DivMod(row, range.width);
  if (row < range.rows) range.first[row * range.pitch + column] = T(0.f);
}

template <class T>
void Launch(const Call& call, Queue& queue) {
  const Geometry& geometry = call.geometry;
  const int64_t elements = CountInputElements(geometry);
  const auto has_gaps = [](const Axis& axis) {
    return axis.stride > axis.window && axis.output > 1;
  };
  if (call.mask || std::any_of(geometry.axes, geometry.axes + kAxes, has_gaps)) {
    return queue.Clear(call.input_grad, elements * sizeof(T));
  }
  const Strides strides = Strides::ForInput(geometry);
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = geometry.axes[a];
    const int64_t covered = axis.GetInputRange(axis.output - 1).end * strides.axes[a];
    const int64_t pitch = axis.input * strides.axes[a];
    if (covered == pitch) continue;
    const StridedRange<T> margin = {static_cast<T*>(call.input_grad) + covered, elements / pitch,
                                    pitch - covered, pitch};
    queue.Launch(ClearKernel<T>, CeilDiv(margin.rows * margin.width, kThreads), margin);
  }
}

}  // namespace

void ClearUncoveredInputGrad(const Call& call, Queue& queue) {
  VisitElementType(call.dtype, [&](auto element) { Launch<decltype(element)>(call, queue); });
}

}  // namespace ordpool::cuda

// The tensors of a call, as kernel parameters.
#ifndef ORDPOOL_CUDA_RUNTIME_TENSORS_CUH_
#define ORDPOOL_CUDA_RUNTIME_TENSORS_CUH_

#include "core/resample.h"
#include "cuda/simd/pack.cuh"

namespace ordpool::cuda {

// Calls `visit` with a value of the element type.
template <class F>
void VisitElementType(DType dtype, F&& visit) {
  switch (dtype) {
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    case DType::kFloat16:
      return visit(__half{});
    case DType::kBFloat16:
      return visit(__nv_bfloat16{});
  }
}

// Not inlined: most windows need no resampling, and every copy costs compile time.
template <class R>
static __device__ __noinline__ R ResampleWeight(const R* row, int ranks, int n, int rank) {
  return Resample<R>([row](int64_t k) { return row[k]; }, ranks, n, rank, n);
}

// The weights of a call.
template <class R>
class Weights {
 public:
  explicit Weights(const Call& call)
      : values_(static_cast<const R*>(call.weights)),
        ranks_(call.geometry.ranks),
        row_stride_(call.geometry.shared_weights ? 0 : ranks_) {}

  // The weight of `rank` among `n` valid values.
  ORDPOOL_DEVICE R operator()(int64_t channel, int n, int rank) const {
    return n == ranks_ ? __ldg(GetRow(channel) + rank)
                       : ResampleWeight(GetRow(channel), ranks_, n, rank);
  }

  // Loads the weight of every `step`th rank from `first` on, and zeros from rank `n` on.
  template <int N>
  ORDPOOL_DEVICE void Load(int64_t channel, int n, int first, int step, R (&weights)[N]) const {
    const R* row = HidePointer(GetRow(channel));
    if (n == ranks_) {
#pragma unroll
      for (int i = 0, rank = first; i < N; ++i, rank += step) {
        weights[i] = rank < n ? __ldg(row + rank) : 0;
      }
    } else {
#pragma unroll
      for (int i = 0, rank = first; i < N; ++i, rank += step) {
        weights[i] = rank < n ? ResampleWeight(row, ranks_, n, rank) : 0;
      }
    }
  }

 private:
  ORDPOOL_DEVICE const R* GetRow(int64_t channel) const { return values_ + channel * row_stride_; }

  const R* values_;
  int ranks_, row_stride_;
};

// The tensors of a call.
template <class T>
struct Tensors {
  const T *input, *output_grad;
  T *output, *input_grad;
  Weights<Accumulator<T>> weights;

  explicit Tensors(const Call& call)
      : input(static_cast<const T*>(call.input)),
        output_grad(static_cast<const T*>(call.output_grad)),
        output(static_cast<T*>(call.output)),
        input_grad(static_cast<T*>(call.input_grad)),
        weights(call) {}

  // A copy whose input and output pointers are advanced by these element offsets.
  ORDPOOL_DEVICE Tensors WithOffsets(uint64_t first_input, uint64_t first_output) const {
    Tensors advanced = *this;
    advanced.input = HidePointer(input + first_input);
    advanced.input_grad = HidePointer(input_grad + first_input);
    advanced.output = HidePointer(output + first_output);
    advanced.output_grad = HidePointer(output_grad + first_output);
    return advanced;
  }
};

// `Tensors` for kernels that are compiled once for all element types that accumulate in R.
template <class R>
struct UntypedTensors {
  const void *input, *output_grad;
  void *output, *input_grad;
  Weights<R> weights;
  DType dtype;

  explicit UntypedTensors(const Call& call)
      : input(call.input),
        output_grad(call.output_grad),
        output(call.backward ? nullptr : call.output),
        input_grad(call.input_grad),
        weights(call),
        dtype(call.dtype) {}

  // Calls `visit` with a value of the element type.
  template <class F>
  ORDPOOL_DEVICE void VisitElementType(F&& visit) const {
    if constexpr (sizeof(R) == 4) {
      if (dtype == DType::kFloat16) return visit(__half{});
      if (dtype == DType::kBFloat16) return visit(__nv_bfloat16{});
    }
    visit(R{});
  }

  ORDPOOL_DEVICE R Load(const void* tensor, int64_t offset) const {
    R value = 0;
    VisitElementType(
        [&](auto element) { value = R(static_cast<const decltype(element)*>(tensor)[offset]); });
    return value;
  }
  ORDPOOL_DEVICE void Store(void* tensor, int64_t offset, R value) const {
    VisitElementType([&](auto element) {
      using T = decltype(element);
      static_cast<T*>(tensor)[offset] = T(value);
    });
  }
};

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_RUNTIME_TENSORS_CUH_

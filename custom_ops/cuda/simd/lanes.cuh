// Lane models: comparisons of one value, or of two half-precision values in one instruction.
#ifndef ORDPOOL_CUDA_SIMD_LANES_CUH_
#define ORDPOOL_CUDA_SIMD_LANES_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <type_traits>

#include "core/sorting_network.h"

#define ORDPOOL_DEVICE __device__ __forceinline__

namespace ordpool::cuda {

// The type of the weights and of all arithmetic on elements of type T.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Whether `other` ranks above `value`. False for a NaN, so a count of these stays in range.
template <class R>
ORDPOOL_DEVICE bool RanksAbove(R other, R value, bool other_is_earlier) {
  return other_is_earlier ? other >= value : other > value;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasPackedMinMax = false;
#else
constexpr bool kHasPackedMinMax = true;
#endif

// The scalar lane model for `Sort` and for rank counting. Counts are floating-point numbers, so
// that their additions use the FMA pipe while comparisons occupy the ALU.
template <class R>
struct OneLane : Scalar<R> {
  using Count = float;
  static constexpr int kSize = 1;

  static ORDPOOL_DEVICE Count MakeCount(int n) { return n; }
  static ORDPOOL_DEVICE Count CountIfAbove(R other, R value, bool other_is_earlier) {
    return RanksAbove(other, value, other_is_earlier);
  }
  static ORDPOOL_DEVICE Count AddIf(bool condition, Count increment, Count count) {
    return fmaf(MakeCount(condition), increment, count);
  }
  template <class Number>
  static ORDPOOL_DEVICE Number Get(Number number, int) {
    return number;
  }

#if __CUDA_ARCH__ >= 800
  // Unlike fmaxf and fminf, these propagate NaN.
  static ORDPOOL_DEVICE R Max(R a, R b) {
    if constexpr (sizeof(R) == 4) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return sizeof(R) == 4 ? a : Scalar<R>::Max(a, b);
  }
  static ORDPOOL_DEVICE R Min(R a, R b) {
    if constexpr (sizeof(R) == 4) asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return sizeof(R) == 4 ? a : Scalar<R>::Min(a, b);
  }
#endif
};

// A ReLU that propagates NaN.
template <class R>
ORDPOOL_DEVICE R ApplyRelu(R value) {
  return OneLane<R>::Max(0, value);
}

template <class T>
struct TwoLanes {
  using Value = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  using Count = Value;
  static constexpr int kSize = 2;

  static ORDPOOL_DEVICE Value FromFloats(float low, float high) {
    if constexpr (std::is_same_v<T, __half>) {
      return __floats2half2_rn(low, high);
    } else {
      return __floats2bfloat162_rn(low, high);
    }
  }
  static ORDPOOL_DEVICE Count MakeCount(int n) { return FromFloats(n, n); }
  static ORDPOOL_DEVICE Count CountIfAbove(Value other, Value value, bool other_is_earlier) {
    return other_is_earlier ? __hge2(other, value) : __hgt2(other, value);
  }
  static ORDPOOL_DEVICE Count AddIf(bool condition, Count increment, Count count) {
    return MakeCount(condition) * increment + count;
  }
  static ORDPOOL_DEVICE float Get(Value pair, int lane) {
    return lane ? __high2float(pair) : __low2float(pair);
  }
  static ORDPOOL_DEVICE Value Max(Value a, Value b) { return __hmax2_nan(a, b); }
  static ORDPOOL_DEVICE Value Min(Value a, Value b) { return __hmin2_nan(a, b); }
};

// The widest lane model for a pack of V channels.
template <class T, int V>
using LanesFor = std::conditional_t<sizeof(T) == 2 && V % 2 == 0 && kHasPackedMinMax, TwoLanes<T>,
                                    OneLane<Accumulator<T>>>;

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_SIMD_LANES_CUH_

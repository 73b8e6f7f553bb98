// Index arithmetic for launchers and kernels.
#ifndef ORDPOOL_CUDA_RUNTIME_INDEXING_CUH_
#define ORDPOOL_CUDA_RUNTIME_INDEXING_CUH_

#include <cassert>

#include "core/geometry.h"

// Active in host code, and in kernels that run on the emulator.
#ifdef __CUDA_ARCH__
#define ORDPOOL_CUDA_ASSERT(condition) static_cast<void>(0)
#else
#define ORDPOOL_CUDA_ASSERT(condition) assert(condition)
#endif

namespace ordpool::cuda {

ORDPOOL_INLINE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int CeilLog2(int64_t n) {
  int bits = 0;
  while (int64_t{1} << bits < n) ++bits;
  return bits;
}

// Divides numbers below 2^31 by multiplication (Granlund and Montgomery).
class Divider {
 public:
  Divider() = default;
  explicit Divider(uint32_t divisor)
      : divisor_(divisor),
        shift_(CeilLog2(divisor)),
        magic_((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1) {
    ORDPOOL_CUDA_ASSERT(divisor <= INT32_MAX);
  }

  ORDPOOL_INLINE uint32_t divisor() const { return divisor_; }

  // Leaves the quotient in `n` and returns the remainder.
  ORDPOOL_INLINE uint32_t DivMod(uint32_t& n) const {
    const uint32_t dividend = n;
    n = (static_cast<uint32_t>(uint64_t{n} * magic_ >> 32) + n) >> shift_;
    return dividend - n * divisor_;
  }

 private:
  uint32_t divisor_, shift_, magic_;
};

// DivMod for 64-bit operands, by hardware division.
ORDPOOL_INLINE int64_t DivMod(int64_t& n, int64_t divisor) {
  const int64_t dividend = n;
  n = static_cast<uint64_t>(n) / static_cast<uint64_t>(divisor);
  return dividend - n * divisor;
}

// The strides of a tensor, in elements.
struct Strides {
  int64_t sample, channel, axes[kAxes];

  static Strides ForInput(const Geometry& geometry) { return Compute(geometry, &Axis::input); }
  static Strides ForOutput(const Geometry& geometry) {
    Strides strides = Compute(geometry, &Axis::output);
    if (geometry.num_counts) strides.sample *= geometry.num_counts;
    return strides;
  }

 private:
  static Strides Compute(const Geometry& geometry, int64_t Axis::* size) {
    Strides strides;
    int64_t step = geometry.channels_first ? 1 : geometry.channels;
    for (int a = kAxes - 1; a >= 0; --a) {
      strides.axes[a] = step;
      step *= geometry.axes[a].*size;
    }
    strides.channel = geometry.channels_first ? step : 1;
    strides.sample = geometry.channels_first ? step * geometry.channels : step;
    return strides;
  }
};

inline int64_t CountInputElements(const Geometry& geometry) {
  return geometry.batch * geometry.channels * geometry.input_positions();
}

inline int GetElementBytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

inline bool HasOverlap(const Geometry& geometry) {
  return geometry.axes[0].overlaps() || geometry.axes[1].overlaps() || geometry.axes[2].overlaps();
}

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_RUNTIME_INDEXING_CUH_

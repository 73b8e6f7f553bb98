// Order-preserving integer keys for floating-point values.
#ifndef ORDPOOL_CUDA_SIMD_ORDERED_KEYS_CUH_
#define ORDPOOL_CUDA_SIMD_ORDERED_KEYS_CUH_

#include <cstring>
#include <type_traits>

#include "cuda/simd/lanes.cuh"

namespace ordpool::cuda {

template <class To, class From>
ORDPOOL_DEVICE To BitCast(const From& source) {
  static_assert(sizeof(To) == sizeof(From));
  To target;
  memcpy(static_cast<void*>(&target), &source, sizeof target);
  return target;
}

template <class R>
using Key = std::conditional_t<sizeof(R) == 4, uint32_t, uint64_t>;

// Maps `value` to an unsigned integer of the same order. NaN maps to the maximum, and nothing to 0.
template <class R>
ORDPOOL_DEVICE Key<R> ToOrderedKey(R value) {
  constexpr Key<R> kSign = Key<R>{1} << (8 * sizeof(R) - 1);
  const Key<R> bits = BitCast<Key<R>>(value + R{0});  // Minus zero ties with zero.
  const Key<R> if_negative = std::make_signed_t<Key<R>>(bits) >> (8 * sizeof(R) - 1);
  return value != value ? ~Key<R>{0} : bits ^ (if_negative | kSign);
}

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_SIMD_ORDERED_KEYS_CUH_

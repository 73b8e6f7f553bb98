// Maps floating-point values to signed integer keys with the same order.
#ifndef ORDPOOL_CPU_SIMD_ORDERED_KEYS_H_
#define ORDPOOL_CPU_SIMD_ORDERED_KEYS_H_

#include "cpu/simd/lanes.h"

namespace ordpool::cpu {

// The keys of the infinities are more than `kMaxWindow` from the ends of the integers' range.
template <class T>
class OrderedKeys {
  using L = Lanes<T>;
  using Value = typename L::Value;
  using Index = typename L::Index;

 public:
  // Adding zero maps -0, and subnormals in flush-to-zero mode, to the key of 0.
  static ORDPOOL_INLINE Index FromValues(Value values) {
    return FlipNegative((Index)(values + T{0}));
  }
  static ORDPOOL_INLINE Value ToValues(Index keys) { return (Value)FlipNegative(keys); }

 private:
  static ORDPOOL_INLINE Index FlipNegative(Index bits) {
    return bits ^ (Index)((typename L::Bits)(bits >> (8 * sizeof(T) - 1)) >> 1);
  }
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SIMD_ORDERED_KEYS_H_

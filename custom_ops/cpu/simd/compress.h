// Compress-store: writes the selected lanes of a vector contiguously.
#ifndef ORDPOOL_CPU_SIMD_COMPRESS_H_
#define ORDPOOL_CPU_SIMD_COMPRESS_H_

#include "cpu/simd/load_store.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace ordpool::cpu {

// For each bit mask of selected lanes, the shuffle that moves them to the front. Each lane has
// `Parts` units of the shuffle.
template <int Count, int Parts>
struct PackingShuffles {
  uint8_t at[1 << Count][Count * Parts] = {};
  constexpr PackingShuffles() {
    for (int bits = 0; bits < 1 << Count; ++bits) {
      for (int unit = 0, packed = 0; unit < Count * Parts; ++unit) {
        if (bits >> unit / Parts & 1) at[bits][packed++] = unit;
      }
    }
  }
};
template <int Count, int Parts>
inline constexpr PackingShuffles<Count, Parts> kPackingShuffles{};

// Writes the `selected` lanes at `to` and returns their end. May overwrite a whole vector.
template <class T>
ORDPOOL_INLINE T* Compress(typename Lanes<T>::Mask selected, typename Lanes<T>::Value values,
                           T* to) {
  using L = Lanes<T>;
#if ORDPOOL_VECTOR_BYTES == 64
  // The form that compresses straight to memory is very slow on some processors.
  if constexpr (L::kSingle)
    Store(to, _mm512_mask_compress_ps(values, selected, values));
  else
    Store(to, _mm512_mask_compress_pd(values, selected, values));
  return to + __builtin_popcount(selected);
#elif ORDPOOL_VECTOR_BYTES == 32
  const int bits =
      L::kSingle ? _mm256_movemask_ps((__m256)selected) : _mm256_movemask_pd((__m256d)selected);
  const __m256i shuffle =
      _mm256_cvtepu8_epi32(_mm_loadu_si64(kPackingShuffles<L::kCount, sizeof(T) / 4>.at[bits]));
  Store(to, (typename L::Value)_mm256_permutevar8x32_ps((__m256)values, shuffle));
  return to + __builtin_popcount(bits);
#elif defined(__aarch64__)
  // One sum gives the lanes' bits and, above those, their number.
  const auto sum = vaddvq_u32((uint32x4_t)(selected & ((1 << L::Iota()) + (1 << L::kCount))));
  const uint8_t* bytes = kPackingShuffles<L::kCount, sizeof(T)>.at[sum % (1 << L::kCount)];
  const uint8x16_t shuffle = vld1q_u8(bytes);
  Store(to, (typename L::Value)vqtbl1q_u8((uint8x16_t)values, shuffle));
  return to + (sum >> L::kCount);
#else
  Unrolled<L::kCount>([&](int lane) {
    *to = values[lane];
    to -= selected[lane];
  });
  return to;
#endif
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SIMD_COMPRESS_H_

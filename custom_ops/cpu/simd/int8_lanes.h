// Vectors of int8, and conversions to and from float. With AVX-512 they keep the width of AVX2,
// because the models that are served in int8 have as few as 8 channels.
#ifndef ORDPOOL_CPU_SIMD_INT8_LANES_H_
#define ORDPOOL_CPU_SIMD_INT8_LANES_H_

#include "cpu/simd/lanes.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace ordpool::cpu {

constexpr int kInt8Lanes = ORDPOOL_VECTOR_BYTES > 16 ? 32 : 16;
using Int8Row = Vector<int8_t, kInt8Lanes>;

// A group is the part of a row that fills a vector when it is widened to 32 bits.
constexpr int kGroupLanes = kInt8Lanes / 4;
using IntGroup = Vector<int32_t, kGroupLanes>;
using FloatGroup = Vector<float, kGroupLanes>;

// An `L` of core/sorting_network.h, for vectors of any width.
struct ElementwiseOrder {
  template <class V>
  static ORDPOOL_INLINE V Max(V a, V b) {
    return a > b ? a : b;
  }
  template <class V>
  static ORDPOOL_INLINE V Min(V a, V b) {
    return a < b ? a : b;
  }
#if ORDPOOL_VECTOR_BYTES > 16
  // GCC would compare and blend.
  static ORDPOOL_INLINE FloatGroup Max(FloatGroup a, FloatGroup b) { return _mm256_max_ps(a, b); }
  static ORDPOOL_INLINE FloatGroup Min(FloatGroup a, FloatGroup b) { return _mm256_min_ps(a, b); }
#else
  static ORDPOOL_INLINE FloatGroup Max(FloatGroup a, FloatGroup b) {
    return Lanes<float>::Max(a, b);
  }
  static ORDPOOL_INLINE FloatGroup Min(FloatGroup a, FloatGroup b) {
    return Lanes<float>::Min(a, b);
  }
#endif
};

template <class V>
ORDPOOL_INLINE V LoadUnaligned(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

ORDPOOL_INLINE FloatGroup ToFloat(IntGroup values) {
  return __builtin_convertvector(values, FloatGroup);
}

// Loads one group. GCC would convert each lane separately.
ORDPOOL_INLINE IntGroup LoadInt8(const int8_t* source) {
#if ORDPOOL_VECTOR_BYTES > 16
  return (IntGroup)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(LoadUnaligned<int64_t>(source)));
#elif defined(__SSE2__)
  const __m128i bytes = _mm_cvtsi32_si128(LoadUnaligned<int32_t>(source));
  const __m128i pairs = _mm_unpacklo_epi8(bytes, bytes);
  return (IntGroup)_mm_unpacklo_epi16(pairs, pairs) >> 24;
#elif defined(__aarch64__)
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(LoadUnaligned<int32_t>(source)));
  return (IntGroup)vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
#else
  return __builtin_convertvector((LoadUnaligned<Vector<int8_t, kGroupLanes> >(source)), IntGroup);
#endif
}

// Stores one group, rounded to nearest and saturated. The result for NaN is unspecified.
ORDPOOL_INLINE void StoreInt8(FloatGroup values, int8_t* target) {
  // x86 converts a value beyond the range of int32 to its minimum.
  values = ElementwiseOrder::Min(values, FloatGroup{} + 127);
#if ORDPOOL_VECTOR_BYTES > 16
  const __m256i words = _mm256_cvtps_epi32(values);
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  const __m128i bytes = _mm_packs_epi16(halves, halves);
#elif defined(__SSE2__)
  const __m128i words = _mm_cvtps_epi32(values), halves = _mm_packs_epi32(words, words);
  const __m128i bytes = _mm_packs_epi16(halves, halves);
#elif defined(__aarch64__)
  const int16x4_t halves = vqmovn_s32(vcvtnq_s32_f32((float32x4_t)values));
  const int8x8_t bytes = vqmovn_s16(vcombine_s16(halves, halves));
#else
  // Adding 1.5 * 2^23 rounds to an integer, which the low bits of the sum then hold.
  const FloatGroup rounded = ElementwiseOrder::Max(values, FloatGroup{} - 128) + 0x1.8p23f;
  const auto bytes = __builtin_convertvector((IntGroup)rounded, Vector<int8_t, kGroupLanes>);
#endif
  std::memcpy(target, &bytes, kGroupLanes);
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SIMD_INT8_LANES_H_

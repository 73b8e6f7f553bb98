// Transposes between rows of any storage type, one for each lane, and vectors of the compute type.
#ifndef ORDPOOL_CPU_SIMD_TRANSPOSE_H_
#define ORDPOOL_CPU_SIMD_TRANSPOSE_H_

#include "cpu/simd/load_store.h"

namespace ordpool::cpu {

// Vector `i` of `to` gets element `i` of each lane's row. May write a vector's length past `count`.
template <class S>
void GatherLanes(const S* from, const int64_t* rows, int64_t count, WideVector<S>* to,
                 int64_t prefetch_offset = 0) {
  using L = Lanes<Wide<S>>;
  const auto gather = [&](int64_t i, auto... partial) {
    WideVector<S> block[L::kCount];
    Unrolled<L::kCount>([&](int lane) {
      block[lane] = Load(from + rows[lane] + i, partial...);
      Prefetch(from + rows[lane] + i, prefetch_offset);
    });
    L::Transpose(block);
    Unrolled<L::kCount>([&](int j) { to[i + j] = block[j]; });
  };
  int64_t i = 0;
  for (; i + L::kCount <= count; i += L::kCount) gather(i);
  if (i < count) gather(i, int(count - i));
}

// The inverse, which may read as far past `count`. Lanes that share a row must hold equal values.
template <class S>
void ScatterLanes(const WideVector<S>* from, const int64_t* rows, int64_t count, S* to,
                  int64_t prefetch_offset, bool streaming) {
  using L = Lanes<Wide<S>>;
  // Non-temporal stores pay off only for whole cache lines.
  streaming &= sizeof(S) * L::kCount == kCacheLineBytes;
  for (int lane = 0; streaming && lane < L::kCount; ++lane)
    streaming = IsCacheLineAligned(to + rows[lane]);
  const auto scatter = [&](int64_t i, auto... partial) {
    WideVector<S> block[L::kCount];
    Unrolled<L::kCount>([&](int j) { block[j] = from[i + j]; });
    L::Transpose(block);
    LoadsBeforeStores<L::kCount>([&](int lane) { return to + rows[lane] + i; },
                                 [&](int lane, S* row) {
                                   if (sizeof...(partial) == 0 && streaming)
                                     return Stream(row, block[lane]);
                                   Store(row, block[lane], partial...);
                                   Prefetch(row, prefetch_offset);
                                 });
  };
  int64_t i = 0;
  for (; i + L::kCount <= count; i += L::kCount) scatter(i);
  if (i < count) scatter(i, int(count - i));
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SIMD_TRANSPOSE_H_

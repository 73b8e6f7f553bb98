// Dispatches on a tensor's storage type, in code that is compiled once for each compute type `T`.
#ifndef ORDPOOL_CPU_SIMD_ELEMENTS_H_
#define ORDPOOL_CPU_SIMD_ELEMENTS_H_

#include "cpu/simd/load_store.h"

namespace ordpool::cpu {

// Calls `visit` with `tensor` as a pointer to its elements.
template <class T, class F>
ORDPOOL_INLINE void VisitElements(DType type, const void* tensor, F&& visit) {
  void* elements = const_cast<void*>(tensor);
  if constexpr (std::is_same_v<T, float>) {
    if (type == DType::kFloat16) return visit(static_cast<Half*>(elements));
    if (type == DType::kBFloat16) return visit(static_cast<BFloat16*>(elements));
  }
  visit(static_cast<T*>(elements));
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SIMD_ELEMENTS_H_

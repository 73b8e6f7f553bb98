// Allocates `IntArray`s with `malloc`, which is how LiteRT releases them.
#ifndef ORDPOOL_BINDINGS_LITERT_INT_ARRAY_H_
#define ORDPOOL_BINDINGS_LITERT_INT_ARRAY_H_

#include <cstdlib>
#include <memory>
#include <new>

#include "bindings/litert/abi.h"

namespace ordpool::litert {

using IntArrayPtr = std::unique_ptr<IntArray, void (*)(void*)>;

// The elements are uninitialized.
inline IntArrayPtr AllocateIntArray(int size) {
  void* memory = std::malloc(sizeof(IntArray) + size * sizeof(int));
  if (!memory) throw std::bad_alloc();
  return {new (memory) IntArray{size}, std::free};
}

}  // namespace ordpool::litert

#endif  // ORDPOOL_BINDINGS_LITERT_INT_ARRAY_H_

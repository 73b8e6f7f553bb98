// Conversions between a framework's objects and the C interface, shared by the C++ bindings.
#ifndef ORDPOOL_BINDINGS_ADAPTERS_H_
#define ORDPOOL_BINDINGS_ADAPTERS_H_

#include <algorithm>

#include "ordpool.h"

namespace ordpool {

// The library rejects a rank above ORDPOOL_MAX_RANK.
template <class Dims>
ordpool_tensor MakeTensor(const void* data, ordpool_dtype dtype, const Dims& dims) {
  ordpool_tensor tensor = {const_cast<void*>(data), dtype, int32_t(dims.size()), {}};
  std::copy_n(dims.begin(), std::min(tensor.rank, ORDPOOL_MAX_RANK), tensor.dims);
  return tensor;
}

template <class ThreadPool>
ordpool_runtime MakeCpuRuntime(ThreadPool& pool, int thread_count) {
  ordpool_runtime runtime = {};
  runtime.device = ORDPOOL_CPU;
  runtime.threads = thread_count;
  runtime.context = &pool;
  runtime.parallel_for = [](void* pool, int32_t count, void (*task)(void*), void* argument) {
    for (int i = 1; i < count; ++i)
      static_cast<ThreadPool*>(pool)->Schedule([=] { task(argument); });
    task(argument);
  };
  return runtime;
}

// `allocate(bytes)` returns device memory or null.
template <class Allocate>
ordpool_runtime MakeGpuRuntime(void* stream, Allocate& allocate) {
  ordpool_runtime runtime = {};
  runtime.device = ORDPOOL_CUDA;
  runtime.stream = stream;
  runtime.context = &allocate;
  runtime.allocate = [](void* allocate, size_t bytes) -> void* {
    return (*static_cast<Allocate*>(allocate))(bytes);
  };
  return runtime;
}

// `Code` is a framework's enumeration of the canonical error codes, whose values are standard.
template <class Code>
Code ToErrorCode(ordpool_status status) {
  constexpr int kInvalidArgument = 3, kResourceExhausted = 8, kUnimplemented = 12, kInternal = 13;
  return static_cast<Code>(status == ORDPOOL_INVALID_ARGUMENT ? kInvalidArgument
                           : status == ORDPOOL_OUT_OF_MEMORY  ? kResourceExhausted
                           : status == ORDPOOL_UNSUPPORTED    ? kUnimplemented
                                                              : kInternal);
}

}  // namespace ordpool

#endif  // ORDPOOL_BINDINGS_ADAPTERS_H_

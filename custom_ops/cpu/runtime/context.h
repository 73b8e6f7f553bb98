// The threads and memory that the caller provides to a call. Results do not depend on them.
#ifndef ORDPOOL_CPU_RUNTIME_CONTEXT_H_
#define ORDPOOL_CPU_RUNTIME_CONTEXT_H_

#include <functional>

#include "cpu/runtime/scratch.h"

namespace ordpool::cpu {

// The size of the last-level cache.
int64_t GetCacheBytes();

struct ExecutionContext {
  int threads = 1;
  // Runs copies of `task` `count` times, on any threads, now or later.
  std::function<void(int count, const std::function<void()>& task)> schedule;
  int64_t cache_bytes = GetCacheBytes();
  Allocator allocator = {};
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_RUNTIME_CONTEXT_H_

// Decisions that depend on a call's memory footprint.
#ifndef ORDPOOL_CPU_RUNTIME_MEMORY_BUDGET_H_
#define ORDPOOL_CPU_RUNTIME_MEMORY_BUDGET_H_

#include "cpu/runtime/context.h"
#include "cpu/runtime/indexing.h"

namespace ordpool::cpu {

// Whether to write results with non-temporal stores. The backward pass accesses both the input and
// its gradient.
inline bool ExceedsCache(const Call& call, const ExecutionContext& context) {
  return 2 * GetInputBytes(call.geometry, call.dtype) > context.cache_bytes;
}

// The scratch memory of global pooling, over all threads. With summaries and gradients, it stays
// under half the size of a large input.
inline int64_t GetBudgetBytes(const Geometry& geometry, DType dtype) {
  constexpr int64_t kMinBytes = 256 << 10;
  return std::max(GetInputBytes(geometry, dtype) * 2 / 5, kMinBytes);
}

// Limits the threads of `context` to those that fit in the budget, but not to fewer than two.
inline ExecutionContext LimitThreads(ExecutionContext context, const Call& call,
                                     int64_t thread_bytes) {
  const int64_t max_threads = GetBudgetBytes(call.geometry, call.dtype) / thread_bytes;
  context.threads = std::min<int64_t>(context.threads, std::max<int64_t>(max_threads, 2));
  return context;
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_RUNTIME_MEMORY_BUDGET_H_

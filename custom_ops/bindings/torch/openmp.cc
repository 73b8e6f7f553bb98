// Runs the library's tasks on PyTorch's OpenMP threads. Those spin after each PyTorch op, so a
// separate thread pool would compete with them for the cores.
#include <atomic>

#include "ordpool.h"

// An `ordpool_runtime::parallel_for` whose context is the address of `GOMP_parallel`, which GCC's,
// LLVM's and Intel's OpenMP all export. So this links against none of them.
ORDPOOL_EXPORT void ordpool_openmp_parallel_for(void* context, int32_t count, void (*task)(void*),
                                                void* argument) {
  using Parallel = void(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  struct Work {
    void (*task)(void*);
    void* argument;
    std::atomic<int32_t> remaining_calls;
  } work = {task, argument, count};
  const auto body = [](void* data) {
    Work& work = *static_cast<Work*>(data);
    while (work.remaining_calls-- > 0) work.task(work.argument);
  };
  // Always the whole team: OpenMP terminates the threads that a smaller team does not use.
  reinterpret_cast<Parallel*>(context)(body, &work, /*threads=*/0, /*flags=*/0);
}

// Callbacks for `ordpool_runtime` that throw, for tests/native/test_c_interface.py.
// Each one's context is the address of an integer, which selects the exception.
#include <cstdint>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <thread>

namespace {

[[noreturn]] void ThrowSelected(void* context) {
  const int selector = *static_cast<int*>(context);
  if (selector == 0) throw std::bad_alloc();
  if (selector == 1) throw std::length_error("thrown by a callback");
  throw selector;
}

}  // namespace

extern "C" {

// Runs the tasks in turn on worker threads, so that the calling thread finds no work left.
void parallel_for(void*, int32_t count, void (*task)(void*), void* argument) {
  for (int i = 0; i < count; ++i) std::thread(task, argument).join();
}

void* allocate(void*, size_t bytes) { return std::aligned_alloc(64, bytes); }

void release(void*, void* memory, size_t) { std::free(memory); }

void throwing_parallel_for(void* context, int32_t count, void (*task)(void*), void* argument) {
  parallel_for(context, count, task, argument);
  ThrowSelected(context);
}

void* throwing_allocate(void* context, size_t) { ThrowSelected(context); }

void throwing_release(void* context, void* memory, size_t bytes) {
  release(context, memory, bytes);
  ThrowSelected(context);
}

}  // extern "C"

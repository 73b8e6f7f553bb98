// A CPU implementation of the subset of the CUDA runtime that the kernels and the runner use.
//
// Each thread of a block is a coroutine that runs from one barrier to the next. The order of the
// threads and of the blocks is randomized, so that a missing barrier gives wrong results.
#include "cuda_emulator.h"

#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <fstream>

#include "cpu/dispatch.h"

uint3 threadIdx, blockIdx;

// The C interface also links the CPU back end, which the emulated library does without.
namespace ordpool::cpu {
int64_t GetCacheBytes() { return 0; }
int64_t ResidualBytes(const Geometry&, DType) { std::abort(); }
void Run(const Call&, const ExecutionContext&) { std::abort(); }
std::unique_ptr<Plan> CreatePlan(const PlanOptions&) { std::abort(); }
}  // namespace ordpool::cpu

namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;

// A __builtin_setjmp buffer. Unlike swapcontext, a switch through it makes no system call.
using Continuation = void* [5];

struct Thread {
  ucontext_t start;
  Continuation continuation;
  bool has_started;
  alignas(16) char stack[1 << 16];
  enum { kAtWarpBarrier, kAtBlockBarrier, kDone } state;
};

Thread threads[kMaxThreads];
Continuation scheduler;
const std::function<void()>* kernel;

#define ORDPOOL_SWITCHES_STACKS [[gnu::noinline]] __attribute__((no_sanitize("address")))

ORDPOOL_SWITCHES_STACKS void Jump(Continuation target) { __builtin_longjmp(target, 1); }

ORDPOOL_SWITCHES_STACKS void Wait(decltype(Thread::state) state) {
  threads[threadIdx.x].state = state;
  if (__builtin_setjmp(threads[threadIdx.x].continuation) == 0) Jump(scheduler);
}

// A coroutine serves all blocks, because creating one takes two system calls.
void RunThread() {
  for (;;) {
    (*kernel)();
    Wait(Thread::kDone);
  }
}

ORDPOOL_SWITCHES_STACKS void Resume(Thread& thread) {
  if (__builtin_setjmp(scheduler)) return;
  if (std::exchange(thread.has_started, true)) Jump(thread.continuation);
  getcontext(&thread.start);
  thread.start.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&thread.start, RunThread, 0);
  setcontext(&thread.start);
}

// Runs one warp to the next barrier of the block. Returns whether its threads stayed converged.
bool RunWarp(unsigned first) {
  do {
    const bool reversed = std::rand() % 2;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first + (reversed ? kWarp - 1 - lane : lane);
      Resume(threads[threadIdx.x]);
    }
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      if (threads[first + lane].state != threads[first].state) return false;
    }
  } while (threads[first].state == Thread::kAtWarpBarrier);
  return true;
}

// Returns whether all threads reached the same number of barriers.
bool RunBlock(unsigned size) {
  unsigned done = 0;
  while (done == 0) {
    const bool reversed = std::rand() % 2;
    for (unsigned t = 0; t < size; t += kWarp) {
      if (!RunWarp(reversed ? size - kWarp - t : t)) return false;
      if (threads[threadIdx.x].state == Thread::kDone) done += kWarp;
    }
  }
  return done == size;
}

}  // namespace

void __syncthreads() { Wait(Thread::kAtBlockBarrier); }
void __syncwarp() { Wait(Thread::kAtWarpBarrier); }

int __syncthreads_or(int predicate) {
  static bool any;
  any |= predicate;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  any = false;
  __syncthreads();
  return result;
}

void LogLaunch(const void* kernel_address) {
  if (const char* path = std::getenv("ORDPOOL_EMULATOR_LOG")) {
    std::ofstream(path, std::ios::app) << kernel_address << '\n';
  }
}

cudaError_t EmulateGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const unsigned blocks = config.gridDim.x, size = config.blockDim.x;
  if (blocks == 0 || size == 0 || size % kWarp || size > kMaxThreads)
    return cudaErrorInvalidConfiguration;
  kernel = &thread;
  const unsigned first = std::rand() % blocks;
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = (first + block) % blocks;
    if (!RunBlock(size)) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}
cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }
cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return std::memset(to, value, bytes), cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return cudaMemset(to, value, bytes);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
// One multiprocessor, so that blocks loop even over small inputs.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = 1, cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int) { return cudaErrorNoDevice; }
const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? "divergent barrier" : "invalid request";
}

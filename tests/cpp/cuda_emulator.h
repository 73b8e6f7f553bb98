// Lets a C++ compiler build the CUDA sources to run on the CPU. Include it before anything else.
#ifndef ORDPOOL_TESTS_CPP_CUDA_EMULATOR_H_
#define ORDPOOL_TESTS_CPP_CUDA_EMULATOR_H_

#include <cuda_runtime.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "core/geometry.h"

// One block runs at a time, so a static variable is shared by exactly its threads.
#undef __shared__
#define __shared__ static
#undef __grid_constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
// Inlined sorting networks are slow to compile under AddressSanitizer.
#undef ORDPOOL_INLINE
#define ORDPOOL_INLINE inline
#undef __forceinline__
#define __forceinline__ inline
#define cudaLaunchKernelEx EmulateLaunch

extern uint3 threadIdx, blockIdx;
void __syncthreads();
void __syncwarp();
int __syncthreads_or(int predicate);
inline void __threadfence() {}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

// Threads switch only within barrier calls, so these need no lock.
template <class T>
T atomicExch(T* address, std::common_type_t<T> value) {
  return std::exchange(*address, value);
}
template <class T>
T atomicMax(T* address, T value) {
  return atomicExch(address, std::max(*address, value));
}
inline unsigned atomicAdd(unsigned* address, unsigned increment) {
  return atomicExch(address, *address + increment);
}
inline unsigned atomicInc(unsigned* address, unsigned last) {
  return atomicExch(address, *address < last ? *address + 1 : 0);
}

template <class T>
T __ldcg(const T* from) {
  return *from;
}

template <class T>
T __ldg(const T* from) {
  return *from;
}

template <class T>
void __stwb(T* to, T value) {
  *to = value;
}

cudaError_t EmulateGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// Appends the address to the file that ORDPOOL_EMULATOR_LOG names, if any.
void LogLaunch(const void* kernel_address);

template <class Params>
cudaError_t EmulateLaunch(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                          const Params& params) {
  LogLaunch(reinterpret_cast<const void*>(kernel));
  return EmulateGrid(*config, [&] { kernel(params); });
}

#endif  // ORDPOOL_TESTS_CPP_CUDA_EMULATOR_H_

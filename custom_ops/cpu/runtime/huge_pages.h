// Transparent huge pages for large results.
#ifndef ORDPOOL_CPU_RUNTIME_HUGE_PAGES_H_
#define ORDPOOL_CPU_RUNTIME_HUGE_PAGES_H_

#include <sys/mman.h>

#include <cstdint>

namespace ordpool::cpu {

// Allocators return large buffers as fresh pages, whose faults can take longer than the kernel.
// Call this before overwriting all of `buffer`. Only the huge pages that lie within it are advised,
// so resident memory does not grow. If the system rejects the advice, only the time is affected.
inline void AdviseHugePages([[maybe_unused]] void* buffer, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kMinBytes = 16 << 20, kHugePageBytes = 2 << 20;
  if (bytes < kMinBytes) return;
  const int64_t offset = -reinterpret_cast<uintptr_t>(buffer) % kHugePageBytes;
  const int64_t length = (bytes - offset) / kHugePageBytes * kHugePageBytes;
  madvise(static_cast<char*>(buffer) + offset, length, MADV_HUGEPAGE);
#endif
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_RUNTIME_HUGE_PAGES_H_

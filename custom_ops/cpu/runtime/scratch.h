// Scratch memory, from the caller's allocator.
#ifndef ORDPOOL_CPU_RUNTIME_SCRATCH_H_
#define ORDPOOL_CPU_RUNTIME_SCRATCH_H_

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <new>
#include <utility>

namespace ordpool::cpu {

constexpr size_t kScratchAlignment = 64;

// The memory callbacks of `ordpool_runtime`. The default is the heap.
struct Allocator {
  void* context = nullptr;
  void* (*allocate)(void*, size_t) = [](void*, size_t bytes) {
    return ::operator new(bytes, std::align_val_t{kScratchAlignment}, std::nothrow);
  };
  void (*release)(void*, void*, size_t) = [](void*, void* memory, size_t) {
    ::operator delete(memory, std::align_val_t{kScratchAlignment});
  };
};

// During its lifetime, each `Scratch` created on this thread uses `allocator`.
class AllocatorScope {
 public:
  explicit AllocatorScope(const Allocator& allocator)
      : outer_(std::exchange(current_, &allocator)) {}
  AllocatorScope(const AllocatorScope&) = delete;
  ~AllocatorScope() { current_ = outer_; }

  static const Allocator& GetCurrent() {
    assert(current_);
    return *current_;
  }

 private:
  static inline thread_local const Allocator* current_ = nullptr;
  const Allocator* outer_;
};

// A buffer that only grows. Growing discards its contents.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { Release(); }

  T* Reserve(int64_t count) {
    assert(count >= 0);
    if (count * sizeof(T) > bytes_) Grow(count * sizeof(T));
    return data_;
  }

  T* ReserveZeroed(int64_t count) {
    std::fill_n(Reserve(count), count, T{});
    return data_;
  }

  T* data() const { return data_; }

 private:
  void Release() {
    if (data_) allocator_.release(allocator_.context, data_, bytes_);
    data_ = nullptr;
    bytes_ = 0;
  }

  __attribute__((noinline)) void Grow(size_t bytes) {
    Release();
    bytes = (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
    data_ = static_cast<T*>(allocator_.allocate(allocator_.context, bytes));
    if (!data_) throw std::bad_alloc();
    bytes_ = bytes;
  }

  const Allocator& allocator_ = AllocatorScope::GetCurrent();
  T* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_RUNTIME_SCRATCH_H_

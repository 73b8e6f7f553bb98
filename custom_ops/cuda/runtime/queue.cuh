// Wraps the stream of one call. It records the first error and enqueues nothing after it.
#ifndef ORDPOOL_CUDA_RUNTIME_QUEUE_CUH_
#define ORDPOOL_CUDA_RUNTIME_QUEUE_CUH_

#include <cuda_runtime.h>

#include <algorithm>
#include <functional>
#include <string>

namespace ordpool::cuda {

constexpr int kThreads = 256;

class Queue {
 public:
  using Allocate = std::function<void*(size_t bytes)>;

  Queue(cudaStream_t stream, const Allocate& allocate) : stream_(stream), allocate_(allocate) {
    int device = 0;
    Check(cudaGetDevice(&device), "finding the device");
    Check(cudaDeviceGetAttribute(&multiprocessor_count_, cudaDevAttrMultiProcessorCount, device),
          "counting the device's multiprocessors");
  }

  const std::string& error() const { return error_; }

  int64_t multiprocessor_count() const { return multiprocessor_count_; }

  template <class Params>
  void Launch(void (*kernel)(Params), int64_t blocks, const Params& params,
              int threads = kThreads) {
    if (!error_.empty()) return;
    if (blocks > INT32_MAX) return Check(cudaErrorInvalidConfiguration, "sizing a grid");
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(blocks);
    config.blockDim = dim3(threads);
    config.stream = stream_;
    Check(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
  }

  void Clear(void* buffer, size_t bytes) {
    if (!error_.empty() || bytes == 0) return;
    Check(cudaMemsetAsync(buffer, 0, bytes, stream_), "clearing a buffer");
  }

  // Returns null after an error. May be called once per pass.
  template <class T>
  T* AllocateScratch(int64_t count) {
    if (!error_.empty()) return nullptr;
    void* scratch = allocate_(count * sizeof(T));
    if (!scratch) {
      error_ = "could not allocate " + std::to_string(count * sizeof(T)) + " bytes on the GPU";
    }
    return static_cast<T*>(scratch);
  }

 private:
  void Check(cudaError_t status, const char* action) {
    if (status == cudaSuccess || !error_.empty()) return;
    error_ = std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status);
  }

  cudaStream_t stream_;
  const Allocate& allocate_;
  int multiprocessor_count_ = 1;
  std::string error_;
};

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_RUNTIME_QUEUE_CUH_

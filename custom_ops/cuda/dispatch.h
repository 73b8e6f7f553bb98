// The CUDA back end's interface. It needs neither CUDA's nor a framework's headers.
#ifndef ORDPOOL_CUDA_DISPATCH_H_
#define ORDPOOL_CUDA_DISPATCH_H_

#include <cstddef>
#include <functional>
#include <string>

#include "core/geometry.h"

namespace ordpool::cuda {

// Returns device memory, aligned to 16 bytes and valid for the work queued by this call, or null.
// Called at most once per `Run`.
using Allocate = std::function<void*(size_t bytes)>;

// Whether `kind` has a CUDA kernel. `Run` and `ResidualBytes` require that it does.
bool Supports(Kind kind, bool relu);

// The size of `Call::residual`, or 0 where none is useful. Must not call CUDA.
int64_t ResidualBytes(const Geometry& geometry, DType dtype);

// Enqueues `call` on `stream`, a cudaStream_t, without synchronising. Returns an error message, or
// an empty string on success.
std::string Run(const Call& call, void* stream, const Allocate& allocate);

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_DISPATCH_H_

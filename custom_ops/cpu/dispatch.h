// The CPU back end's interface. It needs no processor flags.
#ifndef ORDPOOL_CPU_DISPATCH_H_
#define ORDPOOL_CPU_DISPATCH_H_

#include <memory>

#include "core/geometry.h"
#include "cpu/runtime/context.h"
#include "cpu/runtime/plan.h"

namespace ordpool::cpu {

// The size of `Call::residual`, or 0 where none is useful.
int64_t ResidualBytes(const Geometry& geometry, DType dtype);

// Runs `call` synchronously. Throws std::bad_alloc if scratch memory cannot be allocated.
void Run(const Call& call, const ExecutionContext& context);

std::unique_ptr<Plan> CreatePlan(const PlanOptions& options);

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_DISPATCH_H_

// A forward pass that is prepared once for fixed shapes and weights, for serving.
#ifndef ORDPOOL_CPU_RUNTIME_PLAN_H_
#define ORDPOOL_CPU_RUNTIME_PLAN_H_

#include <optional>

#include "core/geometry.h"

namespace ordpool::cpu {

using Quantization = ordpool_quantization;

// The weights and the geometry's counts must outlive the plan.
struct PlanOptions {
  Geometry geometry;
  const float* weights = nullptr;
  std::optional<Quantization> input, output;  // Set for an int8 tensor; the others are float32.
};

// Owns its scratch memory, so only one thread at a time may run it.
class Plan {
 public:
  virtual ~Plan() = default;
  // `mask` is as in `Call`.
  virtual void Run(const void* input, const uint8_t* mask, void* output) = 0;
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_RUNTIME_PLAN_H_

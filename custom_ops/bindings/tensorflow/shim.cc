// The TensorFlow bindings as one translation unit: parsing its headers dominates the build time.
#include "bindings/tensorflow/graph_pass.h"
#include "bindings/tensorflow/ops.h"
#include "bindings/tensorflow/xla_lowering.h"

// Both are disabled until the self-check has passed.
ORDPOOL_EXPORT void ordpool_set_graph_fusion(bool enabled) {
  ordpool::graph_fusion_enabled = enabled;
}
ORDPOOL_EXPORT void ordpool_set_xla_fusion(bool enabled) { ordpool::xla_fusion_enabled = enabled; }

// Markers: the nodes of a traced graph at which the kernel may replace built-in ops.
//
// Graphs contain no custom op, so that they load anywhere. They compute with built-in ops and pass
// the results through an IdentityN node, the marker. Its inputs are
//   forward:   output,                    input, [weights],              [mask]
//   backward:  input_grad, [weight_grad], input, [weights], output_grad, [mask]
// SavedModels store markers, so their format must not change under the same attribute.
#ifndef ORDPOOL_BINDINGS_TENSORFLOW_MARKER_H_
#define ORDPOOL_BINDINGS_TENSORFLOW_MARKER_H_

#include <cstdlib>
#include <optional>
#include <string_view>
#include <vector>

#include "ordpool.h"
#include "tensorflow/core/framework/node_def_util.h"

namespace ordpool {

struct Marker {
  // Each holds 1 (forward) or 2 (backward), then the spec. v1 lacks ReLU and top-k means, which
  // its readers would misinterpret. Mirrors tensorflow_markers.py.
  static constexpr const char* kAttributes[] = {"_ordpool_v2", "_ordpool_v1"};

  std::vector<int64_t> spec;
  bool backward = false;
  // The number of results, which come first, and each operand's index among the inputs.
  int result_count = 0, input = 0;
  std::optional<int> weights, output_grad, mask;

  // The result points into this marker.
  std::optional<ordpool_operation> ReadOperation() const {
    ordpool_operation operation;
    if (ordpool_read_spec(spec.data(), spec.size(), &operation) != ORDPOOL_OK) return std::nullopt;
    return operation;
  }

  bool HasKernelOn(ordpool_device device) const {
    const ordpool_operation operation = *ReadOperation();
    return ordpool_supports(&operation, device) == ORDPOOL_OK;
  }

  // Returns nullopt if `node` is not a valid marker, or if ORDPOOL_KERAS_KERNEL=portable.
  static std::optional<Marker> Parse(const tensorflow::NodeDef& node, int input_count) {
    if (node.op() != "IdentityN") return std::nullopt;
    std::vector<int64_t> values;
    for (const char* name : kAttributes) {
      if (tensorflow::TryGetNodeAttr(node, name, &values)) break;
    }
    if (values.empty() || (values[0] != 1 && values[0] != 2)) return std::nullopt;
    const char* setting = std::getenv("ORDPOOL_KERAS_KERNEL");
    if (setting && setting == std::string_view("portable")) return std::nullopt;

    Marker marker;
    marker.spec.assign(values.begin() + 1, values.end());
    marker.backward = values[0] == 2;
    const auto operation = marker.ReadOperation();
    if (!operation) return std::nullopt;
    const bool has_weights = operation->num_counts == 0;
    int next = marker.result_count = marker.backward && has_weights ? 2 : 1;
    marker.input = next++;
    if (has_weights) marker.weights = next++;
    if (marker.backward) marker.output_grad = next++;
    if (next < input_count) marker.mask = next++;
    return next == input_count ? std::optional(marker) : std::nullopt;
  }
};

}  // namespace ordpool

#endif  // ORDPOOL_BINDINGS_TENSORFLOW_MARKER_H_

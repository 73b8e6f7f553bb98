// The graph pass that feeds each marker from the fused op and removes the built-in ops.
// It runs just before a graph is executed.
#ifndef ORDPOOL_BINDINGS_TENSORFLOW_GRAPH_PASS_H_
#define ORDPOOL_BINDINGS_TENSORFLOW_GRAPH_PASS_H_

#include <atomic>
#include <map>
#include <set>
#include <tuple>

#include "bindings/tensorflow/marker.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/graph/algorithm.h"
#include "tensorflow/core/graph/node_builder.h"

namespace ordpool {

namespace tf = tensorflow;

inline std::atomic<bool> graph_fusion_enabled{false};

class FusePass : public tf::GraphOptimizationPass {
 public:
  absl::Status Run(const tf::GraphOptimizationPassOptions& options) override {
    if (!graph_fusion_enabled || !options.graph) return absl::OkStatus();
    tf::Graph& graph = **options.graph;
    std::vector<std::pair<tf::Node*, Marker>> markers;
    for (tf::Node* node : graph.op_nodes()) {
      const auto marker = Marker::Parse(node->def(), node->num_inputs());
      if (marker && HasKernel(*node, *marker, options)) markers.emplace_back(node, *marker);
    }
    std::set<int> replaced;
    ForwardOps forward_ops;
    for (bool backward : {false, true}) {
      for (const auto& [node, marker] : markers) {
        if (marker.backward != backward) continue;
        TF_RETURN_IF_ERROR(FuseMarker(graph, node, marker, forward_ops, replaced));
      }
    }
    if (options.is_function_graph) RemoveUnusedNodes(graph, replaced);
    return absl::OkStatus();
  }

 private:
  using Tensors = std::vector<tf::NodeBuilder::NodeOut>;
  // Keyed by the spec, the device, and the node and output of each operand.
  using ForwardOps =
      std::map<std::tuple<std::vector<int64_t>, std::string, std::vector<int>>, tf::Node*>;

  // A remote process may not have loaded this library, and other device types have no kernel.
  static bool HasKernel(const tf::Node& node, const Marker& marker,
                        const tf::GraphOptimizationPassOptions& options) {
    std::vector<tf::Device*> devices;
    tf::DeviceNameUtils::ParsedName requested;
    if (!options.device_set ||
        !tf::DeviceNameUtils::ParseFullName(node.requested_device(), &requested)) {
      return false;
    }
    if (const tf::Device* caller = options.default_function_device) {
      tf::DeviceNameUtils::MergeUnsetDevNames(&requested, caller->parsed_name());
    }
    options.device_set->FindMatchingDevices(requested, &devices);
    return std::all_of(devices.begin(), devices.end(), [&](const tf::Device* device) {
      const std::string& type = device->device_type();
      return device->IsLocal() && (type == tf::DEVICE_CPU || type == tf::DEVICE_GPU) &&
             marker.HasKernelOn(type == tf::DEVICE_CPU ? ORDPOOL_CPU : ORDPOOL_CUDA);
    });
  }

  // A forward op keeps a residual only if a backward op has the same operands. So inference keeps
  // none, and neither op depends on the other having been fused.
  static absl::Status FuseMarker(tf::Graph& graph, tf::Node* node, const Marker& marker,
                                 ForwardOps& forward_ops, std::set<int>& replaced) {
    std::vector<const tf::Edge*> edges;
    TF_RETURN_IF_ERROR(node->input_edges(&edges));
    const auto get_tensors = [&](std::optional<int> i) {
      return i ? Tensors{{edges[*i]->src(), edges[*i]->src_output()}} : Tensors{};
    };
    std::vector<int> operands;
    for (const auto i : {std::optional(marker.input), marker.weights, marker.mask}) {
      if (i) operands.insert(operands.end(), {edges[*i]->src()->id(), edges[*i]->src_output()});
    }
    tf::Node*& forward_op = forward_ops[{marker.spec, node->requested_device(), operands}];

    tf::NodeBuilder builder(graph.NewName(node->name() + "/fused"),
                            marker.backward ? "OrdinalPoolGrad" : "OrdinalPool");
    builder.Input(get_tensors(marker.input)[0])
        .Input(get_tensors(marker.weights))
        .Input(get_tensors(marker.mask))
        .Attr("spec", marker.spec)
        .Device(node->requested_device());
    if (marker.backward) {
      if (forward_op) forward_op->AddAttr("keep_residual", true);
      builder.Input(get_tensors(marker.output_grad)[0])
          .Input(forward_op ? Tensors{{forward_op, 1}} : Tensors{});
    }
    tf::Node* fused;
    TF_RETURN_IF_ERROR(builder.Finalize(&graph, &fused));
    if (!marker.backward) forward_op = fused;

    for (int i = 0; i < marker.result_count; ++i) {
      replaced.insert(edges[i]->src()->id());
      TF_RETURN_IF_ERROR(graph.UpdateEdge(fused, i, node, i));
    }
    for (const char* name : Marker::kAttributes) node->ClearAttr(name);
    return absl::OkStatus();
  }

  // Later passes would prune these too, but only after optimizing them.
  static void RemoveUnusedNodes(tf::Graph& graph, std::set<int> candidates) {
    while (!candidates.empty()) {
      tf::Node* node = graph.FindNodeId(candidates.extract(candidates.begin()).value());
      const auto is_used = [](const tf::Edge* edge) { return !edge->dst()->IsSink(); };
      if (!node->IsOp() || node->IsArg() || node->IsControlFlow() || node->op_def().is_stateful() ||
          std::any_of(node->out_edges().begin(), node->out_edges().end(), is_used)) {
        continue;
      }
      for (const tf::Edge* edge : node->in_edges()) {
        if (!edge->IsControlEdge()) candidates.insert(edge->src()->id());
      }
      graph.RemoveNode(node);
    }
    tf::FixupSourceAndSinkEdges(&graph);
  }
};

// After phase 9, in which TensorFlow inlines function calls and control flow.
REGISTER_OPTIMIZATION(tf::OptimizationPassRegistry::PRE_PLACEMENT, 20, FusePass);

}  // namespace ordpool

#endif  // ORDPOOL_BINDINGS_TENSORFLOW_GRAPH_PASS_H_

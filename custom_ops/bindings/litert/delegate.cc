// The LiteRT external delegate. It has no mutable state, so interpreters and threads may share it.
#include <cstdio>
#include <exception>
#include <memory>
#include <utility>

#include "bindings/litert/abi.h"
#include "bindings/litert/metadata.h"
#include "bindings/litert/pooling_node.h"
#include "bindings/litert/verification.h"
#include "ordpool.h"

namespace ordpool::litert {
namespace {

// `Registration::init` has no argument for it, and runs during the call that replaces the nodes.
thread_local PoolingNode* pending_node;

template <class Function>
Status CatchExceptions(Context* context, Function function) {
  try {
    return function();
  } catch (const std::exception& error) {
    context->ReportError(context, "ordpool: %s", error.what());
    return kError;
  } catch (...) {
    context->ReportError(context, "ordpool: unknown C++ exception");
    return kError;
  }
}

template <Status (PoolingNode::*kMethod)(Context&)>
Status CallNode(Context* context, Node* node) {
  auto* const pooling = static_cast<PoolingNode*>(node->user_data);
  if (!pooling) return kError;
  return CatchExceptions(context, [&] { return (pooling->*kMethod)(*context); });
}

Status ReplaceNodes(Context& context, Delegate& delegate, CallRecord record) {
  Registration registration = {};
  registration.init = [](Context*, const char*, size_t) -> void* {
    return std::exchange(pending_node, nullptr);
  };
  registration.free = [](Context*, void* node) { delete static_cast<PoolingNode*>(node); };
  registration.prepare = CallNode<&PoolingNode::Prepare>;
  registration.invoke = CallNode<&PoolingNode::Invoke>;
  registration.custom_name = "OrdinalPool";
  registration.version = kMetadataVersion;
  const IntArrayPtr nodes = ListNodes(record);
  pending_node = new PoolingNode(std::move(record));
  const Status status =
      context.ReplaceNodeSubsetsWithDelegateKernels(&context, registration, nodes.get(), &delegate);
  delete std::exchange(pending_node, nullptr);
  return status;
}

// LiteRT also offers the subgraphs of loops and conditionals, which the metadata does not describe.
bool IsPrimarySubgraph(Context& context) {
  Context* primary;
  if (context.AcquireSubgraphContext(&context, 0, &primary) != kOk) return false;
  context.ReleaseSubgraphContext(&context, 0);
  return primary == &context;
}

// Not `ReportError`, whose messages the Python interpreter shows only after a failure.
void WarnOfFallback(const std::string& subject, const std::string& reason) {
  std::fprintf(stderr, "ordpool: %s runs on built-in ops: %s\n", subject.c_str(), reason.c_str());
}

Status ApplyDelegate(Context& context, Delegate& delegate) {
  const char* data;
  size_t size;
  if (!IsPrimarySubgraph(context)) return kOk;
  std::vector<CallRecord> records;
  const std::string error = context.GetModelMetadata(&context, kMetadataName, &data, &size) == kOk
                                ? ParseMetadata({data, size}, records)
                                : "the file lacks the metadata that `export_model` writes";
  if (!error.empty()) {
    WarnOfFallback("the model", error);
    return kOk;
  }
  for (size_t i = 0; i < records.size(); ++i) {
    if (const std::string reason = VerifyRecord(context, records[i]); !reason.empty()) {
      WarnOfFallback("pooling call " + std::to_string(i), reason);
    } else if (ReplaceNodes(context, delegate, std::move(records[i])) != kOk) {
      return kError;
    }
  }
  return kOk;
}

}  // namespace
}  // namespace ordpool::litert

using namespace ordpool::litert;

ORDPOOL_EXPORT Delegate* tflite_plugin_create_delegate(const char* const* /* keys */,
                                                       const char* const* /* values */,
                                                       size_t option_count,
                                                       void (*report_error)(const char*)) {
  if (option_count > 0) {
    if (report_error) report_error("The ordpool delegate takes no options.");
    return nullptr;
  }
  Delegate delegate = {};
  delegate.flags = kDelegateFlagsAllowDynamicTensors;
  delegate.Prepare = [](Context* context, Delegate* self) {
    return CatchExceptions(context, [&] { return ApplyDelegate(*context, *self); });
  };
  return new (std::nothrow) Delegate(delegate);
}

ORDPOOL_EXPORT void tflite_plugin_destroy_delegate(Delegate* delegate) { delete delegate; }

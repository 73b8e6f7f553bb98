// Runs the LiteRT delegate on random metadata, against a mock interpreter with a two-node graph.
// Most records have a correct fingerprint, because memory safety must not depend on it.
//
// Usage: fuzz_delegate ITERATIONS. Link with
// -Wl,--wrap=ordpool_create_plan,--wrap=ordpool_run_plan.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "bindings/litert/verification.h"
#include "ordpool.h"

using namespace ordpool::litert;

extern "C" {
Delegate* tflite_plugin_create_delegate(const char* const*, const char* const*, size_t, void*);
void tflite_plugin_destroy_delegate(Delegate*);
decltype(ordpool_create_plan) __real_ordpool_create_plan;
decltype(ordpool_run_plan) __real_ordpool_run_plan;
}

namespace {

std::mt19937 generator(0);
int replaced_count, rejected_count, computed_count;

int Draw(int min, int max) { return min + int(generator() % (max - min + 1)); }

// Returns `value`, or rarely a boundary value.
template <class T>
T Perturb(T value) {
  constexpr int64_t kValues[] = {0, 1, 2, 5, 6, -1, -2, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};
  return Draw(0, 39) ? value : T(kValues[Draw(0, std::size(kValues) - 1)]);
}

IntArrayPtr CreateArray(const std::vector<int>& values) {
  IntArrayPtr array = AllocateIntArray(values.size());
  std::copy(values.begin(), values.end(), array->begin());
  return array;
}

void IgnoreError(Context*, const char*, ...) {}

// Each buffer is a separate allocation of its exact size, so that the sanitizer sees any overrun.
struct MockInterpreter : Context {
  enum { kInput, kMask, kIntermediate, kOutput, kTensorCount };

  MockInterpreter() : Context{} {
    tensors = tensor_storage.data();
    tensors_size = kTensorCount;
    GetExecutionPlan = [](Context* context, IntArray** plan) {
      *plan = Cast(context).plan.get();
      return kOk;
    };
    GetNodeAndRegistration = [](Context* context, int index, Node** node, Registration** found) {
      if (index < 0 || index > 1) return kError;
      *node = &Cast(context).nodes[index];
      *found = &Cast(context).builtin;
      return kOk;
    };
    PreviewDelegatePartitioning = [](Context* context, const IntArray* nodes,
                                     DelegateParams** partitions, int* count) {
      MockInterpreter& self = Cast(context);
      self.partition.input_tensors = self.nodes.at(*nodes->begin()).inputs;
      self.partition.output_tensors = self.nodes.at(nodes->end()[-1]).outputs;
      *partitions = &self.partition;
      *count = 1;
      return kOk;
    };
    ReplaceNodeSubsetsWithDelegateKernels = [](Context* context, Registration registration,
                                               const IntArray*, Delegate*) {
      Cast(context).plan->size = 0;
      Cast(context).kernel = registration;
      Cast(context).kernel_node.user_data = registration.init(context, nullptr, 0);
      return kOk;
    };
    ResizeTensor = [](Context*, Tensor* tensor, IntArray* dims) { return Resize(*tensor, dims); };
    ReportError = IgnoreError;
    GetModelMetadata = [](const Context* context, const char*, const char** data, size_t* size) {
      const std::vector<char>& metadata = static_cast<const MockInterpreter*>(context)->metadata;
      *data = metadata.data();
      *size = metadata.size();
      return kOk;
    };
    AcquireSubgraphContext = [](Context* context, int, Context** primary) {
      *primary = context;
      return kOk;
    };
    ReleaseSubgraphContext = [](Context*, int) { return kOk; };
  }

  ~MockInterpreter() {
    if (kernel.free) kernel.free(this, kernel_node.user_data);
    for (Tensor& tensor : tensor_storage) std::free(tensor.data), std::free(tensor.dims);
  }

  static MockInterpreter& Cast(Context* context) { return *static_cast<MockInterpreter*>(context); }

  static Status Resize(Tensor& tensor, IntArray* dims) {
    IntArrayPtr owner(dims, std::free);
    double bytes = tensor.type == kFloat32 ? 4 : 1;
    for (int size : *dims) bytes *= size;
    if (bytes < 0 || bytes > 1e6) return kError;
    std::free(tensor.data), std::free(tensor.dims);
    tensor.dims = owner.release();
    tensor.data = std::calloc(tensor.bytes = bytes, 1);
    return kOk;
  }

  void CreateTensor(int index, Type type, const std::vector<int>& dims) {
    tensors[index].type = Draw(0, 39) ? type : Type(Draw(0, 12));
    tensors[index].params = {float(Perturb(1)) / 8, Perturb(-3)};
    Resize(tensors[index], CreateArray(dims).release());
  }

  std::vector<Tensor> tensor_storage = std::vector<Tensor>(kTensorCount);
  IntArrayPtr plan = CreateArray({0, 1}), inputs = CreateArray({kInput, kMask, kOptionalTensor}),
              intermediate = CreateArray({kIntermediate}), output = CreateArray({kOutput});
  std::vector<Node> nodes = {{inputs.get(), intermediate.get(), {}, {}, {}, {}},
                             {intermediate.get(), output.get(), {}, {}, {}, {}}};
  Registration builtin = {}, kernel = {};
  Node kernel_node = {};
  DelegateParams partition = {};
  std::vector<char> metadata;
};

template <class T>
void Append(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

// Draws a mostly valid call, and gives `interpreter` its tensors and metadata.
void DrawCall(MockInterpreter& interpreter) {
  const int kind = Draw(0, 4), rank = kind > 2 ? 1 : Draw(1, 3), channels = Draw(1, 10);
  const bool is_sliding = kind == ORDPOOL_LOCATION || (kind == ORDPOOL_ORDINAL && Draw(0, 1));
  std::vector<int> dims = {Draw(0, 3)};
  for (int i = 0; i < rank; ++i) dims.push_back(Draw(0, 5));
  interpreter.CreateTensor(MockInterpreter::kMask, kBool, Draw(0, 9) ? dims : std::vector{1});
  dims.push_back(channels);
  if (!Draw(0, 39)) dims.resize(Draw(0, 8), 1);
  for (int index = 0; index < MockInterpreter::kTensorCount; ++index) {
    if (index == MockInterpreter::kMask) continue;
    interpreter.CreateTensor(index, Draw(0, 1) ? kFloat32 : kInt8, dims);
  }

  std::vector<int64_t> spec = {0, is_sliding ? Draw(0, 3) : 0, kind};
  if (is_sliding) spec.resize(3 + 2 * rank, 2);
  if (kind >= ORDPOOL_TOP_K_MEANS) spec.insert(spec.end(), {0, Draw(1, 6), 1, Draw(0, 1)});
  const int rows = kind >= ORDPOOL_TOP_K_MEANS ? 0 : channels, columns = rows ? 1 << rank : 0;
  const int mask = is_sliding || Draw(0, 1) ? kOptionalTensor : MockInterpreter::kMask;
  const int element_size = 2 * Draw(1, 2);
  std::string bytes;
  for (int32_t field : std::initializer_list<int32_t>{
           kMetadataVersion, 1, 0, 2, MockInterpreter::kInput, mask, MockInterpreter::kOutput,
           int(spec.size()), rows, columns, element_size}) {
    Append(bytes, Perturb(field));
  }
  for (int64_t value : spec) Append(bytes, Perturb(value));
  for (int i = 0; i < rows * columns * element_size + 8; ++i) bytes += char(generator());

  std::vector<CallRecord> records;
  if (ParseMetadata(bytes, records).empty() && !records.empty()) {
    bytes.resize(bytes.size() - sizeof(uint64_t));
    Append(bytes, ComputeFingerprint(interpreter, records.back()).value_or(0));
  }
  if (!Draw(0, 9)) bytes[Draw(0, bytes.size() - 1)] = generator();
  if (!Draw(0, 9)) bytes.resize(Draw(0, bytes.size() + 8));
  interpreter.metadata.assign(bytes.begin(), bytes.end());
}

// The sizes that the last plan's shapes imply.
size_t input_bytes, mask_bytes, output_bytes;

size_t CountBytes(const ordpool_tensor& tensor, size_t element_bytes) {
  size_t bytes = tensor.dtype == ORDPOOL_ABSENT ? 0 : element_bytes;
  for (int i = 0; i < tensor.rank; ++i) bytes *= tensor.dims[i];
  return bytes;
}

void ReadBytes(const void* data, size_t count) {
  for (size_t i = 0; i < count; ++i)
    static_cast<void>(char(static_cast<const volatile char*>(data)[i]));
}

}  // namespace

// The library is not instrumented, so these two check the buffers that it has accepted.
extern "C" ordpool_status __wrap_ordpool_create_plan(const ordpool_operation* operation,
                                                     const ordpool_buffers* buffers,
                                                     const ordpool_quantization* input,
                                                     const ordpool_quantization* output,
                                                     ordpool_plan** plan) {
  const ordpool_status status = __real_ordpool_create_plan(operation, buffers, input, output, plan);
  if (status != ORDPOOL_OK) return status;
  ReadBytes(buffers->weights.data, CountBytes(buffers->weights, sizeof(float)));
  input_bytes = CountBytes(buffers->input, input ? 1 : sizeof(float));
  mask_bytes = CountBytes(buffers->mask, 1);
  output_bytes = CountBytes(buffers->output, output ? 1 : sizeof(float));
  return status;
}

extern "C" ordpool_status __wrap_ordpool_run_plan(ordpool_plan* plan, const void* input,
                                                  const void* mask, void* output) {
  ReadBytes(input, input_bytes);
  ReadBytes(mask, mask_bytes);
  ReadBytes(output, output_bytes);
  const ordpool_status status = __real_ordpool_run_plan(plan, input, mask, output);
  computed_count += status == ORDPOOL_OK;
  return status;
}

int main(int, char** arguments) {
  Delegate* const delegate = tflite_plugin_create_delegate(nullptr, nullptr, 0, nullptr);
  for (int i = std::atoi(arguments[1]); i > 0; --i) {
    MockInterpreter interpreter;
    DrawCall(interpreter);
    if (delegate->Prepare(&interpreter, delegate) != kOk) return 1;
    const Registration& kernel = interpreter.kernel;
    ++(kernel.invoke ? replaced_count : rejected_count);
    if (kernel.invoke && kernel.prepare(&interpreter, &interpreter.kernel_node) == kOk) {
      kernel.invoke(&interpreter, &interpreter.kernel_node);
    }
  }
  tflite_plugin_destroy_delegate(delegate);
  std::printf("%d %d %d\n", rejected_count, replaced_count, computed_count);
}

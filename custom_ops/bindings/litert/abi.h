// The binary layout of LiteRT's delegate interface, whose wheels ship no headers. Each struct
// mirrors the one with the prefix `TfLite` in tflite/core/c/common.h.
// Members that the delegate does not use are opaque, and trailing ones are omitted where LiteRT
// allocates the struct.
#ifndef ORDPOOL_BINDINGS_LITERT_ABI_H_
#define ORDPOOL_BINDINGS_LITERT_ABI_H_

#include <cstddef>
#include <cstdint>

namespace ordpool::litert {

enum Status : int { kOk = 0, kError = 1 };
enum Type : int { kFloat32 = 1, kBool = 6, kInt8 = 9 };
enum AllocationType : int { kMmapRo = 1 };
enum QuantizationType : int { kAffineQuantization = 1 };
constexpr int kOptionalTensor = -1;
constexpr int64_t kDelegateFlagsAllowDynamicTensors = 1;

// A length, followed in the same allocation by that many elements.
template <class T>
struct Array {
  int size;

  T* begin() { return reinterpret_cast<T*>(this + 1); }
  T* end() { return begin() + size; }
  const T* begin() const { return reinterpret_cast<const T*>(this + 1); }
  const T* end() const { return begin() + size; }
};
using IntArray = Array<int>;

struct QuantizationParams {
  float scale;
  int32_t zero_point;
};

struct AffineQuantization {
  Array<float>* scale;
  IntArray* zero_point;
  int32_t quantized_dimension;
};

struct Quantization {
  QuantizationType type;
  void* params;
};

struct Tensor {
  Type type;
  void* data;
  IntArray* dims;
  QuantizationParams params;
  AllocationType allocation_type;
  size_t bytes;
  const void* allocation;
  const char* name;
  void* delegate;
  int buffer_handle;
  bool data_is_stale;
  bool is_variable;
  Quantization quantization;
  void* sparsity;
  const IntArray* dims_signature;
};

struct Node {
  IntArray* inputs;
  IntArray* outputs;
  IntArray* intermediates;
  IntArray* temporaries;
  void* user_data;
  void* builtin_data;
};

struct Context;

struct Registration {
  void* (*init)(Context*, const char* buffer, size_t length);
  void (*free)(Context*, void* user_data);
  Status (*prepare)(Context*, Node*);
  Status (*invoke)(Context*, Node*);
  void* profiling_string;
  int32_t builtin_code;
  const char* custom_name;
  int version;
  void* registration_external;
  void* async_kernel;
  uint64_t inplace_operator;
};

struct Delegate {
  void* data_;
  Status (*Prepare)(Context*, Delegate*);
  void* CopyFromBufferHandle;
  void* CopyToBufferHandle;
  void* FreeBufferHandle;
  int64_t flags;
  void* opaque_delegate_builder;
};

struct DelegateParams {
  Delegate* delegate;
  IntArray* nodes_to_replace;
  IntArray* input_tensors;
  IntArray* output_tensors;
};

struct Context {
  size_t tensors_size;
  Status (*GetExecutionPlan)(Context*, IntArray** plan);
  Tensor* tensors;
  void* impl_;
  Status (*ResizeTensor)(Context*, Tensor*, IntArray* dims);  // Takes ownership of `dims`.
  void (*ReportError)(Context*, const char* format, ...);
  void* AddTensors;
  Status (*GetNodeAndRegistration)(Context*, int index, Node**, Registration**);
  Status (*ReplaceNodeSubsetsWithDelegateKernels)(Context*, Registration, const IntArray* nodes,
                                                  Delegate*);
  int recommended_num_threads;
  void* GetExternalContext;
  void* SetExternalContext;
  bool allow_fp32_relax_to_fp16;
  void* profiler;
  void* AllocatePersistentBuffer;
  void* AllocateBufferForEval;
  void* RequestScratchBufferInArena;
  void* GetScratchBuffer;
  void* ResizeTensorExplicit;
  Status (*PreviewDelegatePartitioning)(Context*, const IntArray* nodes,
                                        DelegateParams** partitions, int* partition_count);
  void* GetTensor;
  void* GetEvalTensor;
  Status (*GetModelMetadata)(const Context*, const char* name, const char** data, size_t* size);
  Status (*AcquireSubgraphContext)(Context*, int subgraph_index, Context** acquired);
  Status (*ReleaseSubgraphContext)(Context*, int subgraph_index);
};

}  // namespace ordpool::litert

#endif  // ORDPOOL_BINDINGS_LITERT_ABI_H_

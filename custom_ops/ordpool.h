// The C interface of the pooling kernels. It depends on no framework: the caller provides the
// buffers, threads and memory. Functions are thread-safe unless noted, and none throws.
#ifndef ORDPOOL_H_
#define ORDPOOL_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define ORDPOOL_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define ORDPOOL_EXPORT
#endif

// Changes in each release that changes a declaration below. native/c_api.py mirrors them.
#define ORDPOOL_VERSION 2

#define ORDPOOL_MAX_SPATIAL_RANK 3
#define ORDPOOL_MAX_RANK 5

typedef enum {
  ORDPOOL_OK,
  ORDPOOL_INVALID_ARGUMENT,
  ORDPOOL_UNSUPPORTED,  // This build has no kernel for the operation on the device.
  ORDPOOL_OUT_OF_MEMORY,
  ORDPOOL_DEVICE_ERROR,
  ORDPOOL_INTERNAL_ERROR  // An unexpected C++ exception, in the library or in a callback.
} ordpool_status;

typedef enum { ORDPOOL_CPU, ORDPOOL_CUDA } ordpool_device;

typedef enum {
  ORDPOOL_ORDINAL,      // A weighted sum by rank.
  ORDPOOL_LOCATION,     // A weighted sum by position, with no sort. Sliding windows only.
  ORDPOOL_TOP_K_MEANS,  // A mean for each count, with no weights. Global only.
  // The values that one fixed count selects, by rank or by position. Global 1D only, no weights.
  ORDPOOL_K_MAX,
  ORDPOOL_K_MAX_IN_ORDER
} ordpool_kind;

// How many of a sample's n valid values enter a mean, for q = numerator / denominator.
typedef enum {
  ORDPOOL_RULE_FIXED,     // min(q, n), where the denominator is 1
  ORDPOOL_RULE_FRACTION,  // max(1, q * n), the last with a fractional weight; q <= 1
  ORDPOOL_RULE_POWER      // round(n ^ q), where the denominator is 3; q <= 1
} ordpool_rule;

typedef struct {
  int64_t rule, numerator, denominator;
  int64_t smallest;  // 1 selects the smallest values instead of the largest.
} ordpool_top_count;

typedef struct {
  int32_t kind;
  int32_t channels_first, same_padding;
  int32_t relu;          // Pools relu(input). Sliding windows only.
  int32_t sliding_axes;  // The length of the next four arrays. 0 means global pooling.
  int64_t window[ORDPOOL_MAX_SPATIAL_RANK], strides[ORDPOOL_MAX_SPATIAL_RANK];
  // Without `same_padding`: at most half the window before an axis, and less than it after.
  int64_t pad_before[ORDPOOL_MAX_SPATIAL_RANK], pad_after[ORDPOOL_MAX_SPATIAL_RANK];
  int64_t num_counts;
  const ordpool_top_count* counts;
} ordpool_operation;

typedef enum {
  ORDPOOL_ABSENT,  // No buffer. A zero-initialized tensor has this dtype.
  ORDPOOL_FLOAT32,
  ORDPOOL_FLOAT64,
  ORDPOOL_FLOAT16,
  ORDPOOL_BFLOAT16,
  ORDPOOL_BOOL,
  ORDPOOL_BYTE,
  ORDPOOL_OTHER_TYPE
} ordpool_dtype;

// Dense and row-major.
typedef struct {
  void* data;
  int32_t dtype, rank;
  int64_t dims[ORDPOOL_MAX_RANK];
} ordpool_tensor;

typedef struct {
  ordpool_tensor input;  // (batch, spatial..., channels), or channels first.
  // (channels or 1, ranks); float64 for a float64 input, else float32. Absent with counts.
  ordpool_tensor weights;
  ordpool_tensor mask;    // Optional, for global pooling: (batch, spatial...) of bool.
  ordpool_tensor output;  // Forward.
  ordpool_tensor output_grad, input_grad, weight_grad;  // Backward, which overwrites the last two.
  // Optional bytes, aligned to 16. The forward pass writes data that speeds up the backward pass;
  // the results are the same. Both ignore it unless it has the size of `ordpool_residual_bytes`.
  ordpool_tensor residual;
} ordpool_buffers;

// The resources that the caller provides for one pass. Results do not depend on them.
typedef struct {
  int32_t device;
  int32_t threads;  // CPU: the maximum number of threads, including the calling one.
  void* context;    // The first argument of each callback.
  // CPU, if `threads` > 1: calls `task(argument)` exactly `count` times, concurrently if possible.
  // One call should be on the calling thread. The others may start after this returns.
  // `task` does not throw.
  void (*parallel_for)(void* context, int32_t count, void (*task)(void*), void* argument);
  // Returns scratch memory on the device, aligned to 64 bytes on the CPU and 16 on a GPU, or null.
  // CPU: optional, and called from any thread. CUDA: called at most once; the memory must outlive
  // the queued work, and is not released.
  void* (*allocate)(void* context, size_t bytes);
  void (*release)(void* context, void* memory, size_t bytes);
  void* stream;  // CUDA: a cudaStream_t of the current device.
} ordpool_runtime;

ORDPOOL_EXPORT int32_t ordpool_version(void);

// Returns the message of this thread's last call that did not return ORDPOOL_OK.
ORDPOOL_EXPORT const char* ordpool_last_error(void);

// Reads the list of integers that graphs and saved models hold. `operation` points into `spec`.
//   spec[0]: 1 for channels first.
//   spec[1]: 1 for "same" padding, plus 2 for ReLU, plus 4 for explicit padding.
//   spec[2]: the kind.
//   Then the window, the strides and any explicit padding (before, then after), or for top-k
//   means and k-max the four fields of each count.
ORDPOOL_EXPORT ordpool_status ordpool_read_spec(const int64_t* spec, size_t length,
                                                ordpool_operation* operation);

// Returns ORDPOOL_OK if this build has a kernel for `operation` on `device`.
ORDPOOL_EXPORT ordpool_status ordpool_supports(const ordpool_operation* operation, int32_t device);

// Checks the input, weights and mask, reading no data, and sets the output's type and shape:
// (batch, channels) for global pooling, (batch, counts, channels) for top-k means and
// (batch, k, channels) for k-max pooling.
ORDPOOL_EXPORT ordpool_status ordpool_describe_output(const ordpool_operation* operation,
                                                      ordpool_buffers* buffers);

// Sets `bytes`, to 0 if no residual is useful. Sizes for different devices differ, so that one
// device never reads what another wrote. Reads no data.
ORDPOOL_EXPORT ordpool_status ordpool_residual_bytes(const ordpool_operation* operation,
                                                     const ordpool_buffers* buffers, int32_t device,
                                                     int64_t* bytes);

// On the CPU these block until done. On a GPU they queue the work and do not synchronize.
ORDPOOL_EXPORT ordpool_status ordpool_forward(const ordpool_operation* operation,
                                              const ordpool_buffers* buffers,
                                              const ordpool_runtime* runtime);
ORDPOOL_EXPORT ordpool_status ordpool_backward(const ordpool_operation* operation,
                                               const ordpool_buffers* buffers,
                                               const ordpool_runtime* runtime);

// An int8 value q stands for (q - zero_point) * scale.
typedef struct {
  float scale;
  int32_t zero_point;
} ordpool_quantization;

// A forward pass for serving, checked and prepared once. It runs on the calling CPU thread.
typedef struct ordpool_plan ordpool_plan;

// Plans for the shapes of the input, weights, mask and output in `buffers`, where the input and
// output are described as float32. Either holds int8 instead if its quantization is not null; an
// int8 output is rounded to nearest and saturated. The weights and the operation's counts must stay
// valid and unchanged until the plan is destroyed. No other data is read.
ORDPOOL_EXPORT ordpool_status ordpool_create_plan(const ordpool_operation* operation,
                                                  const ordpool_buffers* buffers,
                                                  const ordpool_quantization* input_quantization,
                                                  const ordpool_quantization* output_quantization,
                                                  ordpool_plan** plan);
// `mask` is null if the plan has none. Only one thread at a time may run a given plan.
ORDPOOL_EXPORT ordpool_status ordpool_run_plan(ordpool_plan* plan, const void* input,
                                               const void* mask, void* output);
ORDPOOL_EXPORT void ordpool_destroy_plan(ordpool_plan* plan);

// Returns the number of successful passes in this process, to verify that a graph uses the kernels.
ORDPOOL_EXPORT int64_t ordpool_passes_run(void);

#endif  // ORDPOOL_H_

// The geometry of the windows, and the description of a call that every back end takes.
#ifndef ORDPOOL_CORE_GEOMETRY_H_
#define ORDPOOL_CORE_GEOMETRY_H_

#include <cstdint>

#include "ordpool.h"

#ifdef __CUDACC__
#define ORDPOOL_INLINE __host__ __device__ __forceinline__
#else
#define ORDPOOL_INLINE inline __attribute__((always_inline))
#endif

namespace ordpool {

constexpr int kAxes = ORDPOOL_MAX_SPATIAL_RANK;
// Bounds both the values in a window and the weights per channel. Mirrors top_counts.py.
constexpr int64_t kMaxWindow = int64_t{1} << 22;

// The half-open interval [begin, end).
struct Range {
  int64_t begin = 0, end = 0;
  ORDPOOL_INLINE int64_t size() const { return end - begin; }
};

struct Axis {
  int64_t input = 1, window = 1, stride = 1, pad = 0, output = 1;

  ORDPOOL_INLINE int64_t Clamp(int64_t i) const { return i < 0 ? 0 : i > input ? input : i; }
  // The input positions in window `o`. Padding is never ranked.
  ORDPOOL_INLINE Range GetInputRange(int64_t o) const {
    return {Clamp(o * stride - pad), Clamp(o * stride - pad + window)};
  }
  // The windows that cover position `i`.
  ORDPOOL_INLINE Range GetOutputRange(int64_t i) const {
    const int64_t begin = i + pad < window ? 0 : (i + pad - window) / stride + 1;
    const int64_t end = (i + pad) / stride + 1;
    return {begin < output ? begin : output, end < output ? end : output};
  }
  ORDPOOL_INLINE bool overlaps() const { return window > stride && output > 1; }
};

enum class Kind {
  kOrdinal = ORDPOOL_ORDINAL,
  // A weight per position in tie order, and no sort. A window with padding is scaled by its size
  // over its number of valid values.
  kLocation = ORDPOOL_LOCATION,
  // The output is (batch, num_counts, channels) in both layouts. There are no weights.
  kTopKMeans = ORDPOOL_TOP_K_MEANS,
  // The output is (batch, k, channels) in both layouts, for the one count. There are no weights.
  kKMax = ORDPOOL_K_MAX,
  kKMaxInOrder = ORDPOOL_K_MAX_IN_ORDER,
};

constexpr bool IsKMax(Kind kind) { return kind == Kind::kKMax || kind == Kind::kKMaxInOrder; }
// Whether the operation takes counts instead of weights.
constexpr bool HasCounts(Kind kind) { return kind == Kind::kTopKMeans || IsKMax(kind); }

using TopCount = ordpool_top_count;

// 1D and 2D pooling have leading axes of size one. Global pooling is one window over the input.
// Equal values rank by position, with axes[0] varying fastest.
struct Geometry {
  int64_t batch = 0, channels = 0;
  Axis axes[kAxes];
  bool channels_first = false;
  Kind kind = Kind::kOrdinal;
  bool global = false;
  bool relu = false;            // Sliding windows only: pools relu(input).
  int64_t ranks = 0;            // Columns of the weights; resampled for windows of another size.
  bool shared_weights = false;  // The weights have one row instead of one per channel.
  int64_t num_counts = 0;       // Only if `HasCounts(kind)`, where `ranks` is 0.
  const TopCount* counts = nullptr;  // In host memory, valid only during the call.
  int64_t plane_outputs = 1;  // Of each sample and channel: windows, means or selected values.

  ORDPOOL_INLINE int64_t window() const { return axes[0].window * axes[1].window * axes[2].window; }
  ORDPOOL_INLINE int64_t input_positions() const {
    return axes[0].input * axes[1].input * axes[2].input;
  }
  ORDPOOL_INLINE int64_t output_positions() const {
    return axes[0].output * axes[1].output * axes[2].output;
  }
  ORDPOOL_INLINE int64_t weight_rows() const { return shared_weights ? 1 : channels; }
  ORDPOOL_INLINE int64_t output_elements() const { return batch * channels * plane_outputs; }
};

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16 };

// One checked forward or backward pass over dense row-major buffers. Weights and their gradient
// are float64 for float64 inputs and float32 otherwise. Any size may be zero.
struct Call {
  Geometry geometry;
  DType dtype = DType::kFloat32;
  bool backward = false;
  const void* input = nullptr;
  const void* weights = nullptr;
  const uint8_t* mask = nullptr;      // Global pooling only, optional: (batch, positions); 0 masks.
  void* output = nullptr;             // Forward.
  const void* output_grad = nullptr;  // Backward, like the next two, which it fully overwrites.
  void* input_grad = nullptr;
  void* weight_grad = nullptr;
  // Null, or the back end's `ResidualBytes` (not 0), aligned to 16. The forward pass must then
  // write it, and the backward pass, of the same operands on the same back end, may read it.
  void* residual = nullptr;
};

}  // namespace ordpool

#endif  // ORDPOOL_CORE_GEOMETRY_H_

#include "core/shapes.h"

#include <algorithm>

namespace ordpool {
namespace {

std::string FormatDims(const Dims& dims) { return "(" + JoinDims(dims) + ")"; }

// Saturates just past the limit, so that untrusted sizes cannot overflow.
int64_t GetWindowSize(const Dims& window) {
  int64_t size = 1;
  for (int64_t side : window)
    size = std::min(size * std::min(side, kMaxWindow + 1), kMaxWindow + 1);
  return size;
}

Axis MakeSlidingAxis(const ordpool_operation& operation, int index, int64_t input) {
  const int64_t window = operation.window[index], before = operation.pad_before[index];
  const int64_t padded = input + before + operation.pad_after[index];
  const bool same = operation.same_padding;
  // A stride past the input changes nothing, and a bounded one keeps index arithmetic in range.
  Axis axis{input, window, std::min(operation.strides[index], std::max(padded, window)), before, 0};
  if (input == 0) return axis;
  axis.output = (padded - (same ? 1 : window)) / axis.stride + 1;
  if (same) axis.pad = std::max<int64_t>((axis.output - 1) * axis.stride + window - input, 0) / 2;
  return axis;
}

bool IsValid(const TopCount& count) {
  const auto [rule, numerator, denominator, smallest] = count;
  if (numerator < 0 || numerator > kMaxWindow || (smallest != 0 && smallest != 1)) return false;
  switch (rule) {
    case ORDPOOL_RULE_FIXED:
      return numerator >= 1 && denominator == 1;
    case ORDPOOL_RULE_FRACTION:
      return denominator >= 1 && numerator <= denominator && denominator <= kMaxWindow;
    case ORDPOOL_RULE_POWER:
      return denominator == 3 && numerator <= 3;
    default:
      return false;
  }
}

// Fills the part of `geometry` that depends on the kind.
std::string ResolveKind(const ordpool_operation& operation, const Shapes& shapes, int64_t window,
                        Geometry& geometry) {
  const Dims& weights = shapes.weights;
  geometry.kind = static_cast<Kind>(operation.kind);
  if (HasCounts(geometry.kind)) {
    geometry.num_counts = operation.num_counts;
    geometry.counts = operation.counts;
    if (IsKMax(geometry.kind) && shapes.input.size() != 3)
      return "k-max pooling requires `inputs` with 3 dimensions. Received: inputs.shape=" +
             FormatDims(shapes.input);
    if (weights.empty()) return "";
    return "Top-k means and k-max pooling take no `weights`. Received: weights.shape=" +
           FormatDims(weights);
  }
  if (weights.size() != 2 || (weights[0] != 1 && weights[0] != geometry.channels) ||
      weights[1] < 1 || weights[1] > kMaxWindow) {
    return "`weights` must have shape (channels or 1, ranks), with 1 to " +
           std::to_string(kMaxWindow) + " ranks. Received: weights.shape=" + FormatDims(weights) +
           ", inputs.shape=" + FormatDims(shapes.input);
  }
  geometry.shared_weights = weights[0] != geometry.channels;
  geometry.ranks = weights[1];
  if (geometry.kind == Kind::kLocation && geometry.ranks != window) {
    return "Location pooling requires a weight for each of the window's " + std::to_string(window) +
           " positions. Received: weights.shape=" + FormatDims(weights);
  }
  return "";
}

}  // namespace

std::string JoinDims(const Dims& dims) {
  std::string text;
  for (int64_t dim : dims) text += (text.empty() ? "" : ", ") + std::to_string(dim);
  return text;
}

std::string CheckOperation(const ordpool_operation& operation) {
  const int axes = operation.sliding_axes;
  if (operation.kind < ORDPOOL_ORDINAL || operation.kind > ORDPOOL_K_MAX_IN_ORDER) {
    return "`kind` must be an `ordpool_kind`. Received: kind=" + std::to_string(operation.kind);
  }
  if (axes < 0 || axes > kAxes) {
    return "A window must have at most 3 axes. Received: sliding_axes=" + std::to_string(axes);
  }
  for (int i = 0; i < axes; ++i) {
    if (operation.window[i] < 1 || operation.strides[i] < 1) {
      return "`pool_size` and `strides` must be positive. Received: pool_size=" +
             FormatDims({operation.window, operation.window + axes}) +
             ", strides=" + FormatDims({operation.strides, operation.strides + axes});
    }
    const int64_t before = operation.pad_before[i], after = operation.pad_after[i];
    const int64_t window = operation.same_padding ? 1 : operation.window[i];
    if (before < 0 || before > window / 2 || after < 0 || after >= window) {
      return "Explicit `padding` must be at most half of `pool_size` before an axis and less than "
             "`pool_size` after it, and 0 with \"same\" padding. Received: padding=" +
             FormatDims({before, after}) + ", pool_size=" + std::to_string(operation.window[i]) +
             ", axis=" + std::to_string(i);
    }
  }
  if (axes == 0 && (operation.relu || operation.kind == ORDPOOL_LOCATION)) {
    return "A fused ReLU and location pooling require sliding windows. Received: sliding_axes=0";
  }
  const Kind kind = static_cast<Kind>(operation.kind);
  if (!HasCounts(kind)) return "";
  if (axes != 0 || operation.num_counts < 1 || operation.num_counts > kMaxWindow) {
    return "Top-k means and k-max pooling require global pooling and 1 to " +
           std::to_string(kMaxWindow) + " counts. Received: sliding_axes=" + std::to_string(axes) +
           ", num_counts=" + std::to_string(operation.num_counts);
  }
  const TopCount* end = operation.counts + operation.num_counts;
  if (const TopCount* count = std::find_if_not(operation.counts, end, IsValid); count != end) {
    return "`counts` must hold valid counts, as (rule, numerator, denominator, smallest). "
           "Received: count=" +
           FormatDims({count->rule, count->numerator, count->denominator, count->smallest});
  }
  if (IsKMax(kind) && (operation.num_counts != 1 || operation.counts->rule != ORDPOOL_RULE_FIXED)) {
    return "k-max pooling requires exactly one count, with ORDPOOL_RULE_FIXED. Received: "
           "num_counts=" +
           std::to_string(operation.num_counts) +
           ", rule=" + std::to_string(operation.counts->rule);
  }
  return "";
}

std::string ReadSpec(const int64_t* spec, size_t length, ordpool_operation& operation) {
  const auto format_error = [&] {
    return "`spec` is malformed. Received: spec=" + FormatDims({spec, spec + length});
  };
  if (length < kSpecFlags || spec[kOptions] & ~(kSamePadding | kRelu | kExplicitPadding) ||
      spec[kKind] != int32_t(spec[kKind])) {
    return format_error();
  }
  operation = {};
  operation.kind = spec[kKind];
  operation.channels_first = spec[kChannelsFirst] != 0;
  operation.same_padding = (spec[kOptions] & kSamePadding) != 0;
  operation.relu = (spec[kOptions] & kRelu) != 0;
  const int64_t* sizes = spec + kSpecFlags;
  const size_t count = length - kSpecFlags;
  if (HasCounts(static_cast<Kind>(operation.kind))) {
    constexpr size_t kFields = sizeof(TopCount) / sizeof(int64_t);
    if (count % kFields) return format_error();
    operation.num_counts = count / kFields;
    operation.counts = reinterpret_cast<const TopCount*>(sizes);
  } else {
    int64_t* const fields[] = {operation.window, operation.strides, operation.pad_before,
                               operation.pad_after};
    const size_t field_count = spec[kOptions] & kExplicitPadding ? 4 : 2;
    if (count % field_count || count > field_count * kAxes) return format_error();
    const int axes = operation.sliding_axes = count / field_count;
    for (size_t i = 0; i < field_count; ++i) std::copy_n(sizes + i * axes, axes, fields[i]);
  }
  return CheckOperation(operation);
}

std::string ResolveGeometry(const ordpool_operation& operation, const Shapes& shapes,
                            Geometry& geometry, Dims& output) {
  if (std::string error = CheckOperation(operation); !error.empty()) return error;
  const Dims& input = shapes.input;
  if (input.size() < 3 || input.size() > 2 + kAxes ||
      *std::min_element(input.begin(), input.end()) < 0) {
    return "`inputs` must have 3, 4 or 5 dimensions. Received: inputs.shape=" + FormatDims(input);
  }
  const int rank = input.size() - 2;
  const bool global = operation.sliding_axes == 0;
  if (!global && operation.sliding_axes != rank) {
    return "`pool_size` must have one entry for each spatial axis of `inputs`. Received: "
           "pool_size=" +
           FormatDims({operation.window, operation.window + operation.sliding_axes}) +
           ", inputs.shape=" + FormatDims(input);
  }

  geometry = {};
  geometry.global = global;
  geometry.relu = operation.relu != 0;
  geometry.channels_first = operation.channels_first != 0;
  geometry.batch = input[0];
  geometry.channels = geometry.channels_first ? input[1] : input.back();
  const auto first_axis = input.begin() + (geometry.channels_first ? 2 : 1);
  const Dims spatial(first_axis, first_axis + rank);
  const Dims window = global ? spatial : Dims(operation.window, operation.window + rank);
  if (GetWindowSize(window) > kMaxWindow) {
    return "A window may hold at most " + std::to_string(kMaxWindow) + " values. Received: " +
           (global ? "inputs.shape=" + FormatDims(input) : "pool_size=" + FormatDims(window));
  }
  if (std::string error = ResolveKind(operation, shapes, GetWindowSize(window), geometry);
      !error.empty()) {
    return error;
  }

  output = {geometry.batch};
  for (int i = 0; i < rank; ++i) {
    Axis& axis = geometry.axes[kAxes - rank + i];
    if (global) {
      axis = {spatial[i], spatial[i], std::max<int64_t>(spatial[i], 1), 0, 1};
      continue;
    }
    const int64_t padding = operation.pad_before[i] + operation.pad_after[i];
    if (!operation.same_padding && window[i] - padding > spatial[i]) {
      return "`pool_size` exceeds the padded spatial size of `inputs`. Received: pool_size=" +
             FormatDims(window) + ", inputs.shape=" + FormatDims(input);
    }
    axis = MakeSlidingAxis(operation, i, spatial[i]);
    output.push_back(axis.output);
  }
  output.insert(geometry.channels_first ? output.begin() + 1 : output.end(), geometry.channels);
  geometry.plane_outputs = geometry.output_positions();
  if (HasCounts(geometry.kind)) {
    geometry.plane_outputs =
        IsKMax(geometry.kind) ? geometry.counts->numerator : geometry.num_counts;
    output.insert(output.begin() + 1, geometry.plane_outputs);
  }

  Dims positions = spatial;
  positions.insert(positions.begin(), geometry.batch);
  if (shapes.mask && (!global || *shapes.mask != positions)) {
    return "`mask` requires global pooling and must have shape " + FormatDims(positions) +
           ". Received: mask.shape=" + FormatDims(*shapes.mask);
  }
  if (shapes.pooled && *shapes.pooled != output) {
    return "The output and its gradient must have shape " + FormatDims(output) +
           ". Received: shape=" + FormatDims(*shapes.pooled);
  }
  return "";
}

}  // namespace ordpool

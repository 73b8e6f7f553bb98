// Validates the untrusted shapes and attributes of a call, and converts them to a `Geometry`.
#ifndef ORDPOOL_CORE_SHAPES_H_
#define ORDPOOL_CORE_SHAPES_H_

#include <optional>
#include <string>
#include <vector>

#include "core/geometry.h"

namespace ordpool {

using Dims = std::vector<int64_t>;

// A spec (see `ordpool_read_spec`) starts with these.
enum SpecFlag { kChannelsFirst, kOptions, kKind, kSpecFlags };
enum SpecOption { kSamePadding = 1, kRelu = 2, kExplicitPadding = 4 };

struct Shapes {
  Dims input;
  Dims weights;                // Empty for top-k means.
  std::optional<Dims> mask;    // (batch, spatial...)
  std::optional<Dims> pooled;  // The output or its gradient, if the caller has allocated it.
};

// These return an error message, or an empty string on success. `operation` points into `spec`.
std::string CheckOperation(const ordpool_operation& operation);
std::string ReadSpec(const int64_t* spec, size_t length, ordpool_operation& operation);
// Fills `geometry` and the output's shape, as documented for `ordpool_describe_output`.
std::string ResolveGeometry(const ordpool_operation& operation, const Shapes& shapes,
                            Geometry& geometry, Dims& output);

// "1, 2, 3"
std::string JoinDims(const Dims& dims);

}  // namespace ordpool

#endif  // ORDPOOL_CORE_SHAPES_H_

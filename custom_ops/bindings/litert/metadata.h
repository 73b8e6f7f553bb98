// Parses the metadata of an exported file, which is untrusted. docs/serving.md defines the format.
#ifndef ORDPOOL_BINDINGS_LITERT_METADATA_H_
#define ORDPOOL_BINDINGS_LITERT_METADATA_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/fingerprint.h"

namespace ordpool::litert {

constexpr char kMetadataName[] = "ordpool";
constexpr int32_t kMetadataVersion = 1;

// One pooling call. Its indices are non-negative, except for an absent mask, but have not been
// compared with the graph.
struct CallRecord {
  int32_t first_node, node_count;
  int32_t input, mask, output;  // Tensor indices.
  int32_t weight_rows, weight_columns;
  std::vector<int64_t> spec;  // Accepted by `ordpool_read_spec`.
  std::vector<float> weights;
  Fingerprint record_fingerprint;  // Of the bytes that hold the members above.
  uint64_t expected_fingerprint;   // Of those bytes, followed by the nodes.
};

// Returns an error message, or an empty string on success. Time and memory are linear in the size
// of `bytes`.
std::string ParseMetadata(std::string_view bytes, std::vector<CallRecord>& records);

}  // namespace ordpool::litert

#endif  // ORDPOOL_BINDINGS_LITERT_METADATA_H_

#include "bindings/litert/metadata.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ordpool.h"

namespace ordpool::litert {
namespace {

constexpr char kTruncated[] = "the metadata is truncated";

// Each reader consumes a prefix of `bytes`, or returns false if that is too short.
template <class... T>
bool ReadValues(std::string_view& bytes, T&... values) {
  if (bytes.size() < (sizeof(T) + ...)) return false;
  ((std::memcpy(&values, bytes.data(), sizeof(T)), bytes.remove_prefix(sizeof(T))), ...);
  return true;
}

template <class T>
bool ReadVector(std::string_view& bytes, uint64_t count, std::vector<T>& values) {
  if (count > bytes.size() / sizeof(T)) return false;
  values.resize(count);
  for (T& value : values) ReadValues(bytes, value);
  return true;
}

float DecodeFloat16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                          : exponent == 0 ? std::ldexp(float(fraction), -24)
                                          : std::ldexp(float(fraction + 1024), exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

bool ReadWeights(std::string_view& bytes, int32_t element_size, CallRecord& record) {
  const uint64_t count = uint64_t(record.weight_rows) * record.weight_columns;
  if (element_size == sizeof(float)) return ReadVector(bytes, count, record.weights);
  std::vector<uint16_t> encoded;
  if (!ReadVector(bytes, count, encoded)) return false;
  record.weights.resize(encoded.size());
  std::transform(encoded.begin(), encoded.end(), record.weights.begin(), DecodeFloat16);
  return true;
}

std::string ParseRecord(std::string_view& bytes, CallRecord& record) {
  const char* const start = bytes.data();
  int32_t spec_length, element_size;
  if (!ReadValues(bytes, record.first_node, record.node_count, record.input, record.mask,
                  record.output, spec_length, record.weight_rows, record.weight_columns,
                  element_size)) {
    return kTruncated;
  }
  if (std::min({record.first_node, record.input, record.output, spec_length, record.weight_rows,
                record.weight_columns}) < 0 ||
      record.mask < -1 || record.node_count < 1 ||
      record.node_count > INT32_MAX - record.first_node ||
      (element_size != 2 && element_size != 4)) {
    return "the metadata has an index or size that is out of range";
  }
  if (!ReadVector(bytes, spec_length, record.spec) || !ReadWeights(bytes, element_size, record)) {
    return kTruncated;
  }
  record.record_fingerprint.AddBytes(start, bytes.data() - start);
  if (!ReadValues(bytes, record.expected_fingerprint)) return kTruncated;
  ordpool_operation operation;
  if (ordpool_read_spec(record.spec.data(), record.spec.size(), &operation) != ORDPOOL_OK) {
    return ordpool_last_error();
  }
  return "";
}

}  // namespace

std::string ParseMetadata(std::string_view bytes, std::vector<CallRecord>& records) {
  int32_t version;
  uint32_t record_count;
  if (!ReadValues(bytes, version, record_count)) return kTruncated;
  if (version != kMetadataVersion) {
    return "the metadata has version " + std::to_string(version) +
           ", and this plug-in reads version " + std::to_string(kMetadataVersion);
  }
  for (uint32_t i = 0; i < record_count; ++i) {
    if (std::string error = ParseRecord(bytes, records.emplace_back()); !error.empty()) {
      return error;
    }
  }
  return bytes.empty() ? "" : "the metadata has trailing bytes";
}

}  // namespace ordpool::litert

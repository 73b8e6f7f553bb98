// The checksum of exported files: 64-bit FNV-1a, as in ordpool_keras/export/fingerprint.py.
// It detects modifications, but is not cryptographic, so memory safety must not depend on it.
#ifndef ORDPOOL_BINDINGS_FINGERPRINT_H_
#define ORDPOOL_BINDINGS_FINGERPRINT_H_

#include <cstddef>
#include <cstdint>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Exported files are little-endian.");

namespace ordpool {

class Fingerprint {
 public:
  void AddBytes(const void* data, size_t size) {
    for (size_t i = 0; i < size; ++i) {
      value_ = (value_ ^ static_cast<const uint8_t*>(data)[i]) * 0x100000001b3;
    }
  }

  void AddInt32(int32_t value) { AddBytes(&value, sizeof(value)); }

  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0xcbf29ce484222325;
};

}  // namespace ordpool

#endif  // ORDPOOL_BINDINGS_FINGERPRINT_H_

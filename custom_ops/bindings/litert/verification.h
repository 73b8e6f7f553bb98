// Verifies that a call record describes the graph that LiteRT has loaded.
#ifndef ORDPOOL_BINDINGS_LITERT_VERIFICATION_H_
#define ORDPOOL_BINDINGS_LITERT_VERIFICATION_H_

#include <optional>
#include <string>

#include "bindings/litert/abi.h"
#include "bindings/litert/int_array.h"
#include "bindings/litert/metadata.h"

namespace ordpool::litert {

// Mirrors ordpool_keras/export/litert/metadata.py. Empty if a node or tensor does not exist.
std::optional<uint64_t> ComputeFingerprint(Context& context, const CallRecord& record);

// Returns why the kernel cannot replace the record's nodes, or an empty string if it can. In that
// case the record's tensor indices are in range, and the tensors have supported types.
std::string VerifyRecord(Context& context, const CallRecord& record);

IntArrayPtr ListNodes(const CallRecord& record);

}  // namespace ordpool::litert

#endif  // ORDPOOL_BINDINGS_LITERT_VERIFICATION_H_

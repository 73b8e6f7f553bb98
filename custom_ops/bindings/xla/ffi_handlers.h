// XLA custom-call handlers, shared by TensorFlow and JAX. They read three attributes:
//   spec      the argument of `ordpool_read_spec`
//   backward  whether to run the backward pass
//   buffers   the field of `ordpool_buffers` for each operand, then each result, space-separated
#ifndef ORDPOOL_BINDINGS_XLA_FFI_HANDLERS_H_
#define ORDPOOL_BINDINGS_XLA_FFI_HANDLERS_H_

#include "ordpool.h"
#include "xla/ffi/api/c_api.h"

ORDPOOL_EXPORT XLA_FFI_Error* ordpool_xla_cpu(XLA_FFI_CallFrame* frame);
ORDPOOL_EXPORT XLA_FFI_Error* ordpool_xla_cuda(XLA_FFI_CallFrame* frame);

#endif  // ORDPOOL_BINDINGS_XLA_FFI_HANDLERS_H_

#include "bindings/xla/ffi_handlers.h"

#include "bindings/adapters.h"
#include "xla/ffi/api/ffi.h"

namespace ordpool {
namespace {

namespace ffi = xla::ffi;
using Spec = ffi::Span<const int64_t>;

ordpool_dtype ConvertDType(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return ORDPOOL_FLOAT32;
    case ffi::F64:
      return ORDPOOL_FLOAT64;
    case ffi::F16:
      return ORDPOOL_FLOAT16;
    case ffi::BF16:
      return ORDPOOL_BFLOAT16;
    case ffi::PRED:
      return ORDPOOL_BOOL;
    case ffi::U8:
      return ORDPOOL_BYTE;
    default:
      return ORDPOOL_OTHER_TYPE;
  }
}

// Assigns `buffer` to the field of `buffers` that is first in `names`, and removes that name.
bool AssignBuffer(const ffi::AnyBuffer& buffer, std::string_view& names, ordpool_buffers& buffers) {
  const std::pair<std::string_view, ordpool_tensor*> fields[] = {
      {"input", &buffers.input},
      {"weights", &buffers.weights},
      {"mask", &buffers.mask},
      {"output", &buffers.output},
      {"output_grad", &buffers.output_grad},
      {"input_grad", &buffers.input_grad},
      {"weight_grad", &buffers.weight_grad},
      {"residual", &buffers.residual}};
  const std::string_view first = names.substr(0, names.find(' '));
  names.remove_prefix(std::min(first.size() + 1, names.size()));
  for (const auto& [name, field] : fields) {
    if (name != first) continue;
    *field =
        MakeTensor(buffer.untyped_data(), ConvertDType(buffer.element_type()), buffer.dimensions());
    return true;
  }
  return false;
}

ffi::Error RunPass(Spec spec, bool backward, std::string_view buffer_names,
                   ffi::RemainingArgs operands, ffi::RemainingRets results,
                   const ordpool_runtime& runtime) {
  ordpool_buffers buffers = {};
  std::string_view names = buffer_names;
  bool is_named = true;
  for (size_t i = 0; i < operands.size(); ++i) {
    auto buffer = operands.get<ffi::AnyBuffer>(i);
    is_named &= buffer && AssignBuffer(*buffer, names, buffers);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    is_named &= buffer && AssignBuffer(**buffer, names, buffers);
  }
  if (!is_named) {
    return ffi::Error::InvalidArgument(
        "`buffers` must name each operand and result. Received: buffers=" +
        std::string(buffer_names));
  }

  ordpool_operation operation;
  ordpool_status status = ordpool_read_spec(spec.begin(), spec.size(), &operation);
  if (status == ORDPOOL_OK) {
    status = (backward ? ordpool_backward : ordpool_forward)(&operation, &buffers, &runtime);
  }
  if (status == ORDPOOL_OK) return ffi::Error::Success();
  return {ToErrorCode<ffi::ErrorCode>(status), ordpool_last_error()};
}

ffi::Error RunOnCpu(Spec spec, bool backward, std::string_view names, ffi::RemainingArgs operands,
                    ffi::RemainingRets results, ffi::ThreadPool pool) {
  return RunPass(spec, backward, names, operands, results,
                 MakeCpuRuntime(pool, pool.num_threads()));
}

ffi::Error RunOnGpu(Spec spec, bool backward, std::string_view names, ffi::RemainingArgs operands,
                    ffi::RemainingRets results, void* stream, ffi::ScratchAllocator scratch) {
  auto allocate = [&](size_t bytes) { return scratch.Allocate(bytes, 16).value_or(nullptr); };
  return RunPass(spec, backward, names, operands, results, MakeGpuRuntime(stream, allocate));
}

auto BindArguments() {
  return ffi::Ffi::Bind()
      .Attr<Spec>("spec")
      .Attr<bool>("backward")
      .Attr<std::string_view>("buffers")
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace
}  // namespace ordpool

XLA_FFI_DEFINE_HANDLER_SYMBOL(ordpool_xla_cpu, ordpool::RunOnCpu,
                              ordpool::BindArguments().Ctx<xla::ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(ordpool_xla_cuda, ordpool::RunOnGpu,
                              ordpool::BindArguments()
                                  .Ctx<xla::ffi::PlatformStream<void*>>()
                                  .Ctx<xla::ffi::ScratchAllocator>());

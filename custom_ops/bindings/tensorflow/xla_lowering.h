// Lowers each marker to a custom call under XLA, which then drops the built-in ops as dead code.
//
// Graph passes never see a function that XLA compiles, so this overrides IdentityN's XLA kernel.
#ifndef ORDPOOL_BINDINGS_TENSORFLOW_XLA_LOWERING_H_
#define ORDPOOL_BINDINGS_TENSORFLOW_XLA_LOWERING_H_

#include <atomic>

#include "absl/strings/str_join.h"
#include "bindings/tensorflow/marker.h"
#include "bindings/tensorflow/ops.h"
#include "bindings/xla/ffi_handlers.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "xla/hlo/builder/xla_builder.h"

namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace ordpool {

namespace tf = tensorflow;

constexpr char kCustomCall[] = "ordpool";
// On the markers of two passes that were traced together. Mirrors tensorflow_markers.py.
constexpr char kPairedAttribute[] = "_ordpool_paired";

inline std::atomic<bool> xla_fusion_enabled{false};

// Collects the named operands and results of one pass.
class CustomCall {
 public:
  void AddOperand(const char* name, xla::XlaOp operand) {
    operands_.push_back(operand);
    operand_shapes_.push_back(ToRowMajor(operand.builder()->GetShape(operand).value()));
    absl::StrAppend(&operand_names_, name, " ");
  }

  void AddResult(const char* name, const xla::Shape& shape) {
    result_shapes_.push_back(ToRowMajor(shape));
    absl::StrAppend(&result_names_, name, " ");
  }

  // Returns the tuple of the results.
  xla::XlaOp Emit(const std::vector<int64_t>& spec, bool backward) const {
    const std::string attributes =
        absl::StrCat("{spec = array<i64: ", absl::StrJoin(spec, ", "),
                     ">, backward = ", backward ? "true" : "false", ", buffers = \"",
                     operand_names_, result_names_, "\"}");
    return xla::CustomCallWithLayout(operands_[0].builder(), kCustomCall, operands_,
                                     xla::ShapeUtil::MakeTupleShape(result_shapes_),
                                     operand_shapes_, attributes, /*has_side_effect=*/false, {},
                                     nullptr, xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
  }

 private:
  static xla::Shape ToRowMajor(xla::Shape shape) {
    xla::LayoutUtil::SetToDefaultLayout(&shape);
    return shape;
  }

  std::vector<xla::XlaOp> operands_;
  std::vector<xla::Shape> operand_shapes_, result_shapes_;
  std::string operand_names_, result_names_;
};

template <ordpool_device kDevice>
class MarkerLowering : public tf::XlaOpKernel {
 public:
  using XlaOpKernel::XlaOpKernel;

  void Compile(tf::XlaOpKernelContext* c) override {
    int fused_count = 0;
    const auto marker = Marker::Parse(def(), c->num_inputs());
    if (xla_fusion_enabled && marker && marker->HasKernelOn(kDevice) && HasStaticShapes(c)) {
      OP_REQUIRES_OK(c, EmitCustomCalls(*marker, c));
      fused_count = marker->result_count;
    }
    // Forwards the rest as the built-in kernel does, which preserves constants.
    tf::OpKernelContext* context = c->op_kernel_context();
    for (int i = fused_count; i < c->num_inputs(); ++i) context->set_output(i, context->input(i));
  }

 private:
  // A shape known only at run time is padded, and the kernel would pool the padding.
  static bool HasStaticShapes(tf::XlaOpKernelContext* c) {
    for (int i = 0; i < c->num_inputs(); ++i) {
      const auto shape = c->InputXlaShape(i);
      if (!shape.ok() || !shape->is_static()) return false;
    }
    return true;
  }

  absl::Status EmitCustomCalls(const Marker& marker, tf::XlaOpKernelContext* c) const {
    const auto get_shape = [&](int i) { return c->InputXlaShape(i).value(); };
    CustomCall forward;
    forward.AddOperand("input", c->Input(marker.input));
    if (marker.weights) forward.AddOperand("weights", c->Input(*marker.weights));
    if (marker.mask) forward.AddOperand("mask", c->Input(*marker.mask));
    CustomCall backward = forward;
    forward.AddResult("output", get_shape(marker.output_grad.value_or(0)));
    int64_t bytes = 0;
    if (def().attr().contains(kPairedAttribute))
      TF_RETURN_IF_ERROR(GetResidualBytes(marker, c, bytes));
    if (bytes) forward.AddResult("residual", xla::ShapeUtil::MakeShape(xla::U8, {bytes}));

    // A backward marker repeats the forward call for its residual, and XLA merges the two.
    xla::XlaOp results = forward.Emit(marker.spec, false);
    if (marker.backward) {
      backward.AddOperand("output_grad", c->Input(*marker.output_grad));
      if (bytes) backward.AddOperand("residual", xla::GetTupleElement(results, 1));
      backward.AddResult("input_grad", get_shape(marker.input));
      if (marker.weights) backward.AddResult("weight_grad", get_shape(*marker.weights));
      results = backward.Emit(marker.spec, true);
    }
    for (int i = 0; i < marker.result_count; ++i) c->SetOutput(i, xla::GetTupleElement(results, i));
    return absl::OkStatus();
  }

  static absl::Status GetResidualBytes(const Marker& marker, tf::XlaOpKernelContext* c,
                                       int64_t& bytes) {
    const auto describe_input = [&](int i) {
      return MakeTensor(nullptr, ConvertDType(c->input_type(i)), c->InputXlaShape(i)->dimensions());
    };
    ordpool_buffers buffers = {};
    buffers.input = describe_input(marker.input);
    if (marker.weights) buffers.weights = describe_input(*marker.weights);
    const ordpool_operation operation = *marker.ReadOperation();
    return ToAbslStatus(ordpool_residual_bytes(&operation, &buffers, kDevice, &bytes));
  }
};

inline bool RegisterHandler(std::string_view platform, XLA_FFI_Handler* handler) {
  XLA_FFI_Handler_Register_Args args = {};
  args.struct_size = XLA_FFI_Handler_Register_Args_STRUCT_SIZE;
  args.name = {kCustomCall, sizeof kCustomCall - 1};
  args.platform = {platform.data(), platform.size()};
  args.bundle.execute = handler;
  return xla::ffi::GetXlaFfiApi()->XLA_FFI_Handler_Register(&args) == nullptr;
}

// Not REGISTER_XLA_OP, which has no effect once XLA has compiled anything.
#define ORDPOOL_LOWER_MARKERS(name, device)                                                   \
  REGISTER_KERNEL_BUILDER(Name("IdentityN")                                                   \
                              .Device(name)                                                   \
                              .Priority(1)                                                    \
                              .TypeConstraint("T", {tf::DT_FLOAT, tf::DT_DOUBLE, tf::DT_HALF, \
                                                    tf::DT_BFLOAT16, tf::DT_BOOL}),           \
                          MarkerLowering<device>)

ORDPOOL_LOWER_MARKERS("XLA_CPU_JIT", ORDPOOL_CPU);
inline const bool kCpuHandler = RegisterHandler("Host", ordpool_xla_cpu);
ORDPOOL_LOWER_MARKERS("XLA_GPU_JIT", ORDPOOL_CUDA);
inline const bool kGpuHandler = RegisterHandler("CUDA", ordpool_xla_cuda);

}  // namespace ordpool

#endif  // ORDPOOL_BINDINGS_TENSORFLOW_XLA_LOWERING_H_

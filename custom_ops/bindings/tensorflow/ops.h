// The TensorFlow ops and their CPU and GPU kernels.
#ifndef ORDPOOL_BINDINGS_TENSORFLOW_OPS_H_
#define ORDPOOL_BINDINGS_TENSORFLOW_OPS_H_

#include "bindings/adapters.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"
#include "xla/stream_executor/stream.h"

namespace ordpool {

namespace tf = tensorflow;

inline absl::Status ToAbslStatus(ordpool_status status) {
  if (status == ORDPOOL_OK) return absl::OkStatus();
  return {ToErrorCode<absl::StatusCode>(status), ordpool_last_error()};
}

inline ordpool_dtype ConvertDType(tf::DataType type) {
  switch (type) {
    case tf::DT_FLOAT:
      return ORDPOOL_FLOAT32;
    case tf::DT_DOUBLE:
      return ORDPOOL_FLOAT64;
    case tf::DT_HALF:
      return ORDPOOL_FLOAT16;
    case tf::DT_BFLOAT16:
      return ORDPOOL_BFLOAT16;
    case tf::DT_BOOL:
      return ORDPOOL_BOOL;
    case tf::DT_UINT8:
      return ORDPOOL_BYTE;
    default:
      return ORDPOOL_OTHER_TYPE;
  }
}

// Queries the library twice, with different placeholders for the unknown input sizes. Output sizes
// that differ are unknown. Errors are reported when the op runs.
inline absl::Status InferPooledShape(tf::shape_inference::InferenceContext* c) {
  std::vector<int64_t> spec;
  TF_RETURN_IF_ERROR(c->GetAttr("spec", &spec));
  c->set_output(0, c->UnknownShape());
  c->set_output(1, c->Vector(c->UnknownDim()));
  ordpool_operation operation;
  if (ordpool_read_spec(spec.data(), spec.size(), &operation) != ORDPOOL_OK) {
    return absl::OkStatus();
  }
  // The output shape is the same, and any number of weights is valid.
  if (operation.kind == ORDPOOL_LOCATION) operation.kind = ORDPOOL_ORDINAL;

  ordpool_buffers trials[2] = {};
  for (int64_t trial : {0, 1}) {
    const int64_t placeholder = operation.sliding_axes ? (trial + 1) << 40 : trial;
    std::vector<int64_t> input;
    for (int i = 0; i < c->Rank(c->input(0)); ++i) {
      const auto dim = c->Dim(c->input(0), i);
      input.push_back(c->ValueKnown(dim) ? c->Value(dim) : placeholder);
    }
    ordpool_buffers& buffers = trials[trial];
    buffers.input = MakeTensor(nullptr, ORDPOOL_FLOAT32, input);
    if (operation.kind == ORDPOOL_ORDINAL) buffers.weights = {nullptr, ORDPOOL_FLOAT32, 2, {1, 1}};
    if (ordpool_describe_output(&operation, &buffers) != ORDPOOL_OK) return absl::OkStatus();
  }
  std::vector<tf::shape_inference::DimensionHandle> dims;
  for (int i = 0; i < trials[0].output.rank; ++i) {
    const int64_t size = trials[0].output.dims[i];
    dims.push_back(size == trials[1].output.dims[i] ? c->MakeDim(size) : c->UnknownDim());
  }
  c->set_output(0, c->MakeShape(dims));
  return absl::OkStatus();
}

inline absl::Status InferGradientShapes(tf::shape_inference::InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->input(i));
  return absl::OkStatus();
}

// ordpool.h describes `spec` and the tensors. An optional tensor is a list of at most one.
#define ORDPOOL_REGISTER_OP(name)                 \
  REGISTER_OP(name)                               \
      .Input("input: T")                          \
      .Input("weights: num_weights * W")          \
      .Input("mask: num_masks * bool")            \
      .Attr("spec: list(int)")                    \
      .Attr("T: {float, double, half, bfloat16}") \
      .Attr("W: {float, double} = DT_FLOAT")      \
      .Attr("num_weights: int >= 0")              \
      .Attr("num_masks: int >= 0")

ORDPOOL_REGISTER_OP("OrdinalPool")
    .Output("output: T")
    .Output("residual: uint8")
    .Attr("keep_residual: bool = false")
    .SetShapeFn(InferPooledShape);

ORDPOOL_REGISTER_OP("OrdinalPoolGrad")
    .Input("output_grad: T")
    .Input("residual: num_residuals * uint8")
    .Output("input_grad: T")
    .Output("weight_grad: num_weights * W")
    .Attr("num_residuals: int >= 0")
    .SetShapeFn(InferGradientShapes);

class PoolKernel : public tf::OpKernel {
 public:
  explicit PoolKernel(tf::OpKernelConstruction* c)
      : OpKernel(c),
        device_(c->device_type() == tf::DEVICE_CPU ? ORDPOOL_CPU : ORDPOOL_CUDA),
        backward_(type_string() == "OrdinalPoolGrad") {
    OP_REQUIRES_OK(c, c->GetAttr("spec", &spec_));
    OP_REQUIRES_OK(c, ToAbslStatus(ordpool_read_spec(spec_.data(), spec_.size(), &operation_)));
    if (!backward_) OP_REQUIRES_OK(c, c->GetAttr("keep_residual", &keep_residual_));
    OP_REQUIRES_OK(c, FindInput("input", &ordpool_buffers::input));
    OP_REQUIRES_OK(c, FindInput("weights", &ordpool_buffers::weights));
    OP_REQUIRES_OK(c, FindInput("mask", &ordpool_buffers::mask));
    if (!backward_) return;
    OP_REQUIRES_OK(c, FindInput("output_grad", &ordpool_buffers::output_grad));
    OP_REQUIRES_OK(c, FindInput("residual", &ordpool_buffers::residual));
  }

  void Compute(tf::OpKernelContext* c) override {
    ordpool_buffers buffers = {};
    for (const auto& [index, field] : inputs_) buffers.*field = DescribeTensor(c->input(index));
    OP_REQUIRES_OK(c, ToAbslStatus(ordpool_describe_output(&operation_, &buffers)));
    OP_REQUIRES_OK(c, backward_ ? AllocateGradients(c, buffers) : AllocateOutputs(c, buffers));

    // The allocator reuses memory in stream order, so the scratch may be freed before it is used.
    tf::Tensor scratch;
    auto allocate = [&](size_t bytes) {
      const bool ok = c->allocate_temp(tf::DT_UINT8, {int64_t(bytes)}, &scratch).ok();
      return ok ? scratch.data() : nullptr;
    };
    const ordpool_runtime runtime = device_ == ORDPOOL_CPU
                                        ? MakeRuntime(*c->device()->tensorflow_cpu_worker_threads())
                                        : MakeGpuRuntime(GetStream(c), allocate);
    const auto run = backward_ ? ordpool_backward : ordpool_forward;
    OP_REQUIRES_OK(c, ToAbslStatus(run(&operation_, &buffers, &runtime)));
  }

 private:
  using Field = ordpool_tensor ordpool_buffers::*;

  absl::Status FindInput(const char* name, Field field) {
    int begin, end;
    TF_RETURN_IF_ERROR(InputRange(name, &begin, &end));
    if (end - begin > 1) {
      return absl::InvalidArgumentError(absl::StrCat(
          "`", name, "` may hold at most one tensor. Received: len(", name, ")=", end - begin));
    }
    if (begin < end) inputs_.emplace_back(begin, field);
    return absl::OkStatus();
  }

  static ordpool_tensor DescribeTensor(const tf::Tensor& tensor) {
    return MakeTensor(tensor.data(), ConvertDType(tensor.dtype()), tensor.shape().dim_sizes());
  }

  static absl::Status AllocateOutput(tf::OpKernelContext* c, int output,
                                     const ordpool_tensor& prototype, ordpool_tensor& result) {
    tf::TensorShape shape;
    TF_RETURN_IF_ERROR(tf::TensorShape::BuildTensorShape(
        absl::MakeConstSpan(prototype.dims, prototype.rank), &shape));
    tf::Tensor* tensor;
    TF_RETURN_IF_ERROR(c->allocate_output(output, shape, &tensor));
    result = DescribeTensor(*tensor);
    return absl::OkStatus();
  }

  absl::Status AllocateOutputs(tf::OpKernelContext* c, ordpool_buffers& buffers) const {
    int64_t bytes = 0;
    if (keep_residual_) {
      TF_RETURN_IF_ERROR(
          ToAbslStatus(ordpool_residual_bytes(&operation_, &buffers, device_, &bytes)));
    }
    TF_RETURN_IF_ERROR(AllocateOutput(c, 0, buffers.output, buffers.output));
    return AllocateOutput(c, 1, {nullptr, ORDPOOL_BYTE, 1, {bytes}}, buffers.residual);
  }

  static absl::Status AllocateGradients(tf::OpKernelContext* c, ordpool_buffers& buffers) {
    TF_RETURN_IF_ERROR(AllocateOutput(c, 0, buffers.input, buffers.input_grad));
    if (c->num_outputs() == 1) return absl::OkStatus();
    return AllocateOutput(c, 1, buffers.weights, buffers.weight_grad);
  }

  static ordpool_runtime MakeRuntime(const tf::DeviceBase::CpuWorkerThreads& threads) {
    return MakeCpuRuntime(*threads.workers, threads.num_threads);
  }

  static void* GetStream(tf::OpKernelContext* c) {
    return c->op_device_context()->stream()->platform_specific_handle().stream;
  }

  const ordpool_device device_;
  const bool backward_;
  bool keep_residual_ = false;
  std::vector<int64_t> spec_;
  ordpool_operation operation_;  // Points into `spec_`.
  std::vector<std::pair<int, Field>> inputs_;
};

REGISTER_KERNEL_BUILDER(Name("OrdinalPool").Device(tf::DEVICE_CPU), PoolKernel);
REGISTER_KERNEL_BUILDER(Name("OrdinalPoolGrad").Device(tf::DEVICE_CPU), PoolKernel);
REGISTER_KERNEL_BUILDER(Name("OrdinalPool").Device(tf::DEVICE_GPU), PoolKernel);
REGISTER_KERNEL_BUILDER(Name("OrdinalPoolGrad").Device(tf::DEVICE_GPU), PoolKernel);

}  // namespace ordpool

#endif  // ORDPOOL_BINDINGS_TENSORFLOW_OPS_H_

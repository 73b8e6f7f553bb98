// Any operation, by the float32 kernels that training uses. int8 tensors are converted around them.
#ifndef ORDPOOL_CPU_INFERENCE_GENERAL_PLAN_H_
#define ORDPOOL_CPU_INFERENCE_GENERAL_PLAN_H_

#include <vector>

#include "cpu/algorithms.h"
#include "cpu/simd/int8_lanes.h"

namespace ordpool::cpu {

class GeneralPlan : public Plan {
 public:
  GeneralPlan(const PlanOptions& options, RunCall run_call)
      : options_(options), run_call_(run_call) {
    const Geometry& geometry = options.geometry;
    if (options.input)
      input_.resize(geometry.batch * geometry.channels * geometry.input_positions());
    if (options.output) output_.resize(geometry.output_elements());
  }

  void Run(const void* input, const uint8_t* mask, void* output) override {
    if (options_.input) Dequantize(static_cast<const int8_t*>(input));
    Call call = {options_.geometry};
    call.input = options_.input ? input_.data() : input;
    call.weights = options_.weights;
    call.mask = mask;
    call.output = options_.output ? output_.data() : output;
    run_call_(call, {});
    if (options_.output) Quantize(static_cast<int8_t*>(output));
  }

 private:
  void Dequantize(const int8_t* source) {
    const Quantization params = *options_.input;
    ConvertGroups(source, input_.size(), input_.data(), [params](const int8_t* from, float* to) {
      const FloatGroup values = ToFloat(LoadInt8(from) - params.zero_point) * params.scale;
      std::memcpy(to, &values, sizeof values);
    });
  }

  void Quantize(int8_t* target) const {
    const float reciprocal = 1 / options_.output->scale, zero_point = options_.output->zero_point;
    ConvertGroups(output_.data(), output_.size(), target, [=](const float* from, int8_t* to) {
      StoreInt8(LoadUnaligned<FloatGroup>(from) * reciprocal + zero_point, to);
    });
  }

  // Calls `convert` for each group. A partial last group goes through local buffers.
  template <class From, class To, class F>
  static void ConvertGroups(const From* source, int64_t count, To* target, F convert) {
    const int64_t remainder = count % kGroupLanes, whole = count - remainder;
    for (int64_t i = 0; i < whole; i += kGroupLanes) convert(source + i, target + i);
    From last_source[kGroupLanes] = {};
    To last_target[kGroupLanes];
    std::copy_n(source + whole, remainder, last_source);
    convert(last_source, last_target);
    std::copy_n(last_target, remainder, target + whole);
  }

  const PlanOptions options_;
  const RunCall run_call_;
  std::vector<float> input_, output_;  // Only for int8 tensors.
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_INFERENCE_GENERAL_PLAN_H_

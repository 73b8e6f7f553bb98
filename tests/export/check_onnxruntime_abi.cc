// Compiles only if bindings/onnxruntime/abi.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "bindings/onnxruntime/abi.h"

namespace declared = ordpool::onnxruntime;

// `Real<T>` is `T` with each declared type replaced by its counterpart in the header.
template <class T>
struct Translate {
  using type = T;
};
template <class T>
using Real = typename Translate<T>::type;
template <class T>
struct Translate<T*> {
  using type = Real<T>*;
};
template <class T>
struct Translate<const T> {
  using type = const Real<T>;
};
template <class Result, class... Arguments>
struct Translate<Result(Arguments...)> {
  using type = Real<Result>(Real<Arguments>...);
};
#define TRANSLATE(name, real)        \
  template <>                        \
  struct Translate<declared::name> { \
    using type = real;               \
  };
TRANSLATE(Api, OrtApi)
TRANSLATE(Characteristic, OrtCustomOpInputOutputCharacteristic)
TRANSLATE(CustomOp, OrtCustomOp)
TRANSLATE(CustomOpDomain, OrtCustomOpDomain)
TRANSLATE(ElementType, ONNXTensorElementDataType)
TRANSLATE(ErrorCode, OrtErrorCode)
TRANSLATE(KernelContext, OrtKernelContext)
TRANSLATE(KernelInfo, OrtKernelInfo)
TRANSLATE(MemType, OrtMemType)
TRANSLATE(SessionOptions, OrtSessionOptions)
TRANSLATE(Status, OrtStatus)
TRANSLATE(TensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo)
TRANSLATE(Value, OrtValue)

// A conversion between function pointers may drop `noexcept`, and nothing else.
#define CHECK_FUNCTION(name, index, ...)                          \
  static_assert(offsetof(OrtApi, name) == index * sizeof(void*)); \
  static_assert(std::is_convertible_v<decltype(OrtApi::name), Real<__VA_ARGS__>*>);
namespace ordpool::onnxruntime {
ORDPOOL_ORT_FUNCTIONS(CHECK_FUNCTION)
}

#define CHECK_MEMBER(type, name)                                              \
  static_assert(offsetof(Ort##type, name) == offsetof(declared::type, name)); \
  static_assert(                                                              \
      std::is_convertible_v<decltype(Ort##type::name), Real<decltype(declared::type::name)>>);
CHECK_MEMBER(ApiBase, GetApi)
CHECK_MEMBER(CustomOp, version)
CHECK_MEMBER(CustomOp, GetName)
CHECK_MEMBER(CustomOp, GetExecutionProviderType)
CHECK_MEMBER(CustomOp, GetInputType)
CHECK_MEMBER(CustomOp, GetInputTypeCount)
CHECK_MEMBER(CustomOp, GetOutputType)
CHECK_MEMBER(CustomOp, GetOutputTypeCount)
CHECK_MEMBER(CustomOp, KernelDestroy)
CHECK_MEMBER(CustomOp, GetInputCharacteristic)
CHECK_MEMBER(CustomOp, GetOutputCharacteristic)
CHECK_MEMBER(CustomOp, GetInputMemoryType)
CHECK_MEMBER(CustomOp, CreateKernelV2)
CHECK_MEMBER(CustomOp, KernelComputeV2)
static_assert(offsetof(OrtCustomOp, GetEndVersion) + sizeof(void*) == sizeof(declared::CustomOp));

#define CHECK_VALUE(name, real) \
  static_assert(declared::name == int(real) && sizeof(declared::name) == sizeof(real));
CHECK_VALUE(kFail, ORT_FAIL)
CHECK_VALUE(kInvalidArgument, ORT_INVALID_ARGUMENT)
CHECK_VALUE(kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
CHECK_VALUE(kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL)
CHECK_VALUE(kRequired, INPUT_OUTPUT_REQUIRED)
CHECK_VALUE(kOptional, INPUT_OUTPUT_OPTIONAL)
CHECK_VALUE(kMemTypeDefault, OrtMemTypeDefault)

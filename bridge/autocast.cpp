// Autocast with CUDA's policies. PyTorch's templates would take a minute to compile for the same
// lists, so one boxed kernel serves them all.
#include "bridge.h"

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <span>

namespace torchtpu {
namespace {

using at::autocast::CastPolicy;
using Values = std::span<c10::IValue>;

void cast_tensors(Values arguments, c10::ScalarType type) {
  for (c10::IValue &argument : arguments) {
    if (argument.isTensor()) {
      argument = at::autocast::cached_cast(type, argument.toTensor(), kDeviceType);
    } else if (argument.isTensorList()) {
      const std::vector<at::Tensor> tensors = argument.toTensorVector();
      argument = at::autocast::cached_cast(type, at::TensorList(tensors), kDeviceType);
    }
  }
}

c10::ScalarType widest_type(Values arguments) {
  c10::ScalarType type = at::autocast::get_autocast_dtype(kDeviceType);
  for (const c10::IValue &argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      type = at::autocast::prioritize(type, argument.toTensor(), kDeviceType);
    }
  }
  return type;
}

void ask_for_float(const c10::FunctionSchema &schema, Values arguments) {
  if (!at::autocast::is_eligible(arguments[0].toTensor(), kDeviceType)) return;
  const std::optional<int> dtype = schema.argumentIndexWithName("dtype");
  if (dtype && arguments[*dtype].isNone()) arguments[*dtype] = c10::kFloat;
}

template <CastPolicy kPolicy>
void autocast(const c10::OperatorHandle &handle, torch::jit::Stack *stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const Values arguments = Values(*stack).last(handle.schema().arguments().size());
  switch (kPolicy) {
    case CastPolicy::lower_precision_fp:
      cast_tensors(arguments, at::autocast::get_autocast_dtype(kDeviceType));
      break;
    case CastPolicy::promote: cast_tensors(arguments, widest_type(arguments)); break;
    case CastPolicy::fp32_set_opt_dtype: ask_for_float(handle.schema(), arguments); break;
    default: cast_tensors(arguments, c10::kFloat);
  }
  handle.callBoxed(stack);
}

template <CastPolicy kPolicy>
void register_policy(torch::Library &library, std::initializer_list<const char *> names) {
  for (const char *name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<autocast<kPolicy>>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
#define NAME(op, ...) (#op __VA_OPT__("." #__VA_ARGS__)),
  register_policy<CastPolicy::lower_precision_fp>(library, {AT_FORALL_LOWER_PRECISION_FP(NAME)});
  register_policy<CastPolicy::fp32>(library, {AT_FORALL_FP32(NAME)});
  register_policy<CastPolicy::fp32_set_opt_dtype>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(NAME)});
  register_policy<CastPolicy::promote>(library, {AT_FORALL_PROMOTE(NAME)});
#undef NAME
  // CUDA reroutes these norms to overloads with a dtype, to the same effect. It refuses binary
  // cross entropy, which the CPU computes in float32.
  register_policy<CastPolicy::fp32>(library,
                                    {"norm.Scalar", "norm.ScalarOpt_dim", "binary_cross_entropy"});
  at::autocast::set_autocast_dtype(kDeviceType, c10::kBFloat16);
}

}  // namespace
}  // namespace torchtpu

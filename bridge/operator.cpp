// The hot path: a boxed call becomes a TtCall, and the core's results become tensors.
#include "operator.h"

#include <ATen/Context.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/take_along_dim_native.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <mutex>
#include <string_view>
#include <unordered_map>

#include "versions.h"

namespace torchtpu {
namespace {

using c10::TypeKind;
using Cause = Refusal::Cause;
using HostTensor = Operator::HostTensor;

// Where a tensor on the host may stand among those on the device: as on CUDA, and as any index.
constexpr struct {
  std::string_view op_prefix, parameter;
  HostTensor use;
} kHostTensors[] = {
    {"aten::", "index", HostTensor::kUploaded},
    {"aten::", "indices", HostTensor::kUploaded},
    {"aten::", "offsets", HostTensor::kUploaded},
    {"aten::segment_reduce", "lengths", HostTensor::kUploaded},
    {"aten::_segment_reduce", "lengths", HostTensor::kUploaded},
    {"aten::searchsorted", "sorter", HostTensor::kUploaded},
    {"aten::_ctc_loss", "input_lengths", HostTensor::kUploaded},
    {"aten::_ctc_loss", "target_lengths", HostTensor::kUploaded},
    {"aten::bernoulli", "p", HostTensor::kUploaded},
    {"aten::_fused_", "lr", HostTensor::kUploaded},
    {"aten::_foreach_", "scalars", HostTensor::kScalarList},
};

bool is_written(const c10::Argument &argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

HostTensor host_tensor_use(std::string_view op, const c10::Argument &argument) {
  if (is_written(argument)) return HostTensor::kRefused;
  for (const auto &entry : kHostTensors) {
    if (op.starts_with(entry.op_prefix) && argument.name() == entry.parameter) return entry.use;
  }
  return HostTensor::kRefused;
}

// PyTorch's kernel compares the devices before it comes to the gather.
at::Tensor take_along_dim(const at::Tensor &self, const at::Tensor &indices,
                          std::optional<int64_t> dim) {
  return at::native::take_along_dim(self, indices.is_cpu() ? indices.to(self.device()) : indices,
                                    dim);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("take_along_dim", TORCH_FN(take_along_dim));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("take_along_dim", TORCH_FN(take_along_dim));
}

bool is_integer(TypeKind kind) {
  return kind == TypeKind::IntType || kind == TypeKind::SymIntType || kind == TypeKind::BoolType ||
         kind == TypeKind::SymBoolType || kind == TypeKind::MemoryFormatType;
}

int returned_parameter(const c10::FunctionSchema &schema, const c10::Argument &result) {
  if (!is_written(result)) return -1;
  for (int index = 0; const c10::Argument &argument : schema.arguments()) {
    if (is_written(argument) && *argument.alias_info() == *result.alias_info()) return index;
    index++;
  }
  return -1;
}

// The legacy setter writes to both of these, and unlike its getter they never throw.
TtPrecision matmul_precision() {
  const auto setting = [](at::Float32Backend backend) {
    return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
  };
  const at::Float32Precision host = setting(at::Float32Backend::MKLDNN);
  if (host == at::Float32Precision::BF16) return TT_PRECISION_MEDIUM;
  const bool allows_tf32 = host == at::Float32Precision::TF32 ||
                           setting(at::Float32Backend::CUDA) == at::Float32Precision::TF32;
  return allows_tf32 ? TT_PRECISION_HIGH : TT_PRECISION_HIGHEST;
}

int64_t integer_of(const c10::IValue &value) {
  return value.isInt() ? value.toInt() : value.toScalar().toLong();
}

void set_number(TtArg &arg, const c10::Scalar &number) {
  arg.kind = TT_ARG_SCALAR;
  arg.scalar = {core_dtype(number.type()), true, 0, 0, 0};
  if (number.isFloatingPoint()) {
    arg.scalar.real = number.toDouble();
  } else if (number.isComplex()) {
    arg.scalar.real = number.toComplexDouble().real();
    arg.scalar.imag = number.toComplexDouble().imag();
  } else if (arg.scalar.dtype == TT_U64) {
    arg.scalar.integer = static_cast<int64_t>(number.toUInt64());
  } else {
    arg.scalar.integer = number.toLong();
  }
}

c10::Scalar host_value(const at::Tensor &tensor) {
  const bool is_plain = !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
  return is_plain ? at::native::_local_scalar_dense_cpu(tensor) : tensor.item();
}

void upload_host_tensors(const Operator &op, Stack &stack) {
  const size_t first = stack.size() - op.parameters.size();
  for (size_t index = 0; index < op.parameters.size(); index++) {
    if (op.parameters[index].host_tensor != HostTensor::kUploaded) continue;
    c10::IValue &value = stack[first + index];
    if (value.isTensor() && value.toTensor().dim() == 0) continue;
    value = map_tensors(value, [](const at::Tensor &tensor) {
      return tensor.is_cpu() ? tensor.to(the_device()) : tensor;
    });
  }
}

TtStatus call_core(Call &call, TtResults *out_results) {
  if (!call.generator.defined()) return tt_call(&call.core, out_results);
  const std::scoped_lock lock(call.generator.mutex());
  return tt_call(&call.core, out_results);
}

Refusal refusal_or_raise(TtStatus status) {
  const TtCode code = tt_status_code(status);
  std::string message = take_message(status);
  tt_deliver_log();
  if (code == TT_DECLINED) return {Cause::kDeclined, std::move(message)};
  if (tt_mode() == TT_MODE_DEBUG || tt_check_nans()) {
    const std::string location = hooks::user_location();
    if (!location.empty()) message += " (at " + location + ")";
  }
  raise(code, message);
}

// A view shares its base's version, so that autograd notices a write to what it has saved.
at::Tensor view_of(const at::Tensor &base, TtTensor geometry) {
  geometry.offset -=
      core_part(base.storage()).start / c10::elementSize(torch_dtype(geometry.dtype));
  at::Tensor view = torch_tensor(base.storage(), geometry);
  if (!view.is_inference() && !base.is_inference()) {
    view.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
  }
  return view;
}

c10::IValue result_value(const TtResult &result, const Call &call, const Results &earlier) {
  switch (result.kind) {
    case TT_RESULT_NEW: return torch_tensor(adopt_storage(result.tensor.storage), result.tensor);
    case TT_RESULT_VIEW: return view_of(earlier[result.index].toTensor(), result.tensor);
    case TT_RESULT_ARG_VIEW: return view_of(*call.tensors[result.index], result.tensor);
    case TT_RESULT_ARG: return *call.tensors[result.index];
    case TT_RESULT_INT: return result.integer;
    default: return at::Tensor();
  }
}

void resize_outputs(const Call &call, c10::ArrayRef<TtResult> results) {
  // A warning may run Python, so the core's results are copied first.
  std::vector<std::tuple<at::Tensor, c10::DimVector, c10::DimVector>> wanted;
  for (const TtResult &result : results) {
    if (result.kind != TT_RESULT_RESIZE) continue;
    const TtTensor &shape = result.tensor;
    wanted.emplace_back(*call.tensors[result.index],
                        c10::DimVector(shape.sizes, shape.sizes + shape.rank),
                        c10::DimVector(shape.strides, shape.strides + shape.rank));
  }
  for (const auto &[tensor, sizes, strides] : wanted) {
    if (at::native::resize_output_check(tensor, sizes)) resize(tensor, sizes, strides);
  }
}

c10::IValue returned_value(TypeKind kind, c10::IValue &result) {
  if (kind == TypeKind::TensorType && result.isNone()) return at::Tensor();
  if (kind == TypeKind::BoolType && result.isInt()) return result.toInt() != 0;
  return std::move(result);
}

// Gathers the items of the returned list, so that there is one result for each return.
void gather_list(const Operator &op, size_t position, Results &results) {
  TORCH_CHECK(results.size() + 1 >= op.returns.size(), op.schema.name(), " gave too few results");
  auto *first = results.begin() + position;
  auto *last = first + (results.size() + 1 - op.returns.size());
  c10::impl::GenericList list(op.schema.returns()[position].type()->containedType(0));
  list.reserve(last - first);
  for (auto *item = first; item != last; item++) {
    list.push_back(returned_value(op.returns[position].kind, *item));
  }
  results.insert(results.erase(first, last), c10::IValue(list));
}

}  // namespace

Operator::Operator(c10::FunctionSchema function_schema, bool draws)
    : schema(std::move(function_schema)),
      pin_memory(schema.argumentIndexWithName("pin_memory")),
      is_random(draws) {
  std::vector<TtParameter> core_parameters;
  for (const c10::Argument &argument : schema.arguments()) {
    const Parameter parameter{item_kind(argument.real_type()), is_written(argument),
                              host_tensor_use(schema.name(), argument)};
    parameters.push_back(parameter);
    core_parameters.push_back({versions::parameter_name(schema.name(), argument.name()),
                               parameter.is_written, argument.is_out()});
    is_random |= parameter.kind == TypeKind::GeneratorType;
    has_out |= argument.is_out();
    uploads |= parameter.host_tensor == HostTensor::kUploaded;
    writes_list |= parameter.is_written && argument.type()->kind() == TypeKind::ListType;
  }
  bool returns_list = false;
  for (const c10::Argument &result : schema.returns()) {
    const bool is_list = result.type()->kind() == TypeKind::ListType;
    returns.push_back({item_kind(result.type()), is_list, returned_parameter(schema, result)});
    returns_list |= is_list;
  }

  // Other namespaces stay in the name, so that no rule matches it.
  constexpr std::string_view kAten = "aten::";
  const TtSchema core_schema{
      .name = schema.name().c_str() + (schema.name().starts_with(kAten) ? kAten.size() : 0),
      .overload = schema.overload_name().c_str(),
      .parameters = core_parameters.data(),
      .parameter_count = static_cast<int>(parameters.size()),
      .return_count = static_cast<int>(returns.size()),
      .returns_list = returns_list};
  TtOp *created = nullptr;
  check(tt_op_create(&core_schema, &created));
  core.reset(created);
}

// Keyed by the schema, because a library may drop an op and define another in its place.
Operator &Operator::of(const c10::OperatorHandle &handle) {
  static std::mutex mutex;
  // A schema's own hash throws on a default that is a list.
  using NameHash = decltype([](const c10::FunctionSchema &schema) {
    return std::hash<c10::OperatorName>()(schema.operator_name());
  });
  static auto &operators = *new std::unordered_map<c10::FunctionSchema, Operator, NameHash>;
  const bool draws = handle.hasTag(at::Tag::nondeterministic_seeded);
  const std::scoped_lock lock(mutex);
  return operators.try_emplace(handle.schema(), handle.schema(), draws).first->second;
}

Call::Call(const Operator &op, Arguments arguments) {
  // Lists point into these vectors, which therefore must not move.
  size_t items = 0;
  size_t ints = 0;
  for (size_t index = 0; index < arguments.size(); index++) {
    if (!arguments[index].isList()) continue;
    (is_integer(op.parameters[index].kind) ? ints : items) += arguments[index].toListRef().size();
  }
  args_.reserve(arguments.size() + items);
  args_.resize(arguments.size());
  ints_.reserve(ints);

  for (size_t index = 0; index < arguments.size(); index++) {
    convert(op.parameters[index], arguments[index], args_[index]);
  }
  if (op.pin_memory && arguments[*op.pin_memory] == true) {
    refuse(Cause::kUnsupported, "the result is to be pinned");
  }
  if (op.is_random && !generator.defined()) generator = default_generator();
  if (tensors.empty() && !refusal) ensure_open();
  core = {.op = op.core.get(),
          .args = args_.data(),
          .default_dtype = core_dtype(c10::get_default_dtype_as_scalartype()),
          .matmul_precision = matmul_precision,
          .random = op.is_random ? &random_state(generator) : nullptr,
          .in_backward = torch::autograd::get_current_graph_task_id() != -1,
          .is_recomputing = false,
          .is_inference = false};
  const bool has_gradients = c10::AutogradState::get_tls_state().get_grad_mode();
  core.is_recomputing = core.in_backward && has_gradients;
  core.is_inference = !core.in_backward && !has_gradients;
}

void Call::convert(const Operator::Parameter &parameter, const c10::IValue &value, TtArg &arg) {
  if (value.isTensor()) {
    const at::Tensor &tensor = value.toTensor();
    if (parameter.host_tensor == HostTensor::kScalarList) return convert_scalar_list(tensor, arg);
    return convert_tensor(tensor, !parameter.is_written, arg);
  }
  if (value.isNone()) return;
  if (value.isList()) return convert_list(parameter, value.toListRef(), arg);

  const TypeKind kind = parameter.kind;
  if (is_integer(kind) || (kind == TypeKind::AnyType && value.isInt())) {
    arg.kind = TT_ARG_INT;
    arg.integer = integer_of(value);
  } else if (kind == TypeKind::ScalarTypeType) {
    arg.kind = TT_ARG_INT;
    arg.integer = convert_dtype(value.toScalarType());
  } else if (kind == TypeKind::LayoutType) {
    arg.kind = TT_ARG_INT;
    arg.integer = value.toInt();
    if (value.toLayout() != c10::kStrided) refuse(Cause::kUnsupported, "the layout is not strided");
  } else if (value.isScalar()) {
    set_number(arg, value.toScalar());
  } else if (value.isString()) {
    arg.kind = TT_ARG_STRING;
    arg.string = value.toStringRef().c_str();
    arg.count = static_cast<int>(value.toStringRef().size());
  } else if (value.isDevice()) {
    convert_device(value.toDevice());
  } else if (value.isGenerator()) {
    generator = value.toGenerator();
    TORCH_CHECK(!generator.defined() || generator.device().type() == kDeviceType, "Expected a '",
                kDeviceType, "' device type for generator but found '", generator.device().type(),
                "'");
  } else {
    refuse(Cause::kUnsupported, "an argument is a " + value.tagKind());
  }
}

void Call::convert_list(const Operator::Parameter &parameter, Arguments values, TtArg &arg) {
  arg.count = static_cast<int>(values.size());
  if (!values.empty() && values[0].isList()) return refuse(Cause::kUnsupported, "lists are nested");
  if (is_integer(parameter.kind)) {
    arg.kind = TT_ARG_INTS;
    arg.ints = ints_.end();
    for (const c10::IValue &value : values) ints_.push_back(integer_of(value));
    return;
  }
  arg.kind = TT_ARG_LIST;
  arg.items = args_.end();
  for (const c10::IValue &value : values) {
    TtArg &item = args_.emplace_back();
    if (value.isTensor()) {
      convert_tensor(value.toTensor(), /*may_be_scalar=*/false, item);
    } else {
      convert(parameter, value, item);
    }
  }
}

void Call::convert_tensor(const at::Tensor &tensor, bool may_be_scalar, TtArg &arg) {
  if (is_on_device(tensor)) {
    arg.kind = TT_ARG_TENSOR;
    arg.tensor = core_tensor(tensor);
    if (arg.tensor.dtype == TT_NO_DTYPE) convert_dtype(tensor.scalar_type());
    tensors.push_back(&tensor);
  } else if (!tensor.defined()) {
    arg.kind = TT_ARG_NONE;
  } else if (tensor.layout() != c10::kStrided && tensor.is_privateuseone()) {
    refuse(Cause::kUnsupported, "a tensor is not strided");
  } else if (may_be_scalar && tensor.is_cpu() && tensor.dim() == 0) {
    set_number(arg, host_value(tensor));
    arg.scalar.dtype = convert_dtype(tensor.scalar_type());
    arg.scalar.is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  } else {
    refuse(Cause::kMixedDevices,
           c10::str("Expected all tensors to be on the same device, but found at least two "
                    "devices, ",
                    the_device(), " and ", tensor.device(), "!"));
  }
}

void Call::convert_scalar_list(const at::Tensor &tensor, TtArg &arg) {
  if (!tensor.is_cpu() || tensor.dim() != 1) {
    return refuse(Cause::kUnsupported, "the scalars are not a vector on the CPU");
  }
  scalar_list_.resize(tensor.numel());
  for (int64_t index = 0; TtArg &item : scalar_list_) {
    set_number(item, host_value(tensor.select(0, index++)));
  }
  arg.kind = TT_ARG_LIST;
  arg.items = scalar_list_.data();
  arg.count = static_cast<int>(scalar_list_.size());
}

void Call::convert_device(c10::Device device) {
  if (device.type() == kDeviceType) return check_device_index(device.index());
  refuse(Cause::kUnsupported, "the result is wanted on " + device.str());
}

TtDType Call::convert_dtype(c10::ScalarType type) {
  const TtDType dtype = core_dtype(type);
  if (dtype == TT_NO_DTYPE) refuse(Cause::kUnsupported, c10::str("the device has no ", type));
  return dtype;
}

void Call::refuse(Cause cause, std::string reason) {
  if (!refusal || cause > refusal->cause) refusal = {cause, std::move(reason)};
}

TypeKind item_kind(const c10::TypePtr &type) {
  const bool is_wrapper =
      type->kind() == TypeKind::OptionalType || type->kind() == TypeKind::ListType;
  return is_wrapper ? item_kind(type->containedType(0)) : type->kind();
}

c10::IValue map_tensors(const c10::IValue &value,
                        c10::function_ref<at::Tensor(const at::Tensor &)> replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  list.reserve(value.toListRef().size());
  for (const c10::IValue &item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

std::optional<Refusal> record(const Operator &op, Stack &stack) {
  // Backward then runs on this thread. That saves two thread switches a step, and tensors die in a
  // fixed order, so a steady loop keeps giving the same program.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  if (op.uploads) upload_host_tensors(op, stack);

  for (bool was_resized = false;; was_resized = true) {
    Call call(op, op.arguments(stack));
    if (call.refusal) return std::move(call.refusal);
    TtResults core_results;
    if (TtStatus status = call_core(call, &core_results)) {
      return was_interrupted(status) ? record(op, stack) : refusal_or_raise(status);
    }

    const c10::ArrayRef<TtResult> items(core_results.items, core_results.count);
    if (!core_results.must_resize) {
      Results results;
      for (const TtResult &item : items) results.push_back(result_value(item, call, results));
      tt_deliver_log();
      finish(op, stack, results);
      return std::nullopt;
    }
    TORCH_CHECK(!was_resized, op.schema.name(), ": an out= tensor is also needed in another shape");
    resize_outputs(call, items);
  }
}

void finish(const Operator &op, Stack &stack, Results &results) {
  const Arguments arguments = op.arguments(stack);
  if (op.writes_list) bump_list_versions(op, arguments);
  for (size_t index = 0; index < op.returns.size(); index++) {
    const Operator::Return &wanted = op.returns[index];
    if (wanted.is_list) gather_list(op, index, results);
    TORCH_CHECK(index < results.size(), op.schema.name(), " gave too few results");
    if (wanted.written_parameter >= 0) results[index] = arguments[wanted.written_parameter];
  }
  torch::jit::drop(stack, arguments.size());
  for (size_t index = 0; index < op.returns.size(); index++) {
    stack.push_back(returned_value(op.returns[index].kind, results[index]));
  }
}

void bump_list_versions(const Operator &op, Arguments arguments) {
  for (size_t index = 0; index < arguments.size(); index++) {
    if (!op.parameters[index].is_written || !arguments[index].isTensorList()) continue;
    for (const c10::IValue &item : arguments[index].toListRef()) {
      c10::TensorImpl *tensor = item.unsafeToTensorImpl();
      if (tensor->version_counter().enabled()) tensor->bump_version();
    }
  }
}

}  // namespace torchtpu

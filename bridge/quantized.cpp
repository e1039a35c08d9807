// PyTorch's quantised tensors: integers in a storage of the device, with a scale and a zero point.
// They are made, viewed, moved and dequantised here. Their other ops take the CPU fallback.
#include "layouts.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/quantize_per_channel.h>
#include <ATen/ops/quantize_per_tensor.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>

namespace torchtpu {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::ScalarType;

// PyTorch's own kernels for these touch no element.
constexpr std::string_view kFactories =
    "_empty_affine_quantized _empty_per_channel_affine_quantized";
constexpr std::string_view kPortable =
    "empty.memory_format empty_strided empty_like empty_quantized qscheme q_scale q_zero_point "
    "q_per_channel_scales q_per_channel_zero_points q_per_channel_axis as_strided view "
    "_reshape_alias unfold squeeze squeeze.dim squeeze.dims unsqueeze dequantize.tensors "
    "set_.source_Storage_storage_offset";

bool has_whole_bytes(ScalarType type) {
  return type == at::kQInt8 || type == at::kQUInt8 || type == at::kQInt32;
}

bool is_per_channel(const Tensor &tensor) { return tensor.qscheme() != at::kPerTensorAffine; }

// A view of the integers as a plain tensor, on the host or the device.
Tensor integers_of(const Tensor &tensor) {
  return storage_bytes(tensor)
      .view(c10::toUnderlying(tensor.scalar_type()))
      .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

at::QuantizerPtr quantizer_on(c10::Device device, const Tensor &tensor) {
  const at::QuantizerPtr quantizer = at::get_qtensorimpl(tensor)->quantizer();
  if (!is_per_channel(tensor)) return quantizer;
  return at::make_per_channel_affine_quantizer(tensor.q_per_channel_scales().to(device),
                                               tensor.q_per_channel_zero_points().to(device),
                                               tensor.q_per_channel_axis(), tensor.scalar_type());
}

Tensor wrap(const Tensor &integers, at::QuantizerPtr quantizer, c10::MemoryFormat format) {
  const c10::TensorOptions options =
      integers.options().dtype(quantizer->scalar_type()).memory_format(format);
  Tensor result = at::new_qtensor(integers.sizes(), options, std::move(quantizer));
  integers_of(result).copy_(integers);
  return result;
}

// Lets a parameter of each channel broadcast against the tensor.
Tensor along_axis(const Tensor &parameter, const Tensor &tensor, int64_t axis) {
  c10::DimVector sizes(tensor.dim(), 1);
  sizes[axis] = tensor.size(axis);
  return parameter.view(sizes);
}

std::pair<int64_t, int64_t> range_of(ScalarType type) {
  if (type == at::kQInt32) return {INT32_MIN, INT32_MAX};
  return type == at::kQInt8 ? std::pair(INT8_MIN, INT8_MAX) : std::pair(0, UINT8_MAX);
}

// The conversion to int32 saturates, so qint32 needs no bounds, which float32 could not hold.
Tensor saturate(const Tensor &whole, ScalarType type) {
  const auto [lowest, highest] = range_of(type);
  return (type == at::kQInt32 ? whole : whole.clamp(lowest, highest)).to(c10::toUnderlying(type));
}

void check_is_float(const Tensor &tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, "Quantize only works on Float Tensor, got ",
              tensor.scalar_type());
}

// Values near a half come out as on the CPU, which multiplies by a float32 inverse, and for 8 bits
// adds the zero point to the unrounded product.
Tensor quantize(const Tensor &self, double scale, int64_t zero_point, ScalarType type) {
  check_is_float(self);
  const auto [lowest, highest] = range_of(type);
  TORCH_CHECK(lowest <= zero_point && zero_point <= highest, "quantize_per_tensor: zero_point ",
              zero_point, " is outside the range of ", type);
  const Tensor wide = self.to(type == at::kQInt32 ? at::kFloat : at::kDouble);
  const Tensor whole =
      wide.mul(1.0F / static_cast<float>(scale)).add(zero_point).to(at::kFloat).round();
  return wrap(saturate(whole, type), at::make_per_tensor_affine_quantizer(scale, zero_point, type),
              self.suggest_memory_format());
}

std::optional<Results> quantize_per_tensor(Arguments arguments) {
  const ScalarType type = arguments[3].toScalarType();
  if (!has_whole_bytes(type)) return std::nullopt;
  const auto number = [](const c10::IValue &value) {
    return value.isTensor() ? value.toTensor().item() : value.toScalar();
  };
  return Results{quantize(arguments[0].toTensor(), number(arguments[1]).toDouble(),
                          number(arguments[2]).toLong(), type)};
}

std::optional<Results> quantize_per_channel(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor();
  const int64_t axis = arguments[3].toInt();
  const ScalarType type = arguments[4].toScalarType();
  if (!has_whole_bytes(type) || !is_on_device(self)) return std::nullopt;
  check_is_float(self);
  TORCH_CHECK(0 <= axis && axis < self.dim(), "Channel axis out of range in per channel affine ",
              "quantization. Got: ", axis, ", expected: [0, ", self.dim(), ")");
  const Tensor scales = arguments[1].toTensor().to(the_device());
  const Tensor zero_points = arguments[2].toTensor().to(the_device());
  at::QuantizerPtr quantizer =
      at::make_per_channel_affine_quantizer(scales, zero_points, axis, type);
  TORCH_CHECK(scales.numel() == self.size(axis), "length of scales must equal to channel, ",
              "expected ", self.size(axis), ", got ", scales.numel());
  const auto [lowest, highest] = range_of(type);
  if (!zero_points.is_floating_point()) {
    const Tensor wide = zero_points.to(at::kLong);
    at::_assert_async(wide.clamp(lowest, highest).eq(wide).all(),
                      "quantize_per_channel: a zero_point is outside the range of the dtype");
  }
  const Tensor scaled = self.mul(along_axis(scales.to(at::kFloat).reciprocal(), self, axis));
  const Tensor shifts = along_axis(zero_points.to(at::kFloat), self, axis);
  const Tensor whole = scaled.add(shifts).round();
  return Results{wrap(saturate(whole, type), std::move(quantizer), self.suggest_memory_format())};
}

Tensor make_per_tensor(const Tensor &self, double scale, int64_t zero_point) {
  const ScalarType type = c10::toQIntType(self.scalar_type());
  TORCH_CHECK(has_whole_bytes(type), "A quantised tensor cannot hold ", type);
  return wrap(self, at::make_per_tensor_affine_quantizer(scale, zero_point, type),
              self.suggest_memory_format());
}

Tensor make_per_channel(const Tensor &self, const Tensor &scales, const Tensor &zero_points,
                        int64_t axis) {
  const ScalarType type = c10::toQIntType(self.scalar_type());
  TORCH_CHECK(has_whole_bytes(type), "A quantised tensor cannot hold ", type);
  return wrap(self,
              at::make_per_channel_affine_quantizer(scales.to(self.device()),
                                                    zero_points.to(self.device()), axis, type),
              c10::MemoryFormat::Contiguous);
}

std::optional<Results> int_repr(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor();
  if (!has_whole_bytes(self.scalar_type())) return std::nullopt;
  return Results{integers_of(self).clone(self.suggest_memory_format())};
}

std::optional<Results> dequantize(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor();
  if (!self.is_quantized()) return Results{self.to(at::kFloat)};
  if (!has_whole_bytes(self.scalar_type())) return std::nullopt;
  const Tensor numbers = integers_of(self).to(at::kFloat, /*non_blocking=*/false, /*copy=*/true,
                                              self.suggest_memory_format());
  if (!is_per_channel(self)) return Results{numbers.sub(self.q_zero_point()).mul(self.q_scale())};
  const auto spread = [&](const Tensor &parameter) {
    return along_axis(parameter.to(at::kFloat), self, self.q_per_channel_axis());
  };
  return Results{numbers.sub(spread(self.q_per_channel_zero_points()))
                     .mul(spread(self.q_per_channel_scales()))};
}

Tensor quantize_like(const Tensor &like, const Tensor &source) {
  const Tensor floats = source.to(like.device()).expand_as(like);
  if (!is_per_channel(like)) {
    return at::quantize_per_tensor(floats, like.q_scale(), like.q_zero_point(), like.scalar_type());
  }
  return at::quantize_per_channel(floats, like.q_per_channel_scales(),
                                  like.q_per_channel_zero_points(), like.q_per_channel_axis(),
                                  like.scalar_type());
}

Tensor &copy_(Tensor &self, const Tensor &source, bool non_blocking) {
  TORCH_CHECK(self.is_quantized(), "Copying from quantized Tensor to non-quantized Tensor is not ",
              "allowed, please use dequantize to get a float Tensor from a quantized Tensor");
  if (!source.is_quantized()) return copy_(self, quantize_like(self, source), non_blocking);
  TORCH_CHECK(self.qscheme() == source.qscheme() && self.dtype() == source.dtype(),
              "Quantized Copy only works with same qscheme and dtype");
  if (has_whole_bytes(self.scalar_type())) {
    integers_of(self).copy_(integers_of(source), non_blocking);
  } else {
    TORCH_CHECK_NOT_IMPLEMENTED(self.sizes() == source.sizes() &&
                                    self.strides() == source.strides() &&
                                    self.storage_offset() == 0 && source.storage_offset() == 0 &&
                                    self.storage().nbytes() == source.storage().nbytes() &&
                                    self.nbytes() >= self.storage().nbytes(),
                                "Only whole tensors of ", self.scalar_type(), " can be copied");
    storage_bytes(self).copy_(storage_bytes(source), non_blocking);
  }
  at::set_quantizer_(self, quantizer_on(self.device(), source));
  return self;
}

Tensor clone(const Tensor &self, std::optional<c10::MemoryFormat> given) {
  c10::MemoryFormat format = given.value_or(c10::MemoryFormat::Contiguous);
  if (format == c10::MemoryFormat::Preserve) format = self.suggest_memory_format();
  Tensor result = at::new_qtensor(self.sizes(), self.options().memory_format(format),
                                  at::get_qtensorimpl(self)->quantizer());
  return copy_(result, self, /*non_blocking=*/false);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  borrow_kernels(library, DispatchKey::CPU, kFactories);
  add_kernels(library,
              {{"quantize_per_tensor quantize_per_tensor.tensor_qparams", quantize_per_tensor},
               {"quantize_per_channel", quantize_per_channel},
               {"dequantize.self", dequantize}});
  borrow_kernels(library, DispatchKey::CPU, "quantize_per_tensor.tensors");
  library.impl("_make_per_tensor_quantized_tensor", TORCH_FN(make_per_tensor));
  library.impl("_make_per_channel_quantized_tensor", TORCH_FN(make_per_channel));
}

TORCH_LIBRARY_IMPL(aten, QuantizedPrivateUse1, library) {
  borrow_kernels(library, DispatchKey::QuantizedCPU, kFactories);
  borrow_kernels(library, DispatchKey::QuantizedCPU, kPortable);
  add_kernels(library, {{"int_repr", int_repr}, {"dequantize.self", dequantize}});
  library.impl("copy_", TORCH_FN(copy_));
  library.impl("clone", TORCH_FN(clone));
  fall_back_otherwise(library, DispatchKey::QuantizedPrivateUse1, DispatchKey::QuantizedCPU);
}

}  // namespace

Tensor quantized_over(c10::Storage storage, const Tensor &like) {
  const c10::Device device = storage.device();
  const c10::DispatchKeySet keys(device.is_cpu() ? DispatchKey::QuantizedCPU
                                                 : DispatchKey::QuantizedPrivateUse1);
  Tensor result = at::detail::make_tensor<at::QTensorImpl>(std::move(storage), keys, like.dtype(),
                                                           quantizer_on(device, like));
  result.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  return result;
}

Tensor storage_bytes(const Tensor &tensor) {
  const int64_t count = static_cast<int64_t>(tensor.storage().nbytes()), stride = 1;
  return torch_tensor(tensor.storage(), {.storage = nullptr,
                                         .sizes = &count,
                                         .strides = &stride,
                                         .offset = 0,
                                         .rank = 1,
                                         .dtype = TT_U8,
                                         .is_conjugate = false,
                                         .is_negative = false});
}

}  // namespace torchtpu

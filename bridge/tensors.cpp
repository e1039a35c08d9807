// Tensors on either side of the bridge, and the kernels that touch nothing but their metadata.
#include "bridge.h"

#include <ATen/Context.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace torchtpu {
namespace {

using c10::ScalarType;

// The core's table spells each type as c10::ScalarType does, but in quotes.
constexpr auto kTorchDtypes = [] {
  std::array<ScalarType, TT_DTYPE_COUNT> types{ScalarType::Undefined};
  const auto named = [](std::string_view name) {
#define MATCH(cpp_type, type) \
  if (name == #type) return ScalarType::type;
    AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(MATCH)
#undef MATCH
    return ScalarType::Undefined;
  };
#define ENTER(name, bytes, kind, mlir_name, torch_name) types[TT_##name] = named(torch_name);
  TT_DTYPES(ENTER)
#undef ENTER
  return types;
}();
static_assert(std::ranges::count(kTorchDtypes, ScalarType::Undefined) == 1);

constexpr auto kCoreDtypes = [] {
  std::array<TtDType, static_cast<size_t>(ScalarType::NumOptions)> dtypes{};
  for (size_t dtype = 0; dtype < kTorchDtypes.size(); dtype++) {
    dtypes[static_cast<size_t>(kTorchDtypes[dtype])] = static_cast<TtDType>(dtype);
  }
  return dtypes;
}();

TtDType unsigned_dtype(size_t bytes) {
  switch (bytes) {
    case 2: return TT_U16;
    case 4: return TT_U32;
    case 8: return TT_U64;
    default: return TT_U8;
  }
}

at::Tensor make_tensor(c10::Storage storage, caffe2::TypeMeta dtype, const TtTensor &geometry) {
  const c10::DispatchKeySet keys = storage.device_type() == kDeviceType
                                       ? kDeviceKeys
                                       : c10::DispatchKeySet(c10::DispatchKey::CPU);
  auto impl = c10::make_intrusive<c10::TensorImpl, c10::UndefinedTensorImpl>(std::move(storage),
                                                                             keys, dtype);
  const auto rank = static_cast<size_t>(geometry.rank);
  impl->set_sizes_and_strides(c10::IntArrayRef(geometry.sizes, rank),
                              c10::IntArrayRef(geometry.strides, rank), geometry.offset);
  if (geometry.is_conjugate) impl->_set_conj(true);
  if (geometry.is_negative) impl->_set_neg(true);
  return at::Tensor(std::move(impl));
}

TtTensor geometry_of(const at::TensorBase &tensor) {
  return {.storage = nullptr,
          .sizes = tensor.sizes().data(),
          .strides = tensor.strides().data(),
          .offset = tensor.storage_offset(),
          .rank = static_cast<int>(tensor.dim()),
          .dtype = core_dtype(tensor.scalar_type()),
          .is_conjugate = tensor.is_conj(),
          .is_negative = tensor.is_neg()};
}

void grow_to_fit(const at::Tensor &tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                 int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset);
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
}

ScalarType checked_options(std::optional<ScalarType> dtype, std::optional<c10::Device> device,
                           std::optional<bool> pin_memory) {
  if (device) check_device_index(device->index());
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return c10::dtype_or_default(dtype);
}

bool fills_new_memory() {
  const at::Context &context = at::globalContext();
  return context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory();
}

at::Tensor filled_if_asked(at::Tensor tensor) {
  if (fills_new_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  return filled_if_asked(at::detail::empty_generic(
      sizes, device_allocator(), kDeviceKeys, checked_options(dtype, device, pin_memory), format));
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                         std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  return filled_if_asked(at::detail::empty_strided_generic(
      sizes, strides, device_allocator(), kDeviceKeys, checked_options(dtype, device, pin_memory)));
}

// A storage that was never written reads as zero, and takes no device memory.
at::Tensor zero_tensor(c10::IntArrayRef sizes, std::optional<ScalarType> dtype,
                       std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                       std::optional<bool> pin_memory) {
  return at::detail::empty_generic(sizes, device_allocator(),
                                   kDeviceKeys.add(c10::DispatchKey::ZeroTensor),
                                   checked_options(dtype, device, pin_memory), std::nullopt);
}

const at::Tensor &resize_(const at::Tensor &self, c10::IntArrayRef sizes,
                          std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(format != c10::MemoryFormat::Preserve, "Unsupported memory format ", *format);
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  if (self.sizes() == sizes) {
    grow_to_fit(self, sizes, self.strides(), self.storage_offset());
  } else {
    resize(self, sizes, c10::contiguous_strides(sizes));
  }
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (fills_new_memory()) at::native::fill_resize_deterministic_(self, old_bytes);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the signature is PyTorch's
}

at::Tensor &set_storage(at::Tensor &self, c10::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const c10::DimVector contiguous = c10::contiguous_strides(sizes);
  if (strides.data() == nullptr) strides = contiguous;
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  TORCH_CHECK(std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }),
              "Negative strides are not supported, got strides: ", strides);
  grow_to_fit(self, sizes, strides, offset);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);

  // torch.load uploads plain bytes, and only here says what they are.
  const StorageType type(self);
  if (self.numel() > 0 && (type.dtype != TT_U8 || type.rank() != 1) &&
      core_part(self.storage()).is_whole) {
    check_patiently([&] {
      return tt_storage_retype(core_storage(self.storage()), type.dtype, type.rank(),
                               type.sizes.data());
    });
  }
  return self;
}

at::Tensor &set_nothing(at::Tensor &self) {
  const c10::Storage storage(c10::Storage::use_byte_size_t(), 0, device_allocator(), true);
  return set_storage(self, storage, 0, {0}, {1});
}

void record_stream(at::Tensor & /*self*/, c10::Stream /*stream*/) {}

// Lets `parameter.data = moved` cross between the host and the device, so that Module.to keeps its
// Parameters and with them tied weights.
bool has_compatible_shallow_copy_type(const at::Tensor &self, const at::Tensor &from) {
  const auto on_host = [](const at::Tensor &tensor) {
    const c10::DispatchKeySet keys = tensor.key_set();
    if (!keys.has_backend(c10::BackendComponent::PrivateUse1Bit)) return keys;
    return keys.remove_backend(c10::BackendComponent::PrivateUse1Bit) |
           c10::DispatchKeySet(c10::BackendComponent::CPUBit);
  };
  return (on_host(self).has(c10::DispatchKey::CPU) && on_host(from).has(c10::DispatchKey::CPU)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  library.impl("resize_", TORCH_FN(resize_));
  library.impl("set_", TORCH_FN(set_nothing));
  library.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  library.impl("record_stream", TORCH_FN(record_stream));
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace

TtDType core_dtype(ScalarType type) { return kCoreDtypes[static_cast<size_t>(type)]; }
ScalarType torch_dtype(TtDType dtype) { return kTorchDtypes[dtype]; }

TtTensor core_tensor(const at::TensorBase &tensor) {
  TtTensor core = geometry_of(tensor);
  const StoragePart part = core_part(tensor.unsafeGetTensorImpl()->unsafe_storage());
  core.storage = part.whole;
  if (part.start == 0) return core;
  const auto item_bytes = static_cast<int64_t>(tensor.itemsize());
  TORCH_CHECK(part.start % item_bytes == 0, "A slice of a TPU storage that starts at byte ",
              part.start, " cannot hold ", tensor.scalar_type(), ". Clone the slice first");
  core.offset += part.start / item_bytes;
  return core;
}

at::Tensor torch_tensor(c10::Storage storage, const TtTensor &geometry) {
  return make_tensor(std::move(storage), c10::scalarTypeToTypeMeta(torch_dtype(geometry.dtype)),
                     geometry);
}

at::Tensor view_over(c10::Storage storage, const at::Tensor &like) {
  at::native::checkInBoundsForStorage(like.sizes(), like.strides(), like.storage_offset(),
                                      like.dtype(), storage);
  return make_tensor(std::move(storage), like.dtype(), geometry_of(like));
}

void resize(const at::Tensor &tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  grow_to_fit(tensor, sizes, strides, tensor.storage_offset());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

bool covers_storage(const at::Tensor &tensor) {
  return tensor.storage_offset() == 0 && tensor.nbytes() == tensor.storage().nbytes() &&
         tensor.is_non_overlapping_and_dense() &&
         (!tensor.is_privateuseone() || core_part(tensor.storage()).is_whole);
}

StorageType::StorageType(const at::Tensor &tensor) : dtype(core_dtype(tensor.scalar_type())) {
  const size_t bytes = tensor.storage().nbytes();
  if (dtype == TT_NO_DTYPE) dtype = unsigned_dtype(tensor.itemsize());
  if (bytes % tensor.itemsize() != 0) dtype = TT_U8;

  if (!covers_storage(tensor) || tensor.dim() > TT_MAX_RANK) {
    sizes.push_back(static_cast<int64_t>(bytes / c10::elementSize(torch_dtype(dtype))));
    return;
  }
  c10::DimVector axes(tensor.dim());
  std::iota(axes.begin(), axes.end(), 0);
  if (!tensor.is_contiguous()) {
    std::ranges::stable_sort(axes, std::greater(), [&](int64_t a) { return tensor.stride(a); });
  }
  for (const int64_t axis : axes) sizes.push_back(tensor.size(axis));
}

}  // namespace torchtpu

// Copies to, from and on the device. Plain uploads, reads and clones run no program.
#include "operator.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/clone_native.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>
#include <utility>

namespace torchtpu {
namespace {

// Reading less than this part of a storage above this size is worth a program that cuts it out.
constexpr size_t kLargeStorageBytes = size_t{1} << 20;
constexpr size_t kSmallPartDivisor = 4;

// The bits that stand between a tensor's bytes and its values.
c10::DispatchKeySet bits_of(const at::Tensor &tensor) {
  constexpr c10::DispatchKeySet kBits(
      {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
  return tensor.key_set() & kBits;
}

// Whether equal values would be equal bytes.
bool are_stored_alike(const at::Tensor &first, const at::Tensor &second) {
  if (first.dtype() != second.dtype() || first.sizes() != second.sizes() ||
      bits_of(first) != bits_of(second)) {
    return false;
  }
  for (int64_t axis = 0; axis < first.dim(); axis++) {
    if (first.size(axis) > 1 && first.stride(axis) != second.stride(axis)) return false;
  }
  return true;
}

void warn_of_lost_imaginary_part(const at::Tensor &source, c10::ScalarType type) {
  if (source.is_complex() && !c10::isComplexType(type) && type != c10::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
}

// One of the ops that have both a kernel here and a rule in the core.
struct Rule {
  explicit Rule(const char *name)
      : handle(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")),
        op(Operator::of(handle)) {}

  c10::OperatorHandle handle;
  const Operator &op;
};

// The copy shares its value with the original until either is written.
std::optional<at::Tensor> free_clone(const at::Tensor &self,
                                     std::optional<c10::MemoryFormat> format) {
  if (format.value_or(c10::MemoryFormat::Preserve) != c10::MemoryFormat::Preserve ||
      !covers_storage(self) || !bits_of(self).empty()) {
    return std::nullopt;
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), self.nbytes(), device_allocator(), true);
  tt_storage_share(core_storage(storage), core_storage(self.storage()));
  return view_over(std::move(storage), self);
}

at::Tensor clone_tensor(const at::Tensor &self, std::optional<c10::MemoryFormat> format) {
  if (auto copy = free_clone(self, format)) return *std::move(copy);
  static const Rule rule("aten::clone");
  Stack stack{self, format};
  if (record(rule.op, stack)) return at::native::clone(self, format);
  return std::move(stack[0]).toTensor();
}

at::Tensor lazy_clone(const at::Tensor &self) { return clone_tensor(self, std::nullopt); }

// Waits for the copies that are still to write to a host tensor's storage.
void await_reads(const at::Tensor &tensor) {
  if (!tensor.is_cpu() || !tensor.has_storage() || !is_pinned(tensor.storage().data())) return;
  const c10::Storage &storage = tensor.storage();
  check_patiently(
      [&] { return tt_await_reads(storage.data(), static_cast<int64_t>(storage.nbytes())); });
}

// `.to("cpu", non_blocking=True)` waits here unless this is set. Much code reads its result at
// once, and is right on CUDA only because the copy wins the race.
thread_local bool are_conversions_late = false;
thread_local bool must_reads_wait = false;

at::Tensor to_copy(const at::Tensor &self, std::optional<c10::ScalarType> dtype,
                   std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                   std::optional<bool> pin_memory, bool non_blocking,
                   std::optional<c10::MemoryFormat> format) {
  const bool stays = is_on_device(self) && (!device || device->type() == kDeviceType) &&
                     layout.value_or(c10::kStrided) == c10::kStrided && !pin_memory.value_or(false);
  if (stays) {
    if (device) check_device_index(device->index());
    if (!dtype || dtype == self.scalar_type()) return clone_tensor(self, format);
    warn_of_lost_imaginary_part(self, *dtype);
    static const Rule rule("aten::_to_copy");
    Stack stack{self, dtype, {}, {}, {}, false, format};
    if (!record(rule.op, stack)) return std::move(stack[0]).toTensor();
  }
  const bool had_to_wait = std::exchange(must_reads_wait, !are_conversions_late);
  const auto restore = c10::make_scope_exit([=] { must_reads_wait = had_to_wait; });
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

// The source may also be a zero-dim tensor on the host.
void copy_by_rule(const at::Tensor &target, const at::Tensor &source) {
  warn_of_lost_imaginary_part(source, target.scalar_type());
  static const Rule rule("aten::copy_");
  Stack stack{target, source, false};
  if (const auto refusal = record(rule.op, stack)) fall_back(rule.handle, stack, refusal->reason);
}

void copy_on_device(const at::Tensor &target, const at::Tensor &source) {
  const bool are_alike = are_stored_alike(target, source);
  if (are_alike && target.is_alias_of(source) &&
      target.storage_offset() == source.storage_offset()) {
    return;
  }
  if (are_alike && covers_storage(target) && covers_storage(source) &&
      !tt_storage_is_held_elsewhere(core_storage(target.storage()))) {
    tt_storage_share(core_storage(target.storage()), core_storage(source.storage()));
  } else {
    copy_by_rule(target, source);
  }
}

c10::Storage host_storage(size_t bytes, c10::Allocator *allocator = c10::GetCPUAllocator()) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, allocator, true);
}

// The device may read pinned memory after this has returned.
void write_without_waiting(const at::Tensor &target, const void *data) {
  const StorageType type(target);
  check_patiently([&] {
    return tt_storage_write_later(core_storage(target.storage()), type.dtype, type.rank(),
                                  type.sizes.data(), data, lend_pinned(data));
  });
}

void upload_whole(const at::Tensor &target, const at::Tensor &source, bool non_blocking) {
  const bool is_late =
      non_blocking && target.numel() > 0 && source.is_cpu() && is_pinned(source.const_data_ptr());
  at::Tensor bytes = source;
  if (!source.is_cpu() || !are_stored_alike(target, source)) {
    await_reads(source);
    c10::Allocator *allocator = is_late ? pinned_allocator() : c10::GetCPUAllocator();
    bytes = view_over(host_storage(target.nbytes(), allocator), target);
    at::native::copy_(bytes, source);
  }
  if (is_late) {
    write_without_waiting(target, bytes.const_data_ptr());
  } else {
    write_storage(target.storage(), target, bytes.const_data_ptr());
  }
}

void upload(const at::Tensor &target, const at::Tensor &source, bool non_blocking) {
  if (covers_storage(target)) {
    upload_whole(target, source, non_blocking);
  } else if (source.is_cpu() && source.dim() == 0) {
    await_reads(source);
    copy_by_rule(target, source);
  } else {
    const at::Tensor whole = at::detail::empty_generic(
        source.sizes(), device_allocator(), kDeviceKeys, target.scalar_type(), std::nullopt);
    upload_whole(whole, source, non_blocking);
    copy_by_rule(target, whole);
  }
}

at::Tensor host_copy(const at::Tensor &source) {
  const size_t bytes = source.storage().nbytes();
  const bool is_small_part = bytes > kLargeStorageBytes &&
                             source.nbytes() < bytes / kSmallPartDivisor &&
                             core_dtype(source.scalar_type()) != TT_NO_DTYPE;
  const at::Tensor part = is_small_part ? clone_tensor(source, std::nullopt) : source;
  return view_over(read_storage(part), part);
}

void download(at::Tensor &target, const at::Tensor &source) {
  if (target.is_cpu() && covers_storage(source) && are_stored_alike(target, source)) {
    if (source.numel() == 0) return;
    check_patiently(
        [&] { return tt_storage_read(core_storage(source.storage()), target.mutable_data_ptr()); });
  } else {
    at::native::copy_(target, host_copy(source));
  }
}

bool may_download_later(const at::Tensor &target, const at::Tensor &source) {
  return !must_reads_wait && target.is_cpu() && target.numel() > 0 &&
         is_pinned(target.const_data_ptr()) && target.is_non_overlapping_and_dense() &&
         bits_of(target).empty() && core_dtype(target.scalar_type()) != TT_NO_DTYPE &&
         core_dtype(source.scalar_type()) != TT_NO_DTYPE;
}

// The device converts and rearranges the value, since the host will not be there to do it.
void download_later(const at::Tensor &target, const at::Tensor &source) {
  at::Tensor whole = source;
  if (!covers_storage(source) || !are_stored_alike(target, source)) {
    whole = at::detail::empty_strided_generic(target.sizes(), target.strides(), device_allocator(),
                                              kDeviceKeys, target.scalar_type());
    copy_by_rule(whole, source);
  }
  void *data = target.mutable_data_ptr();
  check_patiently([&] {
    return tt_storage_read_later(core_storage(whole.storage()), data, lend_pinned(data),
                                 is_pinned_in_use);
  });
}

at::Tensor &copy_(at::Tensor &self, const at::Tensor &source, bool non_blocking) {
  TORCH_CHECK(self.defined() && source.defined(), "copy_: a tensor is undefined");
  TORCH_CHECK(!self._is_zerotensor(),
              "ZeroTensors are immutable. Please materialize the tensor using `.clone()`, if you "
              "want a mutable zero tensor.");
  if (non_blocking && may_download_later(self, source)) {
    download_later(self, source);
  } else if (!is_on_device(self)) {
    download(self, source);
  } else if (is_on_device(source)) {
    copy_on_device(self, source);
  } else {
    upload(self, source, non_blocking);
  }
  return self;
}

c10::Scalar local_scalar_dense(const at::Tensor &self) {
  return at::native::_local_scalar_dense_cpu(host_copy(self));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("copy_", TORCH_FN(copy_));
  library.impl("clone", TORCH_FN(clone_tensor));
  library.impl("_lazy_clone", TORCH_FN(lazy_clone));
  library.impl("_to_copy", TORCH_FN(to_copy));
  library.impl("_local_scalar_dense", TORCH_FN(local_scalar_dense));
}

}  // namespace

bool set_late_conversions(bool are_late) { return std::exchange(are_conversions_late, are_late); }

c10::Storage read_storage(const at::Tensor &tensor) {
  const size_t bytes = tensor.storage().nbytes();
  if (bytes == 0) return host_storage(0);
  const StoragePart part = core_part(tensor.storage());
  c10::Storage host = host_storage(tt_storage_bytes(part.whole));
  check_patiently([&] { return tt_storage_read(part.whole, host.mutable_data()); });
  if (part.is_whole) return host;
  std::memmove(host.mutable_data(), static_cast<const char *>(host.data()) + part.start, bytes);
  host.set_nbytes(bytes);
  return host;
}

void write_storage(const c10::Storage &storage, const at::Tensor &like, const void *data) {
  if (storage.nbytes() == 0) return;
  const StorageType type(like);
  check_patiently([&] {
    return tt_storage_write(core_storage(storage), type.dtype, type.rank(), type.sizes.data(),
                            data);
  });
}

}  // namespace torchtpu

// What the files of the bridge share. Include it first: it narrows PyTorch's headers.
#pragma once

#define AT_PER_OPERATOR_HEADERS

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "torchtpu.h"

namespace torchtpu {

inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;
inline constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

// A process has one device. In a worker its index is LOCAL_RANK, as CUDA's would be.
c10::Device the_device();

// True only for strided tensors.
inline bool is_on_device(const at::TensorBase &tensor) {
  return tensor.key_set().has_all(kDeviceKeys);
}

// ---- device.cpp ----

// Frees the status and returns its message.
std::string take_message(TtStatus status);
[[noreturn]] void raise(TtCode code, const std::string &message);
void check(TtStatus status);

// After Ctrl-C, frees the status and runs Python's handlers, which mostly raise.
bool was_interrupted(TtStatus status);

// For a call that may wait for the compiler.
template <typename Function>
void check_patiently(Function call) {
  TtStatus status = call();
  while (was_interrupted(status)) status = call();
  check(status);
}

// In a worker, the indices of its neighbours are other names for its own device.
c10::DeviceIndex device_count();
void accept_device_indices(int count);
bool is_device_index(int index);
void check_device_index(c10::DeviceIndex index);
void ensure_open();

// ---- memory.cpp ----

c10::Allocator *device_allocator();
c10::Allocator *pinned_allocator();
bool is_pinned(const void *address);

// Keeps the pinned memory at this address from being freed. Empty if it is not pinned.
TtLoan lend_pinned(const void *address);
bool is_pinned_in_use(void *context);  // whether a storage still has that loan's memory

// Takes over the caller's ownership.
c10::Storage adopt_storage(TtStorage *storage);

// A slice of a storage, or what came through DLPack, may be only a part of one of the core's.
struct StoragePart {
  TtStorage *whole;
  int64_t start;  // in bytes
  bool is_whole;
};
StoragePart core_part(const c10::Storage &storage);
TtStorage *core_storage(const c10::Storage &storage);  // refuses such a part
void resize_storage(const c10::Storage &storage, size_t bytes);

// ---- generator.cpp ----

const at::Generator &default_generator();
at::Generator new_generator();

// The state of a generator of this device; its mutex guards it.
TtRandom &random_state(const at::Generator &generator);

// ---- tensors.cpp ----

// TT_NO_DTYPE for a type that the core cannot compute with.
TtDType core_dtype(c10::ScalarType type);
c10::ScalarType torch_dtype(TtDType dtype);

TtTensor core_tensor(const at::TensorBase &tensor);
at::Tensor torch_tensor(c10::Storage storage, const TtTensor &geometry);

// A tensor with the dtype, geometry and bits of `like`, on the host or the device as `storage` is.
at::Tensor view_over(c10::Storage storage, const at::Tensor &like);

// Sets the geometry, and grows the storage if it is too small.
void resize(const at::Tensor &tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// Whether the tensor reaches each byte of its storage exactly once.
bool covers_storage(const at::Tensor &tensor);

// The best row-major type for a whole storage, going by one tensor over it.
struct StorageType {
  explicit StorageType(const at::Tensor &tensor);
  [[nodiscard]] int rank() const { return static_cast<int>(sizes.size()); }

  TtDType dtype;
  c10::DimVector sizes;
};

// ---- transfers.cpp ----

// Lets this thread's `.to("cpu", non_blocking=True)` return before its copy ends. Gives the old
// value.
bool set_late_conversions(bool are_late);

// A host copy of the whole storage of a device tensor.
c10::Storage read_storage(const at::Tensor &tensor);

// Replaces a whole storage with the bytes at `data`, typed as the storage of `like` is.
void write_storage(const c10::Storage &storage, const at::Tensor &like, const void *data);

// ---- world.cpp ----

void bind_distributed(PyObject *python_module);

// ---- module.cpp: the functions of torch_tpu._startup._hooks. Each takes the GIL itself. ----

// Of attention's query: see torch_tpu/_ops/_sharding.py.
enum class Sharding : uint8_t { kNone, kDTensor, kRing, kBesideRing };

namespace hooks {
void lazy_init();
void on_fallback(const std::string &name, const std::string &reason);
std::string user_location();
void handle_signals();
Sharding sharding_of(const at::Tensor &query);
}  // namespace hooks

}  // namespace torchtpu

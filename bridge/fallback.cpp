// Runs an op with PyTorch's CPU kernel on host copies of its tensors.
#include "layouts.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>
#include <string_view>

namespace torchtpu {
namespace {

std::string_view bytes_of(const c10::Storage &storage) {
  return {static_cast<const char *>(storage.data()), storage.nbytes()};
}

using at::sparse_csr::is_sparse_compressed;
using Mover = c10::function_ref<at::Tensor(const at::Tensor &)>;

// The same sparse or nested tensor, made of the parts that `move` gives for its own.
at::Tensor from_moved_parts(const at::Tensor &tensor, Mover move) {
  if (tensor.is_nested()) {
    const at::native::NestedTensorImpl *impl = at::native::get_nested_tensor_impl(tensor);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        move(impl->get_unsafe_storage_as_tensor()), impl->get_nested_sizes(),
        impl->get_nested_strides(), impl->get_storage_offsets());
  }
  const at::Tensor values = move(values_of(tensor));
  if (tensor.is_sparse()) {
    return make_coo(tensor.sizes(), move(tensor._indices()), values, tensor.is_coalesced());
  }
  const auto [compressed, plain] = at::sparse_csr::getCompressedPlainIndices(tensor);
  return at::_sparse_compressed_tensor_unsafe(move(compressed), move(plain), values, tensor.sizes(),
                                              values.options().layout(tensor.layout()));
}

bool has_parts(const at::Tensor &tensor) {
  return tensor.is_sparse() || is_sparse_compressed(tensor) || tensor.is_nested();
}

// Copies whole storages, so the CPU's kernel meets the same strides and aliases, and whatever it
// does to them carries over: writes that its schema does not declare, resizes and returned views.
class Mirror {
 public:
  at::Tensor to_host(const at::Tensor &tensor, bool is_written) {
    if (!tensor.is_privateuseone()) return tensor;
    for (TensorPair &pair : tensors_) {
      if (!pair.device.is_same(tensor)) continue;
      pair.is_written |= is_written;
      return pair.host;
    }
    at::Tensor host = host_twin(tensor);
    tensors_.push_back({tensor, host, is_written});
    return host;
  }

  void write_back() {
    for (const auto &[device, host, is_written] : tensors_) {
      if (has_parts(device)) {
        if (is_written) write_back_parts(device, to_device_by_parts(host));
        continue;
      }
      const c10::Storage storage = device_storage(host);
      if (!is_written) continue;
      c10::TensorImpl *impl = device.unsafeGetTensorImpl();
      if (!storage.is_alias_of(device.storage())) impl->set_storage_keep_dtype(storage);
      if (!device.sizes().equals(host.sizes()) || !device.strides().equals(host.strides()) ||
          device.storage_offset() != host.storage_offset()) {
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
      impl->_set_conj(host.is_conj());
      if (!device.is_quantized()) continue;
      at::set_quantizer_(device, at::get_qtensorimpl(quantized_over(storage, host))->quantizer());
    }
  }

  at::Tensor to_device(const at::Tensor &host) {
    for (const TensorPair &pair : tensors_) {
      if (pair.host.is_same(host)) return pair.device;
    }
    if (host._is_zerotensor()) return host.to(the_device());
    if (has_parts(host)) return to_device_by_parts(host);
    TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == c10::kStrided,
                                "The TPU device has no tensors of layout ", host.layout());
    return (host.is_quantized() ? quantized_over : view_over)(device_storage(host), host);
  }

 private:
  struct TensorPair {
    at::Tensor device, host;
    bool is_written;
  };

  struct StoragePair {
    c10::Storage device, host;
    std::optional<std::string> original;  // the bytes that were read, until both sides agree again
  };

  at::Tensor host_twin(const at::Tensor &tensor) {
    if (has_parts(tensor)) {
      return from_moved_parts(tensor, [&](const at::Tensor &part) { return to_host(part, false); });
    }
    return (tensor.is_quantized() ? quantized_over : view_over)(host_storage(tensor), tensor);
  }

  at::Tensor to_device_by_parts(const at::Tensor &host) {
    return from_moved_parts(
        host, [&](const at::Tensor &part) { return view_over(device_storage(part), part); });
  }

  // A kernel may have written to the parts, or put new ones in the place of a sparse tensor's.
  static void write_back_parts(const at::Tensor &device, const at::Tensor &written) {
    if (device.is_sparse()) {
      at::SparseTensorImpl *impl = at::sparse::get_sparse_impl(device);
      impl->raw_resize_(written.sparse_dim(), written.dense_dim(), written.sizes());
      impl->set_indices_and_values_unsafe(written._indices(), written._values());
      impl->set_coalesced(written.is_coalesced());
    } else if (!device.is_nested()) {
      set_compressed_parts(device, written);
    }
  }

  c10::Storage host_storage(const at::Tensor &tensor) {
    for (const StoragePair &pair : storages_) {
      if (pair.device.is_alias_of(tensor.storage())) return pair.host;
    }
    c10::Storage host = read_storage(tensor);
    storages_.push_back({tensor.storage(), host, std::string(bytes_of(host))});
    return host;
  }

  // Brings the device's side of a host tensor's storage up to date, and makes it if it is new.
  c10::Storage device_storage(const at::Tensor &host) {
    const c10::Storage &storage = host.storage();
    auto pair = std::ranges::find_if(
        storages_, [&](const StoragePair &known) { return known.host.is_alias_of(storage); });
    if (pair == storages_.end()) {
      const c10::Storage device(c10::Storage::use_byte_size_t(), 0, device_allocator(), true);
      pair = storages_.insert(pair, {device, storage, ""});
    }
    if (pair->original && pair->original != bytes_of(storage)) {
      if (pair->device.nbytes() != storage.nbytes()) resize_storage(pair->device, storage.nbytes());
      write_storage(pair->device, host.is_quantized() ? storage_bytes(host) : host, storage.data());
    }
    pair->original.reset();
    return pair->device;
  }

  std::vector<TensorPair> tensors_;
  std::vector<StoragePair> storages_;
};

// A CPU generator that depends only on the state of the device's, which it advances.
at::Generator draw_host_generator(const Operator &op, Arguments arguments) {
  at::Generator generator = default_generator();
  for (size_t index = 0; index < arguments.size(); index++) {
    if (op.parameters[index].kind == c10::TypeKind::GeneratorType && !arguments[index].isNone()) {
      generator = arguments[index].toGenerator();
    }
  }
  const std::scoped_lock lock(generator.mutex());
  TtRandom &state = random_state(generator);
  state.offset += 4;
  return at::detail::createCPUGenerator(
      c10::twang_mix64(c10::twang_mix64(state.seed) + state.offset));
}

// For random ops that take no generator: the CPU's own stream must not notice them.
void call_with_default(const c10::OperatorHandle &handle, Stack &stack,
                       const at::Generator &generator) {
  at::Generator host_default = at::detail::getDefaultCPUGenerator();
  const auto exchange_state = [&](const at::Tensor &state) {
    const std::scoped_lock lock(host_default.mutex());
    at::Tensor old = host_default.get_state();
    host_default.set_state(state);
    return old;
  };
  const at::Tensor saved = exchange_state(generator.get_state());
  const auto restore = c10::make_scope_exit([&] { exchange_state(saved); });
  handle.callBoxed(stack);
}

}  // namespace

void run_on_host(const c10::OperatorHandle &handle, const Operator &op, Stack &stack) {
  const Arguments arguments = op.arguments(stack);
  const at::Generator generator =
      op.is_random ? draw_host_generator(op, arguments) : at::Generator();
  bool needs_default_generator = op.is_random;

  Mirror mirror;
  Stack host_stack;
  for (size_t index = 0; index < arguments.size(); index++) {
    const Operator::Parameter &parameter = op.parameters[index];
    const c10::IValue &argument = arguments[index];
    if (parameter.kind == c10::TypeKind::GeneratorType) {
      host_stack.emplace_back(generator);
      needs_default_generator = false;
    } else if (argument.isDevice() && argument.toDevice().type() == kDeviceType) {
      host_stack.emplace_back(c10::Device(c10::kCPU));
    } else {
      host_stack.push_back(map_tensors(argument, [&](const at::Tensor &tensor) {
        return mirror.to_host(tensor, parameter.is_written);
      }));
    }
  }

  if (needs_default_generator) {
    call_with_default(handle, host_stack, generator);
  } else {
    handle.callBoxed(host_stack);
  }

  mirror.write_back();
  bump_list_versions(op, arguments);
  torch::jit::drop(stack, arguments.size());
  for (const c10::IValue &result : host_stack) {
    stack.push_back(
        map_tensors(result, [&](const at::Tensor &host) { return mirror.to_device(host); }));
  }
}

}  // namespace torchtpu

// The bookkeeping round torchtpu::adam_step. In Python it takes longer than the op's whole record.
#include "adam.h"

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/python_variable.h>

namespace torchtpu {
namespace {

// Null for a subclass, whose own ops must see the update.
const at::Tensor *plain_float(pybind11::handle object, c10::DeviceType device) {
  if (!THPVariable_CheckExact(object.ptr())) return nullptr;
  const at::Tensor &tensor = THPVariable_Unpack(object.ptr());
  const bool is_plain = tensor.device().type() == device && tensor.scalar_type() == at::kFloat &&
                        tensor.layout() == at::kStrided;
  return is_plain ? &tensor : nullptr;
}

bool are_plain(const pybind11::list &tensors) {
  return std::ranges::all_of(
      tensors, [](pybind11::handle tensor) { return plain_float(tensor, c10::kPrivateUse1); });
}

// The one step count that all the parameters have, if the op can update them.
std::optional<float> steps_so_far(const pybind11::list &parameters, const pybind11::list &gradients,
                                  const pybind11::list &counts) {
  if (!are_plain(parameters) || !are_plain(gradients)) return std::nullopt;
  std::optional<float> steps;
  for (const pybind11::handle object : counts) {
    const at::Tensor *count = plain_float(object, c10::kCPU);
    if (!count || count->numel() != 1) return std::nullopt;
    const float own = *count->const_data_ptr<float>();
    if (steps && *steps != own) return std::nullopt;
    steps = own;
  }
  return steps;
}

// For lists that steps_so_far accepted.
void count_step(const pybind11::list &parameters, const pybind11::list &counts) {
  for (const pybind11::handle parameter : parameters) {
    THPVariable_Unpack(parameter.ptr()).unsafeGetTensorImpl()->bump_version();
  }
  for (const pybind11::handle count : counts) {
    *THPVariable_Unpack(count.ptr()).mutable_data_ptr<float>() += 1;
  }
}

}  // namespace

void bind_adam(pybind11::module_ &module) {
  module.def("adam_steps_so_far", steps_so_far);
  module.def("adam_count_step", count_step);
}

}  // namespace torchtpu

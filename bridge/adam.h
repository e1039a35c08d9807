#pragma once

#include <torch/csrc/utils/pybind.h>

namespace torchtpu {

void bind_adam(pybind11::module_ &module);

}  // namespace torchtpu

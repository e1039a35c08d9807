// What differs between the supported releases of PyTorch. No other C++ file asks for the version.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/headeronly/version.h>

#include <string>

#define TT_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace torchtpu::versions {

inline bool is_timing(c10::EventFlag flag) {
#if TT_TORCH_AT_LEAST(16)
  return flag & c10::EventFlag::TIMING;
#else
  return flag == c10::EventFlag::BACKEND_DEFAULT;
#endif
}

// The name by which the core's rules ask for a parameter. It is the one in 2.13's schema.
inline const char *parameter_name(const std::string &op, const std::string &parameter) {
  const bool is_distance = op == "aten::_cdist_backward" || op == "aten::_pdist_backward";
  return is_distance && parameter == "grad_output" ? "grad" : parameter.c_str();
}

}  // namespace torchtpu::versions

// ---- c10d ----

#if TT_TORCH_AT_LEAST(13)
#define TT_PREMUL_SUM_FACTOR c10d::PreMulSumSupplement
#else
#define TT_PREMUL_SUM_FACTOR c10d::NCCLPreMulSumSupplement
#endif

// ---- The profiler, for a file that has included Kineto's headers ----

#ifdef USE_KINETO
#if TT_TORCH_AT_LEAST(12)
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>
#else
// PyTorch has no registry yet, but Kineto keeps a factory until it starts.
#define REGISTER_PRIVATEUSE1_PROFILER(Class)                                            \
  [[gnu::constructor]] void register_profiler() {                                       \
    libkineto::api().registerProfilerFactory([] { return std::make_unique<Class>(); }); \
  }
#endif
#endif

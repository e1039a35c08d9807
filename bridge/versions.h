// What differs between the supported releases of PyTorch. No other C++ file asks for the version.
#pragma once

#include <torch/headeronly/version.h>

#define TT_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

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

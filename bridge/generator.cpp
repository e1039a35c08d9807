// Random generators: a seed and an offset, which are also the 16 bytes of their state.
#include "bridge.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

namespace torchtpu {
namespace {

struct Generator final : c10::GeneratorImpl {
  explicit Generator(TtRandom initial) : GeneratorImpl(the_device(), kDeviceKeys), state(initial) {}

  uint64_t current_seed() const override { return state.seed; }
  uint64_t get_offset() const override { return state.offset; }
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state.offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl &bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size: a TPU generator's has ",
                sizeof state, " bytes, not ", bytes.numel());
    TtRandom given;
    std::memcpy(&given, bytes.data(), sizeof given);
    set_offset(given.offset);
    state.seed = given.seed;
  }

  GeneratorImpl *clone_impl() const override { return new Generator(state); }

  TtRandom state;
};

}  // namespace

const at::Generator &default_generator() {
  // The CPU's seed carries over a torch.manual_seed from before this module was loaded.
  static const auto *generator = new at::Generator(at::make_generator<Generator>(
      TtRandom{at::detail::getDefaultCPUGenerator().current_seed(), 0}));
  return *generator;
}

at::Generator new_generator() {
  return at::make_generator<Generator>(TtRandom{c10::default_rng_seed_val, 0});
}

TtRandom &random_state(const at::Generator &generator) { return generator.get<Generator>()->state; }

}  // namespace torchtpu

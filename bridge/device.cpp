// The device as PyTorch sees it: errors, the guard with its streams and events, and the hooks.
#include "bridge.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <cstdlib>

#include "versions.h"

namespace torchtpu {

std::string take_message(TtStatus status) {
  std::string message = tt_status_message(status);
  tt_status_free(status);
  return message;
}

void raise(TtCode code, const std::string &message) {
  if (code == TT_INTERRUPTED) hooks::handle_signals();
  switch (code) {
    case TT_VALUE_ERROR: C10_THROW_ERROR(ValueError, message);
    case TT_TYPE_ERROR: C10_THROW_ERROR(TypeError, message);
    case TT_INDEX_ERROR: C10_THROW_ERROR(IndexError, message);
    case TT_NOT_IMPLEMENTED: C10_THROW_ERROR(NotImplementedError, message);
    case TT_LINALG_ERROR: C10_THROW_ERROR(LinAlgError, message);
    case TT_OUT_OF_MEMORY: C10_THROW_ERROR(OutOfMemoryError, message);
    default: C10_THROW_ERROR(Error, message);
  }
}

void check(TtStatus status) {
  if (status == nullptr) return;
  const TtCode code = tt_status_code(status);
  raise(code, take_message(status));
}

bool was_interrupted(TtStatus status) {
  if (status == nullptr || tt_status_code(status) != TT_INTERRUPTED) return false;
  tt_status_free(status);
  hooks::handle_signals();
  return true;
}

namespace {

std::atomic<int> accepted_indices = 0;

// Zero unless the variable holds a number that a device's index can be.
c10::DeviceIndex index_in(const char *variable) {
  const char *text = std::getenv(variable);
  const long number = text != nullptr ? std::strtol(text, nullptr, 10) : 0;
  return number > 0 && number < INT8_MAX ? static_cast<c10::DeviceIndex>(number)
                                         : c10::DeviceIndex{0};
}

}  // namespace

c10::Device the_device() {
  static const c10::Device device(kDeviceType, index_in("LOCAL_RANK"));
  return device;
}

c10::DeviceIndex device_count() {
  static const auto count = static_cast<c10::DeviceIndex>(
      std::max<int>(the_device().index() + 1, index_in("LOCAL_WORLD_SIZE")));
  return count;
}

void accept_device_indices(int count) { accepted_indices = count; }

bool is_device_index(int index) { return index < device_count() || index < accepted_indices; }

void check_device_index(c10::DeviceIndex index) {
  TORCH_CHECK(is_device_index(index), "Invalid device tpu:", static_cast<int>(index),
              ": a process has one TPU device, ", the_device());
}

void ensure_open() {
  TORCH_CHECK(!tt_is_forked(),
              "Cannot use the TPU device in a forked subprocess. To use it with multiprocessing, "
              "choose the 'spawn' start method");
  if (!tt_is_open()) hooks::lazy_init();
}

namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  std::optional<Clock::time_point> time;  // of a timing event, which is complete once recorded
};

bool is_complete(void *event) { return event == nullptr || static_cast<Event *>(event)->time; }

bool is_idle() {
  bool idle = true;
  check_patiently([&] { return tt_poll(&idle); });
  return idle;
}

c10::Stream stream_of(c10::Device device, c10::StreamId id) {
  check_device_index(device.index());
  return c10::Stream(c10::Stream::UNSAFE, the_device(), id);
}

thread_local c10::StreamId current_stream = 0;

// All streams name one in-order queue, so waiting for a stream or an event has nothing to do.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return the_device(); }
  void setDevice(c10::Device device) const override { check_device_index(device.index()); }
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return the_device();
  }

  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    uint64_t &bits = capability.capability_data.capability_bits;
    bits = 0;
    for (int dtype = TT_NO_DTYPE + 1; dtype < TT_DTYPE_COUNT; dtype++) {
      bits |= uint64_t{1} << static_cast<int>(torch_dtype(static_cast<TtDType>(dtype)));
    }
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_of(device, current_stream);
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream_of(device, 0); }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last = 0;
    return stream_of(device, ++last);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_of(stream.device(), std::exchange(current_stream, stream.id()));
  }

  bool queryStream(const c10::Stream & /*stream*/) const override { return is_idle(); }
  void synchronizeStream(const c10::Stream & /*stream*/) const override {
    check_patiently(tt_synchronize);
  }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    check_device_index(index);
    check_patiently(tt_synchronize);
  }

  void record(void **event, const c10::Stream & /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    if (*event == nullptr) *event = new Event;
    if (!versions::is_timing(flag)) return;
    check_patiently(tt_synchronize);
    static_cast<Event *>(*event)->time = Clock::now();
  }

  void destroyEvent(void *event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event *>(event);
  }

  void block(void * /*event*/, const c10::Stream & /*stream*/) const override {}
  bool queryEvent(void *event) const override { return is_complete(event) || is_idle(); }

  void synchronizeEvent(void *event) const override {
    if (!is_complete(event)) check_patiently(tt_synchronize);
  }

  // c10::Event has checked that both are timing events and were recorded.
  double elapsedTime(void *start, void *end, c10::DeviceIndex /*index*/) const override {
    const auto time = [](void *event) {
      return static_cast<Event *>(event)->time.value_or(Clock::time_point());
    };
    return std::chrono::duration<double, std::milli>(time(end) - time(start)).count();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return tt_is_open(); }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return the_device().index(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { check_device_index(index); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    check_device_index(index);
    return the_device().index();
  }

  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }

  c10::Device getDeviceFromPtr(void * /*data*/) const override { return the_device(); }
  bool isPinnedPtr(const void *data) const override { return is_pinned(data); }
  c10::Allocator *getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  const at::Generator &getDefaultGenerator(c10::DeviceIndex index) const override {
    check_device_index(index);
    return default_generator();
  }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    check_device_index(index);
    return new_generator();
  }

  void resizePrivateUse1Bytes(const c10::Storage &storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

[[gnu::constructor]] void register_device() {
  c10::impl::registerDeviceGuard(kDeviceType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace
}  // namespace torchtpu

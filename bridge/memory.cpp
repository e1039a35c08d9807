// The allocators of device storages and of pinned host memory.
#include "bridge.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace torchtpu {
namespace {

void release_storage(void *storage) { tt_storage_release(static_cast<TtStorage *>(storage)); }

c10::DataPtr data_pointer(TtStorage *storage) {
  return {tt_storage_address(storage), storage, release_storage, the_device()};
}

c10::CachingAllocator::StatArray statistic(const TtGauge &gauge) {
  c10::CachingAllocator::StatArray pools;
  auto &all = pools[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
  all.current = gauge.current;
  all.peak = gauge.peak;
  all.allocated = gauge.added;
  all.freed = gauge.removed;
  return pools;
}

// PyTorch's users count on reserved >= allocated, but a storage has no buffer until it is computed.
TtGauge reserved_bytes(const TtMemory &memory) {
  TtGauge reserved = memory.storage_bytes;
  reserved.current = std::max(reserved.current, memory.buffer_bytes.current) + memory.pooled_bytes;
  reserved.peak = std::max({reserved.peak, memory.buffer_bytes.peak, reserved.current});
  reserved.added += reserved.current - memory.storage_bytes.current;
  return reserved;
}

TtMemory memory_of(c10::DeviceIndex index) {
  check_device_index(index);
  TtMemory memory;
  tt_memory(&memory);
  return memory;
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    ensure_open();
    TtStorage *storage =
        bytes <= INT64_MAX ? tt_storage_create(static_cast<int64_t>(bytes)) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, storage, "TPU out of memory: cannot make a storage of ",
                     bytes, " bytes");
    return data_pointer(storage);
  }

  void copy_data(void * /*target*/, const void * /*source*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "TPU memory cannot be copied by its address");
  }

  bool initialized() override { return tt_is_open(); }

  void emptyCache(c10::MempoolId_t /*pool*/) override { tt_empty_cache(); }

  // There is one queue.
  void recordStream(const c10::DataPtr & /*data*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const TtMemory memory = memory_of(index);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation = stats.active = statistic(memory.storages);
    stats.allocated_bytes = stats.active_bytes = stats.requested_bytes =
        statistic(memory.storage_bytes);
    stats.reserved_bytes = statistic(reserved_bytes(memory));
    stats.num_ooms = memory.out_of_memory_errors;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override { tt_reset_memory_totals(); }
  void resetPeakStats(c10::DeviceIndex /*index*/) override { tt_reset_memory_peaks(); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    ensure_open();
    TtDeviceInfo info;
    check(tt_device_info(&info));
    const int64_t used =
        std::max(reserved_bytes(memory_of(index)).current, tt_device_bytes_in_use());
    return {std::max<int64_t>(info.memory_bytes - used, 0), info.memory_bytes};
  }
};

// Ordinary memory that can outlive its tensor, for as long as a copy reads or writes it.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator &instance() {
    static auto *allocator = new PinnedAllocator;  // tensors may outlive static destructors
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void *data = c10::alloc_cpu(bytes);
    if (data != nullptr) {
      const std::scoped_lock lock(mutex_);
      blocks_[static_cast<const char *>(data)] = {bytes, 1, true};
      stats_.allocations.increase(1);
      stats_.allocated_bytes.increase(bytes);
    }
    return {data, data, disown, c10::kCPU};
  }

  bool contains(const char *address) {
    const std::scoped_lock lock(mutex_);
    return block_at(address) != blocks_.end();
  }

  TtLoan lend(const char *address) {
    const std::scoped_lock lock(mutex_);
    const auto block = block_at(address);
    if (block == blocks_.end()) return {};
    block->second.holders++;
    return {release, const_cast<char *>(block->first)};
  }

  bool is_owned(const char *address) {
    const std::scoped_lock lock(mutex_);
    const auto block = blocks_.find(address);
    return block != blocks_.end() && block->second.is_owned;
  }

  void copy_data(void *target, const void *source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  bool record_event(void * /*data*/, void * /*context*/, c10::Stream /*stream*/) override {
    return true;
  }

  void empty_cache() override {}

  at::HostStats get_stats() override {
    const std::scoped_lock lock(mutex_);
    at::HostStats stats = stats_;
    stats.active_requests = stats.allocations;
    stats.active_bytes = stats.allocated_bytes;
    return stats;
  }

  void reset_accumulated_stats() override {
    const std::scoped_lock lock(mutex_);
    stats_.allocations.reset_accumulated();
    stats_.allocated_bytes.reset_accumulated();
  }

  void reset_peak_stats() override {
    const std::scoped_lock lock(mutex_);
    stats_.allocations.reset_peak();
    stats_.allocated_bytes.reset_peak();
  }

 private:
  struct Block {
    size_t bytes;
    int holders;    // its storage, and the copies to and from it
    bool is_owned;  // by that storage
  };
  using Blocks = std::map<const char *, Block>;

  Blocks::iterator block_at(const char *address) {
    auto block = blocks_.upper_bound(address);
    if (block == blocks_.begin()) return blocks_.end();
    --block;
    return address < block->first + block->second.bytes ? block : blocks_.end();
  }

  static void release(void *data) { let_go(data, /*is_owner=*/false); }
  static void disown(void *data) { let_go(data, /*is_owner=*/true); }

  static void let_go(void *data, bool is_owner) {
    PinnedAllocator &self = instance();
    const std::scoped_lock lock(self.mutex_);
    const auto block = self.blocks_.find(static_cast<const char *>(data));
    if (is_owner) block->second.is_owned = false;
    if (--block->second.holders > 0) return;
    self.stats_.allocations.decrease(1);
    self.stats_.allocated_bytes.decrease(block->second.bytes);
    self.blocks_.erase(block);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  Blocks blocks_;
  at::HostStats stats_;
};

[[gnu::constructor]] void register_allocators() {
  c10::SetAllocator(kDeviceType, device_allocator());
  at::setHostAllocator(kDeviceType, &PinnedAllocator::instance());
}

}  // namespace

c10::Allocator *device_allocator() {
  static auto *allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator *pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void *address) {
  return PinnedAllocator::instance().contains(static_cast<const char *>(address));
}

TtLoan lend_pinned(const void *address) {
  return PinnedAllocator::instance().lend(static_cast<const char *>(address));
}

bool is_pinned_in_use(void *context) {
  return PinnedAllocator::instance().is_owned(static_cast<const char *>(context));
}

c10::Storage adopt_storage(TtStorage *storage) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(tt_storage_bytes(storage)),
          data_pointer(storage), device_allocator(), /*resizable=*/true};
}

StoragePart core_part(const c10::Storage &storage) {
  const c10::DataPtr &data = storage.data_ptr();
  if (data.get_deleter() == release_storage) {
    return {static_cast<TtStorage *>(data.get_context()), 0, true};
  }

  // Pickling, slicing and DLPack borrow a storage by its address.
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  TtStorage *lender = tt_storage_find(data.get(), bytes);
  if (lender == nullptr && bytes == 0) {  // an empty tensor has no address to lend
    static TtStorage *const empty = tt_storage_create(0);
    TORCH_CHECK_WITH(OutOfMemoryError, empty, "TPU out of memory: cannot make an empty storage");
    return {empty, 0, false};
  }
  TORCH_CHECK(lender, "No TPU storage has this address: it was resized, or is from elsewhere");
  const int64_t start =
      static_cast<char *>(data.get()) - static_cast<char *>(tt_storage_address(lender));
  return {lender, start, bytes == tt_storage_bytes(lender)};
}

TtStorage *core_storage(const c10::Storage &storage) {
  const StoragePart part = core_part(storage);
  TORCH_CHECK(part.is_whole,
              "This needs a whole TPU storage, but the tensor has a part of one, from a slice of a "
              "storage or through DLPack. Clone it first");
  return part.whole;
}

void resize_storage(const c10::Storage &storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  TtStorage *core = core_storage(storage);
  check(tt_storage_resize(core, static_cast<int64_t>(bytes)));
  c10::DataPtr &data = storage.mutable_data_ptr();
  data = data_pointer(static_cast<TtStorage *>(data.release_context()));  // the address may move
  storage.set_nbytes(bytes);
}

}  // namespace torchtpu

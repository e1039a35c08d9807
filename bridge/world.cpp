// Joining the core's world, and keeping its ranks from waiting for each other in vain.
//
// Where collectives are compiled they wait for a cut. A rank may block on something that the core
// cannot see, such as a Gloo barrier, while a peer needs a collective that it still has pending.
// So a rank that has waited long says so in the store, and each idle rank then launches its own.
#include "distributed.h"

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

namespace torchtpu {
namespace {

constexpr Milliseconds kPatience(500);
constexpr const char *kCallsKey = "calls for pending collectives";

}  // namespace

World::World(Peers peers, int rank, int size, TtCarrier chosen,
             const std::vector<int64_t> &device_ids, c10::intrusive_ptr<c10d::Store> store)
    : carrier(chosen), peers_(std::move(peers)), store_(std::move(store)) {
  TORCH_CHECK(carrier != TT_CARRIER_DEVICE || std::cmp_equal(device_ids.size(), size),
              "each rank needs a device id");
  const TtWorld world{rank, size, carrier, device_ids.data(), exchange, this};
  check(tt_world_join(&world));
  accept_device_indices(size);
  if (carrier == TT_CARRIER_DEVICE || carrier == TT_CARRIER_REPLICAS) {
    watcher_ = std::thread([this] { watch(); });
  }
}

World::~World() {
  if (tt_is_forked()) {
    if (watcher_.joinable()) watcher_.detach();
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    is_leaving_ = true;
  }
  leaves_.notify_all();
  if (watcher_.joinable()) watcher_.join();
  tt_status_free(tt_world_leave());
  accept_device_indices(0);
}

const char *World::exchange(void *context, const int64_t *ranks, int count, const void *mine,
                            size_t bytes, void *out_all, const char *purpose) {
  thread_local std::string failure;
  const auto &self = *static_cast<World *>(context);
  try {
    const auto done = begin_exchange(self.peers_, {ranks, ranks + count}, mine, bytes, out_all,
                                     purpose, self.timeout);
    for (bool has_store = true; done.wait_for(kPatience) != std::future_status::ready;) {
      try {
        if (has_store) self.store_->add(kCallsKey, 1);
      } catch (const std::exception &) {
        has_store = false;  // the exchange itself will say who is gone
      }
    }
    done.get();
    return nullptr;
  } catch (const c10::Error &error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception &error) {
    failure = error.what();
  }
  return failure.c_str();
}

void World::watch() {
  constexpr int64_t kUnknown = -1;
  int64_t mark = 0;
  int64_t calls = kUnknown;
  std::unique_lock lock(mutex_);
  while (!leaves_.wait_for(lock, kPatience, [this] { return is_leaving_; })) {
    const int64_t earlier_mark = std::exchange(mark, tt_collectives_mark());
    const int64_t earlier_calls = std::exchange(calls, kUnknown);
    if (mark == 0 || mark != earlier_mark) continue;
    try {
      calls = store_->add(kCallsKey, 0);
    } catch (const std::exception &) {
      return;  // the store went with the job
    }
    // After a failure the outputs are lost, and say why when they are used.
    if (earlier_calls != kUnknown && calls != earlier_calls) tt_status_free(tt_collectives_flush());
  }
}

void bind_distributed(PyObject *python_module) {
  using Gloo = std::optional<c10::intrusive_ptr<c10d::Backend>>;
  using NoGil = py::call_guard<py::gil_scoped_release>;
  static std::weak_ptr<World> current;
  auto module = py::reinterpret_borrow<py::module_>(python_module);
  const auto peers_of = [](const Gloo &gloo, std::vector<int64_t> ranks, int own) {
    return Peers{gloo.value_or(c10::intrusive_ptr<c10d::Backend>()), std::move(ranks), own};
  };

  const py::class_<World, std::shared_ptr<World>> world_type(module, "World");
  module.def("current_world", [] { return current.lock(); });
  module.def("join_world", [=](const Gloo &gloo, int rank, int size, int carrier,
                               const std::vector<int64_t> &device_ids,
                               const c10::intrusive_ptr<c10d::Store> &store) {
    std::vector<int64_t> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    auto world = std::make_shared<World>(peers_of(gloo, ranks, rank), rank, size,
                                         static_cast<TtCarrier>(carrier), device_ids, store);
    current = world;
    return world;
  });
  module.def("create_process_group", [=](std::shared_ptr<World> world, const Gloo &gloo,
                                         std::vector<int64_t> ranks, int own,
                                         Milliseconds timeout) {
    return create_process_group(std::move(world), peers_of(gloo, std::move(ranks), own), timeout);
  });
  module.def("drain_transfers", drain_transfers, NoGil());
}

}  // namespace torchtpu

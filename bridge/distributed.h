// What the files behind the "tpu_dist" back end share.
#pragma once

#include "bridge.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "torchtpu_distributed.h"

namespace torchtpu {

using Milliseconds = std::chrono::milliseconds;

// The ranks of a process group, and Gloo's way to them.
struct Peers {
  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }

  c10::intrusive_ptr<c10d::Backend> gloo;  // null if they do not really exist
  std::vector<int64_t> ranks;              // in the world's numbering
  int own = 0;                             // this rank's place among them
};

// One collective or message. Ranks are places in the group.
struct Request {
  static constexpr int kAnyPeer = -1;

  TtCollectiveKind kind = TT_ALL_REDUCE;
  std::string name;  // as the user would know it
  c10::ScalarType dtype = c10::kByte;
  c10::DimVector sizes{1};  // of the input
  TtReduction reduction = TT_SUM;
  int peer = 0;  // a broadcast's root, or a message's other end
  int tag = 0;
  bool receives = false;  // so it has no input
  Milliseconds timeout = kNoTimeout;

  [[nodiscard]] TtCallText call() const;
  [[nodiscard]] c10::DimVector output_sizes(int group_size) const;
};

// ---- gloo_transfers.cpp ----

// A request that Gloo carries out on another thread, after the ranks have compared their calls.
// A group's collectives run in the order of their starts, and so do messages of one peer and tag.
class Transfer : public TtTransfer, public std::enable_shared_from_this<Transfer> {
 public:
  Transfer(Peers peers, Request request);

  [[nodiscard]] const at::Tensor &host_input() const { return input_; }
  void begin();
  [[nodiscard]] bool is_done() const;

  // These three wait, and raise if it failed or the time is up.
  void finish(Milliseconds timeout = kNoTimeout) const;
  [[nodiscard]] const at::Tensor &host_output() const;
  [[nodiscard]] int source() const;

 private:
  void run();
  at::Tensor compare_calls() const;  // gives every rank's input as a row, if those are small
  void send_message() const;
  void receive_message();
  at::Tensor reduce(const at::Tensor &inputs) const;
  at::Tensor pick(const at::Tensor &inputs) const;
  at::Tensor move() const;

  Peers peers_;
  Request request_;
  at::Tensor input_, output_;
  std::string failure_;
  std::shared_future<void> done_;
  std::shared_ptr<Transfer> held_by_core_;
};

// Starts what a TtExchange does, among ranks of the world. The memory must last until it is done.
std::shared_future<void> begin_exchange(const Peers &world, c10::IntArrayRef ranks,
                                        const void *mine, size_t bytes, void *out_all,
                                        const char *purpose, Milliseconds timeout);

// Waits for all that was started, but for receives, which nobody may ever answer.
void drain_transfers();

// ---- world.cpp ----

// The core's world, for as long as any process group needs it.
class World {
 public:
  World(Peers peers, int rank, int size, TtCarrier carrier, const std::vector<int64_t> &device_ids,
        c10::intrusive_ptr<c10d::Store> store);
  ~World();
  World(const World &) = delete;
  World &operator=(const World &) = delete;

  const TtCarrier carrier;
  std::atomic<Milliseconds> timeout = kNoTimeout;  // of an exchange, if a group was given a new one

 private:
  static const char *exchange(void *context, const int64_t *ranks, int count, const void *mine,
                              size_t bytes, void *out_all, const char *purpose);
  void watch();

  Peers peers_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::mutex mutex_;
  std::condition_variable leaves_;
  bool is_leaving_ = false;
  std::thread watcher_;
};

// ---- process_group.cpp ----

c10::intrusive_ptr<c10d::Backend> create_process_group(std::shared_ptr<World> world, Peers peers,
                                                       Milliseconds timeout);

}  // namespace torchtpu

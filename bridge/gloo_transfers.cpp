// Collectives and messages in host memory, on PyTorch's Gloo.
#include "distributed.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

namespace torchtpu {
namespace {

// Gloo's tags: two of ours, and then a header's and a payload's for each of the user's.
constexpr int kCallsTag = 0;
constexpr int kExchangeTag = 1;
int header_tag(int tag) { return 2 + (2 * (tag % (1 << 29))); }
int payload_tag(int tag) { return header_tag(tag) + 1; }

// Jobs of one lane run in order, and lanes never wait for each other.
struct Lane {
  enum class Use : uint8_t { kCollectives, kExchanges, kSends, kReceives };

  const void *group;
  Use use;
  int peer = 0, tag = 0;

  auto operator<=>(const Lane &) const = default;
};

class Lanes {
 public:
  // Its threads last as long as the process.
  static Lanes &all() {
    static auto &lanes = *new Lanes;
    return lanes;
  }

  std::shared_future<void> submit(Lane lane, std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    const auto [entry, is_new] = jobs_.try_emplace(lane);
    auto done = entry->second.emplace_back(std::move(work)).done.get_future().share();
    if (!is_new) return done;
    unclaimed_.push_back(lane);
    for (; thread_count_ < jobs_.size(); thread_count_++) std::thread([this] { serve(); }).detach();
    has_work_.notify_one();
    return done;
  }

  void drain() {
    std::unique_lock lock(mutex_);
    const auto receives = [](const auto &entry) { return entry.first.use == Lane::Use::kReceives; };
    has_finished_.wait(lock, [&] { return std::ranges::all_of(jobs_, receives); });
  }

 private:
  struct Job {
    explicit Job(std::function<void()> function) : work(std::move(function)) {}

    // What the work holds is gone before anyone learns of its end, and so before the process exits.
    void run() {
      try {
        std::exchange(work, nullptr)();
        done.set_value();
      } catch (...) {
        done.set_exception(std::current_exception());
      }
    }

    std::function<void()> work;
    std::promise<void> done;
  };

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      has_work_.wait(lock, [this] { return !unclaimed_.empty(); });
      const auto entry = jobs_.find(unclaimed_.front());
      unclaimed_.pop_front();
      for (auto &queue = entry->second; !queue.empty(); queue.pop_front()) {
        Job &job = queue.front();
        lock.unlock();
        job.run();
        lock.lock();
      }
      jobs_.erase(entry);
      has_finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_, has_finished_;
  std::map<Lane, std::deque<Job>> jobs_;
  std::deque<Lane> unclaimed_;
  size_t thread_count_ = 0;
};

// Other threads write to it, which they could not do to an inference tensor.
at::Tensor host_tensor(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  const c10::InferenceMode plain(false);
  return at::detail::empty_cpu(sizes, dtype);
}

at::Tensor bytes_at(const void *data, size_t count) {
  return at::from_blob(const_cast<void *>(data), {static_cast<int64_t>(count)}, c10::kByte);
}

at::Tensor bytes_of(const at::Tensor &tensor) { return tensor.view(-1).view(c10::kByte); }

std::string message_of(const std::exception &error) {
  const auto *ours = dynamic_cast<const c10::Error *>(&error);
  return ours != nullptr ? ours->what_without_backtrace() : error.what();
}

// Gloo's own errors give an address at most.
template <typename Action>
auto with_peer(const Peers &peers, int peer, std::string_view purpose, Action action) {
  try {
    return action();
  } catch (const std::exception &error) {
    const std::string who =
        peer == Request::kAnyPeer ? "any rank" : c10::str("rank ", peers.ranks[peer]);
    C10_THROW_ERROR(DistBackendError,
                    c10::str("rank ", peers.ranks[peers.own], " got no answer from ", who, " for ",
                             purpose, ". It may have ended, or be waiting for something else. ",
                             "Gloo says: ", message_of(error)));
  }
}

c10::intrusive_ptr<c10d::Work> send(const Peers &peers, at::Tensor bytes, int peer, int tag) {
  std::vector<at::Tensor> tensors{std::move(bytes)};
  return peers.gloo->send(tensors, peer, tag);
}

c10::intrusive_ptr<c10d::Work> receive(const Peers &peers, at::Tensor bytes, int peer, int tag) {
  std::vector<at::Tensor> tensors{std::move(bytes)};
  return peer == Request::kAnyPeer ? peers.gloo->recvAnysource(tensors, tag)
                                   : peers.gloo->recv(tensors, peer, tag);
}

struct Exchange {
  std::vector<int64_t> places;
  const void *mine;
  size_t bytes;
  void *all;
  std::string purpose;
  int tag;
  Milliseconds timeout = kNoTimeout;
  size_t room = bytes;  // for each rank's part of `all`; no rank sends more

  // One hop, where Gloo's all-gather takes as many as there are ranks, and names none that fails.
  void run(const Peers &peers) const {
    std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> works;
    for (char *slot = static_cast<char *>(all); const int64_t place : places) {
      const int peer = static_cast<int>(place);
      if (peer == peers.own) {
        std::memcpy(slot, mine, bytes);
      } else {
        with_peer(peers, peer, purpose, [&] {
          works.emplace_back(peer, receive(peers, bytes_at(slot, room), peer, tag));
          works.emplace_back(peer, send(peers, bytes_at(mine, bytes), peer, tag));
        });
      }
      slot += room;
    }
    for (const auto &entry : works) {
      with_peer(peers, entry.first, purpose, [&] { entry.second->wait(timeout); });
    }
  }
};

struct MessageHeader {
  TtCallText call;
  uint64_t bytes;
};

// A dtype that Gloo reduces, and that holds all the values of this one.
c10::ScalarType reducible(c10::ScalarType dtype) {
  if (c10::isFloat8Type(dtype)) return c10::kFloat;
  switch (dtype) {
    case c10::kBool: return c10::kByte;
    case c10::kShort:
    case c10::kUInt16: return c10::kInt;
    case c10::kUInt32:
    case c10::kUInt64: return c10::kLong;
    default: return dtype;
  }
}

c10d::ReduceOp gloo_reduction(TtReduction reduction, c10::ScalarType dtype) {
  using Op = c10d::ReduceOp;
  constexpr Op::RedOpType kOps[] = {Op::SUM,  Op::PRODUCT, Op::MIN, Op::MAX,
                                    Op::BAND, Op::BOR,     Op::BXOR};
  return dtype == c10::kBool && reduction == TT_SUM ? Op::MAX : kOps[reduction];
}

// In the order of the ranks, so that each rank gets the same bits.
at::Tensor fold(const at::Tensor &rows, c10d::ReduceOp::RedOpType op) {
  using Op = c10d::ReduceOp;
  at::Tensor total = rows[0].clone();
  for (int64_t rank = 1; rank < rows.size(0); rank++) {
    switch (op) {
      case Op::PRODUCT: total.mul_(rows[rank]); break;
      case Op::MIN: total.clamp_max_(rows[rank]); break;
      case Op::MAX: total.clamp_min_(rows[rank]); break;
      case Op::BAND: total.bitwise_and_(rows[rank]); break;
      case Op::BOR: total.bitwise_or_(rows[rank]); break;
      case Op::BXOR: total.bitwise_xor_(rows[rank]); break;
      default: total.add_(rows[rank]);
    }
  }
  return total;
}

}  // namespace

TtCallText Request::call() const {
  TtCallText call{};
  name.copy(call.text, sizeof call.text - 1);
  return call;
}

c10::DimVector Request::output_sizes(int group_size) const {
  c10::DimVector output = sizes;
  if (kind == TT_ALL_GATHER) output[0] *= group_size;
  if (kind == TT_REDUCE_SCATTER) output[0] /= group_size;
  return output;
}

Transfer::Transfer(Peers peers, Request request)
    : TtTransfer{},
      peers_(std::move(peers)),
      request_(std::move(request)),
      input_(host_tensor(request_.sizes, request_.dtype)) {
  input = input_.mutable_data_ptr();
  start = [](TtTransfer *transfer) {
    auto &self = *static_cast<Transfer *>(transfer);
    self.held_by_core_ = self.shared_from_this();
    self.begin();
  };
  wait = [](TtTransfer *transfer, const void **out_data) -> const char * {
    const auto &self = *static_cast<Transfer *>(transfer);
    self.done_.wait();
    if (!self.failure_.empty()) return self.failure_.c_str();
    *out_data = self.output_.const_data_ptr();
    return nullptr;
  };
  release = [](TtTransfer *transfer) {
    const auto last = std::move(static_cast<Transfer *>(transfer)->held_by_core_);
  };
}

void Transfer::begin() {
  Lane lane{peers_.gloo.get(), Lane::Use::kCollectives};
  if (request_.kind == TT_MESSAGE) {
    const auto use = request_.receives ? Lane::Use::kReceives : Lane::Use::kSends;
    lane = {peers_.gloo.get(), use, request_.peer, request_.tag};
  }
  done_ = Lanes::all().submit(lane, [self = shared_from_this()] {
    try {
      self->run();
    } catch (const std::exception &error) {
      self->failure_ = message_of(error);
    }
    self->peers_.gloo.reset();
  });
}

bool Transfer::is_done() const {
  return done_.wait_for(Milliseconds(0)) == std::future_status::ready;
}

void Transfer::finish(Milliseconds timeout) const {
  TORCH_CHECK_WITH(DistBackendError,
                   timeout <= kNoTimeout || done_.wait_for(timeout) == std::future_status::ready,
                   request_.name, " did not finish within ", timeout.count(), " ms");
  done_.wait();
  if (!failure_.empty()) C10_THROW_ERROR(DistBackendError, failure_);
}

const at::Tensor &Transfer::host_output() const {
  finish();
  return output_;
}

int Transfer::source() const {
  finish();
  return request_.peer;
}

void Transfer::run() {
  if (!peers_.gloo) {
    if (request_.receives) bytes_of(input_).zero_();
    output_ = request_.kind == TT_ALL_GATHER ? at::cat(std::vector(peers_.size(), input_)) : input_;
  } else if (request_.kind == TT_MESSAGE) {
    request_.receives ? receive_message() : send_message();
    output_ = input_;
  } else {
    const at::Tensor inputs = compare_calls();
    const bool reduces = request_.kind == TT_ALL_REDUCE || request_.kind == TT_REDUCE_SCATTER;
    try {
      output_ = reduces ? reduce(inputs) : inputs.defined() ? pick(inputs) : move();
    } catch (const std::exception &error) {
      C10_THROW_ERROR(DistBackendError,
                      c10::str(request_.name, " failed on rank ", peers_.ranks[peers_.own], ": ",
                               message_of(error)));
    }
  }
  if (request_.kind != TT_REDUCE_SCATTER) return;
  output_ = output_.chunk(peers_.size())[peers_.own];
}

// Gloo ends the process if a payload is larger than its receiver expects, so the calls go first.
// Small inputs ride along, which spares all the hops of Gloo's own collectives.
at::Tensor Transfer::compare_calls() const {
  constexpr int64_t kCallBytes = sizeof(TtCallText);
  constexpr int64_t kMaxRidingBytes = 256 << 10;  // of all ranks together
  const int64_t size = peers_.size();
  const auto bytes = static_cast<int64_t>(input_.nbytes());
  const int64_t room = kCallBytes + (kMaxRidingBytes / size);
  const bool rides = kCallBytes + bytes <= room;
  const TtCallText call = request_.call();
  at::Tensor mine = bytes_at(&call, kCallBytes);
  if (rides && !request_.receives) mine = at::cat({mine, bytes_of(input_)});
  const at::Tensor all = host_tensor({size, room}, c10::kByte);
  std::vector<int64_t> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  Exchange{everyone,         mine.const_data_ptr(),
           mine.nbytes(),    all.mutable_data_ptr(),
           request_.name,    kCallsTag,
           request_.timeout, static_cast<size_t>(room)}
      .run(peers_);
  const at::Tensor calls = all.narrow(1, 0, kCallBytes).contiguous();
  check(tt_compare_calls(peers_.ranks.data(),
                         static_cast<const TtCallText *>(calls.const_data_ptr()), peers_.size()));
  if (!rides) return {};
  c10::DimVector sizes = request_.sizes;
  sizes.insert(sizes.begin(), size);
  at::Tensor inputs = host_tensor(sizes, request_.dtype);
  bytes_of(inputs).view({size, bytes}).copy_(all.narrow(1, kCallBytes, bytes));
  return inputs;
}

void Transfer::send_message() const {
  const MessageHeader header{request_.call(), input_.nbytes()};
  const int peer = request_.peer;
  with_peer(peers_, peer, request_.name, [&] {
    send(peers_, bytes_at(&header, sizeof header), peer, header_tag(request_.tag))->wait();
    send(peers_, bytes_of(input_), peer, payload_tag(request_.tag))->wait();
  });
}

void Transfer::receive_message() {
  MessageHeader header{};
  int &peer = request_.peer;
  with_peer(peers_, peer, request_.name, [&] {
    auto work = receive(peers_, bytes_at(&header, sizeof header), peer, header_tag(request_.tag));
    work->wait();
    if (peer == Request::kAnyPeer) peer = work->sourceRank();
    const at::Tensor room = header.bytes == input_.nbytes()
                                ? bytes_of(input_)
                                : host_tensor({static_cast<int64_t>(header.bytes)}, c10::kByte);
    receive(peers_, room, peer, payload_tag(request_.tag))->wait();
  });
  TORCH_CHECK(std::strcmp(header.call.text, request_.call().text) == 0, "rank ", peers_.ranks[peer],
              " sent ", header.call.text, ", and rank ", peers_.ranks[peers_.own], " expected ",
              request_.name);
}

at::Tensor Transfer::reduce(const at::Tensor &inputs) const {
  const c10::ScalarType dtype = request_.dtype;
  std::vector<at::Tensor> tensors{(inputs.defined() ? inputs : input_).to(reducible(dtype))};
  // With its top bit flipped, an unsigned number has the order of a signed one.
  const bool flips =
      dtype == c10::kUInt64 && (request_.reduction == TT_MIN || request_.reduction == TT_MAX);
  if (flips) tensors[0].bitwise_xor_(INT64_MIN);
  c10d::AllreduceOptions options;
  options.reduceOp = gloo_reduction(request_.reduction, dtype);
  if (inputs.defined()) {
    tensors[0] = fold(tensors[0], options.reduceOp);
  } else {
    peers_.gloo->allreduce(tensors, options)->wait();
  }
  if (flips) tensors[0].bitwise_xor_(INT64_MIN);
  return tensors[0].to(dtype);
}

at::Tensor Transfer::pick(const at::Tensor &inputs) const {
  if (request_.kind == TT_BROADCAST) return inputs[request_.peer];
  if (request_.kind == TT_ALL_GATHER) return inputs.flatten(0, 1);
  return inputs.chunk(peers_.size(), 1)[peers_.own].contiguous().view(request_.sizes);
}

at::Tensor Transfer::move() const {
  at::Tensor sent = bytes_of(input_);
  if (request_.kind == TT_BROADCAST) {
    std::vector<at::Tensor> tensors{sent};
    peers_.gloo->broadcast(tensors, {.rootRank = request_.peer})->wait();
    return input_;
  }
  at::Tensor output = host_tensor(request_.output_sizes(peers_.size()), request_.dtype);
  at::Tensor received = bytes_of(output);
  std::vector<int64_t> equal_parts;
  if (request_.kind == TT_ALL_GATHER) {
    peers_.gloo->_allgather_base(received, sent)->wait();
  } else {
    peers_.gloo->alltoall_base(received, sent, equal_parts, equal_parts)->wait();
  }
  return output;
}

std::shared_future<void> begin_exchange(const Peers &world, c10::IntArrayRef ranks,
                                        const void *mine, size_t bytes, void *out_all,
                                        const char *purpose, Milliseconds timeout) {
  const Exchange exchange{ranks.vec(), mine, bytes, out_all, purpose, kExchangeTag, timeout};
  return Lanes::all().submit({world.gloo.get(), Lane::Use::kExchanges},
                             [exchange, &world] { exchange.run(world); });
}

void drain_transfers() { Lanes::all().drain(); }

}  // namespace torchtpu

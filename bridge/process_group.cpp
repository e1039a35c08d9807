// The "tpu_dist" back end, as c10d sees it.
#include "collective_call.h"

#include <c10/util/ScopeExit.h>

namespace torchtpu {
namespace {

using collectives::Call;
using collectives::padded_rows;
using collectives::Tensors;
using collectives::Work;
using collectives::write;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

int64_t most_elements(const Tensors &tensors) {
  return std::ranges::max(tensors, {}, &at::Tensor::numel).numel();
}

bool are_alike(const Tensors &tensors) {
  return std::ranges::all_of(tensors,
                             [&](const auto &x) { return x.sizes() == tensors[0].sizes(); });
}

class ProcessGroup final : public c10d::Backend {
 public:
  ProcessGroup(std::shared_ptr<World> world, Peers peers, Milliseconds timeout)
      : Backend(peers.own, peers.size()),
        world_(std::move(world)),
        peers_(std::move(peers)),
        options_(c10::make_intrusive<Options>("tpu_dist", timeout)) {
    options_->global_ranks_in_group.assign(peers_.ranks.begin(), peers_.ranks.end());
  }

  const std::string getBackendName() const override { return options_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return call_count_; }

  void setTimeout(Milliseconds timeout) override {
    options_->timeout = timeout;
    if (world_) world_->timeout = timeout;
    if (peers_.gloo) peers_.gloo->setTimeout(timeout);
  }

  void shutdown() override {
    if (!world_ || tt_is_forked()) return;
    TtStatus status = tt_collectives_flush();
    drain_transfers();
    abort();
    check(status);
  }

  void abort() override {
    world_.reset();
    peers_.gloo.reset();
  }

  WorkPtr broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override {
    Call call = begin(rooted("broadcast from", options.rootRank), options);
    const at::Tensor &tensor = call.only(tensors);
    write(tensor, call.broadcast(tensor, call.rank(options.rootRank)));
    return end(call, tensors);
  }

  WorkPtr allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override {
    Call call = begin("all_reduce", options);
    for (const at::Tensor &tensor : tensors) {
      if (tensor.is_sparse()) {
        const at::Tensor total = call.all_reduce(tensor.to_dense(), options.reduceOp);
        tensor.copy_(total.to_sparse(tensor.sparse_dim()));
      } else {
        write(tensor, call.all_reduce(tensor, options.reduceOp));
      }
    }
    return end(call, tensors);
  }

  WorkPtr allreduce_coalesced(Tensors &tensors,
                              const c10d::AllreduceCoalescedOptions &options) override {
    return allreduce(tensors, options);
  }

  WorkPtr reduce(Tensors &tensors, const c10d::ReduceOptions &options) override {
    Call call = begin(rooted("reduce to", options.rootRank), options);
    const at::Tensor total = call.all_reduce(call.only(tensors), options.reduceOp);
    if (options.rootRank == rank_) write(tensors[0], total);
    return end(call, tensors);
  }

  WorkPtr allgather(std::vector<Tensors> &lists, Tensors &inputs,
                    const c10d::AllgatherOptions &options) override {
    Call call = begin("all_gather", options);
    gather_into(call, lists.at(0), call.only(inputs));
    return end(call, lists[0]);
  }

  WorkPtr allgather_coalesced(std::vector<Tensors> &lists, Tensors &inputs,
                              const c10d::AllgatherOptions &options) override {
    Call call = begin("all_gather", options);
    Tensors all;
    for (size_t index = 0; index < inputs.size(); index++) {
      Tensors outputs;
      for (const Tensors &list : lists) outputs.push_back(list.at(index));
      gather_into(call, outputs, inputs[index]);
      all.insert(all.end(), outputs.begin(), outputs.end());
    }
    return end(call, all);
  }

  WorkPtr _allgather_base(at::Tensor &output, at::Tensor &input,
                          const c10d::AllgatherOptions &options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                          const c10d::AllgatherOptions &options) override {
    Call call = begin("all_gather", options);
    for (size_t index = 0; const at::Tensor &input : inputs) {
      const at::Tensor &output = outputs.at(index++);
      call.expect(output, input, input.numel() * size_);
      write(output, call.all_gather(input));
    }
    return end(call, outputs);
  }

  WorkPtr gather(std::vector<Tensors> &lists, Tensors &inputs,
                 const c10d::GatherOptions &options) override {
    Call call = begin(rooted("gather to", options.rootRank), options);
    const at::Tensor &input = call.only(inputs);
    if (options.rootRank != rank_) {
      call.all_gather(input);
      return end(call, {});
    }
    call.expect_list(lists.at(0), input, /*are_equal=*/true);
    const at::Tensor rows = call.all_gather(input);
    for (int64_t peer = 0; const at::Tensor &output : lists[0]) write(output, rows[peer++]);
    return end(call, lists[0]);
  }

  WorkPtr scatter(Tensors &outputs, std::vector<Tensors> &lists,
                  const c10d::ScatterOptions &options) override {
    Call call = begin(rooted("scatter from", options.rootRank), options);
    const at::Tensor &output = call.only(outputs);
    const bool is_root = options.rootRank == rank_;
    if (is_root) call.expect_list(lists.at(0), output, /*are_equal=*/true);
    const at::Tensor rows = is_root ? padded_rows(lists[0], output.numel())
                                    : at::empty({size_, output.numel()}, output.options());
    write(output, call.broadcast(rows, call.rank(options.rootRank))[rank_]);
    return end(call, outputs);
  }

  WorkPtr reduce_scatter(Tensors &outputs, std::vector<Tensors> &lists,
                         const c10d::ReduceScatterOptions &options) override {
    Call call = begin("reduce_scatter", options);
    const at::Tensor &output = call.only(outputs);
    const Tensors &parts = lists.at(0);
    call.expect_list(parts, output, /*are_equal=*/false);
    call.expect(output, output, parts[rank_].numel());
    if (are_alike(parts)) {
      write(output, call.reduce_scatter(at::stack(parts), parts[0].sizes(), options.reduceOp));
    } else {
      const int64_t width = most_elements(parts);
      const at::Tensor row =
          call.reduce_scatter(padded_rows(parts, width), {width}, options.reduceOp);
      write(output, row.narrow(0, 0, output.numel()));
    }
    return end(call, outputs);
  }

  WorkPtr _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                               const c10d::ReduceScatterOptions &options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                          const c10d::ReduceScatterOptions &options) override {
    Call call = begin("reduce_scatter", options);
    for (size_t index = 0; const at::Tensor &output : outputs) {
      const at::Tensor &input = inputs.at(index++);
      call.expect(input, output, output.numel() * size_);
      write(output, call.reduce_scatter(input, output.sizes(), options.reduceOp));
    }
    return end(call, outputs);
  }

  WorkPtr alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_splits,
                        std::vector<int64_t> &input_splits,
                        const c10d::AllToAllOptions &options) override {
    Call call = begin("all_to_all", options);
    const bool is_even = output_splits.empty() && input_splits.empty();
    call.expect(output, input, (is_even ? input : output).numel());
    const Tensors sent = split(input, input_splits);
    write(output, is_even ? call.all_to_all(input, sent[0].sizes())
                          : at::cat(call.all_to_all(sent, split(output, output_splits))));
    return end(call, {output});
  }

  WorkPtr alltoall(Tensors &outputs, Tensors &inputs,
                   const c10d::AllToAllOptions &options) override {
    Call call = begin("all_to_all", options);
    call.expect_list(inputs, inputs.at(0), /*are_equal=*/false);
    call.expect_list(outputs, inputs[0], /*are_equal=*/false);
    for (size_t peer = 0; const at::Tensor &part : call.all_to_all(inputs, outputs)) {
      write(outputs[peer++], part);
    }
    return end(call, outputs);
  }

  WorkPtr send(Tensors &tensors, int peer, int tag) override {
    return post({tensors, peer, tag, /*receives=*/false});
  }

  WorkPtr recv(Tensors &tensors, int peer, int tag) override {
    return post({tensors, peer, tag, /*receives=*/true});
  }

  WorkPtr recvAnysource(Tensors &tensors, int tag) override {
    return deliver({tensors, std::nullopt, tag, /*receives=*/true});
  }

  WorkPtr barrier(const c10d::BarrierOptions &options) override {
    Call call = begin("barrier", options);
    call.barrier();
    return end(call, {});
  }

  bool supportsCoalescing() const override { return true; }

  void startCoalescing() override {
    batch_ = c10::make_intrusive<Work>();
    messages_.clear();
  }

  // A device runs one message at a time, so all ranks take theirs in one order.
  WorkPtr endCoalescing() override {
    const auto order = [this](const Message &message) {
      const int peer = message.peer.value_or(0);
      return std::tuple(std::min(peer, rank_), std::max(peer, rank_),
                        message.receives ? peer : rank_);
    };
    std::vector<Message> messages = std::exchange(messages_, {});
    std::ranges::stable_sort(messages, {}, order);
    const auto stop = c10::make_scope_exit([this] { batch_.reset(); });
    for (const Message &message : messages) deliver(message);
    return batch_;
  }

 private:
  struct Message {
    Tensors tensors;
    std::optional<int> peer;
    int tag;
    bool receives;
  };

  template <typename CallOptions>
  Call begin(std::string name, const CallOptions &options) {
    TORCH_CHECK(world_, "This process group has been destroyed");
    call_count_++;
    const Milliseconds timeout = options.timeout > kNoTimeout ? options.timeout : options_->timeout;
    return {peers_, world_->carrier, std::move(name), options.asyncOp, timeout};
  }

  WorkPtr end(Call &call, Tensors outputs) {
    const c10::intrusive_ptr<Work> work = call.finish(std::move(outputs));
    if (!batch_) return work;
    std::ranges::copy(work->transfers, std::back_inserter(batch_->transfers));
    std::ranges::copy(work->late_writes, std::back_inserter(batch_->late_writes));
    std::ranges::copy(work->outputs, std::back_inserter(batch_->outputs));
    return batch_;
  }

  std::string rooted(const char *name, int64_t root) const {
    TORCH_CHECK_VALUE(root >= 0 && root < size_, "A group of ", size_, " has no rank ", root);
    return c10::str(name, " rank ", peers_.ranks[root]);
  }

  WorkPtr post(Message message) {
    if (!batch_) return deliver(message);
    messages_.push_back(std::move(message));
    return batch_;
  }

  WorkPtr deliver(const Message &message) {
    Call call = begin(message.receives ? "recv" : "send", c10d::BarrierOptions());
    const int peer = message.peer ? call.rank(*message.peer) : Request::kAnyPeer;
    TORCH_CHECK_VALUE(size_ > 1, "A group of one rank has nobody to exchange messages with");
    call.message(call.only(message.tensors), peer, message.tag, message.receives);
    return end(call, message.tensors);
  }

  void gather_into(Call &call, const Tensors &outputs, const at::Tensor &input) const {
    call.expect_list(outputs, input, /*are_equal=*/false);
    call.expect(outputs[rank_], input, input.numel());
    const bool is_even = are_alike(outputs);
    const at::Tensor rows =
        call.all_gather(is_even ? input : padded_rows({input}, most_elements(outputs))[0]);
    for (int64_t peer = 0; const at::Tensor &output : outputs) {
      const at::Tensor row = rows[peer++];
      write(output, is_even ? row : row.narrow(0, 0, output.numel()));
    }
  }

  Tensors split(const at::Tensor &tensor, const std::vector<int64_t> &lengths) const {
    c10d::checkSplitSizes(lengths, tensor, size_);
    if (!lengths.empty()) return tensor.split_with_sizes(lengths);
    return tensor.split_with_sizes(std::vector(size_, tensor.size(0) / size_));
  }

  std::shared_ptr<World> world_;
  Peers peers_;
  c10::intrusive_ptr<Options> options_;
  std::atomic<uint64_t> call_count_ = 0;
  c10::intrusive_ptr<Work> batch_;  // between startCoalescing and endCoalescing
  std::vector<Message> messages_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> create_process_group(std::shared_ptr<World> world, Peers peers,
                                                       Milliseconds timeout) {
  return c10::make_intrusive<ProcessGroup>(std::move(world), std::move(peers), timeout);
}

}  // namespace torchtpu

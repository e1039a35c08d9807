// One call of the "tpu_dist" back end, from tensors to the core's six collectives.
#pragma once

#include "distributed.h"
#include "versions.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <bit>

namespace torchtpu::collectives {

using c10d::ReduceOp;
using Tensors = std::vector<at::Tensor>;

// What is left of a call when it returns. Tensors on the device already have their new values,
// which later ops wait for by themselves; only a message is written when it is waited for.
class Work final : public c10d::Work {
 public:
  bool isCompleted() override {
    if (!std::ranges::all_of(transfers, &Transfer::is_done)) return false;
    return wait(kNoTimeout);
  }

  bool wait(Milliseconds timeout) override {
    for (const auto &transfer : transfers) transfer->finish(timeout);
    const at::AutoDispatchBelowADInplaceOrView plain;
    for (const auto &write : std::exchange(late_writes, {})) write();
    if (is_message && !transfers.empty()) source_ = transfers.front()->source();
    transfers.clear();
    return true;
  }

  int sourceRank() const override { return source_; }
  Tensors result() override { return outputs; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (!late_writes.empty()) wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs);
    return future;
  }

  std::vector<std::shared_ptr<Transfer>> transfers;
  std::vector<std::function<void()>> late_writes;
  Tensors outputs;
  bool is_message = false;

 private:
  int source_ = -1;
};

// Ranks may differ in axes of size one, as between a scalar and a vector of one element.
inline c10::DimVector plain_sizes(c10::IntArrayRef sizes) {
  c10::DimVector plain;
  std::ranges::copy_if(sizes, std::back_inserter(plain), [](int64_t size) { return size != 1; });
  if (plain.empty()) plain.push_back(1);
  return plain;
}

inline const char *name_of(const ReduceOp &op) {
  constexpr const char *kNames[] = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                    "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  TORCH_CHECK_VALUE(op.op_ < std::size(kNames), "tpu_dist has no such reduce op");
  return kNames[op.op_];
}

inline TtReduction reduction_of(const ReduceOp &op, const at::Tensor &tensor) {
  constexpr TtReduction kReductions[] = {TT_SUM, TT_SUM, TT_PRODUCT, TT_MIN, TT_MAX,
                                         TT_AND, TT_OR,  TT_XOR,     TT_SUM};
  const char *name = name_of(op);
  const TtReduction reduction = kReductions[op.op_];
  const bool scales = op.op_ == ReduceOp::AVG || op.op_ == ReduceOp::PREMUL_SUM;
  const bool is_defined = tensor.is_complex()          ? reduction == TT_SUM
                          : tensor.is_floating_point() ? reduction < TT_AND
                                                       : !scales || tensor.dtype() != c10::kBool;
  TORCH_CHECK_TYPE(is_defined, "Cannot use ReduceOp.", name, " with a ", tensor.scalar_type(),
                   " tensor");
  return reduction;
}

inline at::Tensor scaled_for(const ReduceOp &op, const at::Tensor &tensor) {
  if (op.op_ != ReduceOp::PREMUL_SUM) return tensor;
  const auto *factor = static_cast<const TT_PREMUL_SUM_FACTOR *>(op.supplement_.get());
  TORCH_CHECK_VALUE(factor != nullptr, "ReduceOp.PREMUL_SUM needs a factor");
  const at::Tensor product = factor->tensor_factor.defined()
                                 ? tensor.mul(factor->tensor_factor.reshape({}))
                                 : tensor.mul(factor->double_factor);
  return product.to(tensor.scalar_type());
}

inline void write(const at::Tensor &target, const at::Tensor &values) {
  if (target.numel() > 0) target.copy_(values.reshape(target.sizes()));
}

// The parts, flat and padded with zeros, as the rows of a matrix.
inline at::Tensor padded_rows(const Tensors &parts, int64_t width) {
  Tensors rows;
  for (const at::Tensor &part : parts) {
    rows.push_back(at::constant_pad_nd(part.reshape(-1), {0, width - part.numel()}));
  }
  return at::stack(rows);
}

// One of c10d's calls, while it is made. Its writes are none of autograd's business.
class Call {
 public:
  Call(const Peers &peers, TtCarrier carrier, std::string name, bool is_async, Milliseconds timeout)
      : peers_(peers),
        carrier_(carrier),
        name_(std::move(name)),
        is_async_(is_async),
        timeout_(std::max(timeout, kNoTimeout)) {}

  const at::Tensor &only(const Tensors &tensors) const {
    TORCH_CHECK_VALUE(tensors.size() == 1, name_, " takes one tensor for each process, not ",
                      tensors.size());
    return tensors[0];
  }

  int rank(int64_t given) const {
    TORCH_CHECK_VALUE(given >= 0 && given < peers_.size(), name_, ": a group of ", peers_.size(),
                      " has no rank ", given);
    return static_cast<int>(given);
  }

  void expect(const at::Tensor &tensor, const at::Tensor &like, int64_t count) const {
    TORCH_CHECK_VALUE(tensor.dtype() == like.dtype() && tensor.device() == like.device() &&
                          tensor.numel() == count,
                      name_, " needs a tensor of ", count, " ", like.scalar_type(), " elements on ",
                      like.device(), ", and was given ", tensor.scalar_type(), tensor.sizes(),
                      " on ", tensor.device());
  }

  // One tensor for each rank. Each has the size of `like` if they are to be equal.
  void expect_list(const Tensors &list, const at::Tensor &like, bool are_equal) const {
    TORCH_CHECK_VALUE(std::cmp_equal(list.size(), peers_.size()), name_, " needs a list of ",
                      peers_.size(), " tensors, one for each rank, and was given ", list.size());
    for (const at::Tensor &item : list) expect(item, like, (are_equal ? like : item).numel());
  }

  at::Tensor all_reduce(const at::Tensor &input, const ReduceOp &op) {
    return reduce(TT_ALL_REDUCE, input, input.sizes(), op);
  }

  at::Tensor reduce_scatter(const at::Tensor &input, c10::IntArrayRef part, const ReduceOp &op) {
    return reduce(TT_REDUCE_SCATTER, input, part, op);
  }

  // A row for each rank.
  at::Tensor all_gather(const at::Tensor &input) {
    c10::DimVector rows(input.sizes());
    rows.insert(rows.begin(), peers_.size());
    return run(describe(TT_ALL_GATHER, input, input.sizes()), input).reshape(rows);
  }

  at::Tensor all_to_all(const at::Tensor &input, c10::IntArrayRef part) {
    return run(describe(TT_ALL_TO_ALL, input, part), input).reshape(input.sizes());
  }

  at::Tensor broadcast(const at::Tensor &input, int root) {
    Request request = describe(TT_BROADCAST, input, input.sizes());
    request.peer = root;
    // In a program every rank has an input, so that all the programs are the same.
    request.receives = root != peers_.own && (carrier_ == TT_CARRIER_HOST || input.is_cpu());
    return run(request, input).reshape(input.sizes());
  }

  // Parts of any sizes go in rows of one width. Gives each part that arrives, flat.
  Tensors all_to_all(const Tensors &sent, const Tensors &expected) {
    const int64_t width = agree_on_width(sent, expected);
    const at::Tensor rows = all_to_all(padded_rows(sent, width), {width});
    Tensors received;
    for (int64_t peer = 0; const at::Tensor &part : expected) {
      received.push_back(rows[peer++].narrow(0, 0, part.numel()));
    }
    return received;
  }

  void message(const at::Tensor &tensor, int peer, int tag, bool receives) {
    const bool is_compiled = is_on_device(tensor) && carrier_ != TT_CARRIER_HOST;
    TORCH_CHECK_VALUE(peer != peers_.own, name_, ": a rank cannot send to itself");
    TORCH_CHECK_VALUE(tag >= 0, name_, ": a tag cannot be negative, and is ", tag);
    TORCH_CHECK_NOT_IMPLEMENTED(!is_compiled || peer != Request::kAnyPeer,
                                "A TPU can receive only from a given rank. Pass `src`, or receive "
                                "into a CPU tensor.");
    Request request = describe(TT_MESSAGE, tensor, {tensor.numel()});
    request.name =
        c10::str("a message of ", tensor.numel(), " ", tensor.scalar_type(), " elements");
    request.peer = peer;
    request.tag = tag;
    request.receives = receives;
    if (is_compiled) {
      const std::vector<int64_t> ends = ranks_of(request);
      request.name += c10::str(" from rank ", ends[0], " to rank ", ends[1]);
    }
    work_->is_message = true;
    if (tensor.is_cpu()) {
      const auto transfer = start_on_host(real_form(request), tensor);
      if (!receives || tensor.numel() == 0) return;
      work_->late_writes.emplace_back(
          [=] { write(tensor, as_dtype_of(tensor, transfer->host_output())); });
      return;
    }
    const at::Tensor arrived = run(request, tensor);
    if (receives && is_compiled) write(tensor, arrived);
    // Writing to a view now would have the next cut wait for the sender.
    if (receives && !is_compiled) work_->late_writes.emplace_back([=] { write(tensor, arrived); });
  }

  void barrier() {
    const bool is_compiled = carrier_ != TT_CARRIER_HOST;
    const Request request{.name = name_, .receives = true, .timeout = timeout_};
    if (peers_.size() > 1 && is_compiled) start_on_device(request, {}).cpu();
    check(tt_synchronize());
    if (peers_.size() > 1 && !is_compiled) start_on_host(request, {});
  }

  c10::intrusive_ptr<Work> finish(Tensors outputs) {
    work_->outputs = std::move(outputs);
    return work_;
  }

 private:
  // `part` is the shape of what one rank gives to or takes from one other.
  Request describe(TtCollectiveKind kind, const at::Tensor &input, c10::IntArrayRef part) const {
    TORCH_CHECK_TYPE(input.layout() == c10::kStrided, name_, " takes only dense tensors");
    TORCH_CHECK_TYPE(input.is_cpu() || core_dtype(input.scalar_type()) != TT_NO_DTYPE, name_,
                     ": the device has no ", input.scalar_type());
    Request request{kind, name_, input.scalar_type(), plain_sizes(part)};
    request.name += c10::str(" of ", request.dtype, c10::IntArrayRef(request.sizes));
    request.timeout = timeout_;
    if (kind == TT_REDUCE_SCATTER || kind == TT_ALL_TO_ALL) {
      request.sizes[0] *= peers_.size();
      request.name += " for each rank";
    }
    return request;
  }

  at::Tensor reduce(TtCollectiveKind kind, const at::Tensor &input, c10::IntArrayRef part,
                    const ReduceOp &op) {
    Request request = describe(kind, input, part);
    request.reduction = reduction_of(op, input);
    request.name += c10::str(" with ", name_of(op));
    const at::Tensor total = run(request, scaled_for(op, input)).reshape(part);
    if (op.op_ != ReduceOp::AVG) return total;
    const bool is_integer = c10::isIntegralType(total.scalar_type(), /*includeBool=*/false);
    return is_integer ? total.div(peers_.size(), "trunc") : total.div(peers_.size());
  }

  // Every rank learns all the sizes, so all find the same width, and the same mistake.
  int64_t agree_on_width(const Tensors &sent, const Tensors &expected) {
    const int64_t size = peers_.size();
    std::vector<int64_t> mine;
    for (const Tensors *parts : {&sent, &expected}) {
      for (const at::Tensor &part : *parts) mine.push_back(part.numel());
    }
    if (!peers_.gloo) return std::ranges::max(mine);
    const at::Tensor all = all_gather(at::tensor(mine)).view({size, 2, size});
    const auto counts = all.accessor<int64_t, 3>();
    for (int64_t from = 0; from < size; from++) {
      for (int64_t to = 0; to < size; to++) {
        TORCH_CHECK_WITH(DistBackendError, counts[from][0][to] == counts[to][1][from], name_,
                         ": rank ", peers_.ranks[from], " sends ", counts[from][0][to],
                         " elements to rank ", peers_.ranks[to], ", which expects ",
                         counts[to][1][from]);
      }
    }
    // Sizes that change from step to step then need few programs.
    const auto most = all.max().item<int64_t>();
    const bool are_equal = all.min().item<int64_t>() == most;
    return are_equal ? most : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(most)));
  }

  // Complex numbers go as pairs. An empty tensor goes as a byte, so that the calls are compared.
  static Request real_form(Request request) {
    if (c10::multiply_integers(request.sizes) == 0) {
      if (request.kind != TT_MESSAGE) request.kind = TT_ALL_REDUCE;
      request.dtype = c10::kByte;
      request.sizes = {1};
    } else if (c10::isComplexType(request.dtype)) {
      request.dtype = c10::toRealValueType(request.dtype);
      request.sizes.push_back(2);
    }
    return request;
  }

  // Undefined if the request has no use for it.
  static at::Tensor real_input(const Request &request, const at::Tensor &input) {
    if (request.receives || input.numel() == 0) return {};
    return input.is_complex() ? at::view_as_real(input.resolve_conj()) : input;
  }

  static at::Tensor as_dtype_of(const at::Tensor &like, const at::Tensor &real) {
    return like.is_complex() ? at::view_as_complex(real) : real;
  }

  at::Tensor run(const Request &request, const at::Tensor &input) {
    if (peers_.size() == 1) return input.clone();
    const Request real = real_form(request);
    const at::Tensor output =
        input.is_cpu() ? start_on_host(real, input)->host_output() : start_on_device(real, input);
    // Waiting here leaves the caller's tensors as they were if it fails.
    if (!is_async_) work_->wait(kNoTimeout);
    if (input.numel() == 0) return at::empty({0}, input.options());
    return as_dtype_of(input, output);
  }

  std::shared_ptr<Transfer> start_on_host(const Request &request, const at::Tensor &input) {
    // A peer may need one of this rank's pending collectives before it gets here.
    if (carrier_ != TT_CARRIER_HOST && peers_.gloo) check(tt_collectives_flush());
    auto transfer = std::make_shared<Transfer>(peers_, request);
    if (const at::Tensor real = real_input(request, input); real.defined()) {
      write(transfer->host_input(), real);
    }
    transfer->begin();
    work_->transfers.push_back(transfer);
    return transfer;
  }

  std::vector<int64_t> ranks_of(const Request &request) const {
    if (request.kind != TT_MESSAGE) return peers_.ranks;
    const bool is_any = request.peer == Request::kAnyPeer;
    const int64_t own = peers_.ranks[peers_.own];
    const int64_t other = peers_.ranks[is_any ? peers_.own == 0 : request.peer];
    return request.receives ? std::vector{other, own} : std::vector{own, other};
  }

  at::Tensor start_on_device(const Request &request, const at::Tensor &input) {
    const at::Tensor real = real_input(request, input);
    const TtTensor operand = real.defined() ? core_tensor(real) : TtTensor{};
    const std::vector<int64_t> ranks = ranks_of(request);
    const auto transfer =
        carrier_ == TT_CARRIER_HOST ? std::make_shared<Transfer>(peers_, request) : nullptr;
    const TtCollective collective{
        .kind = request.kind,
        .reduction = request.reduction,
        .ranks = ranks.data(),
        .rank_count = static_cast<int>(ranks.size()),
        .root = request.kind == TT_BROADCAST ? request.peer : 0,
        .call = request.call(),
        .dtype = core_dtype(request.dtype),
        .axis_count = static_cast<int>(request.sizes.size()),
        .sizes = request.sizes.data(),
        .input = real.defined() ? &operand : nullptr,
        .transfer = transfer.get(),
        .in_backward = torch::autograd::get_current_graph_task_id() != -1};
    TtStorage *storage = nullptr;
    TtStatus status = tt_collective(&collective, &storage);
    const c10::DimVector sizes = request.output_sizes(peers_.size());
    const c10::DimVector strides = c10::contiguous_strides(sizes);
    const TtTensor geometry{
        nullptr,          sizes.data(), strides.data(), 0, collective.axis_count,
        collective.dtype, false,        false};
    at::Tensor output =
        status == nullptr ? torch_tensor(adopt_storage(storage), geometry) : at::Tensor();
    tt_deliver_log();
    check(status);
    if (transfer) work_->transfers.push_back(transfer);
    return output;
  }

  const Peers &peers_;
  TtCarrier carrier_;
  std::string name_;
  bool is_async_;
  Milliseconds timeout_;
  c10::intrusive_ptr<Work> work_ = c10::make_intrusive<Work>();
  at::AutoDispatchBelowADInplaceOrView plain_;
};

}  // namespace torchtpu::collectives

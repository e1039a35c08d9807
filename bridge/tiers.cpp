// The one boxed kernel. It tries a rule or a known trace, then PyTorch's composite kernel, then a
// decomposition, and last the CPU.
#include "determinism.h"
#include "operator.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TracerMode.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>

namespace torchtpu {
namespace {

using c10::DispatchKey;
using Cause = Refusal::Cause;

// Ops that stand in for another have nothing to do with autograd, autocast or Python's modes, all
// of which have seen the original.
class PlainDispatch {
 public:
  PlainDispatch() { TorchFunction::set_disabled_state(at::impl::ALL_DISABLED); }
  ~PlainDispatch() { TorchFunction::set_disabled_state(torch_function_); }
  PlainDispatch(const PlainDispatch &) = delete;
  PlainDispatch &operator=(const PlainDispatch &) = delete;

 private:
  using TorchFunction = at::impl::PythonTorchFunctionTLS;

  at::impl::TorchFunctionDisabledState torch_function_ = TorchFunction::get_disabled_state();
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset | c10::python_ks};
};

// The ops that this thread is computing by one tier. One that comes back must take the next tier.
class InProgress {
 public:
  // Returns false if the op is in progress already, or if `compute` does.
  template <typename Compute>
  bool attempt(const Operator &op, Compute compute) {
    if (std::ranges::find(ops_, &op) != ops_.end()) return false;
    ops_.push_back(&op);
    const auto leave = c10::make_scope_exit([this] { ops_.pop_back(); });
    return compute();
  }

 private:
  std::vector<const Operator *> ops_;
};

thread_local InProgress in_composite, in_decomposition;
thread_local bool trace_needs_host = false;

// Their composite kernels end in stubs that only raise.
bool is_convolution(const std::string &name) {
  return name == "aten::convolution" || name == "aten::_convolution" ||
         name == "aten::convolution_backward";
}

bool run_composite(const c10::OperatorHandle &handle, Stack &stack) {
  const std::string &name = handle.operator_name().name;
  if (is_convolution(name)) return false;
  if (name == "aten::_embedding_bag_backward") {  // its CPU kernel only calls other ops
    handle.callBoxedForDispatchKey(DispatchKey::CPU, stack);
    return true;
  }
  for (const DispatchKey key : {DispatchKey::CompositeExplicitAutogradNonFunctional,
                                DispatchKey::CompositeExplicitAutograd}) {
    if (!handle.hasKernelForDispatchKey(key)) continue;
    handle.callBoxedForDispatchKey(key, stack);
    return true;
  }
  return false;
}

std::optional<Results> evaluate(const Operator &op, const Decomposition &decomposition,
                                Arguments arguments) {
  const PlainDispatch plain;
  std::optional<Results> results = decomposition(arguments);
  if (results && op.returns.empty()) results->clear();
  return results;
}

Stack make_stand_ins(Arguments arguments, c10::ArrayRef<TtStorage *> core_storages) {
  ska::flat_hash_map<TtStorage *, c10::Storage> storages;
  for (TtStorage *storage : core_storages) {
    if (storage != nullptr && storages.count(storage) == 0) {
      storages.emplace(storage, adopt_storage(storage));
    }
  }
  Stack stand_ins;
  const auto *next = core_storages.begin();
  for (const c10::IValue &argument : arguments) {
    stand_ins.push_back(map_tensors(argument, [&](const at::Tensor &tensor) {
      TtStorage *storage = is_on_device(tensor) ? *next++ : nullptr;
      if (storage == nullptr) return tensor;
      at::Tensor stand_in = view_over(storages.at(storage), tensor);
      stand_in.unsafeGetTensorImpl()->set_storage_offset(core_tensor(tensor).offset);
      return stand_in;
    }));
  }
  return stand_ins;
}

// The core sees only storages, so it would miss a resize that fits in the one that is there.
bool was_resized(Arguments stand_ins, c10::ArrayRef<const at::Tensor *> originals) {
  bool resized = false;
  const auto *next = originals.begin();
  for (const c10::IValue &stand_in : stand_ins) {
    map_tensors(stand_in, [&](const at::Tensor &tensor) {
      if (is_on_device(tensor)) resized |= tensor.sizes() != (*next++)->sizes();
      return tensor;
    });
  }
  return resized;
}

// Gives nothing if the core could not give such results again.
std::optional<std::vector<TtArg>> core_results(const Results &results) {
  std::vector<TtArg> args;
  for (const c10::IValue &result : results) {
    TtArg &arg = args.emplace_back();
    if (result.isInt() || result.isBool()) {
      arg.kind = TT_ARG_INT;
      arg.integer = result.toScalar().toLong();
    } else if (result.isTensor() && is_on_device(result.toTensor())) {
      arg.kind = TT_ARG_TENSOR;
      arg.tensor = core_tensor(result.toTensor());
      if (arg.tensor.dtype == TT_NO_DTYPE) return std::nullopt;
    } else if (!result.isNone()) {
      return std::nullopt;
    }
  }
  return args;
}

// False if the core declined.
bool succeeds(TtStatus status) {
  if (status == nullptr) return true;
  if (tt_status_code(status) != TT_DECLINED) check(status);
  tt_status_free(status);
  return false;
}

// The function gets these very tensors, and may give one another storage or shape. Their storages
// must outlast the trace, and a trace must leave them as they were.
class LentTensors {
 public:
  explicit LentTensors(c10::ArrayRef<const at::Tensor *> tensors) : tensors_(tensors) {
    for (const at::Tensor *tensor : tensors) before_.push_back(tensor->tensor_data());
  }

  // Tells whether any had changed.
  bool restore() {
    bool has_changed = false;
    for (size_t i = 0; i < before_.size(); i++) {
      const at::Tensor &now = *tensors_[i], &was = before_[i];
      if (now.is_alias_of(was) && now.sizes() == was.sizes() && now.strides() == was.strides() &&
          now.storage_offset() == was.storage_offset() && now.dtype() == was.dtype()) {
        continue;
      }
      now.unsafeGetTensorImpl()->shallow_copy_from(was.getIntrusivePtr());
      has_changed = true;
    }
    return has_changed;
  }

 private:
  c10::ArrayRef<const at::Tensor *> tensors_;
  std::vector<at::Tensor> before_;
};

enum class Trace : uint8_t { kLearned, kImpossible, kNotCovered };

Trace trace(const Operator &op, const Decomposition &decomposition, Arguments arguments) {
  const Call call(op, arguments);
  std::vector<TtStorage *> storages(call.tensors.size());
  LentTensors lent(c10::ArrayRef<const at::Tensor *>(call.tensors).slice(0, op.lent_count));
  TtTrace *core_trace = nullptr;
  if (!succeeds(tt_trace_begin(&call.core, op.lent_count, storages.data(), &core_trace))) {
    return Trace::kImpossible;
  }
  const bool outer_needs_host = std::exchange(trace_needs_host, false);
  const auto restore = c10::make_scope_exit([&] { trace_needs_host = outer_needs_host; });

  Stack stand_ins;
  std::optional<Results> results;
  std::optional<std::vector<TtArg>> args;
  try {
    stand_ins = make_stand_ins(arguments, storages);
    results = evaluate(op, decomposition, stand_ins);
    if (!lent.restore() && results && !was_resized(stand_ins, call.tensors))
      args = core_results(*results);
  } catch (...) {
    const bool has_changed = lent.restore();
    if (tt_trace_abandon(core_trace) || trace_needs_host || has_changed) return Trace::kImpossible;
    throw;
  }
  if (!args || trace_needs_host) {
    tt_trace_abandon(core_trace);
    return results ? Trace::kImpossible : Trace::kNotCovered;
  }
  const bool learned =
      succeeds(tt_trace_end(core_trace, args->data(), static_cast<int>(args->size())));
  return learned ? Trace::kLearned : Trace::kImpossible;
}

// Two threads may both ask Python; a lock here could deadlock with the GIL.
const Decomposition &decomposition_of(Operator &op) {
  if (op.decomposition == nullptr) {
    op.decomposition = new Decomposition(hooks::decomposition(op.schema));
  }
  return *op.decomposition;
}

void run_lower_tiers(const c10::OperatorHandle &handle, Operator &op, Stack &stack,
                     const Refusal &refusal) {
  if (in_composite.attempt(op, [&] { return run_composite(handle, stack); })) return;

  // Only its author knows where another library's op wants its tensors.
  TORCH_CHECK(refusal.cause != Cause::kMixedDevices || !op.schema.name().starts_with("aten::"),
              refusal.reason, " (in ", op.schema.name(), ")");

  const auto run_decomposition = [&] {
    const Decomposition &decomposition = decomposition_of(op);
    return decomposition && decompose(op, decomposition, refusal, stack);
  };
  if (refusal.cause == Cause::kDeclined && in_decomposition.attempt(op, run_decomposition)) return;
  fall_back(handle, stack, refusal.reason);
}

void run(const c10::OperatorHandle &handle, Operator &op, Stack &stack) {
  // torch.jit.trace skips this op, and counts on seeing the _convolution that PyTorch's kernel
  // calls.
  if (at::tracer::impl::is_dispatch_enabled() && op.schema.name() == "aten::convolution") {
    return handle.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, stack);
  }
  const auto compute = [&] {
    if (const auto refusal = record(op, stack)) run_lower_tiers(handle, op, stack, *refusal);
  };
  if (!at::globalContext().deterministicAlgorithms()) return compute();
  run_deterministically(op, stack, compute);
}

class RuleKernel final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle &handle, c10::DispatchKeySet /*keys*/, Stack *stack) {
    if (op_ == nullptr) op_ = &Operator::of(handle);
    run(handle, *op_, *stack);
  }

 private:
  std::atomic<Operator *> op_ = nullptr;
};

void run_without_rule(const c10::OperatorHandle &handle, Stack *stack) {
  run(handle, Operator::of(handle), *stack);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_without_rule>());
}

}  // namespace

void register_rules() {
  static auto &library = *new MAKE_TORCH_LIBRARY_IMPL(aten, PrivateUse1);
  constexpr std::string_view kAten = "aten::";
  c10::Dispatcher &dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with(kAten)) continue;
    if (!tt_has_rule(name.name.c_str() + kAten.size()) && !is_convolution(name.name)) continue;
    const std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (!handle || handle->hasKernelForDispatchKey(DispatchKey::PrivateUse1) ||
        handle->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
      continue;
    }
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<RuleKernel>()));
  }
}

bool decompose(Operator &op, const Decomposition &decomposition, const Refusal &refusal,
               Stack &stack) {
  if (refusal.cause == Cause::kDeclined && op.is_traceable) {
    const Trace outcome = trace(op, decomposition, op.arguments(stack));
    if (outcome == Trace::kNotCovered) return false;
    if (outcome == Trace::kLearned && !record(op, stack)) return true;
    // An out= form fails to trace whenever it resizes, which says nothing about its next call.
    if (!op.has_out) op.is_traceable = false;
  }
  std::optional<Results> results = evaluate(op, decomposition, op.arguments(stack));
  if (results) finish(op, stack, *results);
  return results.has_value();
}

void fall_back(const c10::OperatorHandle &handle, Stack &stack, const std::string &reason) {
  const std::string name = c10::toString(handle.operator_name());
  if (tt_is_tracing()) {
    // The trace is given up, and the call comes here again with real tensors.
    trace_needs_host = true;
    raise(TT_DECLINED, name + " needs the CPU, and cannot be traced");
  }
  constexpr DispatchKey kHostKeys[] = {DispatchKey::CPU, DispatchKey::SparseCPU,
                                       DispatchKey::SparseCsrCPU, DispatchKey::NestedTensorCPU,
                                       DispatchKey::QuantizedCPU};
  const auto has_kernel = [&](DispatchKey key) {
    return handle.hasComputedKernelForDispatchKey(key);
  };
  TORCH_CHECK_NOT_IMPLEMENTED(std::ranges::any_of(kHostKeys, has_kernel), name,
                              " runs neither on the TPU (", reason, ") nor on the CPU");
  hooks::on_fallback(name, reason);
  const PlainDispatch plain;
  run_on_host(handle, Operator::of(handle), stack);
}

}  // namespace torchtpu

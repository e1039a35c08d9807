// The way of a boxed call into the core, and the tiers that take over when the core declines.
#pragma once

#include "bridge.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

namespace torchtpu {

using Arguments = c10::ArrayRef<c10::IValue>;
using Stack = torch::jit::Stack;

// The returns of a call in order, with a list's items in its place.
using Results = c10::SmallVector<c10::IValue, 4>;

// Computes an op from other ops. Gives nothing if it does not cover these arguments.
using Decomposition = std::function<std::optional<Results>(Arguments)>;

// Why a call was not recorded.
struct Refusal {
  enum class Cause : uint8_t {
    kDeclined,     // the core could learn the call from a trace
    kUnsupported,  // the arguments mean nothing to the core
    kMixedDevices,
  };
  Cause cause;
  std::string reason;
};

// What is prepared once for an overload.
struct Operator {
  // What becomes of a tensor on the host, other than a zero-dim one that is only read.
  enum class HostTensor : uint8_t { kRefused, kUploaded, kScalarList };

  struct Parameter {
    c10::TypeKind kind;  // see item_kind
    bool is_written;
    HostTensor host_tensor;
  };

  struct Return {
    c10::TypeKind kind;
    bool is_list;
    int written_parameter;  // the parameter that is returned, or -1
  };

  Operator(c10::FunctionSchema function_schema, bool draws);

  // Lives as long as the process.
  static Operator &of(const c10::OperatorHandle &handle);

  [[nodiscard]] Arguments arguments(const Stack &stack) const {
    return torch::jit::last(stack, parameters.size());
  }

  c10::FunctionSchema schema;
  std::vector<Parameter> parameters;
  std::vector<Return> returns;
  std::unique_ptr<TtOp, decltype(&tt_op_release)> core{nullptr, tt_op_release};
  std::optional<int> pin_memory;  // the index of that parameter
  bool is_random;
  bool has_out = false, writes_list = false, uploads = false;
  int lent_count = 0;  // see tt_trace_begin

  std::atomic<const Decomposition *> decomposition = nullptr;  // null until it is looked up
  std::atomic<bool> is_traceable = true;
};

// Arguments as the core takes them. It points into them, and allocates only for long lists.
class Call {
 public:
  Call(const Operator &op, Arguments arguments);
  Call(const Call &) = delete;
  Call &operator=(const Call &) = delete;

  TtCall core;
  c10::SmallVector<const at::Tensor *, 8> tensors;  // those on the device, as the core counts them
  std::optional<Refusal> refusal;                   // if set, `core` is not to be used
  at::Generator generator;                          // defined for a random op

 private:
  void convert(const Operator::Parameter &parameter, const c10::IValue &value, TtArg &arg);
  void convert_list(const Operator::Parameter &parameter, Arguments values, TtArg &arg);
  void convert_tensor(const at::Tensor &tensor, bool may_be_scalar, TtArg &arg);
  void convert_scalar_list(const at::Tensor &tensor, TtArg &arg);
  void convert_device(c10::Device device);
  TtDType convert_dtype(c10::ScalarType type);
  void refuse(Refusal::Cause cause, std::string reason);

  c10::SmallVector<TtArg, 16> args_;  // one for each parameter, then the items of lists
  c10::SmallVector<int64_t, 32> ints_;
  std::vector<TtArg> scalar_list_;
};

// ---- operator.cpp ----

// The kind of a value or of a list's items, be they optional or not.
c10::TypeKind item_kind(const c10::TypePtr &type);

// The value, with each defined tensor in it replaced.
c10::IValue map_tensors(const c10::IValue &value,
                        c10::function_ref<at::Tensor(const at::Tensor &)> replace);

// Records the call and replaces its arguments with its returns, unless it is refused.
std::optional<Refusal> record(const Operator &op, Stack &stack);

// Replaces the arguments with the returns.
void finish(const Operator &op, Stack &stack, Results &results);

// Tells autograd of writes to lists of tensors, which it does not note by itself.
void bump_list_versions(const Operator &op, Arguments arguments);

// ---- tiers.cpp ----

// Gives the boxed kernel to each ATen overload that a rule covers and that has no kernel yet.
void register_rules();

// Computes a refused call by a decomposition, which is traced if the core can learn it. Returns
// false, with the stack as it was, if the decomposition does not cover the arguments.
bool decompose(Operator &op, const Decomposition &decomposition, const Refusal &refusal,
               Stack &stack);

// Computes the call with PyTorch's CPU kernel, and has it counted.
void fall_back(const c10::OperatorHandle &handle, Stack &stack, const std::string &reason);

// ---- fallback.cpp ----

void run_on_host(const c10::OperatorHandle &handle, const Operator &op, Stack &stack);

// ---- module.cpp ----

namespace hooks {
// Empty if there is none. The schema must outlive it.
Decomposition decomposition(const c10::FunctionSchema &schema);
}  // namespace hooks

}  // namespace torchtpu

// XLA promises no order for a scatter's duplicate indices. So once an op has checked its arguments
// and run, its writes are made again, each with the value of the last write to its element.
#include "determinism.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <c10/util/ScopeExit.h>

namespace torchtpu {
namespace {

at::Tensor count_up(c10::IntArrayRef sizes) {
  return at::arange(c10::multiply_integers(sizes), at::device(the_device()).dtype(c10::kLong))
      .view(sizes);
}

// For each write, the latest turn among those along `axis` that go to the same one of `count`
// slots.
at::Tensor last_turns(const at::Tensor &slots, const at::Tensor &turns, int64_t axis,
                      int64_t count) {
  c10::DimVector sizes(slots.sizes());
  sizes[axis] = count;
  return turns.new_zeros(sizes).scatter_reduce(axis, slots, turns, "amax").gather(axis, slots);
}

void repeat_scatter(const at::Tensor &result, Arguments arguments) {
  const at::Tensor &index = arguments[2].toTensor();
  if (index.numel() <= 1) return;
  const int64_t axis = c10::maybe_wrap_dim(arguments[1].toInt(), index.dim());
  c10::DimVector along(index.dim(), 1);
  along[axis] = index.size(axis);
  const at::Tensor turns = last_turns(index, count_up(along).expand(index.sizes()), axis,
                                      result.dim() > 0 ? result.size(axis) : 1);
  result.scatter_(axis, index, arguments[3].toTensor().gather(axis, turns));
}

void repeat_index_copy(const at::Tensor &result, Arguments arguments) {
  const int64_t axis = arguments[1].toInt();
  const at::Tensor &index = arguments[2].toTensor();
  if (index.numel() <= 1 || result.dim() == 0) return;
  const at::Tensor turns = last_turns(index, count_up(index.sizes()), 0, result.size(axis));
  result.index_copy_(axis, index, arguments[3].toTensor().index_select(axis, turns));
}

void repeat_index_put(const at::Tensor &result, Arguments arguments) {
  const auto indices = arguments[1].toOptionalTensorList();
  const at::Tensor &values = arguments[2].toTensor();
  // Whole slices move together, so only the indexed axes need slots.
  c10::DimVector indexed(result.dim(), 1);
  bool may_repeat = false;
  for (int64_t axis = 0; const c10::IValue &index : arguments[1].toListRef()) {
    if (index.isNone() || !index.toTensor().defined()) {
      axis++;
      continue;
    }
    const c10::ScalarType type = index.toTensor().scalar_type();
    const bool is_mask = type == c10::kBool || type == c10::kByte;
    may_repeat |= !is_mask;
    for (const int64_t end = axis + (is_mask ? index.toTensor().dim() : 1); axis < end; axis++) {
      indexed[axis] = result.size(axis);
    }
  }
  if (!may_repeat || arguments[3].toBool() || values.numel() <= 1 || result.numel() == 0) return;

  const at::Tensor slots = count_up(indexed).index(indices);
  const at::Tensor turns = count_up(result.index(indices).sizes());
  const at::Tensor starts = turns.as_strided(slots.sizes(), turns.strides());
  const at::Tensor last_starts =
      last_turns(slots.flatten(), starts.flatten(), 0, c10::multiply_integers(indexed));
  const at::Tensor sources = turns.add(last_starts.view(slots.sizes()).sub(starts));
  result.index_put_(indices, values.expand(turns.sizes()).take(sources));
}

using Repeat = void (*)(const at::Tensor &result, Arguments arguments);

Repeat repeat_for(const c10::FunctionSchema &schema) {
  const std::string &name = schema.name();
  if (name.starts_with("aten::index_put") || name.starts_with("aten::_index_put_impl")) {
    return repeat_index_put;
  }
  if (name.starts_with("aten::index_copy")) return repeat_index_copy;
  const bool is_scatter = name == "aten::scatter" || name == "aten::scatter_";
  return is_scatter && schema.overload_name().starts_with("src") ? repeat_scatter : nullptr;
}

void refuse_as_the_cpu_does(const std::string &name, Arguments arguments) {
  if ((name == "aten::put" || name == "aten::put_") && !arguments[3].toBool()) {
    at::Context::alertNotDeterministic("put_");
  } else if (name == "aten::max_unpool2d") {
    at::Context::alertNotDeterministic("max_unpooling2d_forward_out");
  } else if (name == "aten::max_unpool3d") {
    at::Context::alertNotDeterministic("max_unpooling3d_forward_out");
  }
}

}  // namespace

void run_deterministically(const Operator &op, Stack &stack, c10::function_ref<void()> compute) {
  thread_local bool is_repeating = false;
  refuse_as_the_cpu_does(op.schema.name(), op.arguments(stack));
  const Repeat repeat = is_repeating ? nullptr : repeat_for(op.schema);
  if (repeat == nullptr) return compute();

  const Stack arguments = op.arguments(stack).vec();
  compute();
  is_repeating = true;
  const auto finish_repeating = c10::make_scope_exit([] { is_repeating = false; });
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  repeat(stack.back().toTensor(), arguments);
}

}  // namespace torchtpu

// How the ops of sparse, nested and quantised tensors get their kernels.
#include "layouts.h"

#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/native/Resize.h>

#include <sstream>

namespace torchtpu {
namespace {

using c10::DispatchKey;

void run_on_cpu(const c10::OperatorHandle &handle, Stack *stack) {
  fall_back(handle, *stack, "a tensor is sparse, nested or quantised");
}

void write_result(const at::Tensor &target, const at::Tensor &result, bool may_resize) {
  TORCH_CHECK(c10::canCast(result.scalar_type(), target.scalar_type()),
              "Can't convert result type ", result.scalar_type(), " to output ",
              target.scalar_type());
  if (target.layout() == c10::kStrided && result.layout() != c10::kStrided) {
    return write_result(target, result.to_dense(), may_resize);
  }
  TORCH_CHECK(target.layout() == result.layout(), "Expected the output to have layout ",
              result.layout(), ", but it has ", target.layout());
  TORCH_CHECK(may_resize || target.sizes() == result.sizes(), "output with shape ", target.sizes(),
              " doesn't match the result's shape ", result.sizes());
  if (at::sparse_csr::is_sparse_compressed(target)) return set_compressed_parts(target, result);
  if (!target.is_sparse()) at::native::resize_output(target, result.sizes());
  target.copy_(result);
}

class OwnKernel final : public c10::OperatorKernel {
 public:
  explicit OwnKernel(const LayoutKernel &kernel) : compute_(kernel.compute) {}

  void operator()(const c10::OperatorHandle &handle, c10::DispatchKeySet /*keys*/, Stack *stack) {
    if (op_ == nullptr) op_ = &Operator::of(handle);
    const Operator &op = *op_;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Arguments arguments = op.arguments(*stack);
    std::optional<Results> results = compute_(arguments);
    if (!results) return run_on_cpu(handle, stack);
    for (size_t index = 0; index < op.returns.size(); index++) {
      const int written = op.returns[index].written_parameter;
      if (written < 0) continue;
      write_result(arguments[written].toTensor(), (*results)[index].toTensor(), op.has_out);
    }
    finish(op, *stack, *results);
  }

 private:
  decltype(LayoutKernel::compute) compute_;
  std::atomic<const Operator *> op_ = nullptr;
};

class BorrowedKernel final : public c10::OperatorKernel {
 public:
  explicit BorrowedKernel(DispatchKey lender) : lender_(lender) {}

  void operator()(const c10::OperatorHandle &handle, c10::DispatchKeySet /*keys*/, Stack *stack) {
    handle.callBoxedForDispatchKey(lender_, *stack);
  }

 private:
  DispatchKey lender_;
};

template <typename Kernel, typename Argument>
void add_to_each(torch::Library &library, std::string_view overloads, const Argument &argument) {
  std::istringstream names{std::string(overloads)};
  for (std::string name; names >> name;) {
    library.impl(name.c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(argument)));
  }
}

// The CPU's kernels for these touch no element. Autograd asks for the sizes where it cannot raise.
constexpr std::string_view kPortableForNested =
    "_nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets is_same_size "
    "values unbind.int select.int detach alias clone empty_like copy_ transpose.int view "
    "squeeze squeeze.dim unsqueeze chunk split_with_sizes";

// PyTorch reads the sizes, strides and offsets by their address, and torch.load may have moved
// them.
void nest(const c10::OperatorHandle &handle, Stack *stack) {
  const size_t count = handle.schema().arguments().size();
  for (size_t index = 1; index < count; index++) {
    c10::IValue &argument = torch::jit::peek(*stack, index, count);
    if (argument.isTensor()) argument = argument.toTensor().cpu();
  }
  handle.callBoxedForDispatchKey(DispatchKey::CPU, *stack);
}

// PyTorch's kernel copies the whole buffer, and refuses a view that leaves gaps or changes its
// order.
void convert_nested(const c10::OperatorHandle &handle, Stack *stack) {
  c10::IValue &self = torch::jit::peek(*stack, 0, handle.schema().arguments().size());
  self = self.toTensor().contiguous();
  handle.callBoxedForDispatchKey(DispatchKey::NestedTensorCPU, *stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char *name : {"_nested_view_from_buffer", "_nested_from_padded"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<nest>());
  }
}

// torch_tpu/_ops/_nested.py adds those of nn.TransformerEncoder.
TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, library) {
  borrow_kernels(library, DispatchKey::NestedTensorCPU, kPortableForNested);
  library.impl("_to_copy", torch::CppFunction::makeFromBoxedFunction<convert_nested>());
  fall_back_otherwise(library, DispatchKey::NestedTensorPrivateUse1, DispatchKey::NestedTensorCPU);
}

}  // namespace

void add_kernels(torch::Library &library, c10::ArrayRef<LayoutKernel> kernels) {
  for (const LayoutKernel &each : kernels) add_to_each<OwnKernel>(library, each.overloads, each);
}

void borrow_kernels(torch::Library &library, DispatchKey lender, std::string_view overloads) {
  add_to_each<BorrowedKernel>(library, overloads, lender);
}

void fall_back_otherwise(torch::Library &library, DispatchKey key, DispatchKey host_key) {
  // A composite kernel comes before a fallback, though it may be meant for strided tensors alone.
  c10::Dispatcher &dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (name.name.starts_with("aten::") && handle && handle->hasKernelForDispatchKey(host_key) &&
        !handle->hasKernelForDispatchKey(key) && handle->hasComputedKernelForDispatchKey(key)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
    }
  }
  static auto &fallbacks = *new std::vector<torch::Library>;
  fallbacks.emplace_back(torch::Library::IMPL, "_", key, __FILE__, __LINE__)
      .fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

}  // namespace torchtpu

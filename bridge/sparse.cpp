// Sparse COO tensors, which are two dense tensors: enough to train embeddings with sparse
// gradients, and to multiply by a graph's matrix. Other sparse ops take the counted CPU fallback.
#include "operator.h"

#include <ATen/OpMathType.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/result_type.h>
#include <torch/library.h>

namespace torchtpu {
namespace {

// PyTorch's own sparse kernels for these call other ops and never touch data.
constexpr const char *kPortableOps[] = {
    // Making and inspecting
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "zeros.out",
    "empty.memory_format", "empty_like", "sparse_resize_", "sparse_resize_and_clear_", "zero_",
    "resize_as_sparse_", "sparse_dim", "dense_dim", "_dimI", "_dimV", "_nnz", "is_coalesced",
    "_coalesced_", "_indices", "_values", "indices", "values",
    // Copies and views
    "clone", "copy_", "copy_sparse_to_sparse_", "_to_dense", "view_as_real", "view_as_complex",
    "_sparse_broadcast_to", "permute", "unsqueeze",
    // Arithmetic
    "add.Tensor", "add_.Tensor", "sub.Tensor", "sub_.Tensor", "sub.out", "mul.Tensor",
    "mul_.Tensor", "div.Tensor", "div_.Tensor", "div.out", "neg", "neg_", "neg.out", "abs", "sqrt",
    "isnan", "pow.Tensor_Scalar", "sum", "native_norm", "native_norm.ScalarOpt_dim_dtype",
    "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype"};

void run_portable(const c10::OperatorHandle &handle, Stack *stack) {
  handle.callBoxedForDispatchKey(c10::DispatchKey::SparseCPU, *stack);
}

void run_on_cpu(const c10::OperatorHandle &handle, Stack *stack) {
  fall_back(handle, *stack, "a tensor is sparse");
}

at::Tensor make_sparse(const at::Tensor &like, const at::Tensor &indices, const at::Tensor &values,
                       bool is_coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, like.sizes(),
                                       values.options().layout(c10::kSparse), is_coalesced);
}

// What selects a sparse tensor's entries from a dense one.
c10::List<std::optional<at::Tensor>> positions(const at::Tensor &sparse) {
  c10::List<std::optional<at::Tensor>> rows;
  for (const at::Tensor &row : sparse._indices().unbind()) rows.push_back(row);
  return rows;
}

// Each entry's row-major position.
at::Tensor flatten_indices(const at::Tensor &indices, c10::IntArrayRef sizes) {
  at::Tensor flat = indices.new_zeros({indices.size(1)});
  for (int64_t axis = 0; axis < indices.size(0); axis++) {
    flat = flat.mul(sizes[axis]).add(indices.select(0, axis));
  }
  return flat;
}

at::Tensor coalesce(const at::Tensor &self) {
  const at::Tensor indices = self._indices();
  const at::Tensor values = self._values();
  const auto [distinct, slots, counts] = at::_unique2(flatten_indices(indices, self.sizes()),
                                                      /*sorted=*/true, /*return_inverse=*/true);
  c10::DimVector sizes(values.sizes());
  sizes[0] = distinct.numel();
  return make_sparse(
      self, indices.new_zeros({self.sparse_dim(), sizes[0]}).index_copy_(1, slots, indices),
      values.new_zeros(sizes).index_add_(0, slots, values), /*is_coalesced=*/true);
}

at::Tensor add_to_dense(const at::Tensor &dense, const at::Tensor &sparse,
                        const at::Tensor &values) {
  if (sparse.sparse_dim() == 0) return dense.add(values.sum(0, false, values.scalar_type()));
  return dense.to(values.scalar_type()).index_put(positions(sparse), values, /*accumulate=*/true);
}

at::Tensor add_to_sparse(const at::Tensor &self, const at::Tensor &other,
                         const at::Tensor &values) {
  const at::Tensor sum = make_sparse(self, at::cat({self._indices(), other._indices()}, 1),
                                     at::cat({self._values(), values}), /*is_coalesced=*/false);
  // A running sum, such as momentum, must not grow without end.
  const int64_t slots = c10::multiply_integers(self.sizes().slice(0, self.sparse_dim()));
  const bool merges = (self.is_coalesced() && other.is_coalesced()) || sum._nnz() > slots;
  return merges ? sum.coalesce() : sum;
}

void give_result(Stack &stack, size_t argument_count, const at::Tensor &result) {
  at::Tensor out = stack.back().toTensor();
  TORCH_CHECK(c10::canCast(result.scalar_type(), out.scalar_type()), "Can't convert result type ",
              result.scalar_type(), " to output ", out.scalar_type());
  if (!out.is_sparse()) out.resize_as_(result);
  out.copy_(result);
  torch::jit::drop(stack, argument_count);
  stack.emplace_back(std::move(out));
}

void add_out(const c10::OperatorHandle &handle, Stack *stack) {
  const Arguments arguments = torch::jit::last(*stack, 4);
  const at::Tensor &self = arguments[0].toTensor();
  const at::Tensor &other = arguments[1].toTensor();
  const bool fit = other.is_sparse() && self.sizes() == other.sizes() &&
                   (!self.is_sparse() || self.sparse_dim() == other.sparse_dim());
  if (!fit) return run_on_cpu(handle, stack);
  const c10::ScalarType type = at::result_type(self, other);
  const at::Tensor values = other._values().to(type).mul(arguments[2].toScalar()).to(type);
  give_result(*stack, arguments.size(),
              (self.is_sparse() ? add_to_sparse : add_to_dense)(self, other, values));
}

void mul_out(const c10::OperatorHandle &handle, Stack *stack) {
  const Arguments arguments = torch::jit::last(*stack, 3);
  const bool is_first_sparse = arguments[0].toTensor().is_sparse();
  const at::Tensor &sparse = arguments[is_first_sparse ? 0 : 1].toTensor();
  const at::Tensor &factor = arguments[is_first_sparse ? 1 : 0].toTensor();
  if (!sparse.is_sparse() || factor.is_sparse() || factor.dim() != 0) {
    return run_on_cpu(handle, stack);
  }
  give_result(
      *stack, arguments.size(),
      make_sparse(sparse, sparse._indices(), sparse._values().mul(factor), sparse.is_coalesced()));
}

void sparse_mask(const c10::OperatorHandle &handle, Stack *stack) {
  const Arguments arguments = torch::jit::last(*stack, 2);
  const at::Tensor &self = arguments[0].toTensor();
  const at::Tensor &mask = arguments[1].toTensor();
  if (self.is_sparse() || self.sizes() != mask.sizes() || mask.sparse_dim() == 0) {
    return run_on_cpu(handle, stack);
  }
  at::Tensor result =
      make_sparse(mask, mask._indices().clone(), self.index(positions(mask)), mask.is_coalesced());
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(std::move(result));
}

bool are_factors(const at::Tensor &left, const at::Tensor &right) {
  const at::Tensor &sparse = left.is_sparse() ? left : right;
  return left.is_sparse() != right.is_sparse() && left.dim() == 2 && right.dim() == 2 &&
         sparse.sparse_dim() == 2 && left.size(1) == right.size(0) &&
         left.scalar_type() == right.scalar_type() && left.is_floating_point();
}

at::Tensor multiply(const at::Tensor &left, const at::Tensor &right) {
  const bool is_left = left.is_sparse();
  const at::Tensor &sparse = is_left ? left : right;
  const at::Tensor dense = is_left ? right : left.t();
  const int64_t kept = is_left ? 0 : 1;
  const c10::ScalarType wide = at::toOpMathType(dense.scalar_type());
  const at::Tensor terms = dense.index_select(0, sparse._indices()[1 - kept])
                               .to(wide)
                               .mul(sparse._values().unsqueeze(1));
  const at::Tensor sums = terms.new_zeros({sparse.size(kept), dense.size(1)})
                              .index_add_(0, sparse._indices()[kept], terms);
  return (is_left ? sums : sums.t().contiguous()).to(dense.scalar_type());
}

void mm(const c10::OperatorHandle &handle, Stack *stack) {
  const Arguments arguments = torch::jit::last(*stack, 2);
  if (!are_factors(arguments[0].toTensor(), arguments[1].toTensor())) {
    return run_on_cpu(handle, stack);
  }
  at::Tensor result = multiply(arguments[0].toTensor(), arguments[1].toTensor());
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(std::move(result));
}

void addmm(const c10::OperatorHandle &handle, Stack *stack) {
  const Arguments arguments = torch::jit::last(*stack, 5);
  const at::Tensor &self = arguments[0].toTensor();
  const at::Tensor &left = arguments[1].toTensor();
  const at::Tensor &right = arguments[2].toTensor();
  if (self.is_sparse() || !are_factors(left, right) || self.scalar_type() != left.scalar_type()) {
    return run_on_cpu(handle, stack);
  }
  at::Tensor result = multiply(left, right).mul_(arguments[4].toScalar());
  const at::Scalar beta = arguments[3].toScalar();
  if (beta.toDouble() != 0) result.add_(self, beta);  // zero ignores even NaN
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(std::move(result));
}

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  for (const char *name : kPortableOps) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_portable>());
  }
  library.impl("_coalesce", TORCH_FN(coalesce));
  library.impl("add.out", torch::CppFunction::makeFromBoxedFunction<add_out>());
  library.impl("mul.out", torch::CppFunction::makeFromBoxedFunction<mul_out>());
  library.impl("mm", torch::CppFunction::makeFromBoxedFunction<mm>());
  library.impl("addmm", torch::CppFunction::makeFromBoxedFunction<addmm>());
  library.impl("sparse_mask", torch::CppFunction::makeFromBoxedFunction<sparse_mask>());
}

}  // namespace
}  // namespace torchtpu

// PyTorch checks with this that indices are coalesced. It exports the stub, but not its header.
namespace at::native {
DECLARE_DISPATCH(Tensor (*)(const Tensor &, IntArrayRef), flatten_indices_stub)
REGISTER_PRIVATEUSE1_DISPATCH(flatten_indices_stub, &torchtpu::flatten_indices)
}  // namespace at::native

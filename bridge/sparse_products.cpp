// Matrix products with a sparse factor or a sparse result: a gather, and a sum over groups.
#include "layouts.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

namespace torchtpu {
namespace {

using at::Tensor;

bool is_dense(const Tensor &tensor) { return tensor.layout() == c10::kStrided; }

bool is_matrix(const Tensor &tensor) {
  return tensor.dim() == 2 && (is_dense(tensor) || (has_entries(tensor) && !tensor.dense_dim()));
}

Tensor widened(const Tensor &tensor) { return tensor.to(at::toOpMathType(tensor.scalar_type())); }

void check_factors(const Tensor &left, const Tensor &right) {
  TORCH_CHECK(left.size(-1) == right.size(-2), "mat1 and mat2 shapes cannot be multiplied (",
              left.sizes(), " and ", right.sizes(), ")");
  TORCH_CHECK(left.dtype() == right.dtype(), "expected mat1 and mat2 to have the same dtype, but ",
              "got: ", left.dtype(), " != ", right.dtype());
  TORCH_CHECK(left.device() == right.device(), "Expected all tensors to be on the same device, ",
              "but found at least two devices, ", left.device(), " and ", right.device(), "!");
}

// For each entry, its value times the row of `dense` that it picks.
Tensor terms_of(const Tensor &sparse, const Tensor &dense, const Tensor &picked) {
  return widened(dense.index_select(0, picked)).mul(values_of(sparse).unsqueeze(1));
}

Tensor multiply_sparse_pair(const Tensor &left, const Tensor &right) {
  const Tensor from = indices_of(left), to = indices_of(right);
  const auto [firsts, seconds] = equal_pairs(from[1], to[0]);
  const Tensor indices =
      at::stack({from[0].index_select(0, firsts), to[1].index_select(0, seconds)});
  const Tensor terms =
      values_of(left).index_select(0, firsts).mul(values_of(right).index_select(0, seconds));
  return in_layout_of(left, make_coo({left.size(0), right.size(1)}, indices, terms));
}

// Undefined if it is left to the CPU.
Tensor multiply(const Tensor &left, const Tensor &right) {
  if (!is_matrix(left) || !is_matrix(right) || (is_dense(left) && is_dense(right))) return {};
  check_factors(left, right);
  if (!is_dense(left) && !is_dense(right)) {
    if (left.is_sparse() != right.is_sparse()) return {};
    return multiply_sparse_pair(left.is_sparse() ? left : left.to_sparse_csr(), right);
  }
  const bool is_left = !is_dense(left);
  const Tensor &sparse = is_left ? left : right;
  const int64_t kept = is_left ? 0 : 1;
  const Tensor indices = indices_of(sparse);
  const Tensor sums = sum_groups(terms_of(sparse, is_left ? right : left.t(), indices[1 - kept]),
                                 indices[kept], sparse.size(kept));
  return (is_left ? sums : sums.t().contiguous()).to(left.dtype());
}

Tensor multiply_vector(const Tensor &matrix, const Tensor &vector) {
  if (!is_dense(vector) || vector.dim() != 1) return {};
  const Tensor column = multiply(matrix, vector.unsqueeze(1));
  return column.defined() ? column.squeeze(1) : column;
}

using Multiply = Tensor (*)(const Tensor &, const Tensor &);

template <Multiply product_of>
std::optional<Results> product(Arguments arguments) {
  const Tensor result = product_of(arguments[0].toTensor(), arguments[1].toTensor());
  return result.defined() ? std::optional(Results{result}) : std::nullopt;
}

template <Multiply product_of>
std::optional<Results> add_product(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor();
  const Tensor &left = arguments[1].toTensor(), &right = arguments[2].toTensor();
  const at::Scalar beta = arguments[3].toScalar(), alpha = arguments[4].toScalar();
  const c10::Layout layout = is_dense(right) ? c10::kStrided : left.layout();
  if (self.layout() != layout || self.dtype() != left.dtype() ||
      (layout != c10::kStrided && layout != c10::kSparseCsr)) {
    return std::nullopt;
  }
  Tensor result = product_of(left, right);
  if (!result.defined()) return std::nullopt;
  TORCH_CHECK(at::is_expandable_to(self.sizes(), result.sizes()), "a tensor of size ", self.sizes(),
              " cannot be added to a product of size ", result.sizes());
  result.mul_(alpha);
  if (beta.toComplexDouble() != 0.0) result.add_(self, beta);  // zero ignores even NaN
  return Results{result};
}

std::optional<Results> bmm(Arguments arguments) {
  const Tensor &left = arguments[0].toTensor(), &right = arguments[1].toTensor();
  if (!left.is_sparse() || left.sparse_dim() != 3 || left.dim() != 3 || !is_dense(right) ||
      right.dim() != 3 || left.size(0) != right.size(0)) {
    return std::nullopt;
  }
  check_factors(left, right);
  const Tensor indices = left._indices();
  const int64_t batch = left.size(0), rows = left.size(1);
  const Tensor terms =
      terms_of(left, right.flatten(0, 1), indices[2].add(indices[0], left.size(2)));
  const Tensor sums = sum_groups(terms, indices[1].add(indices[0], rows), batch * rows);
  return Results{sums.view({batch, rows, right.size(2)}).to(left.dtype())};
}

std::optional<Results> sampled_addmm(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor();
  const Tensor &left = arguments[1].toTensor(), &right = arguments[2].toTensor();
  if (self.layout() != c10::kSparseCsr || !is_matrix(self) || !is_dense(left) || left.dim() != 2 ||
      !is_dense(right) || right.dim() != 2 || self.dtype() != left.dtype()) {
    return std::nullopt;
  }
  check_factors(left, right);
  TORCH_CHECK(self.size(0) == left.size(0) && self.size(1) == right.size(1),
              "sampled_addmm: self has size ", self.sizes(), ", but the product has size [",
              left.size(0), ", ", right.size(1), "]");
  const Tensor indices = indices_of(self);
  const Tensor dots =
      widened(left.index_select(0, indices[0])).mul(right.t().index_select(0, indices[1])).sum(1);
  const Tensor values =
      dots.mul(arguments[4].toScalar()).add(self.values(), arguments[3].toScalar());
  return Results{with_values(self, values.to(self.dtype()))};
}

// "sum", "mean", "amax" or "amin".
std::string reduction_in(const c10::IValue &argument) {
  const std::string &name = argument.toStringRef();
  if (name == "max" || name == "min") return "a" + name;
  TORCH_CHECK(name == "sum" || name == "mean" || name == "amax" || name == "amin",
              "sparse.mm: reduce must be sum, mean, amax or amin, but got ", name);
  return name;
}

Tensor row_lengths(const Tensor &csr) { return csr.crow_indices().diff().unsqueeze(1); }

Tensor entry_numbers(const Tensor &csr) {
  return at::arange(csr._nnz(), csr.col_indices().options()).unsqueeze(1);
}

// The entry that gave each extreme: the first of equal ones, but the last NaN, as on the CPU.
Tensor winners(const Tensor &csr, const Tensor &rows, const Tensor &terms, const Tensor &extremes) {
  const Tensor numbers = entry_numbers(csr);
  const Tensor ranks = numbers.where(terms.eq(extremes.index_select(0, rows)), csr._nnz())
                           .where(terms.isnan().logical_not(), numbers.neg());
  return extreme_of_groups(ranks, rows, csr.size(0), "amin")
      .abs()
      .masked_fill(row_lengths(csr).eq(0), csr._nnz());
}

std::optional<Results> reduce_product(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor(), &other = arguments[1].toTensor();
  if (self.layout() != c10::kSparseCsr || !is_matrix(self) || !is_dense(other) ||
      other.dim() != 2 || !other.is_floating_point()) {
    return std::nullopt;
  }
  check_factors(self, other);
  const std::string reduction = reduction_in(arguments[2]);
  const Tensor indices = indices_of(self), rows = indices[0];
  const Tensor terms = terms_of(self, other, indices[1]);
  Tensor result, chosen = self.col_indices().new_empty({0});
  if (reduction == "sum" || reduction == "mean") {
    result = sum_groups(terms, rows, self.size(0));
    if (reduction == "mean") result = result.div(row_lengths(self).clamp_min(1));
  } else {
    result = extreme_of_groups(terms, rows, self.size(0), reduction);
    if (self.requires_grad() || other.requires_grad()) chosen = winners(self, rows, terms, result);
  }
  return Results{result.to(other.dtype()), chosen};
}

std::optional<Results> reduce_product_backward(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor(), &other = arguments[2].toTensor();
  if (self.layout() != c10::kSparseCsr || !is_matrix(self)) return std::nullopt;
  const std::string reduction = reduction_in(arguments[3]);
  const c10::List<bool> is_wanted = arguments[5].toBoolList();
  const Tensor indices = indices_of(self), rows = indices[0], columns = indices[1];
  Tensor grad = widened(arguments[1].toTensor());
  if (reduction == "mean") grad = grad.div(row_lengths(self).clamp_min(1));
  const auto share_times = [&](const Tensor &factor) {
    Tensor shares = grad.index_select(0, rows).mul(factor);
    if (reduction == "sum" || reduction == "mean") return shares;
    return shares.where(arguments[4].toTensor().index_select(0, rows).eq(entry_numbers(self)), 0);
  };
  Tensor for_self, for_other;
  if (is_wanted[0]) {
    for_self =
        with_values(self, share_times(other.index_select(0, columns)).sum(1).to(self.dtype()));
  }
  if (is_wanted[1]) {
    for_other = sum_groups(share_times(self.values().unsqueeze(1)), columns, other.size(0))
                    .to(other.dtype());
  }
  return Results{for_self, for_other};
}

}  // namespace

void add_sparse_products(torch::Library &library, bool is_compressed) {
  add_kernels(library, {{"mm mm.out", product<multiply>},
                        {"mv", product<multiply_vector>},
                        {"addmm addmm_ addmm.out", add_product<multiply>},
                        {"addmv addmv_ addmv.out", add_product<multiply_vector>}});
  if (is_compressed) {
    add_kernels(library, {{"sparse_sampled_addmm sparse_sampled_addmm.out", sampled_addmm},
                          {"_sparse_mm_reduce_impl", reduce_product},
                          {"_sparse_mm_reduce_impl_backward", reduce_product_backward}});
  } else {
    add_kernels(library, {{"bmm bmm.out", bmm}, {"_sparse_sparse_matmul", product<multiply>}});
  }
}

}  // namespace torchtpu

// Sparse COO, CSR and CSC tensors: their entries, and the ops that select, add or multiply those.
// Only an op whose result has an unknown number of entries reads from the device.
#include "layouts.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_convert_indices_from_csr_to_coo.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_spdiags.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/_validate_compressed_sparse_indices.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/atleast_2d.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>

namespace torchtpu {
namespace {

using at::Tensor;
using at::sparse_csr::getCompressedPlainIndices;
using c10::DispatchKey;

// PyTorch's own sparse kernels for these call other ops and never touch data.
constexpr std::string_view kConversions =
    "_to_sparse _to_sparse.sparse_dim _to_sparse_csr _to_sparse_csc _to_sparse_bsc";
constexpr std::string_view kPortable =
    "empty.memory_format empty_like zero_ resize_as_sparse_ sparse_dim dense_dim _nnz values "
    "clone copy_ _to_dense add.Tensor add_.Tensor mul.Tensor mul_.Tensor sum sum.dim_IntList "
    "isnan isinf isposinf isposinf.out isneginf isneginf.out signbit signbit.out relu relu_ "
    "threshold_backward threshold_backward.grad_input conj_physical.out is_pinned";
constexpr std::string_view kPortableForCoo =
    "_sparse_coo_tensor_with_dims zeros.out "
    "sparse_resize_ sparse_resize_and_clear_ _dimI _dimV is_coalesced _coalesced_ _indices "
    "_values indices copy_sparse_to_sparse_ view_as_real view_as_complex _sparse_broadcast_to "
    "permute unsqueeze narrow_copy cat any sub.Tensor sub_.Tensor sub.out div.Tensor div_.Tensor "
    "div.out div.Tensor_mode div_.Tensor_mode div.out_mode pow.Tensor_Scalar "
    "pow.Tensor_Scalar_out nan_to_num nan_to_num_ nan_to_num.out native_norm "
    "native_norm.ScalarOpt_dim_dtype norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype";
constexpr std::string_view kPortableForCompressed =
    "crow_indices col_indices ccol_indices row_indices resize_ select.int select_copy.int "
    "fill_.Scalar normal_ mul.Scalar mul_.Scalar mul.out angle angle.out _conj_physical "
    "conj_physical_";
constexpr const char *kKeepZero[] = {"abs",     "asin", "asinh",  "atan",    "atanh", "ceil",
                                     "deg2rad", "erf",  "erfinv", "expm1",   "floor", "frac",
                                     "log1p",   "neg",  "sgn",    "rad2deg", "round", "sign",
                                     "sin",     "sinh", "sqrt",   "tan",     "tanh",  "trunc"};

c10::List<std::optional<Tensor>> subscripts(const Tensor &indices) {
  c10::List<std::optional<Tensor>> rows;
  for (const Tensor &row : indices.unbind()) rows.push_back(row);
  return rows;
}

// Lets a vector with an element for each row broadcast against the rows.
Tensor along_rows(const Tensor &vector, const Tensor &rows) {
  c10::DimVector sizes(rows.dim(), 1);
  sizes[0] = vector.size(0);
  return vector.reshape(sizes);
}

c10::DimVector with_rows(const Tensor &tensor, int64_t count) {
  c10::DimVector sizes(tensor.sizes());
  sizes[0] = count;
  return sizes;
}

// For each of the coordinates, the sum of those rows of `values` whose entries in `sparse` have it.
Tensor sum_matches(const Tensor &sparse, const Tensor &values, const Tensor &indices) {
  const int64_t count = values.size(0);
  if (count == 0) return values.new_zeros(with_rows(values, indices.size(1)));
  const Tensor keys = flatten_indices(indices_of(sparse), sparse.sizes());
  const Tensor wanted = flatten_indices(indices, sparse.sizes());
  const Tensor sorted = std::get<0>(keys.sort());
  const Tensor slots = at::searchsorted(sorted, wanted).clamp_max(count - 1);
  const Tensor sums = sum_groups(values, at::searchsorted(sorted, keys), count + 1);
  return sums.index_select(0, at::where(sorted.index_select(0, slots).eq(wanted), slots, count));
}

// How many entries of `sparse` have each of the coordinates.
Tensor count_matches(const Tensor &sparse, const Tensor &indices) {
  return sum_matches(sparse, indices.new_ones({sparse._nnz()}), indices);
}

Tensor coalesce(const Tensor &self) {
  const Tensor indices = self._indices();
  const auto [distinct, slots, counts] = at::_unique2(flatten_indices(indices, self.sizes()),
                                                      /*sorted=*/true, /*return_inverse=*/true);
  const int64_t count = distinct.numel();
  return make_coo(self.sizes(),
                  indices.new_zeros({self.sparse_dim(), count}).index_copy_(1, slots, indices),
                  sum_groups(self._values(), slots, count), /*is_coalesced=*/true);
}

bool are_alike(const Tensor &first, const Tensor &second) {
  return has_entries(first) && has_entries(second) && first.layout() == second.layout() &&
         first.sizes() == second.sizes() && first.sparse_dim() == second.sparse_dim();
}

Tensor add_to_dense(const Tensor &dense, const Tensor &sparse, const Tensor &values) {
  if (sparse.sparse_dim() == 0) return dense.add(values.sum(0, false, values.scalar_type()));
  return dense.to(values.scalar_type())
      .index_put(subscripts(indices_of(sparse)), values, /*accumulate=*/true);
}

Tensor add_to_sparse(const Tensor &self, const Tensor &other, const Tensor &values) {
  const Tensor sum = make_coo(self.sizes(), at::cat({indices_of(self), indices_of(other)}, 1),
                              at::cat({values_of(self), values}));
  if (!self.is_sparse()) return in_layout_of(self, sum);
  // A running sum, such as momentum, must not grow without end.
  const int64_t slots = c10::multiply_integers(self.sizes().slice(0, self.sparse_dim()));
  const bool merges = (self.is_coalesced() && other.is_coalesced()) || sum._nnz() > slots;
  return merges ? sum.coalesce() : sum;
}

std::optional<Results> add(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor(), &other = arguments[1].toTensor();
  const bool is_dense = self.layout() == c10::kStrided;
  if (!self.is_sparse() && has_entries(self) && other.layout() == c10::kStrided &&
      arguments[2].toScalar().toComplexDouble() == 1.0) {
    return Results{other.add(self)};
  }
  if (!has_entries(other)) return std::nullopt;
  TORCH_CHECK(self.sizes() == other.sizes(), "add: expected 'self' and 'other' to have the same ",
              "size, but got ", self.sizes(), " and ", other.sizes());
  if (!is_dense && !are_alike(self, other)) return std::nullopt;
  const c10::ScalarType type = at::result_type(self, other);
  const Tensor values = values_of(other).to(type).mul(arguments[2].toScalar()).to(type);
  return Results{(is_dense ? add_to_dense : add_to_sparse)(self, other, values)};
}

Tensor intersect(const Tensor &left, const Tensor &right) {
  const Tensor kept = count_matches(right, left._indices()).nonzero().squeeze(1);
  const Tensor indices = left._indices().index_select(1, kept);
  return make_coo(left.sizes(), indices,
                  left._values().index_select(0, kept).mul(values_at(right, indices)),
                  left.is_coalesced());
}

std::optional<Results> mul(Arguments arguments) {
  const bool is_first_sparse = arguments[0].toTensor().is_sparse();
  const Tensor &sparse = arguments[is_first_sparse ? 0 : 1].toTensor();
  const Tensor &factor = arguments[is_first_sparse ? 1 : 0].toTensor();
  if (!sparse.is_sparse()) return std::nullopt;
  if (are_alike(sparse, factor)) return Results{intersect(sparse, factor)};
  if (factor.is_sparse() || !at::is_expandable_to(factor.sizes(), sparse.sizes())) {
    return std::nullopt;
  }
  const Tensor factors =
      factor.dim() == 0 ? factor : values_at(factor.expand(sparse.sizes()), sparse._indices());
  return Results{with_values(sparse, sparse._values().mul(factors))};
}

std::optional<Results> sparse_mask(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor(), &mask = arguments[1].toTensor();
  TORCH_CHECK(self.sizes() == mask.sizes(), "sparse_mask(): operands have incompatible sizes; ",
              "self has size ", self.sizes(), " but mask has size ", mask.sizes());
  if (!has_entries(mask)) return std::nullopt;
  if (self.is_same(mask)) return Results{self};
  const bool fits =
      self.layout() == c10::kStrided || (has_entries(self) && self.dense_dim() == mask.dense_dim());
  if (!fits) return std::nullopt;
  return Results{with_values(mask, values_at(self, indices_of(mask)))};
}

// Keeps the pattern of `self`, and the values at which the mask has an entry.
std::optional<Results> project(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor(), &mask = arguments[1].toTensor();
  if (!are_alike(self, mask)) return std::nullopt;
  const Tensor values = self._values();
  const Tensor matches = along_rows(count_matches(mask, self._indices()), values);
  const Tensor kept = arguments[2].toBool() ? values.mul(matches).to(values.dtype()) : values;
  return Results{with_values(self, kept.masked_fill(matches.eq(0), 0))};
}

std::optional<Results> index_select(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor();
  const Tensor index = arguments[2].toTensor().to(the_device());
  if (!self.is_sparse() || self.dim() == 0) return std::nullopt;
  TORCH_CHECK_INDEX(
      index.dim() == 1 && index.dtype() == at::kLong && index.layout() == c10::kStrided,
      "index_select() argument index must be 1-D strided (non-sparse) long-tensor.");
  const int64_t axis = at::maybe_wrap_dim(arguments[1].toInt(), self.dim());
  const int64_t size = self.size(axis);
  c10::DimVector sizes(self.sizes());
  sizes[axis] = index.size(0);
  if (axis >= self.sparse_dim()) {
    return Results{make_coo(sizes, self._indices().clone(),
                            self._values().index_select(axis - self.sparse_dim() + 1, index))};
  }
  at::_assert_async(index.ge(-size).logical_and(index.lt(size)).all(),
                    "index_select(): an index is out of range");
  const auto [places, entries] =
      equal_pairs(at::where(index.lt(0), index.add(size), index), self._indices()[axis]);
  const Tensor indices = self._indices().index_select(1, entries);
  indices[axis].copy_(places);
  return Results{make_coo(sizes, indices, self._values().index_select(0, entries))};
}

// The offsets decide how many entries there are, so they are read.
std::optional<Results> spdiags(Arguments arguments) {
  const Tensor diagonals = at::atleast_2d(arguments[0].toTensor()).to(the_device());
  const Tensor offsets = arguments[1].toTensor().cpu();
  const c10::DimVector sizes = arguments[2].toDimVector();
  // The CPU checks the arguments, and says where each of the diagonals' elements goes.
  const Tensor numbers = at::arange(diagonals.numel(), at::kLong).view(diagonals.sizes());
  const Tensor places =
      at::_spdiags(numbers, offsets, sizes, arguments[3].toOptional<c10::Layout>())
          .to(the_device());
  return Results{with_values(places, diagonals.flatten().index_select(0, values_of(places)))};
}

// The indices may be on the host, as are those of an embedding's gradient if its own were.
void coo_from_parts(const c10::OperatorHandle &handle, Stack *stack) {
  c10::IValue &indices = torch::jit::peek(*stack, 3, handle.schema().arguments().size());
  if (indices.toTensor().is_cpu()) indices = indices.toTensor().to(the_device());
  handle.callBoxedForDispatchKey(DispatchKey::SparseCPU, *stack);
}

// Runs only if invariants are to be checked, which must raise at once and so needs a read anyway.
void validate_indices(bool is_crow, const Tensor &compressed, const Tensor &plain,
                      int64_t compressed_size, int64_t plain_size, int64_t count) {
  at::_validate_compressed_sparse_indices(is_crow, compressed.cpu(), plain.cpu(), compressed_size,
                                          plain_size, count);
}

void add_shared_kernels(torch::Library &library, DispatchKey host_key) {
  const bool is_compressed = host_key == DispatchKey::SparseCsrCPU;
  borrow_kernels(library, host_key, kConversions);
  borrow_kernels(library, host_key, kPortable);
  borrow_kernels(library, host_key, is_compressed ? kPortableForCompressed : kPortableForCoo);
  for (const char *name : kKeepZero) {
    borrow_kernels(library, host_key, c10::str(name, " ", name, "_ ", name, ".out"));
  }
  add_kernels(library, {{"add.out", add}, {"sparse_mask", sparse_mask}});
  add_sparse_products(library, is_compressed);
  add_sparse_reductions(library, is_compressed);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  borrow_kernels(library, DispatchKey::CPU, kConversions);
  add_kernels(library, {{"_spdiags", spdiags}});
  library.impl("_validate_compressed_sparse_indices", TORCH_FN(validate_indices));
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  add_shared_kernels(library, DispatchKey::SparseCPU);
  library.impl("_coalesce", TORCH_FN(coalesce));
  library.impl("_sparse_coo_tensor_with_dims_and_tensors",
               torch::CppFunction::makeFromBoxedFunction<coo_from_parts>());
  add_kernels(
      library,
      {{"mul.out", mul}, {"_sparse_mask_projection", project}, {"index_select", index_select}});
  fall_back_otherwise(library, DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU);
}

TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, library) {
  add_shared_kernels(library, DispatchKey::SparseCsrCPU);
  fall_back_otherwise(library, DispatchKey::SparseCsrPrivateUse1, DispatchKey::SparseCsrCPU);
}

}  // namespace

bool has_entries(const Tensor &tensor) {
  const c10::Layout layout = tensor.layout();
  if (layout != c10::kSparseCsr && layout != c10::kSparseCsc) return layout == c10::kSparse;
  return tensor.dim() == 2 + tensor.dense_dim();
}

Tensor indices_of(const Tensor &sparse) {
  if (sparse.is_sparse()) return sparse._indices();
  const auto [compressed, plain] = getCompressedPlainIndices(sparse);
  return at::_convert_indices_from_csr_to_coo(compressed, plain, /*out_int32=*/false,
                                              /*transpose=*/sparse.layout() == c10::kSparseCsc);
}

Tensor values_of(const Tensor &sparse) {
  return sparse.is_sparse() ? sparse._values() : sparse.values();
}

Tensor make_coo(c10::IntArrayRef sizes, const Tensor &indices, const Tensor &values,
                bool is_coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes,
                                       values.options().layout(c10::kSparse), is_coalesced);
}

Tensor with_values(const Tensor &pattern, const Tensor &values) {
  if (pattern.is_sparse()) {
    return make_coo(pattern.sizes(), pattern._indices().clone(), values, pattern.is_coalesced());
  }
  const auto [compressed, plain] = getCompressedPlainIndices(pattern);
  return at::_sparse_compressed_tensor_unsafe(compressed.clone(), plain.clone(), values,
                                              pattern.sizes(),
                                              values.options().layout(pattern.layout()));
}

Tensor in_layout_of(const Tensor &like, const Tensor &coo) {
  if (like.is_sparse()) return coo.coalesce();
  const Tensor result = coo.to_sparse(like.layout());
  const auto [compressed, plain] = getCompressedPlainIndices(result);
  const c10::ScalarType type = at::sparse_csr::getIndexDtype(like);
  return at::_sparse_compressed_tensor_unsafe(compressed.to(type), plain.to(type), result.values(),
                                              result.sizes(), result.options());
}

void set_compressed_parts(const Tensor &target, const Tensor &source) {
  const auto [compressed, plain] = getCompressedPlainIndices(source);
  at::sparse_csr::get_sparse_csr_impl(target)->set_member_tensors(
      compressed, plain, source.values().to(target.dtype()), source.sizes());
}

Tensor flatten_indices(const Tensor &indices, c10::IntArrayRef sizes) {
  Tensor flat = indices.new_zeros({indices.size(1)});
  for (int64_t axis = 0; axis < indices.size(0); axis++) {
    flat = flat.mul(sizes[axis]).add(indices.select(0, axis));
  }
  return flat;
}

Tensor values_at(const Tensor &source, const Tensor &indices) {
  if (source.layout() != c10::kStrided) return sum_matches(source, values_of(source), indices);
  if (indices.size(0) > 0) return source.index(subscripts(indices));
  const Tensor row = source.unsqueeze(0);
  return row.expand(with_rows(row, indices.size(1))).clone();
}

std::pair<Tensor, Tensor> equal_pairs(const Tensor &left, const Tensor &right) {
  const auto [sorted, order] = right.sort(/*stable=*/std::optional(true), 0);
  const Tensor keys = left.contiguous();
  const Tensor ends = at::searchsorted(sorted, keys, /*out_int32=*/false, /*right=*/true);
  const Tensor counts = ends.sub(at::searchsorted(sorted, keys));
  const Tensor in_left = at::repeat_interleave(counts);
  const Tensor shifts = ends.sub(counts.cumsum(0)).index_select(0, in_left);
  return {in_left, order.index_select(0, at::arange(in_left.size(0), left.options()).add(shifts))};
}

Tensor sum_groups(const Tensor &rows, const Tensor &groups, int64_t count) {
  const Tensor wide = rows.to(at::toOpMathType(rows.scalar_type()));
  return wide.new_zeros(with_rows(rows, count)).index_add_(0, groups, wide).to(rows.dtype());
}

Tensor extreme_of_groups(const Tensor &rows, const Tensor &groups, int64_t count,
                         std::string_view extreme) {
  return rows.new_zeros(with_rows(rows, count))
      .scatter_reduce_(0, along_rows(groups, rows).expand_as(rows), rows, extreme,
                       /*include_self=*/false);
}

}  // namespace torchtpu

// PyTorch checks with this that indices are coalesced. It exports the stub, but not its header.
namespace at::native {
DECLARE_DISPATCH(Tensor (*)(const Tensor &, IntArrayRef), flatten_indices_stub)
REGISTER_PRIVATEUSE1_DISPATCH(flatten_indices_stub, &torchtpu::flatten_indices)
}  // namespace at::native

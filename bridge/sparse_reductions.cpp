// Sums and softmax along the axes of a sparse tensor, which leave out what is not an entry.
#include "layouts.h"

#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>

namespace torchtpu {
namespace {

using at::Tensor;

// The values of a coalesced tensor that differ only along one axis.
class Lines {
 public:
  Lines(const Tensor &coo, int64_t dim) {
    const int64_t axis = at::maybe_wrap_dim(dim, coo.dim());
    dense_axis_ = axis - coo.sparse_dim() + 1;
    if (dense_axis_ > 0) return;
    const Tensor indices = coo._indices().clone();
    indices[axis].zero_();
    const Tensor keys = flatten_indices(indices, coo.sizes());
    groups_ = at::searchsorted(std::get<0>(keys.sort()), keys);
  }

  // Both give each value the result for its line.
  [[nodiscard]] Tensor sum(const Tensor &values) const {
    if (!groups_.defined()) return values.sum(dense_axis_, /*keepdim=*/true);
    return sum_groups(values, groups_, values.size(0)).index_select(0, groups_);
  }

  [[nodiscard]] Tensor max(const Tensor &values) const {
    if (values.numel() == 0) return values;
    if (!groups_.defined()) return values.amax(dense_axis_, /*keepdim=*/true);
    return extreme_of_groups(values, groups_, values.size(0), "amax").index_select(0, groups_);
  }

 private:
  int64_t dense_axis_;
  Tensor groups_;  // defined for a sparse axis
};

Tensor wide_values(const Tensor &coo) {
  return coo._values().to(at::toOpMathType(coo.scalar_type()));
}

template <bool is_log>
std::optional<Results> softmax(Arguments arguments) {
  const Tensor &given = arguments[0].toTensor();
  if (!given.is_floating_point() || given.dim() == 0 || arguments[2].toBool()) return std::nullopt;
  const Tensor self = given.coalesce(), values = wide_values(self);
  const Lines lines(self, arguments[1].toInt());
  const Tensor shifted = values.sub(lines.max(values)), powers = shifted.exp();
  const Tensor totals = lines.sum(powers);
  const Tensor result = is_log ? shifted.sub(totals.log()) : powers.div(totals);
  return Results{with_values(self, result.to(self.dtype()))};
}

template <bool is_log>
std::optional<Results> softmax_backward(Arguments arguments) {
  const Tensor &grad = arguments[0].toTensor(), &given = arguments[1].toTensor();
  if (!grad.is_sparse() || !given.is_sparse() || grad.sizes() != given.sizes() ||
      grad.sparse_dim() != given.sparse_dim() || given.dim() == 0) {
    return std::nullopt;
  }
  const Tensor output = given.coalesce(), values = wide_values(output);
  const Tensor grads = values_at(grad, output._indices()).to(values.dtype());
  const Lines lines(output, arguments[2].toInt());
  const Tensor result = is_log ? grads.sub(values.exp().mul(lines.sum(grads)))
                               : values.mul(grads.sub(lines.sum(grads.mul(values))));
  return Results{with_values(output, result.to(output.dtype()))};
}

std::optional<Results> sum_backward(Arguments arguments) {
  const Tensor &grad = arguments[0].toTensor();
  if (!arguments[1].toTensor().is_sparse()) return std::nullopt;
  const Tensor self = arguments[1].toTensor().coalesce();
  const auto is_summed = at::dim_list_to_bitset(arguments[2].toDimVector(), self.dim());
  std::vector<Tensor> kept{self._indices().narrow(0, 0, 0)};
  for (int64_t axis = 0; axis < self.sparse_dim(); axis++) {
    if (!is_summed[axis]) kept.push_back(self._indices().narrow(0, axis, 1));
  }
  const Tensor indices = at::cat(kept);
  if (grad.is_sparse() && grad.sparse_dim() != indices.size(0)) return std::nullopt;
  Tensor values = values_at(grad, indices);
  for (int64_t axis = self.sparse_dim(); axis < self.dim(); axis++) {
    if (is_summed[axis]) values = values.unsqueeze(axis - self.sparse_dim() + 1);
  }
  return Results{with_values(self, values.expand_as(self._values()).contiguous())};
}

std::optional<Results> sum_csr(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor();
  if (self.layout() != c10::kSparseCsr || self.dim() != 2) return std::nullopt;
  TORCH_CHECK(arguments[2].toBool(),
              "reduction operations on CSR tensors with keepdim=False is unsupported");
  const auto is_summed = at::dim_list_to_bitset(arguments[1].toDimVector(), 2);
  const Tensor indices = indices_of(self);
  c10::DimVector sizes(self.sizes());
  for (const int64_t axis : {0, 1}) {
    if (is_summed.any() && !is_summed[axis]) continue;
    indices[axis].zero_();
    sizes[axis] = 1;
  }
  const bool is_integer = c10::isIntegralType(self.scalar_type(), /*includeBool=*/true);
  const c10::ScalarType type = arguments[3].toOptional<c10::ScalarType>().value_or(
      is_integer ? at::kLong : self.scalar_type());
  const Tensor values = self.values().to(type, /*non_blocking=*/false, /*copy=*/true);
  return Results{in_layout_of(self, make_coo(sizes, indices, values))};
}

}  // namespace

void add_sparse_reductions(torch::Library &library, bool is_compressed) {
  if (is_compressed) return add_kernels(library, {{"_sparse_csr_sum.dim_dtype", sum_csr}});
  add_kernels(library, {{"_sparse_softmax", softmax<false>},
                        {"_sparse_log_softmax", softmax<true>},
                        {"_sparse_softmax_backward_data", softmax_backward<false>},
                        {"_sparse_log_softmax_backward_data", softmax_backward<true>},
                        {"_sparse_sum_backward", sum_backward}});
}

}  // namespace torchtpu

// Tensors that are not plain strided ones: sparse, nested and quantised. Each is made of strided
// tensors, so its ops are written with other ops, and are fused and padded as those are.
#pragma once

#include "operator.h"

#include <torch/library.h>

#include <string_view>

namespace torchtpu {

// ---- layouts.cpp ----

struct LayoutKernel {
  std::string_view overloads;  // with spaces between. In-place and out= forms get the result copied
  std::optional<Results> (*compute)(Arguments);  // gives nothing to leave the call to the CPU
};

// Gives the overloads their kernels.
void add_kernels(torch::Library &library, c10::ArrayRef<LayoutKernel> kernels);

// Has these overloads use the kernels of a key of the CPU, which must only call other ops.
void borrow_kernels(torch::Library &library, c10::DispatchKey lender, std::string_view overloads);

// Sends all other ops of a key to the counted CPU fallback. Call it last.
void fall_back_otherwise(torch::Library &library, c10::DispatchKey key, c10::DispatchKey host_key);

// ---- sparse.cpp ----

// Whether it is COO, or one CSR or CSC matrix. Batches and blocks are left to the CPU.
bool has_entries(const at::Tensor &tensor);

// The int64 coordinates and the values of such a tensor's entries, in the order of storage.
at::Tensor indices_of(const at::Tensor &sparse);
at::Tensor values_of(const at::Tensor &sparse);

at::Tensor make_coo(c10::IntArrayRef sizes, const at::Tensor &indices, const at::Tensor &values,
                    bool is_coalesced = false);

// A copy of a tensor's pattern, with other values.
at::Tensor with_values(const at::Tensor &pattern, const at::Tensor &values);

// A COO tensor in the layout of another, and with its type of indices.
at::Tensor in_layout_of(const at::Tensor &like, const at::Tensor &coo);

// Has a CSR, CSC, BSR or BSC tensor take over the parts of another.
void set_compressed_parts(const at::Tensor &target, const at::Tensor &source);

// Each entry's row-major position.
at::Tensor flatten_indices(const at::Tensor &indices, c10::IntArrayRef sizes);

// The elements of a dense or sparse tensor at these coordinates.
at::Tensor values_at(const at::Tensor &source, const at::Tensor &indices);

// The positions in two vectors of all pairs of equal keys. Their number costs a read.
std::pair<at::Tensor, at::Tensor> equal_pairs(const at::Tensor &left, const at::Tensor &right);

// The sum of the rows in each of `count` groups. Half types are summed in float32.
at::Tensor sum_groups(const at::Tensor &rows, const at::Tensor &groups, int64_t count);

// The same for "amax" or "amin". An empty group gives zero.
at::Tensor extreme_of_groups(const at::Tensor &rows, const at::Tensor &groups, int64_t count,
                             std::string_view extreme);

// ---- sparse_products.cpp and sparse_reductions.cpp ----

void add_sparse_products(torch::Library &library, bool is_compressed);
void add_sparse_reductions(torch::Library &library, bool is_compressed);

// ---- quantized.cpp ----

// A quantised tensor with the geometry and parameters of `like`, on the device of `storage`.
at::Tensor quantized_over(c10::Storage storage, const at::Tensor &like);

// The bytes of a tensor's whole storage.
at::Tensor storage_bytes(const at::Tensor &tensor);

}  // namespace torchtpu

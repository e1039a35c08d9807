/* What the rules of neural-network layers share. */
#ifndef TT_OPS_LIB_LAYERS_H
#define TT_OPS_LIB_LAYERS_H

#include "ops/lib/maths.h"
#include "ops/rule.h"

/* The tensor in the dtype that PyTorch computes it in. */
Value load_wide(Op *op, Arg *tensor);

/* PyTorch's error for a tensor of another dtype. An absent one passes. */
void require_dtype(Op *op, const Arg *tensor, DType dtype);
void require_shape(Op *op, const Arg *tensor, Dims shape);

/* Item `index` of a backward op's output_mask. */
bool is_wanted(Op *op, int index);

/* Rounds to the dtype of `like`, in the memory format that it suggests. */
void result_as(Op *op, Value value, const Arg *like);

Value sum_keepdim(Builder *b, Value x, Dims axes);
Value mean_keepdim(Builder *b, Value x, Dims axes);
Value softmax_of(Builder *b, Value x, Dims axes);

/* What PyTorch's fused layers apply: the exact GELU, or else ReLU. */
Value gelu_or_relu(Builder *b, Value x, bool uses_gelu);

/* Whether low <= x < end. */
Value is_between(Builder *b, Value x, int64_t low, int64_t end);

/* A vector as a tensor of this rank that varies along one axis, ready to broadcast. */
Value vector_along(Builder *b, Value vector, int axis, int rank);

/* 0, 1, ..., size - 1 along one axis, as int32, ready to broadcast. */
Value positions_along(Builder *b, int64_t size, int axis, int rank);

/* Each element so many times in a row. */
Value repeat_along(Builder *b, Value x, int axis, int64_t repeats);

#endif

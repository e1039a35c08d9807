/* Checked indices and masks. */
#ifndef TT_OPS_LIB_INDICES_H
#define TT_OPS_LIB_INDICES_H

#include "ops/lib/positions.h"
#include "ops/rule.h"

/* As torch.linspace between two scalars. Each half counts from its own end, so both are exact. */
Value evenly_spaced(Builder *b, Value start, Value end, int64_t steps);

/* A matrix of `column - row COMPARISON diagonal`: PRIM_LE marks what torch.tril keeps. */
Value diagonal_mask(Builder *b, Prim comparison, int64_t rows, int64_t columns, int64_t diagonal);

/* The nearest diagonal that is at most one step outside the matrix. */
int64_t clamp_diagonal(int64_t diagonal, int64_t rows, int64_t columns);

static inline bool is_index_dtype(DType dtype) { return dtype == TT_I64 || dtype == TT_I32; }

/* Gives a scalar one axis, which is how PyTorch treats it wherever a dim is named. */
Value at_least_1d(Builder *b, Value x);
Dims shape_at_least_1d(Dims shape);

/* Both give positions along an axis of this size, and raise `code` from the device for an index out
 * of range. Only the second lets a negative index count from the end. `axis` is for the message. */
Value checked_index(Op *op, Value index, int axis, int64_t size, TtCode code);
Value wrapped_index(Op *op, Value index, int axis, int64_t size, TtCode code);

/* Elements of an expanded tensor that share their memory are filled if any of them is chosen. */
Value mask_of_memory(Builder *b, Value mask, const Arg *tensor);

/* The flat positions of the first `count` true elements, in order. The rest, if there are too few,
 * are the mask's number of elements. */
Value true_positions(Builder *b, Value mask, int64_t count);

/* For each true element, how many true ones are before it in row-major order. */
Value true_ranks(Builder *b, Value mask);

/* How often each number below `count` occurs among the positions. Others are left out. */
Value count_hits(Builder *b, Value positions, int64_t count);

/* For each position below `length`, how many of the marks are at or before it. */
Value marks_passed(Builder *b, Value marks, int64_t length);

/* The number of true elements, on the host: see read_back. */
int64_t read_true_count(Op *op, Value mask);

/* The coordinate along `axis` of row-major flat positions in this shape. */
Value unravel(Builder *b, Value flat_positions, Dims shape, int axis);

#endif

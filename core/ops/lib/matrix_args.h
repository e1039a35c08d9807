/* Between a rule's tensors, with any number of batch dimensions, and stacks of matrices. */
#ifndef TT_OPS_LIB_MATRIX_ARGS_H
#define TT_OPS_LIB_MATRIX_ARGS_H

#include "ops/lib/matrices.h"
#include "ops/rule.h"

/* ---- Checks. Messages name the function by the rule's `data`. ---- */

static inline const char *function_name(const Op *op) { return op->rule->data; }

/* At least two dimensions, and single or double precision. */
void check_matrix(Op *op, const Arg *matrix);
void check_square(Op *op, const Arg *matrix);
void check_same_dtype(Op *op, const Arg *first, const Arg *second);

/* For AX = B, or XA = B, with a square A. */
void check_system(Op *op, const Arg *matrix, const Arg *right_side, bool is_left);

/* There must be one pivot for each element of the diagonal. */
void check_pivots(Op *op, const Arg *factors, const Arg *pivots);

/* Raises the LinAlgError of the named function, from the device, unless all of `info` is zero. */
void require_success(Op *op, Value info, const char *function);

/* The same, if the argument `check_errors` asks for it. */
void check_errors_if_asked(Op *op, Value info);

/* ---- Arguments ---- */

Dims batch_of(const Arg *matrix);
Dims common_batch(Op *op, const Arg *first, const Arg *second);

/* Whether solve and lstsq take this right side for vectors. */
bool holds_vectors(const Arg *matrix, const Arg *right_side);

/* A description of the argument with each vector as one column, for the checks. */
Arg as_columns(const Arg *vectors);

/* A stack, broadcast to this batch shape. */
Value load_stack(Op *op, Arg *matrix, Dims batch);
Value load_columns(Op *op, Arg *vectors, Dims batch);
Value broadcast_stack(Builder *b, Value stack, Dims from, Dims to);

/* ---- Results, from stacks ---- */

void result_row_major(Op *op, Value stack, Dims batch);
void result_column_major(Op *op, Value stack, Dims batch);
void result_vectors(Op *op, Value stack, Dims batch);
void result_numbers(Op *op, Value stack, Dims batch);

/* The empty tensor that stands for a result that was not asked for. */
void result_omitted(Op *op, DType dtype);

#endif

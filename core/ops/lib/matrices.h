/* Stacks of matrices, which is what all of linear algebra works on: [batch, rows, columns], real or
 * complex. A vector is a stack of one column, and a number for each matrix is [batch, 1, 1], so
 * that everything broadcasts. Positions are int32. */
#ifndef TT_OPS_LIB_MATRICES_H
#define TT_OPS_LIB_MATRICES_H

#include "ops/lib/maths.h"

enum { BATCH_AXIS, ROW_AXIS, COLUMN_AXIS };

static inline int64_t row_count(const Builder *b, Value x) { return size_of(b, x, ROW_AXIS); }
static inline int64_t column_count(const Builder *b, Value x) { return size_of(b, x, COLUMN_AXIS); }
int64_t diagonal_length(const Builder *b, Value x);

/* ---- New stacks, with as many matrices as `like` ---- */

Value zero_stack(Builder *b, Value like, DType dtype, int64_t rows, int64_t columns);
Value identity_stack(Builder *b, Value like, int64_t rows, int64_t columns);

/* ---- Positions ---- */

Value row_numbers(Builder *b, Value x);    /* a column */
Value column_numbers(Builder *b, Value x); /* a row */

/* A loop's step counted from the other end. */
Value step_from_end(Builder *b, const Loop *loop, int64_t steps);

/* One more than the position of a vector's first true element, or zero: LAPACK's `info`. */
Value first_marked(Builder *b, Value mask);

/* ---- Parts ---- */

/* At one position, a scalar, in every matrix. */
Value row_at(Builder *b, Value x, Value position);
Value column_at(Builder *b, Value x, Value position);
Value rows_at(Builder *b, Value x, Value position, int64_t count);
Value columns_at(Builder *b, Value x, Value position, int64_t count);
Value with_rows(Builder *b, Value x, Value position, Value rows);
Value with_columns(Builder *b, Value x, Value position, Value columns);

/* At a position that may differ from matrix to matrix. Zero where it is out of range. */
Value row_picked(Builder *b, Value x, Value positions);
Value column_picked(Builder *b, Value x, Value positions);
Value swap_rows(Builder *b, Value x, Value first, Value second);

/* Row i of the result is row order[i]. */
Value reorder_rows(Builder *b, Value x, Value order);

/* Each matrix's rows or columns at its own positions. It reads only what it gives, so they must be
 * in range. */
Value lines_taken(Builder *b, Value x, int axis, Value positions);

/* Cuts a matrix down to its upper left, or pads it with zeros. */
Value resized(Builder *b, Value x, int64_t rows, int64_t columns);

/* Row i of the result is row i - distance, or zero. */
Value shifted_down(Builder *b, Value x, int64_t distance);

Value diagonal_of(Builder *b, Value x);

/* Keeps the elements for which `row COMPARISON column` holds: PRIM_GE gives the lower triangle. */
Value triangle_of(Builder *b, Prim comparison, Value x);

/* ---- Algebra ---- */

Value transpose_of(Builder *b, Value x);
Value adjoint_of(Builder *b, Value x);

/* The Hermitian matrix with this lower triangle. */
Value hermitian_from_lower(Builder *b, Value x);

Value column_sums(Builder *b, Value x); /* a row */
Value row_sums(Builder *b, Value x);    /* a column */

/* x times or over a real value. */
Value scaled_by(Builder *b, Value x, Value factor);
Value divided_by(Builder *b, Value x, Value divisor);

Value nonzero_or_one(Builder *b, Value x);
Value squared_modulus(Builder *b, Value x);
Value phase_of(Builder *b, Value x);   /* x / |x|, and one for zero */
Value pivot_size(Builder *b, Value x); /* |real| + |imaginary|, by which LAPACK picks pivots */

/* A power of two near the largest magnitude over these axes, which are kept. Dividing by it is
 * exact, and keeps squares in range. */
Value binary_scale(Builder *b, Value x, Dims axes);

/* The Euclidean length of each column, as a row, without overflow. */
Value column_norms(Builder *b, Value x);

/* Whether anything is true, as a scalar. */
Value any_of(Builder *b, Value mask);

#endif

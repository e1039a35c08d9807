/* Gaussian elimination and its kin, on stacks of matrices. */
#ifndef TT_OPS_LIB_ELIMINATION_H
#define TT_OPS_LIB_ELIMINATION_H

#include "ops/lib/matrices.h"

#define LOWER_TRIANGLE ((Triangular){.is_left = true, .is_lower = true})
#define UPPER_TRIANGLE ((Triangular){.is_left = true})

/* Looks only at the triangle that the form names. */
Value solve_triangular(Builder *b, Value matrix, Value right_side, Triangular form);

/* The same from the left, taking the diagonal for ones. */
Value solve_unit_triangular(Builder *b, Value matrix, Value right_side, bool is_lower);

typedef struct Cholesky {
  Value lower;
  Value info; /* the order of the first leading minor that is not positive, or zero */
} Cholesky;

/* Looks only at the lower triangle. */
Cholesky factor_cholesky(Builder *b, Value x);

typedef struct Lu {
  Value packed; /* U, and below its diagonal L */
  Value pivots; /* a vector: row i was swapped with row pivots[i], counting from zero */
} Lu;

/* With LAPACK's partial pivoting. */
Lu factor_lu(Builder *b, Value x);

/* The order in which the swaps leave this many rows, or the one that undoes them. */
Value pivoted_order(Builder *b, Value pivots, int64_t rows, bool is_inverse);

/* Solves AX = B, or the same with A's adjoint. */
Value solve_lu(Builder *b, Lu lu, Value right_side, bool is_adjoint);

/* LAPACK's `info` for a triangular factor: one more than the position of its first zero. */
Value first_zero_on_diagonal(Builder *b, Value x);

#endif

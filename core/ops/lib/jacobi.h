/* Eigenvalues and singular values of small square matrices, by Jacobi's rotations. The results are
 * as in spectra.h, and the elements must be near one in size. */
#ifndef TT_OPS_LIB_JACOBI_H
#define TT_OPS_LIB_JACOBI_H

#include "ops/lib/matrices.h"

typedef struct Eigen {
  Value values;  /* a vector */
  Value vectors; /* in the columns, if they were wanted */
} Eigen;

/* x = left * diag(values) * adjoint(right), and the values descend. */
typedef struct Svd {
  Value left, values, right;
} Svd;

Eigen jacobi_eigen(Builder *b, Value x, bool wants_vectors, Value *out_has_failed);
Svd jacobi_svd(Builder *b, Value x, bool wants_vectors, Value *out_has_failed);

#endif

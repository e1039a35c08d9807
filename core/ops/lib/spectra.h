/* Hermitian eigenvalues and singular values of stacks of matrices. Vectors are as arbitrary in
 * phase as LAPACK's, and need not agree with those. `out_has_failed` is a boolean scalar. */
#ifndef TT_OPS_LIB_SPECTRA_H
#define TT_OPS_LIB_SPECTRA_H

#include "ops/lib/jacobi.h"

/* The values ascend. */
Eigen hermitian_eigen(Builder *b, Value x, bool wants_vectors, Value *out_has_failed);

typedef enum SvdVectors { SVD_NO_VECTORS, SVD_REDUCED, SVD_FULL } SvdVectors;

Svd factor_svd(Builder *b, Value x, SvdVectors vectors, Value *out_has_failed);

#endif

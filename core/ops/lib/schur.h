/* Eigenvalues of stacks of general matrices, by the shifted QR algorithm. */
#ifndef TT_OPS_LIB_SCHUR_H
#define TT_OPS_LIB_SCHUR_H

#include "ops/lib/jacobi.h"

/* The results are complex, and the vectors have length one. Of a real matrix, a real eigenvalue is
 * exactly real, as is its vector, and the others are in adjacent conjugate pairs. The order is
 * unspecified. The matrices must be finite and not empty. `out_has_failed` is a boolean scalar. */
Eigen general_eigen(Builder *b, Value x, bool wants_vectors, Value *out_has_failed);

#endif

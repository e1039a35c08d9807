/* Reflects square matrices to real ones with a diagonal and one line beside it. */
#ifndef TT_OPS_LIB_BANDS_H
#define TT_OPS_LIB_BANDS_H

#include "ops/lib/reflectors.h"

/* Two vectors of one length. beside[i] is in row i and column i + 1, and the last is zero. */
typedef struct Band {
  Value diagonal, beside;
} Band;

/* x = left * band * adjoint(right) */
typedef struct Reduced {
  Qr left;
  Band band;
  Qr right;
} Reduced;

/* Of a Hermitian matrix. The band is symmetric, and left is right. */
Reduced reduce_to_tridiagonal(Builder *b, Value x);

/* The band is upper triangular. */
Reduced reduce_to_bidiagonal(Builder *b, Value x);

/* Divides a band by a power of two, which leaves its largest element between 1 and 8. */
Band normalized_band(Builder *b, Band band, Value *out_scale);

#endif

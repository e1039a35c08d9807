/* The vectors of a band, by divide and conquer. They are in columns, in the order of the values in
 * bisection.h. */
#ifndef TT_OPS_LIB_MERGING_H
#define TT_OPS_LIB_MERGING_H

#include "ops/lib/bands.h"

typedef struct BandVectors {
  Value left, right; /* a tridiagonal band has only the right ones */
  Value has_failed;  /* a boolean for each matrix */
} BandVectors;

BandVectors tridiagonal_vectors(Builder *b, Band band);
BandVectors bidiagonal_vectors(Builder *b, Band band);

#endif

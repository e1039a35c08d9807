/* Finds many numbers at once, a bit at a time. That takes a fixed number of steps, so it cannot
 * fail to converge, and a small number comes out as precisely as a large one. */
#ifndef TT_OPS_LIB_BISECTION_H
#define TT_OPS_LIB_BISECTION_H

#include "ops/lib/bands.h"

/* A search for numbers between zero and `most`. Between the two calls, the caller tests `trial`:
 *
 *   Bisection search;
 *   begin_bisection(b, &search, most);
 *   end_bisection(b, &search, ... search.trial ...);
 *
 * Then each number is from bounds[0] up to bounds[1], which are as close as floats can be. The
 * lower is zero if the number is too small to find. */
typedef struct Bisection {
  Value trial, bounds[2];
  Loop loop;
} Bisection;

void begin_bisection(Builder *b, Bisection *search, Value most);
void end_bisection(Builder *b, Bisection *search, Value is_too_high);

/* The eigenvalues ascend, and the singular values descend. All are NaN unless the band is finite.
 */
Value tridiagonal_values(Builder *b, Band band);
Value bidiagonal_values(Builder *b, Band band);

#endif

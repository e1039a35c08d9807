/* The eigenvectors of D + z z', or the singular vectors of D with z' in the place of its first row,
 * for a real diagonal D. The new values are the roots of the secular equation, one above each of
 * D's elements, which are its poles.
 *
 * LAPACK first deflates close poles and small weights, which makes sizes depend on the data. Here
 * the poles are moved apart and the weights raised instead, by less than a rounding of the matrix
 * in all. The caller scales the matrix so that such a rounding is about one. */
#ifndef TT_OPS_LIB_SECULAR_H
#define TT_OPS_LIB_SECULAR_H

#include "ops/lib/matrices.h"

/* Several problems side by side, in vectors of one length. The poles need not be in order. */
typedef struct Secular {
  Value poles, weights;
  Value problems; /* an int32 for each place, equal for those of one problem */
  Value is_first; /* for singular values, marks the row of z, whose pole is zero; or else 0 */
} Secular;

/* Row i of a matrix is the vector for values[i], and is zero outside its problem. */
typedef struct SecularSolution {
  Value values, left, right;
  Value is_solved; /* for each place, whether the results are those of a problem close to this */
} SecularSolution;

SecularSolution solve_secular(Builder *b, Secular secular);

#endif

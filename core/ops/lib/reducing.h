/* Reductions and scans that are more than one primitive. Values keep their dtype, so callers widen
 * half types first. */
#ifndef TT_OPS_LIB_REDUCING_H
#define TT_OPS_LIB_REDUCING_H

#include "ir/builder.h"

/* How many elements each result of a reduction over these axes stands for. */
int64_t reduced_count(Dims shape, Dims axes);

/* Puts the reduced axes back, with size one. */
Value restore_axes(Builder *b, Value reduced, Dims axes);

/* A true division. XLA would multiply by the reciprocal, and the mean of 41 ones would not be 1. */
Value divide_by_count(Builder *b, Value x, double count);

Value reduce_mean(Builder *b, Value x, Dims axes);

/* The number of true elements, as int32 where that is enough. */
Value count_true(Builder *b, Value mask, Dims axes);

/* The sum of |x|^order, and torch.linalg.vector_norm. Both are real. */
Value reduce_power_sum(Builder *b, Value x, double order, Dims axes);
Value reduce_norm(Builder *b, Value x, double order, Dims axes);

/* As torch.renorm: scales down each slice whose norm is above `most`, a real scalar in x's opmath.
 * Unlike the others here, it widens half types itself. */
Value limit_norm(Builder *b, Value x, double order, Dims axes, Value most);

Value reduce_logsumexp(Builder *b, Value x, Dims axes);

/* Elements, and where they were along an axis. Positions are int32 where that is enough. */
typedef struct Located {
  Value values, positions;
} Located;

/* As torch.max or torch.min with a dim, for PRIM_MAX or PRIM_MIN: NaN wins, then the first. */
Located reduce_extreme(Builder *b, Prim combiner, Value x, int axis);

/* As torch.cummax or torch.cummin: NaN wins, then the last. */
Located scan_extreme(Builder *b, Prim combiner, Value x, int axis);

/* Inclusive scans: the first is cumsum for PRIM_ADD. */
Value scan(Builder *b, Prim combiner, Value x, int axis);
Value scan_logsumexp(Builder *b, Value x, int axis);

/* For each element, how many of those up to and including it are true. */
Value running_count(Builder *b, Value mask, int axis);

#endif

/* Counter-based random numbers. An element's number depends only on the generator's seed and offset
 * and on its row-major position, so it is the same however the work is cut, fused or laid out. */
#ifndef TT_OPS_LIB_RANDOM_H
#define TT_OPS_LIB_RANDOM_H

#include "ops/rule.h"

/* Two independent arrays of uint32. */
typedef struct RandomBits {
  Value first, second;
} RandomBits;

RandomBits random_bits(Builder *b, RandomKey key, Dims shape);

/* An independent key for each value of an integer scalar, such as a loop's step. */
RandomKey random_key_for_step(Builder *b, RandomKey key, Value step);

/* The dtype is float32 or float64. */
Value random_uniform(Builder *b, RandomKey key, DType dtype, Dims shape);      /* in [0, 1) */
Value random_open_uniform(Builder *b, RandomKey key, DType dtype, Dims shape); /* in (0, 1) */
Value random_normal(Builder *b, RandomKey key, DType dtype, Dims shape);

/* A new draw of booleans, each true with the probability that a scalar argument gives, or false
 * with it. The scalar is a run-time value, which the caller has checked to be in [0, 1]. */
Value random_true_with(Op *op, Arg *probability, Dims shape);
Value random_false_with(Op *op, Arg *probability, Dims shape);

#endif

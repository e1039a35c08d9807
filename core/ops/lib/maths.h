/* Small elementwise functions composed from primitives. Operands broadcast. */
#ifndef TT_OPS_LIB_MATHS_H
#define TT_OPS_LIB_MATHS_H

#include <math.h>

#include "ir/builder.h"

static inline bool has_kind(const Builder *b, Value x, unsigned kinds) {
  return dtype_is(dtype_of(b, x), kinds);
}

/* Arithmetic and comparisons with a constant of x's dtype. */
#define WITH_CONSTANT(name, emitter)                             \
  static inline Value name(Builder *b, Value x, double number) { \
    return emitter(b, x, ir_like(b, x, number));                 \
  }
WITH_CONSTANT(plus, ir_add)
WITH_CONSTANT(times, ir_mul)
WITH_CONSTANT(over, ir_div)
WITH_CONSTANT(at_least, ir_max)
WITH_CONSTANT(at_most, ir_min)
WITH_CONSTANT(is_equal_to, ir_eq)
WITH_CONSTANT(differs_from, ir_ne)
WITH_CONSTANT(is_below, ir_lt)
WITH_CONSTANT(is_above, ir_gt)
WITH_CONSTANT(is_at_most, ir_le)
WITH_CONSTANT(is_at_least, ir_ge)
#undef WITH_CONSTANT

/* The constant where the condition holds, and x elsewhere. */
Value replace_where(Builder *b, Value condition, double number, Value x);

/* x where the condition holds, and zero elsewhere. */
Value keep_where(Builder *b, Value condition, Value x);

Value one_minus(Builder *b, Value x);
Value reciprocal_of(Builder *b, Value x);
Value square_of(Builder *b, Value x);

/* These take any dtype. */
Value is_nan(Builder *b, Value x);
Value is_infinite(Builder *b, Value x);
Value absolute(Builder *b, Value x);
Value conjugate_of(Builder *b, Value x);

/* These take real dtypes, and see the sign of a zero. */
Value has_sign_bit(Builder *b, Value x);
Value copy_sign(Builder *b, Value magnitude, Value sign);
Value round_toward_zero(Builder *b, Value x);

/* log(exp(x) + exp(y)), real or complex, without overflow. */
Value log_sum_of_exps(Builder *b, Value x, Value y);

/* The standard normal number with this share below it. Only as precise as 2 * share - 1 is. */
Value normal_quantile(Builder *b, Value share);

/* The sum of coefficients[k] * x^k. */
Value polynomial(Builder *b, Value x, const double *coefficients, int count);

#endif

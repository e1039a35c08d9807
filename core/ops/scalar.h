/* Converting a scalar on the host as PyTorch does. */
#ifndef TT_OPS_SCALAR_H
#define TT_OPS_SCALAR_H

#include <math.h>

#include "base/dtype.h"

static inline bool scalar_is_exact(const TtScalar *scalar) { return scalar->dtype <= TT_I64; }

static inline double scalar_real(const TtScalar *scalar) {
  if (scalar->dtype == TT_U64) return (double)(uint64_t)scalar->integer;
  return scalar_is_exact(scalar) ? (double)scalar->integer : scalar->real;
}

static inline double scalar_imag(const TtScalar *scalar) {
  return scalar->dtype == TT_C64 || scalar->dtype == TT_C128 ? scalar->imag : 0;
}

/* Truncates. What is out of range gives the lowest integer, as on x86. */
static inline int64_t scalar_integer(const TtScalar *scalar) {
  if (scalar_is_exact(scalar)) return scalar->integer;
  return fabs(scalar->real) < 0x1p63 ? (int64_t)scalar->real : INT64_MIN;
}

static inline int64_t scalar_difference(const TtScalar *first, const TtScalar *second) {
  return (int64_t)((uint64_t)scalar_integer(first) - (uint64_t)scalar_integer(second));
}

/* False where Scalar::to reports an overflow. */
bool scalar_fits(const TtScalar *scalar, DType dtype);

#endif

#include "ops/scalar.h"

static bool part_fits(double part, DType dtype) {
  bool has_infinity = dtype_bytes(dtype) > 1 || dtype == TT_F8E5M2;
  return isnan(part) || (isinf(part) && has_infinity) || fabs(part) <= dtype_highest_real(dtype);
}

bool scalar_fits(const TtScalar *scalar, DType dtype) {
  double real = scalar_real(scalar), imag = scalar_imag(scalar);
  if (dtype == TT_BOOL) return true;
  if (dtype_is(dtype, KIND_COMPLEX)) return part_fits(real, dtype) && part_fits(imag, dtype);
  if (imag != 0) return false;
  if (dtype_is(dtype, KIND_FLOAT)) return part_fits(real, dtype);
  int64_t lowest = dtype_lowest_int(dtype), highest = dtype_highest_int(dtype);
  if (!scalar_is_exact(scalar))
    return (double)lowest <= real && real <= (dtype == TT_U64 ? 0x1p64 : (double)highest);
  if (dtype == TT_U64) return true;
  if (scalar->dtype == TT_U64 && scalar->integer < 0) return false;
  /* A negative integer may wrap into an unsigned type. */
  if (dtype_is(dtype, KIND_UNSIGNED)) lowest = -highest;
  return lowest <= scalar->integer && scalar->integer <= highest;
}

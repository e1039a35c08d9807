#include "base/dtype.h"

#include <float.h>

static const struct {
  int bytes;
  unsigned kind;
  const char *mlir_name, *name;
} facts[TT_DTYPE_COUNT] = {{0, 0, "none", "Undefined"},
#define DTYPE_FACTS(name, bytes, kind, mlir_name, torch_name) \
  {bytes, KIND_##kind, mlir_name, torch_name},
                           TT_DTYPES(DTYPE_FACTS)
#undef DTYPE_FACTS
};

static const struct {
  double highest, epsilon, tiny;
} limits[TT_DTYPE_COUNT] = {
    [TT_F16] = {65504.0, 0x1p-10, 0x1p-14},       [TT_BF16] = {0x1.fep127, 0x1p-7, 0x1p-126},
    [TT_F32] = {FLT_MAX, FLT_EPSILON, FLT_MIN},   [TT_F64] = {DBL_MAX, DBL_EPSILON, DBL_MIN},
    [TT_F8E5M2] = {57344.0, 0x1p-2, 0x1p-14},     [TT_F8E4M3FN] = {448.0, 0x1p-3, 0x1p-6},
    [TT_F8E5M2FNUZ] = {57344.0, 0x1p-3, 0x1p-15}, [TT_F8E4M3FNUZ] = {240.0, 0x1p-3, 0x1p-7},
    [TT_F8E8M0FNU] = {0x1p127, 1.0, 0x1p-127},
};

int dtype_bytes(DType dtype) { return facts[dtype].bytes; }
bool dtype_is(DType dtype, unsigned kinds) { return (facts[dtype].kind & kinds) != 0; }
const char *dtype_mlir_name(DType dtype) { return facts[dtype].mlir_name; }
const char *dtype_name(DType dtype) { return facts[dtype].name; }

DType dtype_real(DType dtype) {
  if (dtype == TT_C128) return TT_F64;
  return dtype == TT_C64 ? TT_F32 : dtype;
}

DType dtype_complex(DType dtype) { return dtype_real(dtype) == TT_F64 ? TT_C128 : TT_C64; }

DType dtype_opmath(DType dtype) {
  return dtype_is(dtype, KIND_FLOAT) && dtype_bytes(dtype) < 4 ? TT_F32 : dtype;
}

static DType dtype_with(unsigned kind, int bytes) {
  for (int dtype = 0; dtype < TT_DTYPE_COUNT; dtype++)
    if (facts[dtype].kind == kind && facts[dtype].bytes == bytes) return (DType)dtype;
  return TT_NO_DTYPE;
}

DType dtype_unsigned(int bytes) { return dtype_with(KIND_UNSIGNED, bytes); }
DType dtype_signed(int bytes) { return dtype_with(KIND_SIGNED, bytes); }

static bool is_wide_unsigned(DType dtype) {
  return dtype_is(dtype, KIND_UNSIGNED) && dtype != TT_U8;
}

DType dtype_promote(DType first, DType second) {
  if (first == second || second == TT_NO_DTYPE) return first;
  if (first == TT_NO_DTYPE) return second;
  if (is_float8(first) || is_float8(second)) return TT_NO_DTYPE;
  /* The enumeration goes from narrow to wide, but for the pairs below. */
  DType low = first < second ? first : second, high = first < second ? second : first;
  if (is_wide_unsigned(low) || is_wide_unsigned(high))
    return dtype_is(high, KIND_FLOAT) ? high : TT_NO_DTYPE;
  if (low == TT_U8 && high == TT_I8) return TT_I16;
  if (low == TT_F16 && high == TT_BF16) return TT_F32;
  if (low == TT_F64 && high == TT_C64) return TT_C128;
  return high;
}

bool dtype_can_cast(DType from, DType to) {
  if (dtype_is(from, KIND_COMPLEX)) return dtype_is(to, KIND_COMPLEX);
  if (dtype_is(from, KIND_FLOAT)) return dtype_is(to, KIND_INEXACT);
  return from == TT_BOOL || to != TT_BOOL;
}

int64_t dtype_highest_int(DType dtype) {
  if (dtype == TT_BOOL) return 1;
  int bits = 8 * dtype_bytes(dtype) - dtype_is(dtype, KIND_SIGNED);
  return bits >= 63 || bits < 0 ? INT64_MAX : ((int64_t)1 << bits) - 1;
}

int64_t dtype_lowest_int(DType dtype) {
  return dtype_is(dtype, KIND_SIGNED) ? -dtype_highest_int(dtype) - 1 : 0;
}

double dtype_highest_real(DType dtype) { return limits[dtype_real(dtype)].highest; }
double dtype_epsilon(DType dtype) { return limits[dtype_real(dtype)].epsilon; }
double dtype_tiny(DType dtype) { return limits[dtype_real(dtype)].tiny; }

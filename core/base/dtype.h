/* Facts about element types. */
#ifndef TT_BASE_DTYPE_H
#define TT_BASE_DTYPE_H

#include "torchtpu.h"

typedef TtDType DType;

/* One bit each, so that a set of kinds is a mask. */
typedef enum Kind {
  KIND_BOOLEAN = 1,
  KIND_UNSIGNED = 2,
  KIND_SIGNED = 4,
  KIND_FLOAT = 8,
  KIND_COMPLEX = 16,
  KIND_INTEGER = KIND_UNSIGNED | KIND_SIGNED,
  KIND_EXACT = KIND_BOOLEAN | KIND_INTEGER,
  KIND_INEXACT = KIND_FLOAT | KIND_COMPLEX,
  KIND_REAL = KIND_INTEGER | KIND_FLOAT,
  KIND_ORDERED = KIND_BOOLEAN | KIND_REAL,
  KIND_NUMERIC = KIND_REAL | KIND_COMPLEX,
  KIND_ANY = KIND_BOOLEAN | KIND_NUMERIC,
} Kind;

int dtype_bytes(DType dtype);
bool dtype_is(DType dtype, unsigned kinds);
const char *dtype_mlir_name(DType dtype);
const char *dtype_name(DType dtype); /* as in PyTorch's messages: "Float" */

static inline bool is_float8(DType dtype) {
  return dtype_is(dtype, KIND_FLOAT) && dtype_bytes(dtype) == 1;
}

DType dtype_real(DType dtype);    /* C64 gives F32; a real type gives itself */
DType dtype_complex(DType dtype); /* F64 gives C128; other real types give C64 */
DType dtype_opmath(DType dtype);  /* what PyTorch computes in: F32 for narrower floats */
DType dtype_unsigned(int bytes);
DType dtype_signed(int bytes);

/* torch.promote_types. TT_NO_DTYPE where PyTorch refuses, and neutral as an argument. */
DType dtype_promote(DType first, DType second);
bool dtype_can_cast(DType from, DType to); /* torch.can_cast */

/* The range of an exact type. The highest of U64 is given as INT64_MAX. */
int64_t dtype_lowest_int(DType dtype);
int64_t dtype_highest_int(DType dtype);

/* torch.finfo's max, eps and tiny, for an inexact type. */
double dtype_highest_real(DType dtype);
double dtype_epsilon(DType dtype);
double dtype_tiny(DType dtype);

#endif

#include "ops/reinterpret.h"

/* Booleans and complex numbers have no bitcast, so they go by way of a plain type. */
static DType plain_dtype(DType dtype) { return dtype == TT_BOOL ? TT_U8 : dtype_real(dtype); }

static Value to_plain(Builder *b, Value x) {
  if (!dtype_is(dtype_of(b, x), KIND_COMPLEX)) return ir_convert(b, x, plain_dtype(dtype_of(b, x)));
  int last = rank_of(b, x);
  Value parts[] = {ir_unsqueeze(b, ir_real(b, x), last), ir_unsqueeze(b, ir_imag(b, x), last)};
  return ir_concat(b, parts, 2, last);
}

static Value from_plain(Builder *b, Value x, DType dtype) {
  if (!dtype_is(dtype, KIND_COMPLEX)) return ir_convert(b, x, dtype);
  if (size_of(b, x, -1) != 2) x = ir_reshape(b, x, DIMS(numel_of(b, x) / 2, 2));
  int last = rank_of(b, x) - 1;
  Value pairs = ir_complex(b, ir_narrow(b, x, last, 0, 1), ir_narrow(b, x, last, 1, 1));
  return ir_squeeze(b, pairs, last);
}

static Value with_count(Builder *b, Value x, int64_t count) {
  int64_t missing = count - numel_of(b, x);
  if (!missing) return x;
  if (missing < 0) return ir_narrow(b, ir_flatten(b, x), 0, 0, count);
  return ir_pad_axis(b, ir_flatten(b, x), ir_like(b, x, 0), 0, 0, missing);
}

Value reinterpret(Builder *b, Value x, DType dtype, int64_t count) {
  if (dtype_of(b, x) == dtype) return with_count(b, x, count);
  x = to_plain(b, x);
  DType plain = plain_dtype(dtype);
  int64_t plain_count = dtype_is(dtype, KIND_COMPLEX) ? 2 * count : count;
  int64_t ratio = dtype_bytes(plain) / dtype_bytes(dtype_of(b, x));
  if (ratio > 1) x = ir_reshape(b, with_count(b, x, plain_count * ratio), DIMS(plain_count, ratio));
  if (dtype_of(b, x) != plain) x = ir_bitcast(b, x, plain);
  return from_plain(b, with_count(b, x, plain_count), dtype);
}

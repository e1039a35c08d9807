/* Constants. A node holds a scalar, a vector or nothing; a splat is a broadcast scalar, and any
 * other literal a reshaped vector. Data is little-endian, as on every host that has a PJRT plugin.
 */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "ir/emit/emit.h"

static Value emit_constant(Builder *b, DType dtype, Dims shape, const void *data) {
  int64_t numel = dims_product(shape);
  if (numel < 0 || numel > INT_MAX / 16)
    return builder_fail(b, TT_DECLINED, "a constant of shape %s is too large",
                        dims_text(shape).text);
  size_t bytes = (size_t)numel * dtype_bytes(dtype), word_count = (bytes + 7) / 8;
  int64_t few_words[2] = {0};
  int64_t *words = word_count <= 2 ? few_words : builder_scratch(b, word_count * sizeof *words);
  if (!words) return 0;
  if (bytes) memcpy(words, data, bytes);
  Node node = {.prim = PRIM_CONSTANT,
               .dtype = dtype,
               .rank = (uint8_t)shape.count,
               .sizes = shape.at,
               .words = words,
               .word_count = (int)word_count};
  /* Tables that happen to be equal, as for the two axes of a square image, stay apart until the
   * graph is inlined. Merged, they would give an op another structure at those sizes. */
  return numel > 1 ? emit_distinct(b, node) : emit_node(b, node);
}

Value ir_literal(Builder *b, DType dtype, Dims shape, const void *data) {
  int64_t numel = dims_product(shape);
  if (!numel) return emit_constant(b, dtype, shape, data);
  return ir_reshape(b, emit_constant(b, dtype, numel == 1 ? NO_DIMS : DIMS(numel), data), shape);
}

static Value emit_scalar(Builder *b, DType dtype, const void *data) {
  return emit_constant(b, dtype, NO_DIMS, data);
}

uint64_t constant_bits(const Node *constant) { return (uint64_t)constant->words[0]; }

/* ---- The two 16-bit floats ---- */

static int mantissa_bits(DType dtype) { return dtype == TT_F16 ? 10 : 7; }
static int lowest_exponent(DType dtype) { return dtype == TT_F16 ? -14 : -126; }
static int infinity_bits(DType dtype) { return dtype == TT_F16 ? 0x7c00 : 0x7f80; }

static uint16_t encode_half(DType dtype, double number) {
  int mantissa = mantissa_bits(dtype), lowest = lowest_exponent(dtype), bits = infinity_bits(dtype);
  double magnitude = fabs(number);
  if (isnan(number)) bits |= 1 << (mantissa - 1);
  if (isfinite(number)) {
    int exponent = magnitude < ldexp(1, lowest) ? lowest : ilogb(magnitude);
    /* The leading 1, and a carry out of the mantissa, both add to the exponent's field. */
    int rounded =
        ((exponent - lowest) << mantissa) + (int)rint(ldexp(magnitude, mantissa - exponent));
    if (rounded < bits) bits = rounded;
  }
  return (uint16_t)(signbit(number) ? bits | 0x8000 : bits);
}

static double decode_half(DType dtype, uint64_t bits) {
  int mantissa = mantissa_bits(dtype), rest = (int)(bits & 0x7fff);
  int above_lowest = rest >> mantissa ? (rest >> mantissa) - 1 : 0;
  double magnitude =
      ldexp(rest - (above_lowest << mantissa), lowest_exponent(dtype) + above_lowest - mantissa);
  if (rest >= infinity_bits(dtype)) magnitude = rest == infinity_bits(dtype) ? INFINITY : NAN;
  return bits & 0x8000 ? -magnitude : magnitude;
}

/* ---- Scalars ---- */

Value ir_int(Builder *b, DType dtype, int64_t number) {
  if (dtype_is(dtype, KIND_INEXACT))
    return ir_float(b, dtype, dtype_real(dtype) == TT_F32 ? (float)number : (double)number);
  if (dtype == TT_BOOL) number = number != 0;
  return emit_scalar(b, dtype, &number);
}

/* Where C leaves the conversion undefined, it saturates as the device does. */
static int64_t truncate_to(DType dtype, double number) {
  if (dtype == TT_BOOL) return number != 0;
  if (isnan(number)) return 0;
  if (number < -0x1p63) return dtype_lowest_int(dtype);
  if (number < 0x1p63) return (int64_t)number;
  if (dtype != TT_U64) return dtype_highest_int(dtype);
  return number < 0x1p64 ? (int64_t)(uint64_t)number : -1;
}

Value ir_float(Builder *b, DType dtype, double number) {
  if (dtype_real(dtype) == TT_F64) return emit_scalar(b, dtype, (double[]){number, 0});
  if (dtype_real(dtype) == TT_F32) return emit_scalar(b, dtype, (float[]){(float)number, 0});
  if (is_float8(dtype) && number == 0 && !signbit(number))
    return emit_scalar(b, dtype, (uint8_t[]){0});
  if (is_float8(dtype)) return ir_convert(b, ir_float(b, TT_F32, number), dtype);
  if (dtype_is(dtype, KIND_FLOAT))
    return emit_scalar(b, dtype, (uint16_t[]){encode_half(dtype, number)});
  return emit_scalar(b, dtype, (int64_t[]){truncate_to(dtype, number)});
}

Value ir_like(Builder *b, Value x, double number) { return ir_float(b, dtype_of(b, x), number); }

Value ir_full(Builder *b, DType dtype, Dims shape, double number) {
  return ir_expand(b, ir_float(b, dtype, number), shape);
}

static Value extreme(Builder *b, DType dtype, bool is_highest) {
  if (dtype_is(dtype, KIND_EXACT)) {
    if (!is_highest) return ir_int(b, dtype, dtype_lowest_int(dtype));
    return ir_int(b, dtype, dtype == TT_U64 ? -1 : dtype_highest_int(dtype));
  }
  if (dtype == TT_F8E8M0FNU && !is_highest) return emit_scalar(b, dtype, (uint8_t[]){0});
  bool has_infinity = !is_float8(dtype) || dtype == TT_F8E5M2;
  double highest = has_infinity ? INFINITY : dtype_highest_real(dtype);
  return ir_float(b, dtype, is_highest ? highest : -highest);
}

Value ir_identity(Builder *b, Prim combiner, DType dtype) {
  switch (combiner) {
    case PRIM_ADD:
    case PRIM_OR:
    case PRIM_XOR: return ir_int(b, dtype, 0);
    case PRIM_MUL: return ir_int(b, dtype, 1);
    case PRIM_AND: return ir_int(b, dtype, -1);
    case PRIM_MAX:
    case PRIM_MIN: return extreme(b, dtype, combiner == PRIM_MIN);
    default: return builder_fail(b, TT_INTERNAL, "primitive %d has no identity", combiner);
  }
}

/* ---- Converting ---- */

static double read_float(const Node *constant) {
  if (dtype_bytes(constant->dtype) == 2)
    return decode_half(constant->dtype, constant_bits(constant));
  union {
    uint64_t bits;
    float narrow;
    double wide;
  } number = {constant_bits(constant)};
  return constant->dtype == TT_F32 ? number.narrow : number.wide;
}

Value convert_constant(Builder *b, const Node *constant, DType dtype) {
  DType from = constant->dtype;
  if (is_float8(from) || is_float8(dtype) || dtype_is(from, KIND_COMPLEX)) return 0;
  if (dtype_is(from, KIND_FLOAT)) {
    /* Out of range the device saturates, where ir_float would wrap. */
    double number = read_float(constant);
    bool fits = !dtype_is(dtype, KIND_INTEGER) || (number >= (double)dtype_lowest_int(dtype) &&
                                                   number < (double)dtype_highest_int(dtype));
    return fits ? ir_float(b, dtype, number) : 0;
  }
  int unused_bits = dtype_is(from, KIND_SIGNED) ? 64 - 8 * dtype_bytes(from) : 0;
  int64_t number = (int64_t)(constant_bits(constant) << unused_bits) >> unused_bits;
  if (from == TT_U64 && number < 0 && dtype_is(dtype, KIND_FLOAT)) return 0;
  return ir_int(b, dtype, number);
}

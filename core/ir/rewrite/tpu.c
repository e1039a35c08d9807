/* Forms that the TPU compiler refuses, or takes too long over. */
#include <math.h>

#include "ir/rewrite/rewrite.h"

/* `width` bits of an int64 from bit `first` up, as an int32. */
static Value limb(Builder *b, Value x, int first, int width) {
  Value shifted = ir_shr(b, x, ir_int(b, TT_I64, first));
  return ir_convert(b, ir_and(b, shifted, ir_int(b, TT_I64, ((int64_t)1 << width) - 1)), TT_I32);
}

static Value limb_product(Builder *b, Node node, const Value *wide, int left_first, int right_first,
                          int width) {
  Value limbs[] = {limb(b, wide[0], left_first, width), limb(b, wide[1], right_first, width)};
  Value product = ir_convert(b, emit_on(b, node, limbs), TT_I64);
  return ir_shl(b, product, ir_int(b, TT_I64, left_first + right_first));
}

/* Long multiplication modulo 2^64. The two products of a low and a high half may wrap. That of the
 * low halves may not, so they are cut into limbs whose sums fit in an int32. */
static Value product_of_limbs(Builder *b, Node node) {
  Value wide[] = {ir_convert(b, node.operands[0], TT_I64), ir_convert(b, node.operands[1], TT_I64)};
  int width = 11;
  while (width > 1 && term_count(b->nodes.items, &node) > INT32_MAX >> (2 * width)) width--;
  Value sum =
      ir_add(b, limb_product(b, node, wide, 0, 32, 32), limb_product(b, node, wide, 32, 0, 32));
  for (int i = 0; i < 2; i++) wide[i] = ir_and(b, wide[i], ir_int(b, TT_I64, UINT32_MAX));
  for (int left = 0; left < 32; left += width)
    for (int right = 0; right < 32; right += width)
      sum = ir_add(b, sum, limb_product(b, node, wide, left, right, width));
  return ir_convert(b, sum, node.dtype);
}

/* The upper left of the transform's matrix, for a signal of this length. */
static Value fourier_matrix(Builder *b, FftKind kind, Dims shape, int64_t length, bool is_last) {
  Value row = ir_iota(b, TT_I64, shape, 0), period = ir_int(b, TT_I64, length);
  Value turns = ir_rem(b, ir_mul(b, row, ir_iota(b, TT_I64, shape, 1)), period);
  bool is_inverse = kind == FFT_INVERSE || kind == FFT_REAL_INVERSE;
  Value angle = ir_mul(b, ir_convert(b, turns, TT_F64),
                       ir_float(b, TT_F64, (is_inverse ? 2 : -2) * M_PI / (double)length));
  Value weight = ir_float(b, TT_F64, is_inverse ? 1 / (double)length : 1);
  if (kind == FFT_REAL_INVERSE && is_last) {
    /* A frequency stands for its mirror image too, unless it is its own. */
    Value is_own = ir_eq(b, ir_rem(b, ir_add(b, row, row), period), ir_int(b, TT_I64, 0));
    weight = ir_select(b, is_own, weight, ir_add(b, weight, weight));
  }
  return ir_complex(b, ir_mul(b, ir_cos(b, angle), weight), ir_mul(b, ir_sin(b, angle), weight));
}

/* Each dot moves its axis to the end, so after the last they are in order again. */
static Value fourier_by_dots(Builder *b, Node node) {
  Dims lengths = node_list(&node, FFT_LENGTHS);
  FftKind kind = (FftKind)node_number(&node, FFT_KIND);
  int first = node.rank - lengths.count;
  DotAxes axes = {.left_contracted = DIMS(first), .right_contracted = DIMS(0)};
  Value x = ir_convert(b, node.operands[0], TT_C128);
  for (int i = 0; i < lengths.count; i++) {
    Dims shape = DIMS(size_of(b, x, first), node.sizes[first + i]);
    x = ir_dot(b, x, fourier_matrix(b, kind, shape, lengths.at[i], i + 1 == lengths.count), &axes,
               TT_C128);
  }
  return ir_convert(b, x, node.dtype);
}

enum { MAX_PARTS = 3 };

/* Each part is the next 8 bits of what the others left, so the three add up to x exactly. */
static void split_into_bfloat16(Builder *b, Value x, Value *out_parts) {
  for (int i = 0; i < MAX_PARTS; i++) {
    Value bits = ir_and(b, ir_bitcast(b, x, TT_U32), ir_int(b, TT_U32, 0xffff0000));
    Value part = ir_select(b, ir_ne(b, x, x), x, ir_bitcast(b, bits, TT_F32));
    out_parts[i] = ir_convert(b, part, TT_BF16);
    x = ir_select(b, ir_eq(b, x, part), ir_like(b, x, 0), ir_sub(b, x, part));
  }
}

/* Asked for several passes over a large window, as for a kernel's gradient, the compiler can take
 * many minutes and gigabytes. These are the same passes, each a convolution of its own. */
static Value convolution_by_passes(Builder *b, Node node, int parts) {
  Value left[MAX_PARTS], right[MAX_PARTS], pair[2], lesser = 0;
  split_into_bfloat16(b, node.operands[0], left);
  split_into_bfloat16(b, node.operands[1], right);
  node.operands = pair;
  for (int order = parts - 1; order > 0; order--)
    for (int i = 0; i <= order; i++) {
      pair[0] = left[i];
      pair[1] = right[order - i];
      Value pass = emit_at_precision(b, node, TT_PRECISION_MEDIUM);
      lesser = lesser ? ir_add(b, lesser, pass) : pass;
    }
  pair[0] = left[0];
  pair[1] = right[0];
  Value leading = emit_at_precision(b, node, TT_PRECISION_MEDIUM);
  /* An infinity times a lesser part of zero is a NaN that the true product does not have. */
  Value is_finite = ir_lt(b, ir_abs(b, leading), ir_like(b, leading, INFINITY));
  return ir_select(b, is_finite, ir_add(b, leading, lesser), leading);
}

/* A kernel's gradient has its input channels in the place of the batch. A TPU stores such a kernel
 * with them as the minor axis where that pads it no more than the output channels would. */
static bool is_stored_by_input_channel(const Node *node) {
  enum { LANES = 128 };
  Dims layout = node_list(node, CONVOLUTION_OUTPUT_LAYOUT);
  return layout.at[0] == 1 && layout.at[1] == 0 &&
         (node->sizes[1] % LANES == 0 || node->sizes[1] >= node->sizes[0]);
}

/* A convolution makes its features the minor axis. The optimizer would follow it, and so transpose
 * each weight and moment twice, where this transposes the gradient once. */
static Value laid_out_as_kernel(Builder *b, Value gradient) {
  Dims order = DIMS(1, 0);
  for (int axis = rank_of(b, gradient) - 1; axis > 1; axis--) order = dims_append(order, axis);
  return emit(b, (NodeSpec){PRIM_LAYOUT, OPERANDS(gradient), LISTS(order)});
}

static Value place_convolution(Builder *b, Node node) {
  TtPrecision precision = (TtPrecision)node_number(&node, PRECISION_LIST);
  bool takes_passes = dtype_of(b, node.operands[0]) == TT_F32 && node.dtype == TT_F32 &&
                      precision != TT_PRECISION_MEDIUM;
  Value result =
      takes_passes ? convolution_by_passes(b, node, precision == TT_PRECISION_HIGH ? 2 : MAX_PARTS)
                   : place_anywhere(b, node);
  bool is_gradient = node.dtype == TT_F32 && is_stored_by_input_channel(&node);
  return is_gradient && rewrites_for_speed() ? laid_out_as_kernel(b, result) : result;
}

static bool is_all_zeros(const Builder *b, Value x) {
  Node node = node_at(b, x);
  if (node.prim == PRIM_BROADCAST) return is_all_zeros(b, node.operands[0]);
  return node.prim == PRIM_CONSTANT && !node.rank && !constant_bits(&node);
}

/* What was widened to bfloat16 from one of the two 8-bit floats that TPUs know, and then perhaps
 * had its padding masked. Zero otherwise. */
static Value before_widening(Builder *b, Value x) {
  Node node = node_at(b, x);
  if (node.dtype != TT_BF16) return 0;
  if (node.prim == PRIM_SELECT && is_all_zeros(b, node.operands[2])) {
    Value kept = before_widening(b, node.operands[1]);
    return kept ? ir_select(b, node.operands[0], kept, ir_like(b, kept, 0)) : 0;
  }
  if (node.prim != PRIM_CONVERT) return 0;
  DType narrow = dtype_of(b, node.operands[0]);
  return narrow == TT_F8E4M3FN || narrow == TT_F8E5M2 ? node.operands[0] : 0;
}

/* The products are the same, and a tpu7x makes them twice as fast. */
static Value place_dot(Builder *b, Node node) {
  Value narrow[] = {before_widening(b, node.operands[0]), before_widening(b, node.operands[1])};
  if (narrow[0] && narrow[1] && node.dtype == TT_F32 && rewrites_for_speed())
    node.operands = narrow;
  return place_anywhere(b, node);
}

/* It has no 64-bit integer products, and no double-precision Fourier transform. */
Value place_on_tpu(Builder *b, Node node) {
  if (is_product(&node) && (node.dtype == TT_I64 || node.dtype == TT_U64))
    return product_of_limbs(b, node);
  if (node.prim == PRIM_DOT) return place_dot(b, node);
  if (node.prim == PRIM_CONVOLUTION) return place_convolution(b, node);
  Value found = node.prim == PRIM_GATHER && rewrites_for_speed() ? look_up_on_tpu(b, node) : 0;
  if (found) return found;
  if (node.prim == PRIM_FFT && dtype_real(node.dtype) == TT_F64) return fourier_by_dots(b, node);
  return place_anywhere(b, node);
}

/* Rounding to bfloat16 for XLA's CPU compiler. Its own is a function with no version for vectors of
 * more than eight, which halves the width of every loop that it is fused into. */
#include "ir/rewrite/rewrite.h"

/* Below this, the further ops cost more to compile than they save. */
enum { MIN_ELEMENTS = 1 << 16 };

/* To nearest, and ties to even. A NaN is made quiet, so that it stays one. */
static Value rounded_by_bits(Builder *b, Value x) {
  Value bits = ir_bitcast(b, x, TT_U32), half = ir_int(b, TT_U32, 16);
  Value is_odd = ir_and(b, ir_shr(b, bits, half), ir_int(b, TT_U32, 1));
  Value carried = ir_add(b, ir_add(b, bits, ir_int(b, TT_U32, 0x7fff)), is_odd);
  Value quiet = ir_or(b, bits, ir_int(b, TT_U32, 0x400000));
  Value upper = ir_shr(b, ir_select(b, ir_ne(b, x, x), quiet, carried), half);
  return ir_bitcast(b, ir_convert(b, upper, TT_U16), TT_BF16);
}

Value narrowed_on_cpu(Builder *b, Value x, DType dtype) {
  Value plain = ir_convert(b, x, dtype); /* which may fold away */
  Node node = node_at(b, plain);
  bool suits = node.prim == PRIM_CONVERT && dtype == TT_BF16 && node.operands[0] == x &&
               dtype_of(b, x) == TT_F32 && numel_of(b, x) >= MIN_ELEMENTS;
  return suits && rewrites_for_speed() ? rounded_by_bits(b, x) : plain;
}

/* The compiler would do these in float32 too, and round the result in its own way. */
static bool is_arithmetic(Prim prim) {
  return prim == PRIM_ADD || prim == PRIM_SUB || prim == PRIM_MUL || prim == PRIM_DIV ||
         prim == PRIM_SQRT || prim == PRIM_EXP || prim == PRIM_LOG || prim == PRIM_TANH;
}

Value bfloat16_in_wide_loop(Builder *b, Node node) {
  if (node.dtype != TT_BF16 || node_numel(&node) < MIN_ELEMENTS || !rewrites_for_speed()) return 0;
  if (node.prim == PRIM_CONVERT && dtype_of(b, node.operands[0]) == TT_F32)
    return narrowed_on_cpu(b, node.operands[0], TT_BF16);
  if (!is_arithmetic(node.prim)) return 0;
  Value operands[2] = {0};
  for (int i = 0; i < node.operand_count; i++)
    operands[i] = ir_convert(b, node.operands[i], TT_F32);
  return narrowed_on_cpu(b, emit_on(b, node, operands), TT_BF16);
}

/* A sum that picks one element from each row, as a loss picks a class. What is the same along the
 * row is applied after the pick, so that a cross-entropy passes over its logits twice, not four
 * times: the pick need not wait for the softmax, and the sum of its gradient needs no pass. */
#include "ir/rewrite/rewrite.h"

typedef struct Pick {
  Value mask; /* a position along the axis equals the row's choice */
  int axis;
} Pick;

static bool is_same_along(const Builder *b, Value x, int axis) {
  Node node = node_at(b, x);
  if (node.prim != PRIM_BROADCAST) return false;
  Dims axes = node_list(&node, 0);
  for (int i = 0; i < axes.count; i++)
    if (axes.at[i] == axis && size_of(b, node.operands[0], i) != 1) return false;
  return true;
}

static Value first_of_rows(Builder *b, Value x, int axis) {
  return ir_reshape(b, ir_narrow(b, x, axis, 0, 1), dims_remove(shape_of(b, x), axis));
}

static bool has_row_terms(const Builder *b, Value x, int axis) {
  while (node_at(b, x).prim == PRIM_CONVERT) x = node_at(b, x).operands[0];
  Node node = node_at(b, x);
  return is_same_along(b, node.prim == PRIM_SUB ? node.operands[1] : x, axis);
}

/* Right only for the rows that choose an element. */
static Value picked(Builder *b, Pick pick, Value x) {
  Node node = node_at(b, x);
  if (!has_row_terms(b, x, pick.axis))
    return ir_reduce(b, PRIM_ADD, ir_select(b, pick.mask, x, ir_like(b, x, 0)), DIMS(pick.axis));
  if (node.prim == PRIM_BROADCAST) return first_of_rows(b, x, pick.axis);
  Value first = picked(b, pick, node.operands[0]);
  if (node.prim == PRIM_CONVERT) return ir_convert(b, first, node.dtype);
  return ir_sub(b, first, first_of_rows(b, node.operands[1], pick.axis));
}

static bool is_zeros(Builder *b, Value x) {
  Node node = node_at(b, x);
  return node.prim == PRIM_BROADCAST && node.operands[0] == ir_like(b, x, 0);
}

static bool is_one_hot(const Builder *b, Pick pick) {
  Node mask = node_at(b, pick.mask);
  if (mask.prim != PRIM_EQ) return false;
  Node positions = node_at(b, mask.operands[0]);
  return positions.prim == PRIM_IOTA && positions.dtype == TT_I32 &&
         node_number(&positions, 0) == pick.axis && positions.sizes[pick.axis] <= INT32_MAX &&
         is_same_along(b, mask.operands[1], pick.axis);
}

Value sum_as_pick(Builder *b, Value x, Dims axes) {
  Node node = node_at(b, x);
  DType dtype = node.dtype;
  if (node.prim == PRIM_CONVERT) node = node_at(b, node.operands[0]);
  if (axes.count != 1 || node.prim != PRIM_SELECT) return 0;
  Pick pick = {node.operands[0], (int)axes.at[0]};
  if (!is_one_hot(b, pick) || !has_row_terms(b, node.operands[1], pick.axis) ||
      !is_zeros(b, node.operands[2]))
    return 0;
  Value choices = first_of_rows(b, node_at(b, pick.mask).operands[1], pick.axis);
  Value is_past_start = ir_ge(b, choices, ir_like(b, choices, 0));
  Value is_before_end = ir_lt(b, choices, ir_int(b, TT_I32, node.sizes[pick.axis]));
  Value chosen = ir_convert(b, picked(b, pick, node.operands[1]), dtype);
  return ir_select(b, ir_and(b, is_past_start, is_before_end), chosen, ir_like(b, chosen, 0));
}

/* Exact identities, applied as each node is emitted. Every fold keeps the type and the bits of the
 * result, and makes progress: it drops a node, or moves to a form that no fold leads back from. */
#include "ir/emit/emit.h"

static Node operand_of(const Builder *b, const Node *node, int position) {
  return node_at(b, node->operands[position]);
}

/* The scalar that every element of x is known to be, or zero. */
static Value repeated_scalar(const Builder *b, Value x) {
  Node node = node_at(b, x);
  if (node.prim == PRIM_BROADCAST) x = node.operands[0];
  return rank_of(b, x) ? 0 : x;
}

static bool is_increasing(Dims items) {
  for (int i = 1; i < items.count; i++)
    if (items.at[i] <= items.at[i - 1]) return false;
  return true;
}

/* Those of the axes whose size is not 1. */
static Dims long_axes(const Node *x, Dims axes) {
  Dims found = NO_DIMS;
  for (int i = 0; i < axes.count; i++)
    if (x->sizes[axes.at[i]] != 1) found.at[found.count++] = axes.at[i];
  return found;
}

static Value zeros_like(Builder *b, const Node *node) {
  return ir_full(b, node->dtype, node_shape(node), 0);
}

/* ---- Elementwise ---- */

static Prim boolean_prim(Prim prim) {
  if (prim == PRIM_ADD || prim == PRIM_MAX) return PRIM_OR;
  return prim == PRIM_MUL || prim == PRIM_MIN ? PRIM_AND : prim;
}

static Value fold_elementwise(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  if (x.dtype == TT_BOOL && boolean_prim(node->prim) != node->prim)
    return ir_binary(b, boolean_prim(node->prim), node->operands[0], node->operands[1]);
  if (node->prim != PRIM_REAL && node->prim != PRIM_IMAG) return 0;
  if (x.prim == PRIM_COMPLEX) return x.operands[node->prim == PRIM_IMAG];
  if (dtype_is(x.dtype, KIND_COMPLEX)) return 0;
  return node->prim == PRIM_REAL ? node->operands[0] : zeros_like(b, node);
}

static Value fold_combiner(Builder *b, const Node *node) {
  Prim prim = (Prim)node_number(node, COMBINER_PRIM);
  if (node_number(node, COMBINER_DTYPE) != TT_BOOL || boolean_prim(prim) == prim) return 0;
  return ir_combiner(b, boolean_prim(prim), TT_BOOL);
}

static Value fold_select(Builder *b, const Node *node) {
  if (node->operands[1] == node->operands[2]) return node->operands[1];
  Node condition = node_at(b, repeated_scalar(b, node->operands[0]));
  if (condition.prim != PRIM_CONSTANT) return 0;
  return node->operands[constant_bits(&condition) ? 1 : 2];
}

/* Whether every value of `narrow` comes back from `wide` as it was. */
static bool survives(DType narrow, DType wide) {
  if (dtype_is(narrow, KIND_INTEGER) && dtype_is(wide, KIND_INTEGER))
    return dtype_bytes(wide) >= dtype_bytes(narrow);
  return dtype_is(wide, KIND_INEXACT) && dtype_bytes(wide) >= 4 &&
         dtype_bytes(wide) > dtype_bytes(narrow);
}

static Value fold_convert(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  if (x.dtype == node->dtype) return node->operands[0];
  if (x.prim == PRIM_CONVERT && dtype_of(b, x.operands[0]) == node->dtype &&
      survives(node->dtype, x.dtype))
    return x.operands[0];
  if (!x.rank) return x.prim == PRIM_CONSTANT ? convert_constant(b, &x, node->dtype) : 0;
  Value scalar = repeated_scalar(b, node->operands[0]);
  if (!scalar) return 0;
  scalar = emit(b, (NodeSpec){PRIM_CONVERT, OPERANDS(scalar), .dtype = node->dtype});
  return ir_expand(b, scalar, node_shape(node));
}

static Value fold_bitcast(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  if (x.dtype == node->dtype) return node->operands[0];
  if (x.prim != PRIM_BITCAST) return 0;
  Node source = operand_of(b, &x, 0);
  return same_type(&source, node) ? x.operands[0] : 0;
}

/* ---- Shapes ---- */

static Value fold_reshape(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  if (same_shape(&x, node)) return node->operands[0];
  return x.prim == PRIM_RESHAPE ? ir_reshape(b, x.operands[0], node_shape(node)) : 0;
}

static Value fold_transpose(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  Dims permutation = node_list(node, 0);
  if (x.prim == PRIM_TRANSPOSE)
    return ir_transpose(b, x.operands[0], dims_pick(node_list(&x, 0), permutation));
  if (!is_increasing(long_axes(&x, permutation))) return 0;
  return ir_reshape(b, node->operands[0], node_shape(node));
}

/* Where each axis of a reshape's operand went, if all that it does is to add axes of size 1. */
static bool adds_unit_axes(const Node *source, const Node *reshape, Dims *out_kept) {
  *out_kept = NO_DIMS;
  for (int axis = 0; axis < reshape->rank; axis++) {
    if (out_kept->count < source->rank && source->sizes[out_kept->count] == reshape->sizes[axis])
      out_kept->at[out_kept->count++] = axis;
    else if (reshape->sizes[axis] != 1)
      return false;
  }
  return out_kept->count == source->rank;
}

static Value fold_broadcast(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  if (!x.rank) return node->rank ? 0 : node->operands[0];
  Dims axes = node_list(node, 0), shape = node_shape(node), kept;
  if (x.prim == PRIM_BROADCAST)
    return ir_broadcast(b, x.operands[0], shape, dims_pick(axes, node_list(&x, 0)));
  if (node_numel(&x) == node_numel(node) && is_increasing(axes))
    return ir_reshape(b, node->operands[0], shape);
  if (x.prim != PRIM_RESHAPE) return 0;
  Node source = operand_of(b, &x, 0);
  if (!adds_unit_axes(&source, &x, &kept)) return 0;
  return ir_broadcast(b, x.operands[0], shape, dims_pick(axes, kept));
}

/* Also makes limits tight and idle steps 1, so that equal slices are equal nodes. */
static Value fold_slice(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  if (same_shape(&x, node)) return node->operands[0];
  bool is_nested = x.prim == PRIM_SLICE;
  Dims offsets = is_nested ? node_list(&x, SLICE_STARTS) : dims_filled(x.rank, 0);
  Dims scales = is_nested ? node_list(&x, SLICE_STEPS) : dims_filled(x.rank, 1);
  Dims starts = node_list(node, SLICE_STARTS), steps = node_list(node, SLICE_STEPS),
       limits = starts;
  for (int i = 0; i < x.rank; i++) {
    starts.at[i] = offsets.at[i] + starts.at[i] * scales.at[i];
    steps.at[i] = node->sizes[i] == 1 ? 1 : steps.at[i] * scales.at[i];
    limits.at[i] = starts.at[i] + (node->sizes[i] - 1) * steps.at[i] + 1;
  }
  if (!is_nested && dims_equal(limits, node_list(node, SLICE_LIMITS)) &&
      dims_equal(steps, node_list(node, SLICE_STEPS)))
    return 0;
  return ir_slice(b, is_nested ? x.operands[0] : node->operands[0], starts, limits, steps);
}

static Value fold_concat(Builder *b, const Node *node) {
  if (node->operand_count == 1) return node->operands[0];
  int count = 0;
  for (int i = 0; i < node->operand_count; i++) count += numel_of(b, node->operands[i]) != 0;
  Value *parts = count < node->operand_count ? builder_scratch(b, count * sizeof *parts) : NULL;
  if (!parts) return 0;
  for (int i = 0, kept = 0; i < node->operand_count; i++)
    if (numel_of(b, node->operands[i])) parts[kept++] = node->operands[i];
  return ir_concat(b, parts, count, (int)node_number(node, 0));
}

static Value fold_reverse(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  Dims axes = node_list(node, 0);
  if (x.prim == PRIM_REVERSE && dims_equal(axes, node_list(&x, 0))) return x.operands[0];
  return long_axes(&x, axes).count ? 0 : node->operands[0];
}

static Value fold_pad(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  if (!node_numel(&x)) return ir_expand(b, node->operands[1], node_shape(node));
  Dims none = dims_filled(x.rank, 0);
  bool is_idle = same_shape(&x, node) && dims_equal(node_list(node, PAD_LOW), none) &&
                 dims_equal(node_list(node, PAD_HIGH), none);
  return is_idle ? node->operands[0] : 0;
}

static Value fold_dynamic_slice(Builder *b, const Node *node) {
  Node x = operand_of(b, node, 0);
  return same_shape(&x, node) ? node->operands[0] : 0;
}

static Value fold_dynamic_update(Builder *b, const Node *node) {
  Node update = operand_of(b, node, 1);
  if (!node_numel(&update)) return node->operands[0];
  return same_shape(&update, node) ? node->operands[1] : 0;
}

/* ---- Contractions ---- */

static bool has_empty_operand(const Builder *b, const Node *node) {
  return !numel_of(b, node->operands[0]) || !numel_of(b, node->operands[1]);
}

/* A dot can take over a transpose that keeps the free axes in order; a convolution, any. */
static bool absorb_transpose(const Node *node, int side, Dims permutation, Dims *lists) {
  if (node->prim == PRIM_CONVOLUTION) {
    Dims *layout = &lists[CONVOLUTION_INPUT_LAYOUT + side];
    *layout = dims_pick(permutation, *layout);
    return true;
  }
  Dims *batch = &lists[DOT_LEFT_BATCH + side], *contracted = &lists[DOT_LEFT_CONTRACTED + side];
  Dims others = dims_complement(dims_concat(*batch, *contracted), permutation.count);
  if (!is_increasing(dims_pick(permutation, others))) return false;
  *batch = dims_pick(permutation, *batch);
  *contracted = dims_pick(permutation, *contracted);
  return true;
}

static Value fold_contraction(Builder *b, const Node *node) {
  if (has_empty_operand(b, node)) return zeros_like(b, node);
  for (int side = 0; side < 2; side++) {
    Node x = operand_of(b, node, side);
    if (x.prim != PRIM_TRANSPOSE) continue;
    Dims lists[MAX_LISTS];
    int list_count = node->prim == PRIM_DOT ? DOT_LIST_COUNT : CONVOLUTION_LIST_COUNT;
    for (int i = 0; i < list_count; i++) lists[i] = node_list(node, i);
    if (!absorb_transpose(node, side, node_list(&x, 0), lists)) continue;
    Value operands[] = {node->operands[0], node->operands[1]};
    operands[side] = x.operands[0];
    return emit(b, (NodeSpec){node->prim, operands, 2, lists, list_count, node->dtype});
  }
  return 0;
}

/* An op with several results is folded one result at a time, and dies when none is left. */
static Value fold_result(Builder *b, const Node *node) {
  Node op = operand_of(b, node, 0);
  int position = (int)node_number(node, 0);
  if (op.prim == PRIM_SORT && size_of(b, op.operands[0], (int)node_number(&op, 0)) == 1)
    return op.operands[position];
  if ((op.prim != PRIM_REDUCE && op.prim != PRIM_REDUCE_WINDOW) || numel_of(b, op.operands[0]))
    return 0;
  return ir_expand(b, op.operands[result_count(b->nodes.items, &op) + position], node_shape(node));
}

/* ---- Every node ---- */

static bool only_moves_elements(Prim prim) {
  return prim == PRIM_RESHAPE || prim == PRIM_TRANSPOSE || prim == PRIM_SLICE ||
         prim == PRIM_REVERSE || prim == PRIM_DYNAMIC_SLICE || prim == PRIM_GATHER;
}

Value fold_node(Builder *b, const Node *node) {
  if (node->prim == PRIM_CONSTANT) return 0;
  if (!node_numel(node)) return ir_literal(b, node->dtype, node_shape(node), NULL);
  if (prim_facts[node->prim].kinds) return fold_elementwise(b, node);
  Value scalar = only_moves_elements(node->prim) ? repeated_scalar(b, node->operands[0]) : 0;
  if (scalar) return ir_expand(b, scalar, node_shape(node));
  switch (node->prim) {
    case PRIM_COMBINER: return fold_combiner(b, node);
    case PRIM_RESULT: return fold_result(b, node);
    case PRIM_SELECT: return fold_select(b, node);
    case PRIM_CONVERT: return fold_convert(b, node);
    case PRIM_BITCAST: return fold_bitcast(b, node);
    case PRIM_RESHAPE: return fold_reshape(b, node);
    case PRIM_TRANSPOSE: return fold_transpose(b, node);
    case PRIM_BROADCAST: return fold_broadcast(b, node);
    case PRIM_SLICE: return fold_slice(b, node);
    case PRIM_CONCAT: return fold_concat(b, node);
    case PRIM_REVERSE: return fold_reverse(b, node);
    case PRIM_PAD: return fold_pad(b, node);
    case PRIM_DYNAMIC_SLICE: return fold_dynamic_slice(b, node);
    case PRIM_DYNAMIC_UPDATE: return fold_dynamic_update(b, node);
    case PRIM_DOT:
    case PRIM_CONVOLUTION: return fold_contraction(b, node);
    case PRIM_GATHER:
    case PRIM_FFT: return numel_of(b, node->operands[0]) ? 0 : zeros_like(b, node);
    case PRIM_SCATTER: return numel_of(b, node->operands[2]) ? 0 : node->operands[0];
    default: return 0;
  }
}

/* Each primitive on padded operands. */
#include <math.h>

#include "ir/emit/emit.h"
#include "ir/padding/padded_axes.h"

/* What is known of a node of the graph that is being copied. */
typedef struct Copy {
  Value value;
  int position;   /* of its first number */
  AxisSet packed; /* for an op with several results, the axes that they must unpack */
} Copy;

/* The node at hand. */
typedef struct Site {
  const Padding *padding;
  Builder *b;
  const Node *nodes, *original;
  Copy *copies, *copy;
  Node node;       /* with padded sizes, and the operands below */
  Value *operands; /* the copies, which a primitive may replace */
  Dims extents, shape;
} Site;

static Dims operand_extents(const Site *site, int operand) {
  Value x = site->original->operands[operand];
  return extents_at(site->padding, site->copies[x].position, site->nodes[x].rank);
}

static AxisSet varying(Dims extents) {
  AxisSet axes = 0;
  for (int i = 0; i < extents.count; i++) axes |= (AxisSet)(extents.at[i] < 0) << i;
  return axes;
}

static AxisSet differing(Dims first, Dims second) {
  AxisSet axes = 0;
  for (int i = 0; i < first.count; i++) axes |= (AxisSet)(first.at[i] != second.at[i]) << i;
  return axes;
}

static Value decline(const Site *site) {
  return builder_fail(site->b, TT_DECLINED, "a size varies that %s cannot pad",
                      prim_facts[site->node.prim].mlir_name);
}

static void pack_operand(const Site *site, int operand, AxisSet axes) {
  site->operands[operand] =
      pack(site->padding, site->operands[operand], operand_extents(site, operand), axes);
}

static void mask_operand(const Site *site, int operand, AxisSet axes, Value filler) {
  site->operands[operand] =
      mask(site->padding, site->operands[operand], operand_extents(site, operand), axes, filler);
}

static void zero_operand(const Site *site, int operand, AxisSet axes) {
  mask_operand(site, operand, axes, ir_like(site->b, site->operands[operand], 0));
}

static void load_lists(const Site *site, Dims *lists, int count) {
  for (int i = 0; i < count; i++) lists[i] = node_list(&site->node, i);
}

static Value emit_with_lists(const Site *site, const Dims *lists, int count) {
  const Node *node = &site->node;
  return emit(site->b, (NodeSpec){node->prim, site->operands, node->operand_count, lists, count,
                                  node->dtype});
}

/* ---- Sources ---- */

static Value pad_constant(const Site *site) {
  const Padding *padding = site->padding;
  int rank = site->node.rank;
  bool is_number = node_number_count(site->original) > rank;
  int variable = is_number ? padding->bounds->variable_at[site->copy->position + rank] : 0;
  if (!variable) return varying(site->extents) ? decline(site) : emit_node(site->b, site->node);
  if (!rank) return variable_value(padding, variable, site->node.dtype);
  return unpack(padding, table_value(padding, variable, site->node.dtype), site->extents, ALL_AXES);
}

static Value pad_iota(const Site *site) {
  Dims axis = node_list(&site->node, 0);
  Extent extent = site->extents.at[axis.at[0]];
  if (is_packed(site->padding, extent)) return emit_node(site->b, site->node);
  Value positions = ir_convert(site->b, real_positions(site->padding, extent), site->node.dtype);
  return ir_broadcast(site->b, positions, site->shape, axis);
}

static Value pad_broadcast(const Site *site) {
  Dims from = operand_extents(site, 0), to = dims_pick(site->extents, node_list(&site->node, 0));
  for (int i = 0; i < from.count; i++)
    if (from.at[i] != 1 && from.at[i] != to.at[i]) return decline(site);
  return emit_node(site->b, site->node);
}

/* ---- Moving elements ---- */

static int offset_position(const Site *site, int axis) {
  return site->copy->position + site->node.rank + axis;
}

/* The axes on which a slice's start or a pad's low edge varies. */
static AxisSet varying_offsets(const Site *site) {
  AxisSet axes = 0;
  for (int i = 0; i < site->node.rank; i++)
    axes |= (AxisSet)(site->padding->bounds->variable_at[offset_position(site, i)] != 0) << i;
  return axes;
}

/* The axes on which a slice or a pad does anything. */
static AxisSet moved_axes(const Site *site, int offset_list, int step_list, int64_t idle_step) {
  int rank = site->node.rank;
  return varying_offsets(site) | differing(site->extents, operand_extents(site, 0)) |
         differing(node_list(&site->node, offset_list), dims_filled(rank, 0)) |
         differing(node_list(&site->node, step_list), dims_filled(rank, idle_step));
}

/* Room for a window whose padding may reach past the end, which XLA would answer by shifting it. */
static Value with_room(Builder *b, Value x, AxisSet axes, Dims window) {
  for (int i = 0; i < window.count; i++)
    if (has_axis(axes, i)) x = with_length(b, x, i, size_of(b, x, i) + window.at[i]);
  return x;
}

static Value pad_slice(const Site *site) {
  Builder *b = site->b;
  AxisSet moved = moved_axes(site, SLICE_STARTS, SLICE_STEPS, 1), shifting = varying_offsets(site);
  pack_operand(site, 0, moved);
  Value x = site->operands[0], starts[TT_MAX_RANK];
  Dims fixed = node_list(&site->node, SLICE_STARTS), steps = node_list(&site->node, SLICE_STEPS);
  Dims spans = site->shape;
  for (int i = 0; i < spans.count; i++) {
    spans.at[i] = (spans.at[i] - 1) * steps.at[i] + 1;
    starts[i] = has_axis(shifting, i) ? offset_value(site->padding, offset_position(site, i))
                                      : ir_int(b, TT_I32, 0);
    if (!has_axis(shifting, i))
      x = ir_narrow(b, with_length(b, x, i, fixed.at[i] + spans.at[i]), i, fixed.at[i],
                    spans.at[i]);
  }
  x = ir_dynamic_slice(b, with_room(b, x, shifting & varying(site->extents), spans), starts, spans);
  return unpack(site->padding, ir_slice(b, x, NO_DIMS, NO_DIMS, steps), site->extents, moved);
}

static Value pad_pad(const Site *site) {
  Builder *b = site->b;
  AxisSet moved = moved_axes(site, PAD_LOW, PAD_INTERIOR, 0), shifting = varying_offsets(site);
  pack_operand(site, 0, moved);
  Value filler = site->operands[1], starts[TT_MAX_RANK];
  Value x = mask_packed(site->padding, site->operands[0], operand_extents(site, 0), moved, filler);
  Dims low = node_list(&site->node, PAD_LOW), gaps = node_list(&site->node, PAD_INTERIOR),
       high = low;
  for (int i = 0; i < low.count; i++) {
    int64_t length = site->shape.at[i];
    starts[i] = ir_int(b, TT_I32, 0);
    high.at[i] = length - low.at[i] - (size_of(b, x, i) - 1) * (gaps.at[i] + 1) - 1;
    if (!has_axis(shifting, i)) continue;
    low.at[i] = high.at[i] = length;
    starts[i] =
        ir_sub(b, ir_int(b, TT_I32, length), offset_value(site->padding, offset_position(site, i)));
  }
  x = ir_dynamic_slice(b, ir_pad(b, x, filler, low, high, gaps), starts, site->shape);
  return unpack(site->padding, x, site->extents, moved);
}

/* The starts from operand `first` on, clamped by the real sizes. */
static void clamp_starts(const Site *site, int first, Dims whole, Dims window, Value *out_starts) {
  Builder *b = site->b;
  for (int i = 0; i < whole.count; i++) {
    Value start = site->operands[first + i];
    DType dtype = dtype_of(b, start) == TT_I32 ? TT_I32 : TT_I64;
    Value last = ir_sub(b, extent_value(site->padding, whole.at[i]),
                        extent_value(site->padding, window.at[i]));
    start = ir_min(b, ir_max(b, ir_convert(b, start, dtype), ir_int(b, dtype, 0)),
                   ir_convert(b, last, dtype));
    out_starts[i] =
        whole.at[i] == window.at[i] ? ir_int(b, TT_I32, 0) : ir_convert(b, start, TT_I32);
  }
}

/* Packing an array, or giving it room, copies all of it, which a loop over its windows would do in
 * each pass. So there a window that needs either is indexed where it lies. Gives the one axis along
 * which it moves, or -1 where this form does not suit. */
static int axis_to_index(const Site *site, Dims whole, Dims window) {
  AxisSet moved = differing(whole, window);
  for (int i = 0; site->original->scope && i < whole.count; i++)
    if (moved == (AxisSet)1 << i && (window.at[i] < 0 || !is_packed(site->padding, whole.at[i])))
      return i;
  return -1;
}

static Value pad_dynamic_slice(const Site *site) {
  Dims whole = operand_extents(site, 0);
  AxisSet moved = differing(whole, site->extents);
  Value starts[TT_MAX_RANK];
  clamp_starts(site, 1, whole, site->extents, starts);
  int axis = axis_to_index(site, whole, site->extents);
  if (axis >= 0)
    return ir_take(
        site->b, site->operands[0], axis,
        window_positions(site->padding, whole.at[axis], site->extents.at[axis], starts[axis]));
  pack_operand(site, 0, moved);
  Value x = with_room(site->b, site->operands[0], moved & varying(site->extents), site->shape);
  return unpack(site->padding, ir_dynamic_slice(site->b, x, starts, site->shape), site->extents,
                moved);
}

static Value pad_dynamic_update(const Site *site) {
  Builder *b = site->b;
  Dims window = operand_extents(site, 1), shape = shape_of(b, site->operands[1]);
  AxisSet moved = differing(site->extents, window), ragged = moved & varying(window);
  Value starts[TT_MAX_RANK];
  clamp_starts(site, 2, site->extents, window, starts);
  int axis = axis_to_index(site, site->extents, window);
  if (axis >= 0)
    return ir_put(
        b, SCATTER_REPLACE, site->operands[0], axis,
        window_positions(site->padding, site->extents.at[axis], window.at[axis], starts[axis]),
        site->operands[1]);
  pack_operand(site, 0, moved);
  pack_operand(site, 1, moved);
  Value x = with_room(b, site->operands[0], ragged, shape);
  Value update = mask_packed(site->padding, site->operands[1], window, ragged,
                             ir_dynamic_slice(b, x, starts, shape));
  return unpack(site->padding, ir_dynamic_update(b, x, update, starts), site->extents, moved);
}

/* Each part overwrites the padding of the one before. */
static Value pad_concat(const Site *site) {
  Builder *b = site->b;
  int axis = (int)node_number(&site->node, 0), count = site->node.operand_count;
  AxisSet along = axis_set(DIMS(axis));
  bool varies = false;
  int64_t room = 0;
  for (int i = 0; i < count; i++) {
    if (operand_extents(site, i).at[axis] >= 0) continue;
    varies = true;
    pack_operand(site, i, along);
    if (i && size_of(b, site->operands[i], axis) > room) room = size_of(b, site->operands[i], axis);
  }
  if (!varies) return emit_node(b, site->node);
  Value x = with_length(b, site->operands[0], axis, site->shape.at[axis] + room),
        starts[TT_MAX_RANK];
  for (int i = 0; i < site->node.rank; i++) starts[i] = ir_int(b, TT_I32, 0);
  for (int i = 1; i < count; i++) {
    starts[axis] =
        ir_add(b, starts[axis], extent_value(site->padding, operand_extents(site, i - 1).at[axis]));
    x = ir_dynamic_update(b, x, site->operands[i], starts);
  }
  return unpack(site->padding, x, site->extents, along);
}

static Value pad_reverse(const Site *site) {
  Builder *b = site->b;
  AxisSet moved = axis_set(node_list(&site->node, 0)) & varying(site->extents);
  pack_operand(site, 0, moved);
  Value starts[TT_MAX_RANK];
  for (int i = 0; i < site->node.rank; i++)
    starts[i] = has_axis(moved, i) ? ir_sub(b, ir_int(b, TT_I32, site->shape.at[i]),
                                            extent_value(site->padding, site->extents.at[i]))
                                   : ir_int(b, TT_I32, 0);
  Value x = with_room(b, emit_node(b, site->node), moved, site->shape);
  return unpack(site->padding, ir_dynamic_slice(b, x, starts, site->shape), site->extents, moved);
}

/* ---- Combining elements ---- */

static Value pad_dot(const Site *site) {
  for (int side = 0; side < 2; side++)
    zero_operand(site, side, axis_set(node_list(&site->node, DOT_LEFT_CONTRACTED + side)));
  return emit_node(site->b, site->node);
}

static Value pad_reduce(const Site *site) {
  int count = result_count(site->nodes, site->original);
  for (int i = 0; i < count; i++)
    mask_operand(site, i, axis_set(node_list(&site->node, 0)), site->operands[count + i]);
  return emit_node(site->b, site->node);
}

/* The high edge at which a window of this length has `positions` positions. */
static int64_t high_edge(const Dims *lists, int axis, int64_t length, int64_t window,
                         int64_t positions) {
  return (positions - 1) * lists[WINDOW_STRIDES].at[axis] +
         (window - 1) * lists[WINDOW_DILATION].at[axis] -
         (length - 1) * lists[WINDOW_BASE_DILATION].at[axis] - lists[WINDOW_LOW].at[axis];
}

/* What the terms with an infinity or a NaN from x add up to, and zero where there is none. It is an
 * infinity if they all have one sign, which two convolutions of small whole numbers tell. */
static Value unbounded_terms(const Site *site, const Dims *lists, Value x, Value is_finite) {
  Builder *b = site->b;
  Dims counting[CONVOLUTION_LIST_COUNT];
  for (int i = 0; i < COUNT_OF(counting); i++) counting[i] = lists[i];
  counting[PRECISION_LIST] = DIMS(TT_PRECISION_MEDIUM, false);
  Value kernel = site->operands[1], zero = ir_like(b, x, 0);
  Dims extents = operand_extents(site, 1), layout = lists[CONVOLUTION_KERNEL_LAYOUT];
  Value ones = mask_packed(site->padding, ir_full(b, dtype_of(b, x), shape_of(b, kernel), 1),
                           extents, axis_set(dims_slice(layout, 2, layout.count)), zero);
  Value pairs[][2] = {
      {ir_convert(b, ir_not(b, is_finite), dtype_of(b, x)), ones},
      {ir_select(b, ir_eq(b, ir_abs(b, x), ir_like(b, x, INFINITY)), ir_sign(b, x), zero),
       ir_sign(b, kernel)}};
  Value sums[2];
  for (int i = 0; i < 2; i++)
    sums[i] = emit(b, (NodeSpec){PRIM_CONVOLUTION, pairs[i], 2, counting, COUNT_OF(counting),
                                 dtype_opmath(site->node.dtype)});
  /* The counts are rounded, since a library may convolve by way of a transform. */
  Value count = ir_round(b, sums[0]), balance = ir_round(b, sums[1]);
  Value total = ir_select(b, ir_eq(b, ir_abs(b, balance), count),
                          ir_mul(b, balance, ir_like(b, count, INFINITY)), ir_like(b, count, NAN));
  total = ir_select(b, ir_eq(b, count, ir_like(b, count, 0)), count, total);
  return ir_convert(b, total, site->node.dtype);
}

/* A window's padding, as in a kernel's gradient, slides over real elements, and zero times an
 * infinity is NaN. So only finite elements are convolved, and a branch that is seldom taken adds
 * the rest. An infinity leaves its sign behind, for where it meets one in the window. */
static Value convolve_by_padded_window(const Site *site, const Dims *lists) {
  Builder *b = site->b;
  Value x = site->operands[0], is_finite = ir_is_finite(b, x), branches[2], result = 0;
  Value stand_in = ir_select(b, ir_lt(b, x, ir_like(b, x, 0)), ir_like(b, x, -1), ir_like(b, x, 1));
  site->operands[0] = ir_select(b, is_finite, x, stand_in);
  Value sums = emit_with_lists(site, lists, CONVOLUTION_LIST_COUNT);
  Value are_all_finite = ir_reduce(b, PRIM_AND, is_finite, dims_range(0, rank_of(b, x)));

  Value begun = ir_block(b, NULL, 0, NULL);
  Value rest = unbounded_terms(site, lists, x, is_finite);
  branches[0] = ir_block_end(b, begun, &rest, 1);
  begun = ir_block(b, NULL, 0, NULL);
  rest = ir_full(b, site->node.dtype, shape_of(b, sums), 0);
  branches[1] = ir_block_end(b, begun, &rest, 1);
  ir_case(b, ir_convert(b, are_all_finite, TT_I32), branches, 2, &result);
  return ir_add(b, sums, result);
}

static Value pad_convolution(const Site *site) {
  Dims lists[CONVOLUTION_LIST_COUNT];
  load_lists(site, lists, COUNT_OF(lists));
  const Dims *layouts = &lists[CONVOLUTION_INPUT_LAYOUT];
  int rank = site->node.rank;
  Dims input = dims_pick(operand_extents(site, 0), layouts[0]);
  Dims kernel = dims_pick(operand_extents(site, 1), layouts[1]);
  if ((lists[CONVOLUTION_FEATURE_GROUPS].at[0] > 1 && (input.at[1] < 0 || kernel.at[0] < 0)) ||
      (lists[CONVOLUTION_BATCH_GROUPS].at[0] > 1 && (input.at[0] < 0 || kernel.at[0] < 0)))
    return decline(site);
  for (int side = 0; side < 2; side++) {
    zero_operand(site, side, axis_set(DIMS(layouts[side].at[1])));
    AxisSet spatial = axis_set(dims_slice(layouts[side], 2, rank));
    pack_operand(site, side, spatial);
    site->operands[side] =
        mask_packed(site->padding, site->operands[side], operand_extents(site, side), spatial,
                    ir_like(site->b, site->operands[side], 0));
  }
  for (int i = 2; i < rank; i++)
    if (input.at[i] < 0 || kernel.at[i] < 0)
      lists[WINDOW_HIGH].at[i - 2] =
          high_edge(lists, i - 2, size_of(site->b, site->operands[0], (int)layouts[0].at[i]),
                    size_of(site->b, site->operands[1], (int)layouts[1].at[i]),
                    site->shape.at[layouts[2].at[i]]);
  bool pads_window = varying(dims_slice(kernel, 2, rank)) && dtype_is(site->node.dtype, KIND_FLOAT);
  Value sums = pads_window ? convolve_by_padded_window(site, lists)
                           : emit_with_lists(site, lists, COUNT_OF(lists));
  return unpack(site->padding, sums, site->extents, axis_set(dims_slice(layouts[2], 2, rank)));
}

static bool slides_along(const Dims *lists, int axis) {
  for (int i = 0; i < WINDOW_LIST_COUNT; i++)
    if (lists[i].at[axis] != (i != WINDOW_LOW && i != WINDOW_HIGH)) return true;
  return false;
}

/* Its results cut themselves to length, so it only has to give enough positions. */
static Value pad_reduce_window(const Site *site) {
  Dims lists[WINDOW_LIST_COUNT], extents = operand_extents(site, 0);
  load_lists(site, lists, COUNT_OF(lists));
  for (int i = 0; i < extents.count; i++) {
    if (extents.at[i] >= 0 || !slides_along(lists, i)) continue;
    site->copy->packed |= axis_set(DIMS(i));
    if (!is_prefix_window(site->original, i, site->nodes[site->original->operands[0]].sizes[i]))
      continue;
    lists[WINDOW_SIZES].at[i] = size_of(site->b, site->operands[0], i);
    lists[WINDOW_LOW].at[i] = lists[WINDOW_SIZES].at[i] - 1;
  }
  int count = result_count(site->nodes, site->original);
  for (int i = 0; i < count; i++) {
    pack_operand(site, i, site->copy->packed);
    site->operands[i] = mask_packed(site->padding, site->operands[i], extents, site->copy->packed,
                                    site->operands[count + i]);
  }
  return emit_with_lists(site, lists, COUNT_OF(lists));
}

/* Emits a sort's comparison again, on other arguments. */
static Value compare_again(const Site *site, const Node *block, const Value *arguments) {
  if (block->prim == PRIM_COMBINER)
    return ir_binary(site->b, (Prim)node_number(block, COMBINER_PRIM), arguments[0], arguments[1]);
  Value begin = block->operands[0], end = (Value)(block - site->nodes);
  Value *copies = builder_scratch(site->b, (end - begin) * sizeof *copies);
  for (Value at = begin + 1; copies && at < end; at++) {
    Node node = site->nodes[at];
    Value *operands = join_values(site->b, node.operands, node.operand_count, NULL, 0);
    for (int i = 0; operands && i < node.operand_count; i++)
      operands[i] = copies[operands[i] - begin];
    node.operands = operands;
    bool is_argument = node.prim == PRIM_ARGUMENT && node.scope == begin;
    copies[at - begin] = is_argument ? arguments[at - begin - 1] : emit_node(site->b, node);
  }
  return copies ? copies[block->operands[1] - begin] : 0;
}

/* One more operand says which elements are real, and sends the others to the end. */
static Value pad_sort(const Site *site) {
  Builder *b = site->b;
  Dims extents = operand_extents(site, 0), axis = node_list(&site->node, 0);
  site->copy->packed = axis_set(axis) & varying(extents);
  if (!site->copy->packed) return emit_node(b, site->node);
  int count = site->node.operand_count - 1;
  Value everywhere = ir_full(b, TT_BOOL, shape_of(b, site->operands[0]), 1);
  Value extra[] = {
      mask(site->padding, everywhere, extents, site->copy->packed, ir_int(b, TT_BOOL, 0)), 0};
  Value *operands = join_values(b, site->operands, count, extra, COUNT_OF(extra));
  int arity = 2 * (count + 1);
  DType *dtypes = builder_scratch(b, arity * sizeof *dtypes);
  Value *arguments = builder_scratch(b, arity * sizeof *arguments);
  if (!operands || !dtypes || !arguments) return 0;
  for (int i = 0; i < arity; i++) dtypes[i] = dtype_of(b, operands[i / 2]);
  Value begun = ir_scalar_block(b, dtypes, arity, arguments);
  Value before = compare_again(site, &site->nodes[site->original->operands[count]], arguments);
  before = ir_and(b, arguments[arity - 2], ir_or(b, ir_not(b, arguments[arity - 1]), before));
  operands[count + 1] = ir_block_end(b, begun, &before, 1);
  return emit(b, (NodeSpec){PRIM_SORT, operands, count + 2, LISTS(axis)});
}

/* The padded shape of one of the op's results, which come after it. */
static Dims result_shape(const Site *site) {
  Value op = (Value)(site->original - site->nodes);
  const Node *node = site->original;
  int position = site->copy->position;
  while (node->prim != PRIM_RESULT || node->operands[0] != op)
    position += node_number_count(node++);
  return bounds_padded_shape(site->padding->bounds, position, node->rank);
}

/* Ties go to the lowest position, so padding at the end never wins one. */
static Value pad_top_k(const Site *site) {
  Builder *b = site->b;
  Dims extents = operand_extents(site, 0);
  int axis = extents.count - 1;
  AxisSet last = site->copy->packed = axis_set(DIMS(axis));
  pack_operand(site, 0, last);
  Value lowest = ir_identity(b, PRIM_MAX, dtype_of(b, site->operands[0]));
  Value x = mask_packed(site->padding, site->operands[0], extents, last, lowest);
  Dims k = DIMS(result_shape(site).at[axis]);
  int64_t missing = k.at[0] - size_of(b, x, axis);
  site->operands[0] = missing > 0 ? ir_pad_axis(b, x, lowest, axis, 0, missing) : x;
  return emit_with_lists(site, &k, 1);
}

/* ---- Indexing ---- */

static void widen_indices(const Site *site) {
  if (dtype_of(site->b, site->operands[1]) != TT_I32)
    site->operands[1] = ir_convert(site->b, site->operands[1], TT_I64);
}

/* The window's extent on each axis of the indexed operand. A window may vary only by spanning the
 * whole of an axis that no index moves along. */
static bool find_window(const Site *site, const Dims *lists, Dims windowed, Dims *out_window) {
  Dims whole = operand_extents(site, 0);
  Dims spanned = dims_complement(
      dims_concat(lists[INDEXING_COLLAPSED], lists[INDEXING_OPERAND_BATCH]), whole.count);
  *out_window = dims_filled(whole.count, 1);
  for (int i = 0; i < spanned.count; i++) {
    int64_t axis = spanned.at[i];
    Extent extent = out_window->at[axis] = windowed.at[lists[INDEXING_WINDOW].at[i]];
    bool is_indexed = dims_contain(lists[INDEXING_INDEXED], axis);
    if (is_indexed ? extent < 0 : extent != whole.at[axis] && (extent < 0 || whole.at[axis] < 0))
      return false;
  }
  return true;
}

static Value clamp_indices(const Site *site, const Dims *lists, Dims window) {
  Builder *b = site->b;
  Dims whole = operand_extents(site, 0), indexed = lists[INDEXING_INDEXED];
  Value indices = site->operands[1], lasts[TT_MAX_RANK];
  for (int i = 0; i < indexed.count; i++) {
    Value last = ir_sub(b, extent_value(site->padding, whole.at[indexed.at[i]]),
                        ir_int(b, TT_I32, window.at[indexed.at[i]]));
    lasts[i] = ir_reshape(b, ir_convert(b, last, dtype_of(b, indices)),
                          indexed.count > 1 ? DIMS(1) : NO_DIMS);
  }
  if (indexed.count == 1) return ir_min(b, indices, lasts[0]);
  return ir_min(b, indices,
                ir_broadcast(b, ir_concat(b, lasts, indexed.count, 0), shape_of(b, indices),
                             lists[INDEXING_VECTOR_AXIS]));
}

static Value pad_gather(const Site *site) {
  Dims lists[GATHER_SLICE_SIZES + 1], window;
  load_lists(site, lists, COUNT_OF(lists));
  if (!find_window(site, lists, site->extents, &window)) return decline(site);
  for (int i = 0; i < window.count; i++)
    lists[GATHER_SLICE_SIZES].at[i] = bounds_padded_size(site->padding->bounds, window.at[i]);
  AxisSet indexed = axis_set(lists[INDEXING_INDEXED]) & varying(operand_extents(site, 0));
  if (indexed) {
    pack_operand(site, 0, indexed);
    widen_indices(site);
    site->operands[1] = clamp_indices(site, lists, window);
  }
  if (varying(operand_extents(site, 1)))
    lists[INDEXING_IS_SORTED] = lists[INDEXING_IS_UNIQUE] = DIMS(0);
  return emit_with_lists(site, lists, COUNT_OF(lists));
}

/* The indices of padded updates are put out of range, where a scatter skips them. */
static Value pad_scatter(const Site *site) {
  Dims lists[GATHER_SLICE_SIZES], window;
  load_lists(site, lists, COUNT_OF(lists));
  AxisSet indexed = axis_set(lists[INDEXING_INDEXED]);
  if (!indexed || !find_window(site, lists, operand_extents(site, 2), &window) ||
      (indexed & varying(site->extents) & differing(window, dims_filled(window.count, 1))))
    return decline(site);
  if (varying(operand_extents(site, 1))) {
    widen_indices(site);
    mask_operand(site, 1, ALL_AXES, ir_like(site->b, site->operands[1], -1));
    lists[INDEXING_IS_SORTED] = lists[INDEXING_IS_UNIQUE] = DIMS(0);
  }
  pack_operand(site, 0, indexed);
  return unpack(site->padding, emit_with_lists(site, lists, COUNT_OF(lists)), site->extents,
                indexed);
}

/* ---- Every node ---- */

/* It is written for the bounds, and finds zeros at the end of each axis. */
static Value pad_kernel(const Site *site) {
  Dims lists[KERNEL_LIST_COUNT];
  load_lists(site, lists, COUNT_OF(lists));
  site->copy->packed = ALL_AXES;
  for (int i = 0; i < site->node.operand_count; i++) {
    Dims extents = operand_extents(site, i);
    if (varying(extents)) lists[KERNEL_IS_PADDED] = DIMS(true);
    pack_operand(site, i, ALL_AXES);
    site->operands[i] = mask_packed(site->padding, site->operands[i], extents, ALL_AXES,
                                    ir_like(site->b, site->operands[i], 0));
  }
  return emit_with_lists(site, lists, COUNT_OF(lists));
}

/* For the primitives that can pad only the axes before the last `count`. */
static Value pad_batch(const Site *site, int count) {
  for (int i = 0; i < tensor_operand_count(site->original); i++) {
    Dims extents = operand_extents(site, i);
    if (varying(dims_slice(extents, extents.count - count, extents.count))) return decline(site);
  }
  return emit_node(site->b, site->node);
}

static Value pad_node(const Site *site) {
  switch (site->node.prim) {
    case PRIM_CONSTANT: return pad_constant(site);
    case PRIM_IOTA: return pad_iota(site);
    case PRIM_BROADCAST: return pad_broadcast(site);
    case PRIM_RESHAPE:
      return reshape_padded(site->padding, site->operands[0], operand_extents(site, 0),
                            site->extents);
    case PRIM_SLICE: return pad_slice(site);
    case PRIM_PAD: return pad_pad(site);
    case PRIM_DYNAMIC_SLICE: return pad_dynamic_slice(site);
    case PRIM_DYNAMIC_UPDATE: return pad_dynamic_update(site);
    case PRIM_CONCAT: return pad_concat(site);
    case PRIM_REVERSE: return pad_reverse(site);
    case PRIM_DOT: return pad_dot(site);
    case PRIM_REDUCE: return pad_reduce(site);
    case PRIM_CONVOLUTION: return pad_convolution(site);
    case PRIM_REDUCE_WINDOW: return pad_reduce_window(site);
    case PRIM_SORT: return pad_sort(site);
    case PRIM_TOP_K: return pad_top_k(site);
    case PRIM_GATHER: return pad_gather(site);
    case PRIM_SCATTER: return pad_scatter(site);
    case PRIM_KERNEL: return pad_kernel(site);
    case PRIM_RESULT:
      return unpack(site->padding, emit_node(site->b, site->node), site->extents,
                    site->copies[site->original->operands[0]].packed);
    case PRIM_FFT: return pad_batch(site, node_list(&site->node, FFT_LENGTHS).count);
    case PRIM_ALL_REDUCE:
    case PRIM_REDUCE_SCATTER:
    case PRIM_ALL_GATHER:
    case PRIM_ALL_TO_ALL:
    case PRIM_PERMUTE: return pad_batch(site, site->node.rank);
    case PRIM_TRIANGULAR_SOLVE: return pad_batch(site, 2);
    case PRIM_SELECT:
    case PRIM_CONVERT:
    case PRIM_BITCAST:
    case PRIM_TRANSPOSE:
    case PRIM_BLOCK_BEGIN:
    case PRIM_ARGUMENT:
    case PRIM_BLOCK_END:
    case PRIM_COMBINER:
    case PRIM_WHILE:
    case PRIM_CASE:
    case PRIM_CALL: /* its sizes are in its text, so they never vary within one structure */
    case PRIM_BARRIER: return emit_node(site->b, site->node);
    default:
      return prim_facts[site->node.prim].kinds ? emit_node(site->b, site->node) : decline(site);
  }
}

/* Positions inside a padded program are int32. */
static bool is_countable(Dims shape) {
  for (int i = 0; i < shape.count; i++)
    if (shape.at[i] > INT32_MAX / 4) return false;
  return true;
}

static Value copy_node(const Padding *padding, const Node *nodes, Copy *copies, int at) {
  Builder *b = padding->b;
  const Node *node = &nodes[at];
  Site site = {padding, b, nodes, node, copies, &copies[at], *node};
  site.extents = extents_at(padding, site.copy->position, node->rank);
  site.shape = bounds_padded_shape(padding->bounds, site.copy->position, node->rank);
  site.operands = join_values(b, node->operands, node->operand_count, NULL, 0);
  if (!site.operands) return 0;
  for (int i = 0; i < node->operand_count; i++) site.operands[i] = copies[node->operands[i]].value;
  site.node.operands = site.operands;
  site.node.sizes = site.shape.at;
  Value copy = b->error ? 0 : pad_node(&site);
  return copy && dims_equal(shape_of(b, copy), site.shape) ? copy : decline(&site);
}

void padding_inline(const Padding *padding, const Graph *graph, int position,
                    const Value *arguments, Value *out_outputs) {
  Builder *b = padding->b;
  Copy *copies = builder_scratch(b, (size_t)graph->node_count * sizeof *copies);
  for (int at = 1; at < graph->node_count && copies && !b->error; at++) {
    copies[at].position = position;
    if (!is_countable(bounds_padded_shape(padding->bounds, position, graph->nodes[at].rank)))
      builder_fail(b, TT_DECLINED, "an axis is too long to be padded or sliced at run time");
    copies[at].value = at <= graph->parameter_count ? arguments[at - 1]
                                                    : copy_node(padding, graph->nodes, copies, at);
    position += node_number_count(&graph->nodes[at]);
  }
  for (int i = 0; i < graph->output_count; i++)
    out_outputs[i] = copies && !b->error ? copies[graph->outputs[i]].value : 0;
}

bool padding_accepts(const Bounds *bounds, const Graph *graph, int position) {
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  if (!b) return false;
  int64_t variables = bounds->variables.count;
  Value words = ir_parameter(b, TT_U32, DIMS(2 * variables + bounds->table_words));
  Padding padding = {b, bounds, words,
                     ir_parameter(b, TT_F64, DIMS(variables + bounds->table_doubles))};
  Value *values =
      builder_scratch(b, (size_t)(graph->parameter_count + graph->output_count) * sizeof *values);
  for (int i = 0, at = position; values && i < graph->parameter_count; i++) {
    const Node *node = &graph->nodes[i + 1];
    values[i] = ir_parameter(b, node->dtype, bounds_padded_shape(bounds, at, node->rank));
    at += node->rank;
  }
  if (values) padding_inline(&padding, graph, position, values, values + graph->parameter_count);
  bool is_accepted = !builder_failed(b);
  builder_release(b);
  return is_accepted;
}

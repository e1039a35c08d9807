#include "ir/memory/logits.h"

#include <string.h>

bool logits_are_worth_chunks(int64_t rows, int64_t words, int64_t depth) {
  enum { MIN_ELEMENTS = 1 << 25, MIN_ROWS = 256, MIN_WORDS = 4096, WIDEST_HIDDEN_LAYER = 4 };
  /* With fewer rows, summing the weight's gradient in float32 takes more than the chunks save. */
  if (rows < 2 * depth) return false;
  return rows >= MIN_ROWS && rows <= INT32_MAX && words >= MIN_WORDS &&
         rows >= MIN_ELEMENTS / words && words / WIDEST_HIDDEN_LAYER > depth;
}

int axis_after_reshape(Dims from, int axis, Dims to) {
  int64_t before = dims_product(dims_slice(from, 0, axis));
  for (int i = 0; i < to.count; i++)
    if (to.at[i] == from.at[axis] && dims_product(dims_slice(to, 0, i)) == before) return i;
  return -1;
}

int axis_after_transpose(Dims permutation, int axis) {
  int place = (int)dims_inverse(permutation).at[axis];
  Dims others = dims_remove(dims_range(0, permutation.count), axis);
  return dims_equal(dims_remove(permutation, place), others) ? place : -1;
}

bool is_plain_reduction(const Node *nodes, const Node *node) {
  return node->prim == PRIM_REDUCE && node->operand_count == 3 &&
         nodes[node->operands[2]].prim == PRIM_COMBINER;
}

static bool is_ascending(Dims axes) {
  for (int i = 1; i < axes.count; i++)
    if (axes.at[i] < axes.at[i - 1]) return false;
  return true;
}

bool indexes_each_row_once(const Node *nodes, const Node *node, int axis) {
  Dims shape = node_shape(&nodes[node->operands[0]]);
  Dims batch = node_list(node, INDEXING_OPERAND_BATCH);
  int64_t rows = dims_product(dims_remove(shape, axis));
  return dims_equal(node_list(node, INDEXING_INDEXED), DIMS(axis)) &&
         dims_equal(node_list(node, INDEXING_COLLAPSED), DIMS(axis)) && is_ascending(batch) &&
         is_ascending(node_list(node, INDEXING_INDEX_BATCH)) &&
         dims_product(dims_pick(shape, batch)) == rows &&
         node_numel(&nodes[node->operands[1]]) == rows;
}

/* ---- The part that each node plays, given one operand that is wide ---- */

#define NO_USE ((LogitsUse){0})

static LogitsUse wide(int axis, bool is_sliced) {
  return axis < 0 ? NO_USE : (LogitsUse){PART_WIDE, {axis, is_sliced}};
}

static LogitsUse use_by_slice(Logits *logits, const Node *from, const Node *node, Layout layout) {
  int axis = layout.word_axis;
  Dims whole = dims_remove(node_shape(from), axis), sizes = dims_remove(node_shape(node), axis);
  Dims starts = dims_remove(node_list(node, SLICE_STARTS), axis);
  if (layout.is_sliced || node->sizes[axis] != logits->words ||
      dims_product(node_list(node, SLICE_STEPS)) != 1 || dims_product(sizes) < logits->rows / 2)
    return NO_USE;
  if (!logits->whole.count) {
    logits->whole = whole;
    logits->starts = starts;
    logits->sizes = sizes;
  }
  bool is_same = dims_equal(logits->whole, whole) && dims_equal(logits->starts, starts) &&
                 dims_equal(logits->sizes, sizes);
  return is_same ? wide(axis, true) : NO_USE;
}

/* The slice's gradient puts its rows back where they came from. */
static LogitsUse use_by_pad(const Logits *logits, const Node *from, const Node *node,
                            Layout layout) {
  int axis = layout.word_axis;
  bool undoes_slice =
      layout.is_sliced && dims_equal(dims_remove(node_shape(from), axis), logits->sizes) &&
      dims_equal(node_shape(node), dims_insert(logits->whole, axis, logits->words)) &&
      dims_equal(node_list(node, PAD_LOW), dims_insert(logits->starts, axis, 0)) &&
      dims_equal(node_list(node, PAD_INTERIOR), dims_filled(node->rank, 0));
  return undoes_slice ? wide(axis, false) : NO_USE;
}

static LogitsUse use_by_reduction(const Node *nodes, const Node *node, Layout layout) {
  if (!is_plain_reduction(nodes, node)) return NO_USE;
  Dims axes = node_list(node, 0);
  if (dims_equal(axes, DIMS(layout.word_axis))) return (LogitsUse){PART_ROW_END, layout};
  const Node *from = &nodes[node->operands[0]], *initial = &nodes[node->operands[1]];
  bool sums_rows = !layout.is_sliced && dtype_is(from->dtype, KIND_FLOAT) &&
                   dims_equal(dims_complement(axes, from->rank), DIMS(layout.word_axis)) &&
                   node_number(&nodes[node->operands[2]], COMBINER_PRIM) == PRIM_ADD &&
                   initial->prim == PRIM_CONSTANT && !initial->words[0];
  return sums_rows ? (LogitsUse){PART_COLUMN_END, layout} : NO_USE;
}

static LogitsUse use_by_dot(const Logits *logits, const Node *nodes, const Node *node, int side) {
  Layout layout = logits->uses[node->operands[side]].layout;
  Dims contracted = node_list(node, DOT_LEFT_CONTRACTED + side);
  if (node_list(node, DOT_LEFT_BATCH).count || layout.is_sliced ||
      logits->uses[node->operands[!side]].part == PART_WIDE ||
      nodes[node->operands[!side]].rank != contracted.count + 1 ||
      !dtype_is(node->dtype, KIND_FLOAT))
    return NO_USE;
  if (dims_equal(contracted, DIMS(layout.word_axis))) return (LogitsUse){PART_ROW_PRODUCT, layout};
  Dims rows = dims_remove(dims_range(0, nodes[node->operands[side]].rank), layout.word_axis);
  return dims_equal(contracted, rows) ? (LogitsUse){PART_COLUMN_END, layout} : NO_USE;
}

static LogitsUse use_by_elementwise(const Logits *logits, const Node *node, Layout layout) {
  for (int i = 0; i < node->operand_count; i++) {
    const LogitsUse *other = &logits->uses[node->operands[i]];
    if (other->part == PART_WIDE && other->layout.word_axis != layout.word_axis) return NO_USE;
  }
  return wide(layout.word_axis, layout.is_sliced);
}

static LogitsUse use_of_wide(Logits *logits, const Node *nodes, const Node *node, int position) {
  const Node *from = &nodes[node->operands[position]];
  Layout layout = logits->uses[node->operands[position]].layout;
  switch (node->prim) {
    case PRIM_RESHAPE:
      return wide(axis_after_reshape(node_shape(from), layout.word_axis, node_shape(node)),
                  layout.is_sliced);
    case PRIM_TRANSPOSE:
      return wide(axis_after_transpose(node_list(node, 0), layout.word_axis), layout.is_sliced);
    case PRIM_SLICE: return use_by_slice(logits, from, node, layout);
    case PRIM_PAD: return use_by_pad(logits, from, node, layout);
    case PRIM_REDUCE: return use_by_reduction(nodes, node, layout);
    case PRIM_GATHER:
      return !position && indexes_each_row_once(nodes, node, layout.word_axis)
                 ? (LogitsUse){PART_ROW_END, layout}
                 : NO_USE;
    case PRIM_DOT: return use_by_dot(logits, nodes, node, position);
    default: return maps_each_element(node) ? use_by_elementwise(logits, node, layout) : NO_USE;
  }
}

/* ---- The same, given one that has a number for each row ---- */

static LogitsUse use_by_broadcast(const Logits *logits, const Node *from, const Node *node,
                                  bool is_sliced) {
  Dims axes = node_list(node, 0), spread = node_shape(node);
  if (!is_ascending(axes)) return NO_USE;
  for (int i = 0; i < axes.count; i++) spread.at[axes.at[i]] /= from->sizes[i];
  for (int axis = 0; axis < spread.count; axis++)
    if (spread.at[axis] == logits->words && dims_product(spread) == logits->words)
      return wide(axis, is_sliced);
  return NO_USE;
}

static LogitsUse use_of_rows(const Logits *logits, const Node *nodes, const Node *node,
                             int position) {
  Layout layout = logits->uses[node->operands[position]].layout;
  if (node->prim == PRIM_BROADCAST)
    return use_by_broadcast(logits, &nodes[node->operands[0]], node, layout.is_sliced);
  return node->prim == PRIM_RESHAPE || maps_each_element(node) ? (LogitsUse){PART_ROW, layout}
                                                               : NO_USE;
}

/* ---- Following the logits ---- */

static int larger(int first, int second) { return first > second ? first : second; }

static bool is_made_in_chunks(Part part) {
  return part == PART_WIDE || part == PART_ROW || part == PART_ROW_END;
}

static LogitsUse use_of(Logits *logits, const Node *nodes, const Node *node) {
  if (node->prim == PRIM_RESULT && is_end(logits->uses[node->operands[0]].part))
    return logits->uses[node->operands[0]];
  int position = -1;
  for (int i = node->operand_count - 1; i >= 0; i--) {
    Part part = logits->uses[node->operands[i]].part;
    if (part == PART_WIDE || (position < 0 && is_made_in_chunks(part))) position = i;
  }
  LogitsUse use = NO_USE;
  if (position >= 0 && !node->scope)
    use = logits->uses[node->operands[position]].part == PART_WIDE
              ? use_of_wide(logits, nodes, node, position)
              : use_of_rows(logits, nodes, node, position);
  for (int i = 0; i < node->operand_count; i++) {
    const LogitsUse *operand = &logits->uses[node->operands[i]];
    /* A dot takes its other operand whole. */
    bool is_inside =
        operand->part == PART_WIDE || (is_made_in_chunks(operand->part) && !is_end(use.part));
    use.pass = larger(use.pass, is_inside ? operand->pass : operand->after + 1);
    use.after = larger(use.after, operand->after);
  }
  if (is_end(use.part)) use.after = use.pass;
  return use;
}

/* False if that would leave nothing to gain. */
static bool store(const Logits *logits, const Node *nodes, Value at) {
  for (; logits->uses[at].part == PART_WIDE; at = nodes[at].operands[0]) {
    if (logits->uses[at].after) return false;
    logits->uses[at].is_stored = true;
    if (nodes[at].prim != PRIM_RESHAPE) break;
  }
  return true;
}

static bool follow(const Graph *graph, Logits *logits) {
  const Node *nodes = graph->nodes;
  bool reduces_words = false;
  for (Value at = logits->projection + 1; at < (Value)graph->node_count; at++) {
    LogitsUse use = logits->uses[at] = use_of(logits, nodes, &nodes[at]);
    for (int i = 0; !use.part && i < nodes[at].operand_count; i++)
      if (!store(logits, nodes, nodes[at].operands[i])) return false;
    if (!is_end(use.part)) continue;
    if (use.pass > MAX_PASSES) return false;
    reduces_words |= use.part == PART_ROW_END;
    logits->pass_count = larger(logits->pass_count, use.pass);
    for (int pass = use.pass; pass <= MAX_PASSES; pass++) logits->last_ends[pass - 1] = at;
  }
  for (int i = 0; i < graph->output_count; i++)
    if (!store(logits, nodes, graph->outputs[i])) return false;
  return reduces_words;
}

/* A block moves as one. */
static void join_blocks(const Graph *graph, LogitsUse *uses) {
  for (Value end = 1; end < (Value)graph->node_count; end++) {
    const Node *node = &graph->nodes[end];
    if (node->prim != PRIM_BLOCK_END || node->scope) continue;
    for (Value at = node->operands[0]; at < end; at++) uses[at].after = uses[end].after;
  }
}

static bool is_wide_projection(const Node *nodes, const Node *node) {
  if (node->prim != PRIM_DOT || node->scope || node_list(node, DOT_LEFT_BATCH).count ||
      !dtype_is(node->dtype, KIND_FLOAT) || nodes[node->operands[1]].rank != 2 ||
      !dims_equal(node_list(node, DOT_LEFT_CONTRACTED), DIMS(nodes[node->operands[0]].rank - 1)))
    return false;
  int64_t words = node->sizes[node->rank - 1];
  return logits_are_worth_chunks(node_numel(node) / words, words, term_count(nodes, node));
}

bool graph_has_wide_projection(const Graph *graph) {
  for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
    if (is_wide_projection(graph->nodes, node)) return true;
  return false;
}

bool logits_find(const Graph *graph, LogitsUse *uses, Logits *out_logits) {
  for (Value at = 1; at < (Value)graph->node_count; at++) {
    const Node *node = &graph->nodes[at];
    if (!is_wide_projection(graph->nodes, node)) continue;
    int64_t words = node->sizes[node->rank - 1];
    *out_logits =
        (Logits){at, node_numel(node) / words, words, term_count(graph->nodes, node), .uses = uses};
    memset(uses, 0, (size_t)graph->node_count * sizeof *uses);
    uses[at] = (LogitsUse){PART_WIDE, {node->rank - 1}, .pass = 1};
    if (!follow(graph, out_logits)) continue;
    join_blocks(graph, uses);
    return true;
  }
  return false;
}

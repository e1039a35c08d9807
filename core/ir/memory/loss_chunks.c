#include "ir/memory/loss_chunks.h"

#include <string.h>

#include "base/arithmetic.h"
#include "ir/emit/emit.h"
#include "ir/memory/logits.h"

/* Inside the loop a wide value is [rows, words], and one with a number for each row is [rows]. Rows
 * that the slice left out are computed too, and then dropped. */
typedef struct Chunk {
  Value value;
  Layout layout;
} Chunk;

typedef struct Pass {
  Builder *b;
  const Node *nodes;
  Value node_count;
  const Logits *logits;
  Value *copies;
  int64_t chunk_rows;

  /* Of the loop in hand. */
  int number;
  Chunk *chunks;
  Value start, is_new; /* the last chunk ends at the last row, so it may repeat some */
} Pass;

/* Each chunk reads and writes the weight's whole gradient, so a deep one needs many rows. */
static int64_t rows_of_a_chunk(const Logits *logits) {
  enum { MOST_CHUNKS = 16, FEWEST_CHUNKS = 4, LANES = 128, SUBLANES = 8 };
  int64_t count = 2 * logits->rows / logits->depth;
  count = count > MOST_CHUNKS ? MOST_CHUNKS : count < FEWEST_CHUNKS ? FEWEST_CHUNKS : count;
  int64_t rows = divide_up(logits->rows, count), unit = rows / LANES >= SUBLANES ? LANES : SUBLANES;
  return divide_up(rows, unit) * unit;
}

static Value emit_with(Builder *b, Node node, const Value *operands) {
  node.operands = operands;
  if (node.origin) b->origin = node.origin;
  return emit_node(b, node);
}

/* ---- A chunk of a value from outside the loop ---- */

/* x has the rows in order, and then the elements of `each`. */
static Value cut_rows(const Pass *pass, Value x, bool is_sliced, Dims each) {
  Builder *b = pass->b;
  const Logits *logits = pass->logits;
  if (is_sliced) {
    Dims high = logits->whole, none = dims_filled(each.count, 0);
    for (int i = 0; i < high.count; i++) high.at[i] -= logits->starts.at[i] + logits->sizes.at[i];
    x = ir_pad(b, ir_reshape(b, x, dims_concat(logits->sizes, each)), ir_like(b, x, 0),
               dims_concat(logits->starts, none), dims_concat(high, none), NO_DIMS);
  }
  return ir_dynamic_slice(b, ir_reshape(b, x, dims_insert(each, 0, logits->rows)),
                          (Value[]){pass->start, ir_int(b, TT_I32, 0)},
                          dims_insert(each, 0, pass->chunk_rows));
}

static Value cut_matrix(const Pass *pass, Value x, Layout layout) {
  Builder *b = pass->b;
  return cut_rows(pass, ir_move_axis(b, x, layout.word_axis, rank_of(b, x) - 1), layout.is_sliced,
                  DIMS(size_of(b, x, layout.word_axis)));
}

/* ---- A chunk that is computed in the loop ---- */

static Value wide_chunk(const Pass *pass, Value at, Layout layout);
static Value row_chunk(const Pass *pass, Value at, bool is_sliced);

static Value along(const Pass *pass, Value x, int axis) {
  return ir_broadcast(pass->b, x, DIMS(pass->chunk_rows, pass->logits->words), DIMS(axis));
}

static Value dot_like(Builder *b, const Node *dot, const Value *operands, const int64_t *contracted,
                      DType dtype) {
  if (dot->origin) b->origin = dot->origin;
  return emit(b, (NodeSpec){PRIM_DOT, operands, 2,
                            LISTS(node_list(dot, PRECISION_LIST), NO_DIMS, NO_DIMS,
                                  DIMS(contracted[0]), DIMS(contracted[1])),
                            dtype});
}

static Value projected(const Pass *pass, const Node *dot) {
  Value input = cut_rows(pass, pass->copies[dot->operands[0]], false, DIMS(pass->logits->depth));
  return dot_like(pass->b, dot, (Value[]){input, pass->copies[dot->operands[1]]},
                  (int64_t[]){1, node_number(dot, DOT_RIGHT_CONTRACTED)}, dot->dtype);
}

/* Zero if its operand varies both by row and by word. */
static Value broadcast_chunk(const Pass *pass, const Node *node, Layout layout) {
  Builder *b = pass->b;
  Value from = node->operands[0], x = pass->copies[from];
  const Node *source = &pass->nodes[from];
  Dims axes = node_list(node, 0), sizes = node_shape(source);
  if (node_numel(source) == 1)
    return ir_expand(b, ir_reshape(b, x, NO_DIMS), DIMS(pass->chunk_rows, pass->logits->words));
  bool is_in_order = true;
  for (int i = axes.count - 1; i >= 0; i--) {
    is_in_order &= !i || axes.at[i - 1] < axes.at[i];
    if (axes.at[i] == layout.word_axis && sizes.at[i] > 1)
      return node_numel(source) == sizes.at[i] ? along(pass, ir_flatten(b, x), 1) : 0;
  }
  if (is_in_order && node_numel(source) * pass->logits->words == node_numel(node))
    return along(pass, row_chunk(pass, from, layout.is_sliced), 0);
  x = ir_broadcast(b, x, dims_replace(node_shape(node), layout.word_axis, 1), axes);
  return along(pass, cut_rows(pass, x, layout.is_sliced, NO_DIMS), 0);
}

static Value iota_chunk(const Pass *pass, const Node *node, Layout layout) {
  int axis = (int)node_number(node, 0);
  if (axis == layout.word_axis)
    return ir_iota(pass->b, node->dtype, DIMS(pass->chunk_rows, pass->logits->words), 1);
  Value rows =
      ir_iota(pass->b, node->dtype, dims_replace(node_shape(node), layout.word_axis, 1), axis);
  return along(pass, cut_rows(pass, rows, layout.is_sliced, NO_DIMS), 0);
}

static Value padded_chunk(const Pass *pass, const Node *node, Layout layout) {
  Builder *b = pass->b;
  Value kept = cut_rows(pass, ir_full(b, TT_BOOL, pass->logits->sizes, 1), true, NO_DIMS);
  return ir_select(b, along(pass, kept, 0),
                   wide_chunk(pass, node->operands[0], (Layout){layout.word_axis, true}),
                   pass->copies[node->operands[1]]);
}

/* The gradient of a gather. Zero for any other scatter. */
static Value scattered_chunk(const Pass *pass, const Node *node, Layout layout) {
  Builder *b = pass->b;
  const Node *combiner = &pass->nodes[node->operands[3]];
  if (!indexes_each_row_once(pass->nodes, node, layout.word_axis) ||
      dtype_bytes(pass->nodes[node->operands[1]].dtype) < 4 || combiner->prim != PRIM_COMBINER ||
      node_number(combiner, COMBINER_PRIM) != PRIM_ADD)
    return 0;
  Value x = wide_chunk(pass, node->operands[0], layout);
  Value places = along(pass, row_chunk(pass, node->operands[1], layout.is_sliced), 0);
  Value updates = along(pass, row_chunk(pass, node->operands[2], layout.is_sliced), 0);
  Value words = ir_iota(b, dtype_of(b, places), shape_of(b, x), 1);
  return ir_select(b, ir_eq(b, words, places), ir_add(b, x, updates), x);
}

static Value moved_chunk(const Pass *pass, const Node *node, int axis, bool is_sliced) {
  return axis < 0 ? 0 : wide_chunk(pass, node->operands[0], (Layout){axis, is_sliced});
}

/* Zero for a value that has to be made whole. */
static Value computed_chunk(const Pass *pass, Value at, Layout layout) {
  const Node *node = &pass->nodes[at];
  bool is_followed = pass->logits->uses[at].part == PART_WIDE;
  int axis = layout.word_axis;
  switch (node->prim) {
    case PRIM_DOT: return is_followed ? projected(pass, node) : 0;
    case PRIM_SLICE: return is_followed ? moved_chunk(pass, node, axis, false) : 0;
    case PRIM_PAD: return is_followed ? padded_chunk(pass, node, layout) : 0;
    case PRIM_BROADCAST: return broadcast_chunk(pass, node, layout);
    case PRIM_SCATTER: return scattered_chunk(pass, node, layout);
    case PRIM_IOTA: return iota_chunk(pass, node, layout);
    case PRIM_RESHAPE:
      axis =
          axis_after_reshape(node_shape(node), axis, node_shape(&pass->nodes[node->operands[0]]));
      return moved_chunk(pass, node, axis, layout.is_sliced);
    case PRIM_TRANSPOSE:
      axis = axis_after_transpose(dims_inverse(node_list(node, 0)), axis);
      return moved_chunk(pass, node, axis, layout.is_sliced);
    default: break;
  }
  if (!maps_each_element(node)) return 0;
  Value operands[3];
  for (int i = 0; i < node->operand_count; i++)
    operands[i] = wide_chunk(pass, node->operands[i], layout);
  return emit_with(pass->b, *node, operands);
}

static bool is_known(const Chunk *chunk, Layout layout) {
  return chunk->value && chunk->layout.word_axis == layout.word_axis &&
         chunk->layout.is_sliced == layout.is_sliced;
}

static Value wide_chunk(const Pass *pass, Value at, Layout layout) {
  if (builder_failed(pass->b)) return 0;
  if (is_known(&pass->chunks[at], layout)) return pass->chunks[at].value;
  Value chunk = pass->logits->uses[at].is_stored ? 0 : computed_chunk(pass, at, layout);
  if (!chunk) chunk = cut_matrix(pass, pass->copies[at], layout);
  pass->chunks[at] = (Chunk){chunk, layout};
  return chunk;
}

static Value reduced(const Pass *pass, const Node *reduction, Value chunk, int axis) {
  Value result = 0;
  if (reduction->origin) pass->b->origin = reduction->origin;
  ir_reduce_many(pass->b, &chunk, &pass->copies[reduction->operands[1]], 1, DIMS(axis),
                 pass->copies[reduction->operands[2]], &result);
  return result;
}

/* The reduction over the words that it is the result of, or NULL. The sum of a loss's gradient is
 * one that does not follow from the logits. */
static const Node *reduction_of_words(const Pass *pass, const Node *node) {
  if (node->prim != PRIM_RESULT) return NULL;
  const Node *op = &pass->nodes[node->operands[0]];
  if (!is_plain_reduction(pass->nodes, op) || node_list(op, 0).count != 1) return NULL;
  return pass->nodes[op->operands[0]].sizes[node_number(op, 0)] == pass->logits->words ? op : NULL;
}

static Value computed_rows(const Pass *pass, Value at, bool is_sliced) {
  const Node *node = &pass->nodes[at], *reduction = reduction_of_words(pass, node);
  const LogitsUse *use = &pass->logits->uses[at];
  if (use->part && use->after < pass->number) return 0;
  if (reduction) {
    Layout layout = {(int)node_number(reduction, 0), is_sliced};
    return reduced(pass, reduction, wide_chunk(pass, reduction->operands[0], layout), 1);
  }
  if (node->prim == PRIM_GATHER && use->part) {
    Builder *b = pass->b;
    Value places = ir_unsqueeze(b, row_chunk(pass, node->operands[1], is_sliced), 1);
    Value chunk = wide_chunk(pass, node->operands[0], use->layout);
    return ir_flatten(b, ir_take_along(b, chunk, 1, places));
  }
  if (node->prim == PRIM_RESHAPE) return row_chunk(pass, node->operands[0], is_sliced);
  if (use->part != PART_ROW) return 0;
  Value operands[3];
  for (int i = 0; i < node->operand_count; i++)
    operands[i] = row_chunk(pass, node->operands[i], is_sliced);
  return emit_with(pass->b, *node, operands);
}

static Value row_chunk(const Pass *pass, Value at, bool is_sliced) {
  Layout layout = {-1, is_sliced};
  if (builder_failed(pass->b)) return 0;
  if (is_known(&pass->chunks[at], layout)) return pass->chunks[at].value;
  Value chunk = computed_rows(pass, at, is_sliced);
  if (!chunk) chunk = cut_rows(pass, pass->copies[at], is_sliced, NO_DIMS);
  pass->chunks[at] = (Chunk){chunk, layout};
  return chunk;
}

/* ---- The ends, which the loop carries ---- */

static int wide_side(const Pass *pass, const Node *dot) {
  return pass->logits->uses[dot->operands[0]].part != PART_WIDE;
}

static Value empty_end(const Pass *pass, Value at) {
  const Node *node = &pass->nodes[at];
  Part part = pass->logits->uses[at].part;
  int64_t rows = pass->logits->rows;
  if (part == PART_COLUMN_END)
    return ir_full(pass->b, dtype_opmath(node->dtype), node_shape(node), 0);
  return ir_full(pass->b, node->dtype,
                 part == PART_ROW_END ? DIMS(rows) : DIMS(rows, node_numel(node) / rows), 0);
}

static Value product_over_words(const Pass *pass, const Node *dot, Layout layout) {
  int side = wide_side(pass, dot);
  Value operands[] = {wide_chunk(pass, dot->operands[side], layout),
                      pass->copies[dot->operands[!side]]};
  return dot_like(pass->b, dot, operands,
                  (int64_t[]){1, node_number(dot, DOT_LEFT_CONTRACTED + !side)}, dot->dtype);
}

static Value new_rows(const Pass *pass, Value chunk) {
  Builder *b = pass->b;
  if (!pass->is_new) return chunk;
  return ir_select(b, ir_unsqueeze(b, pass->is_new, 1), chunk, ir_like(b, chunk, 0));
}

static Value sum_over_rows(const Pass *pass, const Node *node, Layout layout) {
  Builder *b = pass->b;
  DType dtype = dtype_opmath(node->dtype);
  if (node->prim == PRIM_RESULT) {
    Value chunk = wide_chunk(pass, pass->nodes[node->operands[0]].operands[0], layout);
    return ir_reduce(b, PRIM_ADD, ir_convert(b, new_rows(pass, chunk), dtype), DIMS(0));
  }
  int side = wide_side(pass, node);
  Value other = pass->copies[node->operands[!side]], operands[2];
  Dims rows = node_list(node, DOT_LEFT_CONTRACTED + !side);
  other = ir_transpose(b, other, dims_concat(rows, dims_complement(rows, rank_of(b, other))));
  operands[!side] = new_rows(pass, cut_rows(pass, other, false, DIMS(size_of(b, other, -1))));
  operands[side] = wide_chunk(pass, node->operands[side], layout);
  return dot_like(b, node, operands, (int64_t[]){0, 0}, dtype);
}

static Value with_chunk(const Pass *pass, Value at, Value so_far) {
  Builder *b = pass->b;
  const Node *node = &pass->nodes[at];
  const LogitsUse *use = &pass->logits->uses[at];
  if (use->part == PART_COLUMN_END)
    return ir_add(b, so_far, sum_over_rows(pass, node, use->layout));
  Value rows = use->part == PART_ROW_END ? row_chunk(pass, at, use->layout.is_sliced)
                                         : product_over_words(pass, node, use->layout);
  return ir_dynamic_update(b, so_far, rows, (Value[]){pass->start, ir_int(b, TT_I32, 0)});
}

static Value finished_end(const Pass *pass, Value at, Value x) {
  Builder *b = pass->b;
  const Node *node = &pass->nodes[at];
  const Logits *logits = pass->logits;
  const LogitsUse *use = &logits->uses[at];
  if (use->part == PART_ROW_PRODUCT && wide_side(pass, node)) x = ir_swap_axes(b, x, 0, 1);
  if (use->layout.is_sliced) {
    x = ir_reshape(b, x, logits->whole);
    for (int axis = 0; axis < logits->whole.count; axis++)
      x = ir_narrow(b, x, axis, logits->starts.at[axis], logits->sizes.at[axis]);
  }
  return ir_convert(b, ir_reshape(b, x, node_shape(node)), node->dtype);
}

static void emit_loop(Pass *pass) {
  Builder *b = pass->b;
  const Logits *logits = pass->logits;
  Value *ends = builder_scratch(b, 2 * (size_t)pass->node_count * sizeof *ends);
  if (!ends) return;
  Value *carried = ends + pass->node_count;
  int count = 0;
  for (Value at = 1; at < pass->node_count; at++) {
    const LogitsUse *use = &logits->uses[at];
    if (!is_end(use->part) || use->pass != pass->number || pass->nodes[at].prim == PRIM_REDUCE)
      continue;
    ends[count] = at;
    carried[count++] = empty_end(pass, at);
  }
  memset(pass->chunks, 0, pass->node_count * sizeof *pass->chunks);
  Loop loop = ir_for(b, divide_up(logits->rows, pass->chunk_rows), carried, count);
  Value first = ir_mul(b, loop.step, ir_int(b, TT_I32, pass->chunk_rows));
  pass->start = ir_min(b, first, ir_int(b, TT_I32, logits->rows - pass->chunk_rows));
  Value rows = ir_add(b, ir_iota(b, TT_I32, DIMS(pass->chunk_rows), 0), pass->start);
  pass->is_new = logits->rows % pass->chunk_rows ? ir_ge(b, rows, first) : 0;
  for (int i = 0; i < count; i++) carried[i] = with_chunk(pass, ends[i], carried[i]);
  ir_end_for(b, &loop);
  for (int i = 0; i < count; i++) pass->copies[ends[i]] = finished_end(pass, ends[i], carried[i]);
}

/* ---- The graph ---- */

static void copy_node(const Pass *pass, Value at) {
  if (!is_end(pass->logits->uses[at].part))
    pass->copies[at] = emit_copy(pass->b, pass->nodes[at], pass->copies);
}

/* The wide values are copied too, and dropped unless something else needs them. What needs a loop's
 * results waits for it. */
static void copy_around_loops(Pass *pass) {
  const Logits *logits = pass->logits;
  for (Value at = 1; at < pass->node_count && !builder_failed(pass->b); at++) {
    if (logits->uses[at].after <= pass->number) copy_node(pass, at);
    while (pass->number < logits->pass_count && at >= logits->last_ends[pass->number]) {
      pass->number++;
      emit_loop(pass);
      for (Value waiting = 1; waiting <= at; waiting++)
        if (logits->uses[waiting].after == pass->number) copy_node(pass, waiting);
    }
  }
}

/* Leaves `out_graph` as it was if there is none. */
static TtStatus chunk_one_loss(Builder *b, const Graph *graph, Graph **out_graph) {
  size_t count = (size_t)graph->node_count;
  LogitsUse *uses = builder_scratch(b, count * sizeof *uses);
  Logits logits;
  if (!uses) return status_no_memory();
  if (!logits_find(graph, uses, &logits)) return NULL;
  Pass pass = {b,
               graph->nodes,
               (Value)count,
               &logits,
               builder_scratch(b, count * sizeof(Value)),
               rows_of_a_chunk(&logits),
               .chunks = builder_scratch(b, count * sizeof(Chunk))};
  if (!pass.copies || !pass.chunks) return status_no_memory();
  copy_around_loops(&pass);
  return finish_copy(b, graph, pass.copies, out_graph);
}

TtStatus graph_chunk_losses(Graph **graph) {
  while (graph_has_wide_projection(*graph)) {
    Builder *b = builder_create(TT_PRECISION_HIGHEST);
    Graph *chunked = NULL;
    TtStatus status = b ? chunk_one_loss(b, *graph, &chunked) : status_no_memory();
    builder_release(b);
    if (!chunked) return status;
    graph_release(*graph);
    *graph = chunked;
  }
  return NULL;
}

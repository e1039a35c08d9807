/* Emitters of blocks, and of the primitives that take them. */
#include <string.h>

#include "ir/emit/emit.h"

static Value begin_block(Builder *b, int count, bool is_isolated) {
  return emit(b, (NodeSpec){PRIM_BLOCK_BEGIN, LISTS(DIMS(count), DIMS(is_isolated))});
}

Value ir_scalar_block(Builder *b, const DType *dtypes, int count, Value *out_arguments) {
  Value begun = begin_block(b, count, true);
  for (int i = 0; i < count; i++)
    out_arguments[i] = emit(b, (NodeSpec){PRIM_ARGUMENT, .dtype = dtypes[i]});
  return begun;
}

Value ir_block(Builder *b, const Value *like, int count, Value *out_arguments) {
  Value begun = begin_block(b, count, false);
  for (int i = 0; i < count; i++) {
    Dims shape = shape_of(b, like[i]);
    out_arguments[i] = emit(b, (NodeSpec){PRIM_ARGUMENT, .dtype = dtype_of(b, like[i]), &shape});
  }
  return begun;
}

Value ir_block_end(Builder *b, Value begun, const Value *results, int count) {
  return emit(b, (NodeSpec){PRIM_BLOCK_END, join_values(b, &begun, 1, results, count), 1 + count});
}

Value ir_combiner(Builder *b, Prim prim, DType dtype) {
  return emit(b, (NodeSpec){PRIM_COMBINER, LISTS(DIMS(prim), DIMS(dtype))});
}

/* ---- Reductions and sorting ---- */

static const Value *reduction_operands(Builder *b, const Value *xs, const Value *initial, int count,
                                       Value body) {
  return join_values(b, join_values(b, xs, count, initial, count), 2 * count, &body, 1);
}

void ir_reduce_many(Builder *b, const Value *xs, const Value *initial, int count, Dims axes,
                    Value body, Value *out_results) {
  const Value *operands = reduction_operands(b, xs, initial, count, body);
  emit_results(b, (NodeSpec){PRIM_REDUCE, operands, 2 * count + 1, LISTS(axes)}, count,
               out_results);
}

Value ir_reduce(Builder *b, Prim combiner, Value x, Dims axes) {
  if (!axes.count) return b->error ? 0 : x;
  Value initial = ir_identity(b, combiner, dtype_of(b, x)), result;
  ir_reduce_many(b, &x, &initial, 1, axes, ir_combiner(b, combiner, dtype_of(b, x)), &result);
  return result;
}

Value ir_reduce_keepdim(Builder *b, Prim combiner, Value x, Dims axes) {
  Dims shape = shape_of(b, x);
  for (int i = 0; i < axes.count; i++) shape = dims_replace(shape, (int)axes.at[i], 1);
  return ir_reshape(b, ir_reduce(b, combiner, x, axes), shape);
}

static void window_lists(const Window *window, int rank, Dims *out_lists) {
  out_lists[WINDOW_SIZES] = or_filled(window->sizes, rank, 1);
  out_lists[WINDOW_STRIDES] = or_filled(window->strides, rank, 1);
  out_lists[WINDOW_LOW] = or_filled(window->pad_low, rank, 0);
  out_lists[WINDOW_HIGH] = or_filled(window->pad_high, rank, 0);
  out_lists[WINDOW_BASE_DILATION] = or_filled(window->base_dilation, rank, 1);
  out_lists[WINDOW_DILATION] = or_filled(window->dilation, rank, 1);
}

void ir_reduce_window_many(Builder *b, const Value *xs, const Value *initial, int count,
                           const Window *window, Value body, Value *out_results) {
  Dims lists[WINDOW_LIST_COUNT];
  window_lists(window, count > 0 ? rank_of(b, xs[0]) : 0, lists);
  const Value *operands = reduction_operands(b, xs, initial, count, body);
  emit_results(b, (NodeSpec){PRIM_REDUCE_WINDOW, operands, 2 * count + 1, lists, COUNT_OF(lists)},
               count, out_results);
}

Value ir_reduce_window(Builder *b, Prim combiner, Value x, const Window *window) {
  Value initial = ir_identity(b, combiner, dtype_of(b, x)), result;
  ir_reduce_window_many(b, &x, &initial, 1, window, ir_combiner(b, combiner, dtype_of(b, x)),
                        &result);
  return result;
}

void ir_sort(Builder *b, const Value *xs, int count, int axis, Value before, Value *out_sorted) {
  const Value *operands = join_values(b, xs, count, &before, 1);
  emit_results(b, (NodeSpec){PRIM_SORT, operands, count + 1, LISTS(DIMS(axis))}, count, out_sorted);
}

void ir_top_k(Builder *b, Value x, int64_t k, Value *out_values, Value *out_positions) {
  Value results[2];
  emit_results(b, (NodeSpec){PRIM_TOP_K, OPERANDS(x), LISTS(DIMS(k))}, 2, results);
  *out_values = results[0];
  *out_positions = results[1];
}

/* ---- Control flow ---- */

void ir_while(Builder *b, const Value *initial, int count, Value condition, Value body,
              Value *out_results) {
  const Value *operands = join_values(b, initial, count, (Value[]){condition, body}, 2);
  emit_results(b, (NodeSpec){PRIM_WHILE, operands, count + 2}, count, out_results);
}

/* The step is carried too, after the caller's values. */
static Loop begin_loop(Builder *b, int64_t steps, Value *carried, int count, bool may_stop) {
  if (steps > INT32_MAX) builder_fail(b, TT_DECLINED, "a loop has too many steps for the device");
  Loop loop = {.carried = carried, .count = count};
  loop.initial = join_values(b, carried, count, (Value[]){ir_int(b, TT_I32, 0)}, 1);
  Value *arguments = join_values(b, loop.initial, count + 1, NULL, 0);
  if (arguments) {
    Value begun = ir_block(b, loop.initial, count + 1, arguments);
    Value goes_on = ir_lt(b, arguments[count], ir_int(b, TT_I32, steps < 0 ? 0 : steps));
    if (may_stop) goes_on = ir_and(b, goes_on, arguments[0]);
    loop.condition = ir_block_end(b, begun, &goes_on, 1);
    loop.body = ir_block(b, loop.initial, count + 1, arguments);
    loop.step = arguments[count];
  }
  for (int i = 0; i < count; i++) carried[i] = arguments ? arguments[i] : 0;
  return loop;
}

Loop ir_for(Builder *b, int64_t steps, Value *carried, int count) {
  return begin_loop(b, steps, carried, count, false);
}

Loop ir_for_while(Builder *b, int64_t most_steps, Value *carried, int count) {
  return begin_loop(b, most_steps, carried, count, true);
}

void ir_end_for(Builder *b, Loop *loop) {
  int count = loop->count;
  Value next_step = ir_add(b, loop->step, ir_int(b, TT_I32, 1));
  Value *results = join_values(b, loop->carried, count, &next_step, 1);
  if (results) {
    Value body = ir_block_end(b, loop->body, results, count + 1);
    ir_while(b, loop->initial, count + 1, loop->condition, body, results);
  }
  for (int i = 0; i < count; i++) loop->carried[i] = results ? results[i] : 0;
}

void ir_case(Builder *b, Value index, const Value *branches, int branch_count, Value *out_results) {
  Node first = node_at(b, branch_count > 0 ? branches[0] : 0);
  const Value *operands = join_values(b, &index, 1, branches, branch_count);
  emit_results(b, (NodeSpec){PRIM_CASE, operands, 1 + branch_count}, block_result_count(&first),
               out_results);
}

Choice ir_if(Builder *b, Value condition) {
  Node node = node_at(b, condition);
  Value index = node.prim == PRIM_CONSTANT ? ir_int(b, TT_I32, !constant_bits(&node))
                                           : ir_convert(b, ir_not(b, condition), TT_I32);
  return (Choice){.index = index, .begun = ir_block(b, NULL, 0, NULL)};
}

void ir_else(Builder *b, Choice *choice, const Value *results, int count) {
  choice->first = ir_block_end(b, choice->begun, results, count);
  choice->begun = ir_block(b, NULL, 0, NULL);
}

void ir_end_if(Builder *b, const Choice *choice, Value *results, int count) {
  Value branches[] = {choice->first, ir_block_end(b, choice->begun, results, count)};
  for (int i = 0; i < count; i++) results[i] = 0;
  ir_case(b, choice->index, branches, 2, results);
}

static int64_t *put_list(int64_t *word, Dims list) {
  *word++ = list.count;
  for (int i = 0; i < list.count; i++) *word++ = list.at[i];
  return word;
}

void ir_call(Builder *b, const Callee *callee, const Value *arguments, int count,
             Value *out_results) {
  size_t symbol_bytes = strlen(callee->symbol) + 1, body_bytes = strlen(callee->definitions) + 1;
  size_t text_words = (symbol_bytes + body_bytes + sizeof(int64_t) - 1) / sizeof(int64_t);
  size_t most_words = 3 + (size_t)callee->result_count * (TT_MAX_RANK + 3) + text_words;
  int64_t *words = builder_scratch(b, most_words * sizeof *words);
  Value call = 0;
  if (words) {
    int64_t *word = put_list(words, DIMS(callee->result_count));
    for (int i = 0; i < callee->result_count; i++) {
      word = put_list(word, DIMS(dtype_of(b, callee->like[i])));
      word = put_list(word, shape_of(b, callee->like[i]));
    }
    *word++ = (int64_t)text_words;
    memcpy(word, callee->symbol, symbol_bytes);
    memcpy((char *)word + symbol_bytes, callee->definitions, body_bytes);
    call = emit_node(b, (Node){.prim = PRIM_CALL,
                               .operands = arguments,
                               .operand_count = count,
                               .words = words,
                               .word_count = (int)(word + text_words - words)});
  }
  for (int i = 0; i < callee->result_count; i++)
    out_results[i] = emit(b, (NodeSpec){PRIM_RESULT, OPERANDS(call), LISTS(DIMS(i))});
}

void ir_barrier(Builder *b, const Value *xs, int count, Value *out_results) {
  if (count) emit_results(b, (NodeSpec){PRIM_BARRIER, xs, count}, count, out_results);
}

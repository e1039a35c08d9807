/* What the rewrites for each back end share. Private to this folder. */
#ifndef TT_IR_REWRITE_REWRITE_H
#define TT_IR_REWRITE_REWRITE_H

#include "base/optimizations.h"
#include "ir/emit/emit.h"

/* Rewrites that are only for speed ask this. Those that a right result needs do not. */
static inline bool rewrites_for_speed(void) { return is_enabled(TT_OPTIMIZE_REWRITES); }

Place place_anywhere, place_on_cpu, place_on_tpu;
Place place_convolution_on_cpu, place_dot_on_cpu;

/* A sum over leading axes, as for a bias's gradient, is many times as fast on the CPU as a product
 * with ones. Gives the flat sums, or zero where the form does not suit. */
Value leading_sum_by_product(Builder *b, Value x, Dims axes);

/* As ir_convert, and a large bfloat16 result in a form that keeps the CPU's loops wide. The second
 * gives zero where that form does not suit. */
Value narrowed_on_cpu(Builder *b, Value x, DType dtype);
Value bfloat16_in_wide_loop(Builder *b, Node node);

/* Many look-ups in a short table, without a gather. Zero for any other gather. */
Value look_up_on_tpu(Builder *b, Node gather);

/* A sum that takes at most one element of each row, in a cheaper form. Zero if it has none. */
Value sum_as_pick(Builder *b, Value x, Dims axes);

/* Gives x a buffer of its own on the CPU, whose compiler then knows nothing of its value. */
Value materialized(Builder *b, Value x);

/* Smaller arrays gain less than extra loops cost to compile. */
enum { MIN_ELEMENTS_TO_TUNE = 1 << 14 };

/* Gives a large x a row-major buffer of its own on the CPU. The loop that fills it has x's axes, so
 * it is vectorised. One that was fused with a later reshape or transposition might not be. */
Value stored_in_order(Builder *b, Value x);

/* The longest piece into which an axis divides that the CPU sums in the loop that makes its terms.
 * Before a longer sum it stores them all, and then adds them without vectors. */
int64_t fused_sum_length(int64_t size);

/* The same graph, in which weights are updated in place with no copy made first. It leaves
 * `out_graph` as it was if there are none. */
TtStatus order_updates_on_cpu(const Graph *graph, const int *donations, Graph **out_graph);

/* The same graph, in which the compiler cannot merge two ops into one that rounds otherwise. */
TtStatus pin_results(const Graph *graph, Backend backend, Graph **out_graph);

/* For the RESULT of a reduction of one operand from its combiner's identity, that combiner. For any
 * other node, PRIM_POISON. */
Prim plain_combiner(Builder *b, const Node *node);

/* A graph with the same parameters, and each other node given to `place`. */
TtStatus rewrite_with(const Graph *graph, Place *place, Graph **out_graph);
TtStatus rewrite_under(TtPrecision precision, const Graph *graph, Place *place, Graph **out_graph);

/* The same into an empty builder. Gives the outputs, in scratch memory. */
Value *copy_into(Builder *b, const Graph *graph, Place *place);

Value emit_at_precision(Builder *b, Node product, TtPrecision precision);

/* The node again, on other operands, giving their dtype. */
Value emit_on(Builder *b, Node node, const Value *operands);

/* A node of one or two operands, computed in another dtype. */
Value compute_in(Builder *b, Node node, DType dtype);

#endif

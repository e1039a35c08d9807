/* Builds a graph from primitives that are close to StableHLO's, and have its semantics.
 *
 * Each emitter infers its type, folds exact identities and reuses an equal node. Errors are sticky:
 * the first one wins, and from then on emitters return poison (zero), a float32 scalar that is safe
 * to inspect. Misusing an emitter is TT_INTERNAL, so rules check the user's arguments first. Empty
 * tensors are legal everywhere. A builder belongs to one thread. */
#ifndef TT_IR_BUILDER_H
#define TT_IR_BUILDER_H

#include "ir/graph.h"
#include "ir/prims.h"

typedef struct Builder Builder;

/* NULL when memory is short. The precision is that of float32 dots and convolutions. */
Builder *builder_create(TtPrecision precision);
void builder_release(Builder *b);

/* Returns poison. */
Value builder_fail(Builder *b, TtCode code, const char *format, ...) PRINTF_LIKE(3, 4);
Value builder_fail_with(Builder *b, TtStatus status); /* consumes it; NULL is no failure */
bool builder_failed(const Builder *b);

/* Tags the nodes from here on, and all that is later made of them, for graph_print_named. */
void builder_set_origin(Builder *b, uint32_t origin);

/* Says that the graph may be split here, as between the tensors of a list: see members.h. It does
 * nothing inside a block. */
void builder_next_member(Builder *b);

/* Zeroed memory that lives as long as the builder. NULL, with the builder failed, when short. */
void *builder_scratch(Builder *b, size_t bytes);

/* Makes a graph of what the outputs need, or hands over the builder's error. The builder must still
 * be released. Parameters that nothing needs are dropped and the rest keep their order: `out_kept`
 * has room for a flag for each one made. If it is NULL, all are kept. */
TtStatus builder_finish(Builder *b, const Value *outputs, int output_count, bool *out_kept,
                        Graph **out_graph);

/* Emits a graph's nodes again, on these arguments, so that they fold with what is around them. */
void ir_inline(Builder *b, const Graph *graph, const Value *arguments, Value *out_outputs);

/* ---- Types ---- */

DType dtype_of(const Builder *b, Value x);
Dims shape_of(const Builder *b, Value x);
int rank_of(const Builder *b, Value x);
int64_t numel_of(const Builder *b, Value x);

/* A negative axis counts from the end. An axis that x lacks has size 1. */
int64_t size_of(const Builder *b, Value x, int axis);

/* ---- Sources ---- */

/* May be called inside a block, and still belongs to the graph. */
Value ir_parameter(Builder *b, DType dtype, Dims shape);

/* Scalars of any dtype, converted as C would: rounded to nearest, or wrapped. */
Value ir_int(Builder *b, DType dtype, int64_t number);
Value ir_float(Builder *b, DType dtype, double number);
Value ir_like(Builder *b, Value x, double number); /* a scalar of x's dtype */
Value ir_full(Builder *b, DType dtype, Dims shape, double number);

/* Row-major host data, in the dtype's own representation. It is copied into the program's text. */
Value ir_literal(Builder *b, DType dtype, Dims shape, const void *data);
Value ir_iota(Builder *b, DType dtype, Dims shape, int axis);

/* The identity of ADD, MUL, MAX, MIN, AND, OR or XOR: for MAX, -inf or the lowest integer. */
Value ir_identity(Builder *b, Prim combiner, DType dtype);

/* ---- Elementwise: operands have one dtype, and broadcast as in NumPy ---- */

Value ir_unary(Builder *b, Prim prim, Value x);
Value ir_binary(Builder *b, Prim prim, Value x, Value y); /* comparisons too */
Value ir_select(Builder *b, Value condition, Value if_true, Value if_false);

#define UNARY_EMITTER(NAME, name, ...) \
  static inline Value ir_##name(Builder *b, Value x) { return ir_unary(b, PRIM_##NAME, x); }
#define BINARY_EMITTER(NAME, name, ...)                         \
  static inline Value ir_##name(Builder *b, Value x, Value y) { \
    return ir_binary(b, PRIM_##NAME, x, y);                     \
  }
UNARY_PRIMS(UNARY_EMITTER)
BINARY_PRIMS(BINARY_EMITTER)
COMPARE_PRIMS(BINARY_EMITTER)
#undef UNARY_EMITTER
#undef BINARY_EMITTER

/* As Tensor.to: nonzero is true, complex to real keeps the real part, and a float goes to a narrow
 * integer by way of a wider one, so that it wraps. */
Value ir_convert(Builder *b, Value x, DType dtype);

/* Between real, non-boolean types. A narrower type adds a last axis; a wider one consumes it. */
Value ir_bitcast(Builder *b, Value x, DType dtype);

/* ---- Shapes ---- */

Value ir_reshape(Builder *b, Value x, Dims shape);
Value ir_transpose(Builder *b, Value x, Dims permutation); /* result axis i is x's permutation[i] */
Value ir_broadcast(Builder *b, Value x, Dims shape, Dims axes); /* x's axis i becomes axes[i] */
Value ir_expand(Builder *b, Value x, Dims shape);               /* aligns the last axes */
Value ir_slice(Builder *b, Value x, Dims starts, Dims limits, Dims steps);
Value ir_concat(Builder *b, const Value *parts, int count, int axis);
Value ir_reverse(Builder *b, Value x, Dims axes);

/* Low and high may be negative. Here and below, NO_DIMS stands for the neutral setting. */
Value ir_pad(Builder *b, Value x, Value filler, Dims low, Dims high, Dims interior);

/* One integer scalar for each axis, all of one dtype. Starts are clamped so that the slice fits. */
Value ir_dynamic_slice(Builder *b, Value x, const Value *starts, Dims sizes);
Value ir_dynamic_update(Builder *b, Value x, Value update, const Value *starts);

/* Shorthands for the above. Axes are not negative. */
Value ir_narrow(Builder *b, Value x, int axis, int64_t start, int64_t length);
Value ir_squeeze(Builder *b, Value x, int axis);
Value ir_unsqueeze(Builder *b, Value x, int axis);
Value ir_element(Builder *b, Value vector, int64_t position); /* as a scalar */
Value ir_flatten(Builder *b, Value x);
Value ir_move_axis(Builder *b, Value x, int from, int to);
Value ir_swap_axes(Builder *b, Value x, int first, int second);
Value ir_pad_axis(Builder *b, Value x, Value filler, int axis, int64_t low, int64_t high);

/* ---- Contractions ---- */

typedef struct DotAxes {
  Dims left_batch, right_batch, left_contracted, right_contracted;
} DotAxes;

/* The result's axes are the batch, left's others, right's others. Its dtype may be wider than the
 * operands': float32 from bfloat16, int32 from int8. */
Value ir_dot(Builder *b, Value left, Value right, const DotAxes *axes, DType dtype);

/* [..., m, k] by [..., k, n], with equal batch axes. The exact form is always precise. */
Value ir_matmul(Builder *b, Value left, Value right);
Value ir_matmul_exact(Builder *b, Value left, Value right);

/* Each layout lists axes: batch, feature, then the spatial ones; for the kernel, output feature,
 * input feature, spatial. So NO_DIMS, the identity, is PyTorch's layout. Zero groups mean one. */
typedef struct Convolution {
  Dims input_layout, kernel_layout, output_layout;
  Dims strides, pad_low, pad_high, input_dilation, kernel_dilation;
  int64_t feature_groups, batch_groups;
} Convolution;

Value ir_convolution(Builder *b, Value input, Value kernel, const Convolution *convolution,
                     DType dtype);

/* ---- Blocks: the bodies of reductions, sorts, loops and branches ----
 *
 * What is emitted between begin and end belongs to the block, and cannot be used after it. Each
 * block is given to one op, emitted in the scope in which the block began. */

/* Its arguments are scalars of these dtypes. It may use nothing from outside. */
Value ir_scalar_block(Builder *b, const DType *dtypes, int count, Value *out_arguments);

/* Its arguments have the types of `like`. It may use any value from around it. */
Value ir_block(Builder *b, const Value *like, int count, Value *out_arguments);

/* Returns the finished block. */
Value ir_block_end(Builder *b, Value begun, const Value *results, int count);

/* A block of (x, y) that gives prim(x, y), for a binary or comparing primitive. */
Value ir_combiner(Builder *b, Prim prim, DType dtype);

/* ---- Reductions and sorting ---- */

Value ir_reduce(Builder *b, Prim combiner, Value x, Dims axes);
Value ir_reduce_keepdim(Builder *b, Prim combiner, Value x, Dims axes);

/* The body takes the `count` accumulators, then the `count` elements. */
void ir_reduce_many(Builder *b, const Value *xs, const Value *initial, int count, Dims axes,
                    Value body, Value *out_results);

/* One item for each axis of the operand. Padding holds the initial value. */
typedef struct Window {
  Dims sizes, strides, pad_low, pad_high, base_dilation, dilation;
} Window;

Value ir_reduce_window(Builder *b, Prim combiner, Value x, const Window *window);
void ir_reduce_window_many(Builder *b, const Value *xs, const Value *initial, int count,
                           const Window *window, Value body, Value *out_results);

/* Stable. The block takes two elements of xs[0], two of xs[1], and so on, and tells whether the
 * first goes strictly before the second. */
void ir_sort(Builder *b, const Value *xs, int count, int axis, Value before, Value *out_sorted);

/* The k largest along the last axis, in order, ties by lowest position; positions are int32. */
void ir_top_k(Builder *b, Value x, int64_t k, Value *out_values, Value *out_positions);

/* ---- Indexing ---- */

/* StableHLO's dimension numbers. For a scatter, window_axes are its update_window_dims,
 * collapsed_axes its inserted_window_dims and indexed_axes its scatter_dims_to_operand_dims. */
typedef struct Indexing {
  Dims window_axes; /* offset_dims */
  Dims collapsed_axes;
  Dims operand_batch_axes, index_batch_axes;
  Dims indexed_axes; /* start_index_map */
  int index_vector_axis;
  bool is_unique, is_sorted;
} Indexing;

/* A gather clamps its indices, and a scatter skips those out of range. */
Value ir_gather(Builder *b, Value x, Value indices, const Indexing *indexing, Dims slice_sizes);

/* Combines each old element with its update; SCATTER_REPLACE keeps the update. */
#define SCATTER_REPLACE PRIM_POISON
Value ir_scatter(Builder *b, Prim combiner, Value x, Value indices, Value updates,
                 const Indexing *indexing);

/* numpy.take and its inverse: the axes of `indices` stand in place of `axis`. */
Value ir_take(Builder *b, Value x, int axis, Value indices);
Value ir_put(Builder *b, Prim combiner, Value x, int axis, Value indices, Value updates);

/* torch.gather and torch.scatter, where `indices` has x's sizes on every other axis. */
Value ir_take_along(Builder *b, Value x, int axis, Value indices);
Value ir_put_along(Builder *b, Prim combiner, Value x, int axis, Value indices, Value updates);

/* ---- Control flow ---- */

/* Both blocks take the carried values. The condition gives a boolean scalar. */
void ir_while(Builder *b, const Value *initial, int count, Value condition, Value body,
              Value *out_results);

/* A counted loop over int32 steps. Between the two calls `carried` holds the values at the start of
 * a pass, and the caller overwrites them; afterwards it holds the final ones:
 *
 *   Loop loop = ir_for(b, n, carried, 2);
 *   carried[0] = ir_add(b, carried[0], ... loop.step ...);
 *   ir_end_for(b, &loop);
 */
typedef struct Loop {
  Value step;
  Value *carried, *initial;
  int count;
  Value condition, body;
} Loop;

Loop ir_for(Builder *b, int64_t steps, Value *carried, int count);
void ir_end_for(Builder *b, Loop *loop);

/* As ir_for, but it stops early once carried[0], a boolean scalar, is false. */
Loop ir_for_while(Builder *b, int64_t most_steps, Value *carried, int count);

/* Runs the block, of no arguments, that an int32 scalar picks; the last if it is out of range. A
 * poisoned block cannot tell how many results there are, so start `out_results` at zero. */
void ir_case(Builder *b, Value index, const Value *branches, int branch_count, Value *out_results);

/* A case of two branches. After ir_end_if, `results` holds those of the one that ran:
 *
 *   Choice choice = ir_if(b, condition);
 *   results[0] = ...;
 *   ir_else(b, &choice, results, 1);
 *   results[0] = ...;
 *   ir_end_if(b, &choice, results, 1);
 */
typedef struct Choice {
  Value index, first, begun;
} Choice;

Choice ir_if(Builder *b, Value condition);
void ir_else(Builder *b, Choice *choice, const Value *results, int count);
void ir_end_if(Builder *b, const Choice *choice, Value *results, int count);

/* Offers a tuned kernel, directly inside the first branch of a choice. Where it cannot be had, only
 * the second branch is printed: see rewrite/kernels.h. Zeros at the end of any axis of its inputs
 * must change nothing in the rest of its results, whose types `results` has at first. It multiplies
 * in bfloat16, and so takes a first input of float32 only if the precision setting allows that. */
void ir_kernel(Builder *b, Tuned name, Dims options, const Value *inputs, int input_count,
               Value *results, int result_count);

/* A pure function that another tool wrote. Equal symbols must have equal definitions. */
typedef struct Callee {
  const char *symbol;
  const char *definitions; /* MLIR text of the function and of those that it calls */
  const Value *like;       /* they have the types of its results */
  int result_count;
} Callee;

void ir_call(Builder *b, const Callee *callee, const Value *arguments, int count,
             Value *out_results);

/* The identity, but the compiler moves and merges nothing across it. */
void ir_barrier(Builder *b, const Value *xs, int count, Value *out_results);

/* ---- Transforms and solves, over the last axes ---- */

typedef enum FftKind { FFT_FORWARD, FFT_INVERSE, FFT_REAL, FFT_REAL_INVERSE } FftKind;
Value ir_fft(Builder *b, FftKind kind, Value x, Dims lengths); /* the inverses divide by the size */

typedef struct Triangular {
  bool is_left, is_lower, has_unit_diagonal;
} Triangular;
Value ir_triangular_solve(Builder *b, Value matrix, Value right_side, Triangular form);

#endif

/* What the builder makes of what it is given: folds, reuse, scopes, errors, graphs and their text.
 */
#include <math.h>

#include "check.h"
#include "ir/emit/emit.h"
#include "ir/padding/outline.h"

static Value input(Builder *b, Dims shape) { return ir_parameter(b, TT_F32, shape); }
static Prim prim_of(const Builder *b, Value x) { return node_at(b, x).prim; }

static uint64_t bits_of(const Builder *b, Value x) {
  Node node = node_at(b, x);
  return CHECK(node.prim == PRIM_CONSTANT) ? constant_bits(&node) : 0;
}

static Graph *finish(Builder *b, Value output) {
  Graph *graph;
  if (CHECK_OK(builder_finish(b, &output, 1, NULL, &graph))) CHECK_OK(graph_verify(graph));
  return graph;
}

/* Hands over the builder's error and clears it, so that one builder can fail many times. */
static TtStatus failure(Builder *b, Value result) {
  CHECK(!result);
  TtStatus status = b->error;
  b->error = NULL;
  return status;
}

static bool prints(const Graph *graph, Backend backend, const char *part) {
  char *text;
  if (!CHECK_OK(graph_print(graph, backend, NULL, &text))) return false;
  bool is_there = strstr(text, part) != NULL;
  memory_free(text);
  return is_there;
}

static void test_idle_moves_vanish(Builder *b) {
  Dims shape = DIMS(2, 1, 4);
  Value x = input(b, shape), y = input(b, shape), zero = ir_int(b, TT_I32, 0);
  Value starts[] = {zero, zero, zero};
  CHECK(ir_reshape(b, ir_flatten(b, x), shape) == x);
  CHECK(ir_broadcast(b, x, shape, DIMS(0, 1, 2)) == x);
  CHECK(ir_narrow(b, x, 2, 0, 4) == x);
  CHECK(ir_pad(b, x, ir_like(b, x, 0), NO_DIMS, NO_DIMS, NO_DIMS) == x);
  CHECK(ir_pad_axis(b, x, ir_like(b, x, 0), 2, 1, -1) != x);
  CHECK(ir_move_axis(b, ir_move_axis(b, x, 0, 2), 2, 0) == x);
  CHECK(ir_reverse(b, x, DIMS(1)) == x);
  CHECK(ir_dynamic_update(b, y, x, starts) == x);
  CHECK(ir_concat(b, (Value[]){input(b, DIMS(0, 1, 4)), x}, 2, 0) == x);
  CHECK(ir_select(b, ir_full(b, TT_BOOL, shape, 0), y, x) == x);
  CHECK(ir_reduce(b, PRIM_ADD, x, NO_DIMS) == x);
  CHECK(!builder_failed(b));
}

static void test_moves_merge(Builder *b) {
  Value x = input(b, DIMS(1, 20)), row = input(b, DIMS(3)),
        ones = ir_full(b, TT_F32, DIMS(2, 3), 1);
  CHECK(ir_swap_axes(b, x, 0, 1) == ir_reshape(b, x, DIMS(20, 1)));
  Value odd = ir_slice(b, x, DIMS(0, 1), NO_DIMS, DIMS(1, 2));
  CHECK(ir_slice(b, odd, DIMS(0, 2), NO_DIMS, DIMS(INT64_MAX, 3)) ==
        ir_slice(b, x, DIMS(0, 5), NO_DIMS, DIMS(1, 6)));
  CHECK(ir_expand(b, ir_expand(b, row, DIMS(2, 3)), DIMS(4, 2, 3)) ==
        ir_expand(b, row, DIMS(4, 2, 3)));
  CHECK(ir_expand(b, ir_unsqueeze(b, row, 1), DIMS(3, 3)) ==
        ir_broadcast(b, row, DIMS(3, 3), DIMS(0)));
  CHECK(ir_swap_axes(b, ones, 0, 1) == ir_full(b, TT_F32, DIMS(3, 2), 1));
  CHECK(ir_convert(b, ones, TT_I8) == ir_full(b, TT_I8, DIMS(2, 3), 1));
  CHECK(prim_of(b, ir_exp(b, input(b, DIMS(0, 3)))) == PRIM_CONSTANT);
  Value square = input(b, DIMS(3, 3));
  DotAxes by_rows = {.left_contracted = DIMS(1), .right_contracted = DIMS(1)};
  CHECK(ir_matmul(b, square, ir_swap_axes(b, square, 0, 1)) ==
        ir_dot(b, square, square, &by_rows, TT_F32));
  CHECK(!builder_failed(b));
}

static void test_only_exact_folds(Builder *b) {
  Value x = input(b, DIMS(2)), whole = ir_parameter(b, TT_I32, DIMS(2));
  CHECK(ir_convert(b, ir_convert(b, x, TT_F64), TT_F32) == x);
  CHECK(ir_convert(b, ir_convert(b, whole, TT_I64), TT_I32) == whole);
  CHECK(ir_convert(b, ir_convert(b, x, TT_BF16), TT_F32) != x);
  CHECK(ir_convert(b, ir_convert(b, whole, TT_F32), TT_I32) != whole);
  CHECK(prim_of(b, ir_add(b, x, ir_like(b, x, 0))) == PRIM_ADD);
  CHECK(prim_of(b, ir_mul(b, x, ir_like(b, x, 0))) == PRIM_MUL);
  CHECK(ir_like(b, x, 0.0) != ir_like(b, x, -0.0));
}

static void test_rounding(Builder *b) {
  const struct {
    DType dtype;
    double number;
    uint64_t bits;
  } rows[] = {{TT_F16, 1 + 0x1p-11, 0x3c00}, {TT_F16, 1 + 0x1p-11 + 0x1p-40, 0x3c01},
              {TT_F16, 65519, 0x7bff},       {TT_F16, 65520, 0x7c00},
              {TT_F16, -1e300, 0xfc00},      {TT_F16, 0x1p-24, 1},
              {TT_F16, 0x1p-25, 0},          {TT_F16, NAN, 0x7e00},
              {TT_BF16, 0.1, 0x3dcd},        {TT_BF16, -0.0, 0x8000},
              {TT_BF16, INFINITY, 0x7f80},   {TT_U8, -1.5, 255},
              {TT_I64, INFINITY, INT64_MAX}, {TT_BOOL, NAN, 1}};
  for (int i = 0; i < COUNT_OF(rows); i++)
    CHECK(bits_of(b, ir_float(b, rows[i].dtype, rows[i].number)) == rows[i].bits);
  CHECK(bits_of(b, ir_convert(b, ir_int(b, TT_I8, -2), TT_I16)) == 0xfffe);
  bool all_return = true;
  for (uint16_t bits = 0; bits <= 0x7c00; bits++) {
    Value wide = ir_convert(b, ir_literal(b, TT_F16, NO_DIMS, &bits), TT_F64);
    Node back = node_at(b, ir_convert(b, wide, TT_F16));
    all_return &= constant_bits(&back) == bits;
  }
  CHECK(all_return);
}

static void test_reuse_and_scope(Builder *b) {
  Value x = input(b, DIMS(4)), outer = ir_exp(b, x), argument;
  CHECK(input(b, DIMS(4)) != x);
  CHECK(ir_reduce(b, PRIM_ADD, x, DIMS(0)) == ir_reduce(b, PRIM_ADD, x, DIMS(0)));
  Value begun = ir_block(b, &x, 1, &argument);
  Value inner = ir_log(b, x), late = input(b, DIMS(4));
  CHECK(ir_exp(b, x) == outer);
  ir_block_end(b, begun, &inner, 1);
  CHECK(ir_log(b, x) != inner);
  CHECK(ir_neg(b, late) != 0);
  CHECK_FAILS(failure(b, ir_neg(b, inner)), TT_INTERNAL, "is_in_scope");

  Value one = ir_like(b, x, 1);
  begun = ir_scalar_block(b, (DType[]){TT_F32}, 1, &argument);
  CHECK(ir_like(b, x, 1) != one);
  CHECK_FAILS(failure(b, ir_add(b, argument, one)), TT_INTERNAL, "is_in_scope");
  ir_block_end(b, begun, &argument, 1);
  CHECK(ir_like(b, x, 1) == one);
}

static void test_misuse(Builder *b) {
  Value x = input(b, DIMS(2, 3)), indices = ir_parameter(b, TT_I32, DIMS(2, 3));
  CHECK_FAILS(failure(b, ir_add(b, x, indices)), TT_INTERNAL, "ADD of Float[2, 3] Int[2, 3]");
  CHECK_FAILS(failure(b, ir_add(b, x, input(b, DIMS(2)))), TT_INTERNAL, "do not broadcast");
  CHECK_FAILS(failure(b, ir_reshape(b, x, DIMS(5))), TT_INTERNAL, "RESHAPE");
  CHECK_FAILS(failure(b, ir_exp(b, 12345)), TT_INTERNAL, "is_defined_earlier");
  const int axes[] = {-1, 2, 1000};
  for (int i = 0; i < COUNT_OF(axes); i++) {
    int axis = axes[i];
    CHECK_FAILS(failure(b, ir_narrow(b, x, axis, 0, 1)), TT_INTERNAL, "out of range");
    CHECK_FAILS(failure(b, ir_reduce_keepdim(b, PRIM_ADD, x, DIMS(axis))), TT_INTERNAL, "REDUCE");
    CHECK_FAILS(failure(b, ir_take_along(b, x, axis, indices)), TT_INTERNAL, "GATHER");
    CHECK_FAILS(failure(b, ir_concat(b, &x, 1, axis)), TT_INTERNAL, "CONCAT");
    CHECK_FAILS(failure(b, ir_iota(b, TT_I32, DIMS(2, 3), axis)), TT_INTERNAL, "IOTA");
  }
  Value deep = input(b, dims_filled(TT_MAX_RANK - 1, 1));
  CHECK_FAILS(failure(b, ir_unsqueeze(b, deep, 0)), TT_DECLINED, "dimensions");
  CHECK_FAILS(failure(b, ir_take(b, deep, 0, indices)), TT_DECLINED, "dimensions");
  CHECK_FAILS(failure(b, ir_expand(b, x, DIMS(INT64_MAX / 8, 2, 3))), TT_RUNTIME_ERROR,
              "overflowed");
  CHECK_FAILS(failure(b, ir_pad_axis(b, x, ir_like(b, x, 0), 0, INT64_MAX, INT64_MAX)),
              TT_RUNTIME_ERROR, "overflowed");
}

static void test_errors_stick(Builder *b) {
  Value x = input(b, DIMS(2, 3)), carried = x, values = x, positions = x;
  builder_fail(b, TT_INDEX_ERROR, "first");
  builder_fail(b, TT_VALUE_ERROR, "second");
  CHECK(!ir_exp(b, x) && !ir_convert(b, x, TT_F32) && !ir_expand(b, x, DIMS(2, 3)));
  CHECK(dtype_of(b, 0) == TT_F32 && shape_of(b, 0).at[3] == 1 && size_of(b, 0, -2) == 1);
  ir_top_k(b, x, 1, &values, &positions);
  Loop loop = ir_for(b, 2, &carried, 1);
  ir_end_for(b, &loop);
  CHECK(!values && !positions && !carried);
  Graph *graph;
  CHECK_FAILS(builder_finish(b, &x, 1, NULL, &graph), TT_INDEX_ERROR, "first");
}

static void test_dead_code_goes(Builder *b) {
  Value unused = input(b, DIMS(2)), x = input(b, DIMS(2));
  Loop loop = ir_for(b, 2, &unused, 1);
  ir_end_for(b, &loop);
  Value output = ir_add(b, ir_exp(b, x), input(b, DIMS(2)));
  bool kept[3];
  Graph *graph;
  if (!CHECK_OK(builder_finish(b, &output, 1, kept, &graph))) return;
  CHECK(!kept[0] && kept[1] && kept[2]);
  CHECK(graph_parameter_count(graph) == 2 && graph_node_count(graph) == 4);
  CHECK_OK(graph_verify(graph));
  graph_release(graph);
}

static void test_verifier(Builder *b) {
  Value x = input(b, DIMS(2));
  Graph *graph = finish(b, ir_neg(b, ir_exp(b, x)));
  Node *node = &graph->nodes[2], sound = *node;
  node->dtype = TT_F64;
  CHECK_FAILS(graph_verify(graph), TT_INTERNAL, "should be Float[2]");
  *node = sound;
  node->operands = (Value[]){3};
  CHECK_FAILS(graph_verify(graph), TT_INTERNAL, "is_defined_earlier");
  *node = sound;
  node->scope = 1;
  CHECK_FAILS(graph_verify(graph), TT_INTERNAL, "out of place");
  graph_release(graph);
}

static void test_inlining(Builder *b) {
  Builder *inner = builder_create(TT_PRECISION_HIGH);
  Value x = input(inner, DIMS(2, 2)), power = x;
  Loop loop = ir_for(inner, 3, &power, 1);
  power = ir_matmul(inner, power, x);
  ir_end_for(inner, &loop);
  Graph *callee = finish(inner, ir_swap_axes(inner, power, 0, 1));
  builder_release(inner);

  Value y = input(b, DIMS(2, 2));
  ir_inline(b, callee, &y, &y);
  CHECK(prim_of(b, ir_swap_axes(b, y, 0, 1)) == PRIM_RESULT);
  loop = ir_for(b, 2, &y, 1);
  ir_inline(b, callee, &y, &y);
  ir_end_for(b, &loop);
  Graph *graph = finish(b, y);
  CHECK(graph_uses_precision(graph) && prints(graph, BACKEND_TPU, "precision HIGH>"));
  y = input(b, DIMS(3));
  ir_inline(b, callee, &y, &y);
  CHECK_FAILS(failure(b, y), TT_INTERNAL, "should be Float[2, 2]");
  graph_release(graph);
  graph_release(callee);
}

static void test_precision(Builder *b) {
  b->precision = TT_PRECISION_MEDIUM;
  Value x = input(b, DIMS(2, 2)), half = ir_convert(b, x, TT_F16),
        brain = ir_convert(b, x, TT_BF16);
  const struct {
    Value product;
    const char *level;
    bool follows_setting;
  } rows[] = {{ir_matmul(b, x, x), "DEFAULT", true},
              {ir_matmul_exact(b, x, x), "HIGHEST", false},
              {ir_matmul(b, half, half), "HIGHEST", false},
              {ir_matmul(b, brain, brain), "DEFAULT", false}};
  for (int i = 0; i < COUNT_OF(rows); i++) {
    Graph *graph = finish(b, rows[i].product);
    CHECK(prints(graph, BACKEND_TPU, rows[i].level));
    CHECK(graph_uses_precision(graph) == rows[i].follows_setting);
    graph_release(graph);
  }
}

static void test_text(Builder *b) {
  Value x = input(b, DIMS(2));
  ir_log(b, x);
  Value sum = ir_reduce(b, PRIM_ADD, x, DIMS(0));
  Graph *graph = finish(b, ir_mul(b, sum, input(b, NO_DIMS)));
  char *text;
  CHECK_OK(graph_print(graph, BACKEND_OTHER, (int[]){DONATED_TO_ANY, 0}, &text));
  CHECK(
      !strcmp(text,
              "module @torchtpu {\n"
              "func.func @main(%1: tensor<2xf32> {jax.buffer_donor = true}, "
              "%2: tensor<f32> {tf.aliasing_output = 0 : i32}) -> (tensor<f32>) {\n"
              "%3 = \"stablehlo.constant\"() {value = dense<0x00000000> : tensor<f32>} "
              ": () -> tensor<f32>\n"
              "%5:1 = \"stablehlo.reduce\"(%1, %3) ({\n"
              "^bb0(%x: tensor<f32>, %y: tensor<f32>):\n"
              "%z = \"stablehlo.add\"(%x, %y) : (tensor<f32>, tensor<f32>) -> tensor<f32>\n"
              "\"stablehlo.return\"(%z) : (tensor<f32>) -> ()\n"
              "}) {dimensions = array<i64: 0>} : (tensor<2xf32>, tensor<f32>) -> (tensor<f32>)\n"
              "%7 = \"stablehlo.multiply\"(%5#0, %2) : (tensor<f32>, tensor<f32>) -> tensor<f32>\n"
              "\"func.return\"(%7) : (tensor<f32>) -> ()\n"
              "}\n}\n"));
  memory_free(text);
  graph_release(graph);
}

/* The outline decides how a step is cut into blocks, also where no kernel can run. */
static void test_an_offered_kernel_weighs_nothing(Builder *b) {
  Value x = input(b, DIMS(2)), result = x;
  Choice choice = ir_if(b, ir_int(b, TT_BOOL, true));
  ir_kernel(b, TUNED_ATTENTION, DIMS(0), (Value[]){ir_cos(b, x)}, 1, &result, 1);
  ir_else(b, &choice, &result, 1);
  result = ir_sin(b, x);
  ir_end_if(b, &choice, &result, 1);
  Graph *graph = finish(b, result);
  Arena arena = {0};
  Outline outline = {0};
  CHECK_OK(graph_outline(graph, &arena, &outline));
  CHECK(outline.node_count == 2 && outline.work == 2);
  arena_deinitialize(&arena);
  graph_release(graph);
}

/* Recursion over this chain would overflow the stack. */
static void test_long_chain(Builder *b) {
  enum { LENGTH = 300000 };
  Value x = input(b, DIMS(2));
  for (int i = 0; i < LENGTH; i++) x = ir_sin(b, x);
  Graph *graph = finish(b, x);
  CHECK(graph_node_count(graph) == LENGTH + 1 && prints(graph, BACKEND_CPU, "%300001 ="));
  graph_release(graph);
}

int main(void) {
  void (*const tests[])(Builder *) = {
      test_idle_moves_vanish, test_moves_merge,
      test_only_exact_folds,  test_rounding,
      test_reuse_and_scope,   test_misuse,
      test_errors_stick,      test_dead_code_goes,
      test_verifier,          test_inlining,
      test_precision,         test_text,
      test_long_chain,        test_an_offered_kernel_weighs_nothing};
  for (int i = 0; i < COUNT_OF(tests); i++) {
    Builder *b = builder_create(TT_PRECISION_HIGHEST);
    tests[i](b);
    builder_release(b);
  }
  return check_summary();
}

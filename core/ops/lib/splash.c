#include "ops/lib/splash.h"

#include "ops/lib/layers.h"
#include "ops/lib/tiles.h"

/* The kernel's option, as torchtpu_kernels/attention.py reads it. */
enum { SEES_ALL, SEES_PREFIX, SEES_SPAN };
enum { MAX_INPUTS = 9 };

/* The kernel gets the query scaled, and so rounded again, unless the scale is a power of two. An
 * unusually large scale would magnify that error. */
static bool scale_suits(const Splash *splash) {
  int exponent = 0;
  double usual = 1 / sqrt((double)size_of(splash->b, splash->queries, -1));
  return fabs(splash->scale) <= 2 * usual || fabs(frexp(splash->scale, &exponent)) == 0.5;
}

/* The sources of these limits are in docs/kernels.md. */
bool splash_suits(const Splash *splash) {
  enum {
    MIN_LENGTH = 1024,
    MIN_TILED_LENGTH = 512,
    MIN_DEPTH = 64,
    MAX_DEPTH = 256,
    MAX_MASKED_KEYS = 1 << 16
  };
  const Builder *b = splash->b;
  DType dtype = dtype_of(b, splash->queries);
  if ((dtype != TT_BF16 && dtype != TT_F32) || !numel_of(b, splash->queries)) return false;
  int64_t least = splash->is_tiled ? MIN_TILED_LENGTH : MIN_LENGTH;
  Value parts[] = {splash->queries, splash->values};
  for (int i = 0; i < COUNT_OF(parts); i++) {
    int64_t depth = size_of(b, parts[i], -1);
    if (size_of(b, parts[i], -2) < least || depth < MIN_DEPTH || depth > MAX_DEPTH) return false;
  }
  if (!scale_suits(splash)) return false;
  if (!splash->bias) return true;
  return !splash->is_causal && size_of(b, splash->keys, -2) <= MAX_MASKED_KEYS &&
         size_of(b, splash->bias, HEAD_AXIS) == 1 && size_of(b, splash->bias, GROUP_AXIS) == 1;
}

/* ---- What a mask says. Equal nodes are reused, so it is worked out once for each pass. ---- */

/* All have the scores' rank, and broadcast to their shape. */
typedef struct Spans {
  Value bias, positions;
  Value first, end; /* of the keys whose bias is zero; both are zero if there is none */
  Value is_used;    /* whether any query sees the key */
  Value is_blind;   /* whether the query sees none */
  Value peak;       /* of the query's biases */
} Spans;

static int64_t key_count(const Splash *splash) { return size_of(splash->b, splash->keys, -2); }

static Value over_keys(Builder *b, Prim combiner, Value x) {
  return ir_reduce_keepdim(b, combiner, x, DIMS(KEY_AXIS));
}

static Spans find_spans(const Splash *splash) {
  Builder *b = splash->b;
  Dims shape = dims_replace(shape_of(b, splash->bias), KEY_AXIS, key_count(splash));
  Spans spans = {ir_expand(b, ir_convert(b, splash->bias, TT_F32), shape)};
  spans.positions = positions_along(b, key_count(splash), KEY_AXIS, SCORE_RANK);
  Value is_seen = is_equal_to(b, spans.bias, 0);
  spans.end = over_keys(b, PRIM_MAX, keep_where(b, is_seen, plus(b, spans.positions, 1)));
  spans.first =
      over_keys(b, PRIM_MIN, ir_select(b, is_seen, spans.positions, ir_int(b, TT_I32, INT32_MAX)));
  spans.first = ir_min(b, spans.first, spans.end);
  spans.is_used = ir_reduce_keepdim(b, PRIM_OR, is_seen, DIMS(QUERY_AXIS));
  spans.is_blind = is_equal_to(b, spans.end, 0);
  spans.peak = over_keys(b, PRIM_MAX, spans.bias);
  return spans;
}

/* A row that is hidden by the lowest number, and not by -inf, weighs all keys alike. */
static Value is_level(Builder *b, const Spans *spans) {
  return ir_and(b, spans->is_blind, is_above(b, spans->peak, -INFINITY));
}

static Value all_of(Builder *b, Value x) {
  return ir_reduce(b, PRIM_AND, x, dims_range(0, rank_of(b, x)));
}

static Value longest_row(Builder *b, Value x) {
  int last = rank_of(b, x) - 1;
  Value squares = ir_reduce(b, PRIM_ADD, square_of(b, ir_convert(b, x, TT_F32)), DIMS(last));
  return ir_sqrt(b, ir_reduce(b, PRIM_MAX, squares, dims_range(0, last)));
}

/* A bias below minus this leaves a weight of exactly zero, whatever the scores are. */
static Value hiding_depth(const Splash *splash) {
  enum { EXP_UNDERFLOWS = 104 };
  Builder *b = splash->b;
  Value longest_query = longest_row(b, splash->queries);
  Value most = ir_mul(b, longest_query, longest_row(b, splash->keys));
  return plus(b, times(b, most, 3 * fabs(splash->scale)), EXP_UNDERFLOWS);
}

/* A NaN or an infinity behind a mask reaches the plain form's results, and the kernel might skip
 * it.
 */
Value splash_admits(const Splash *splash, Value grad) {
  Builder *b = splash->b;
  if (!splash->bias) return ir_int(b, TT_BOOL, true);
  Spans spans = find_spans(splash);
  Value depth = hiding_depth(splash);
  Value is_inside = ir_ge(b, spans.positions, spans.first);
  is_inside = ir_and(b, is_inside, ir_lt(b, spans.positions, spans.end));
  is_inside = ir_and(b, is_inside, spans.is_used);
  Value is_hidden = ir_lt(b, spans.bias, ir_neg(b, depth));
  Value admits = all_of(b, ir_select(b, is_inside, is_equal_to(b, spans.bias, 0), is_hidden));

  Value swamps_scores = ir_eq(b, ir_add(b, spans.peak, depth), spans.peak);
  Value is_even = ir_eq(b, over_keys(b, PRIM_MIN, spans.bias), spans.peak);
  is_even = ir_and(b, is_even, swamps_scores);
  admits = ir_and(b, admits, all_of(b, ir_or(b, ir_not(b, spans.is_blind), is_even)));
  admits = ir_and(b, admits, ir_is_finite(b, depth));
  admits = ir_and(b, admits, all_of(b, ir_is_finite(b, splash->values)));
  if (!grad) return admits;
  Value is_zero = is_equal_to(b, grad, 0), is_finite = ir_is_finite(b, grad);
  return ir_and(b, admits, all_of(b, ir_select(b, is_level(b, &spans), is_zero, is_finite)));
}

/* ---- The passes ---- */

/* From the scores' rank to [N or 1, length]. */
static Value as_rows(Builder *b, Value x, int axis, int64_t length) {
  x = ir_reshape(b, x, DIMS(size_of(b, x, BATCH_AXIS), size_of(b, x, axis)));
  return ir_expand(b, x, DIMS(size_of(b, x, 0), length));
}

static Value scaled(Builder *b, Value x, double scale) {
  return ir_convert(b, times(b, ir_convert(b, x, TT_F32), scale), dtype_of(b, x));
}

/* Appends the spans to the inputs, and scales the first of those, since the kernel does not. A
 * padded query finds an end of zero, and so sees nothing. */
static void emit_kernel(const Splash *splash, Tuned name, Value *inputs, int count, Value *results,
                        int result_count) {
  Builder *b = splash->b;
  int64_t queries = size_of(b, splash->queries, QUERY_AXIS), keys = key_count(splash);
  inputs[0] = scaled(b, inputs[0], splash->scale);
  int option = splash->is_causal ? SEES_PREFIX : SEES_ALL;
  if (splash->bias) {
    Spans spans = find_spans(splash);
    inputs[count++] = as_rows(b, spans.end, QUERY_AXIS, queries);
    inputs[count++] = as_rows(b, spans.first, QUERY_AXIS, queries);
    inputs[count++] = as_rows(b, spans.is_used, KEY_AXIS, keys);
    option = SEES_SPAN;
  } else {
    Value end = ir_full(b, TT_I32, DIMS(1, queries), (double)keys);
    if (splash->is_causal) end = ir_min(b, end, plus(b, positions_along(b, queries, 1, 2), 1));
    inputs[count++] = end;
  }
  ir_kernel(b, name, DIMS(option), inputs, count, results, result_count);
}

void splash_forward(const Splash *splash, Value *out_results) {
  Builder *b = splash->b;
  DType dtype = dtype_of(b, splash->queries);
  Dims rows = dims_slice(shape_of(b, splash->queries), 0, KEY_AXIS);
  Value inputs[MAX_INPUTS] = {splash->queries, splash->keys, splash->values};
  out_results[OUTPUT] = ir_full(b, dtype, dims_append(rows, size_of(b, splash->values, -1)), 0);
  out_results[LOGSUMEXP] = ir_full(b, TT_F32, rows, 0);
  emit_kernel(splash, TUNED_ATTENTION, inputs, 3, out_results, FORWARD_RESULTS);
  if (!splash->bias) return;
  Spans spans = find_spans(splash);
  Value level = is_level(b, &spans);
  Value mean = mean_keepdim(b, ir_convert(b, splash->values, TT_F32), DIMS(2));
  mean = ir_unsqueeze(b, ir_convert(b, mean, dtype), GROUP_AXIS);
  out_results[OUTPUT] = ir_select(b, level, mean, out_results[OUTPUT]);
  Value peak = ir_squeeze(b, spans.peak, KEY_AXIS);
  out_results[LOGSUMEXP] =
      ir_select(b, ir_squeeze(b, level, KEY_AXIS), peak, out_results[LOGSUMEXP]);
}

void splash_backward(const Splash *splash, Value outputs, Value logsumexp, Value grad,
                     Value *out_grads) {
  Builder *b = splash->b;
  Value inputs[MAX_INPUTS] = {splash->queries, splash->keys,
                              splash->values,  ir_convert(b, outputs, dtype_of(b, grad)),
                              logsumexp,       grad};
  for (int i = 0; i < BIAS_GRAD; i++) out_grads[i] = inputs[i];
  emit_kernel(splash, TUNED_ATTENTION_BACKWARD, inputs, 6, out_grads, BIAS_GRAD);
  out_grads[QUERY_GRAD] = scaled(b, out_grads[QUERY_GRAD], splash->scale);
}

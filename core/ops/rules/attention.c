/* Scaled dot-product attention as one op. Products take their operands in the input's dtype, and
 * the softmax between them runs in float32. Long sequences go tile by tile, so that memory is
 * linear in their length. A TPU is also offered the splash kernel.
 *
 * The op "for_cpu" is the one that PyTorch sends to every device but a GPU. The "overrideable" one
 * adds dropout, a mask's gradient, inputs with no batch and values of another depth. The
 * "cudnn" one serves DTensors. Its backward may be given only some of the keys that the output
 * and the logsumexp are of, as in a ring.
 *
 * Heads that share a key are grouped: a query is [N, key heads, group, L, depth]. */
#include <math.h>

#include "ops/lib/layers.h"
#include "ops/lib/random.h"
#include "ops/lib/splash.h"
#include "ops/lib/tiles.h"

enum { FOR_CPU, OVERRIDEABLE, SHARDED };

#define QUERY_AXES DIMS(BATCH_AXIS, HEAD_AXIS, GROUP_AXIS, QUERY_AXIS)
#define KEY_AXES DIMS(BATCH_AXIS, HEAD_AXIS, KEY_AXIS)
#define SCORE_AXES dims_range(0, SCORE_RANK)

typedef struct Attention {
  Builder *b;
  Arg *query, *key, *value, *mask;
  Value queries, keys, values, bias; /* the bias is zero where there is none */
  Value bias_origin;                 /* see find_bias_origin; zero where there is none */
  DType wide;
  double scale;
  Tiles tiles;
  bool has_all_keys; /* and so may take backward's baseline from its own weights */

  bool drops;
  RandomKey random;
  Value least_kept, kept_scale;
} Attention;

/* ---- Arguments ---- */

static Dims with_batch(Dims shape) { return shape.count == 3 ? dims_insert(shape, 0, 1) : shape; }

/* One number, or a vector of them, for each query. */
static Value grouped(const Attention *attention, Value x, Dims last) {
  return ir_reshape(attention->b, x,
                    dims_concat(dims_slice(attention->tiles.whole, 0, KEY_AXIS), last));
}

static Dims last_size(const Arg *tensor) { return DIMS(tensor->shape.at[tensor->shape.count - 1]); }

static Dims logsumexp_shape(const Op *op, const Attention *attention) {
  Dims shape = dims_slice(with_batch(attention->query->shape), 0, 3);
  return op->rule->variant == SHARDED ? dims_append(shape, 1) : shape;
}

static Dims output_shape(const Attention *attention) {
  Dims shape = attention->query->shape;
  return dims_replace(shape, shape.count - 1, last_size(attention->value).at[0]);
}

/* In the scores' rank. An axis that the mask was expanded along is read once, unless each of its
 * elements is to have a gradient. */
static Value load_bias(Op *op, const Attention *attention, bool needs_gradient) {
  Builder *b = op->b;
  Arg *mask = attention->mask;
  Dims scores = attention->tiles.whole, joint;
  Dims shape = attention->query->shape;
  shape.at[shape.count - 1] = scores.at[KEY_AXIS];
  if (!dtype_is(mask->dtype, KIND_FLOAT) || !dims_broadcast(mask->shape, shape, &joint) ||
      !dims_equal(joint, shape))
    return builder_fail(
        b, TT_RUNTIME_ERROR,
        "attn_mask must be a floating-point tensor that broadcasts to %s, but has size %s",
        dims_text(shape).text, dims_text(mask->shape).text);
  Value bias = load(op, mask);
  for (int i = 0; i < mask->shape.count && tiles_are_many(&attention->tiles); i++)
    if (!mask->strides.at[i] && !needs_gradient) bias = ir_narrow(b, bias, i, 0, 1);
  Dims heads = size_of(b, bias, -3) != 1 ? dims_slice(scores, HEAD_AXIS, QUERY_AXIS) : DIMS(1, 1);
  return ir_reshape(b, bias,
                    DIMS(size_of(b, bias, -4), heads.at[0], heads.at[1], size_of(b, bias, -2),
                         size_of(b, bias, -1)));
}

/* A query whose keys are all hidden by a huge bias weighs them alike. Its logsumexp would round the
 * number of keys away, and backward would give each a weight of one. So its scores are measured
 * from that bias. The CPU's fused op has this fault, and ours for it keeps the CPU's answers. */
static Value find_bias_origin(Builder *b, Value bias, DType wide) {
  enum { HUGE_BIAS = -1024 };
  Value peak = ir_reduce_keepdim(b, PRIM_MAX, ir_convert(b, bias, wide), DIMS(KEY_AXIS));
  return keep_where(b, ir_and(b, is_below(b, peak, HUGE_BIAS), ir_is_finite(b, peak)), peak);
}

/* With 31 bits, the threshold for a probability of one still fits a word. */
static double threshold_for(double probability) { return rint(ldexp(probability, 31)); }
static double scale_for(double probability) { return probability == 1 ? 0 : 1 / (1 - probability); }

static void read_dropout(Op *op, Attention *attention) {
  Arg *probability = arg(op, "dropout_p");
  attention->drops = is_given(probability) && !scalar_equals(op, probability, 0);
  if (!attention->drops) return;
  REQUIRE(op, op->rule->variant != FOR_CPU, "%s: dropout is not supported", op->rule->name);
  REQUIRE(op, scalar_within(op, probability, 0, 1),
          "dropout probability has to be between 0 and 1, but got %g", fixed_real(op, probability));
  attention->least_kept = load_mapped(op, probability, threshold_for, TT_U32);
  attention->kept_scale = load_mapped(op, probability, scale_for, attention->wide);
}

static void read_attention(Op *op, Attention *attention, bool mask_needs_gradient) {
  Builder *b = op->b;
  bool is_for_cpu = op->rule->variant == FOR_CPU;
  Arg *query = arg(op, "query"), *key = arg(op, "key"), *value = arg(op, "value");
  *attention = (Attention){b, query, key, value, arg(op, is_for_cpu ? "attn_mask" : "attn_bias")};
  attention->has_all_keys = op->rule->variant == OVERRIDEABLE;
  int rank = query->shape.count;
  REQUIRE(op, (rank == 4 || (rank == 3 && attention->has_all_keys)) && key->shape.count == rank,
          "%s: expected inputs of shape {B, H, T, K}", op->rule->name);
  Dims shape = with_batch(query->shape), keys = with_batch(key->shape);
  int64_t heads = keys.at[1];
  REQUIRE(op, heads > 0 && shape.at[1] % heads == 0,
          "%s: the number of heads in key and value must divide that in query", op->rule->name);
  require_shape(op, key,
                dims_slice(DIMS(shape.at[0], heads, keys.at[2], shape.at[3]), 4 - rank, 4));
  bool is_depth_free = !is_for_cpu && value->shape.count == rank;
  int64_t depth = is_depth_free ? last_size(value).at[0] : shape.at[3];
  require_shape(op, value, dims_replace(key->shape, rank - 1, depth));
  require_dtype(op, key, query->dtype);
  require_dtype(op, value, query->dtype);
  REQUIRE_KIND(op, query->dtype, KIND_FLOAT);
  attention->wide = dtype_opmath(query->dtype);
  attention->scale = fixed_arg(op, "scale", 1 / sqrt((double)shape.at[3]));
  attention->tiles =
      tiles_choose(b, DIMS(shape.at[0], heads, shape.at[1] / heads, shape.at[2], keys.at[2]),
                   bool_arg(op, "is_causal", false));
  attention->queries = grouped(attention, load(op, query), last_size(query));
  attention->keys = ir_reshape(b, load(op, key), keys);
  attention->values = ir_reshape(b, load(op, value), with_batch(value->shape));
  if (is_given(attention->mask)) attention->bias = load_bias(op, attention, mask_needs_gradient);
  if (attention->bias && attention->has_all_keys)
    attention->bias_origin = find_bias_origin(b, attention->bias, attention->wide);
  read_dropout(op, attention);
}

static Splash splash_of(const Attention *attention) {
  return (Splash){attention->b,
                  attention->queries,
                  attention->keys,
                  attention->values,
                  attention->bias,
                  attention->scale,
                  attention->tiles.is_causal,
                  tiles_are_many(&attention->tiles)};
}

/* ---- One tile ---- */

/* For each key head. The left operand is first rounded to the dtype of the right. */
static Value product(Builder *b, Value left, Dims left_axes, Value right, Dims right_axes) {
  DType dtype = dtype_of(b, right);
  DotAxes axes = {DIMS(0, 1), DIMS(0, 1), left_axes, right_axes};
  return ir_dot(b, ir_convert(b, left, dtype), right, &axes, dtype_opmath(dtype));
}

static Value masked_scores(const Attention *attention) {
  Builder *b = attention->b;
  const Tiles *tiles = &attention->tiles;
  Value queries = tile_take(tiles, attention->queries, QUERY_AXES);
  Value scores = product(b, queries, DIMS(4), tile_take(tiles, attention->keys, KEY_AXES), DIMS(3));
  scores = tile_hide(tiles, times(b, scores, attention->scale));
  if (!attention->bias) return scores;
  Value bias = tile_take(tiles, attention->bias, SCORE_AXES);
  scores = ir_add(b, scores, ir_convert(b, bias, attention->wide));
  if (!attention->bias_origin) return scores;
  return ir_sub(b, scores, tile_take(tiles, attention->bias_origin, SCORE_AXES));
}

/* Backward walks the same tiles with the same key, and so drops the same weights. */
static Value dropped(const Attention *attention, Value weights) {
  Builder *b = attention->b;
  if (!attention->drops) return weights;
  RandomKey key = attention->random;
  if (tiles_are_many(&attention->tiles))
    key = random_key_for_step(b, key, attention->tiles.loop.step);
  Value bits = ir_shr(b, random_bits(b, key, attention->tiles.tile).second, ir_int(b, TT_U32, 1));
  Value is_kept = ir_ge(b, bits, attention->least_kept);
  return ir_mul(b, weights, keep_where(b, is_kept, attention->kept_scale));
}

static Value per_key(Builder *b, Value per_query) { return ir_unsqueeze(b, per_query, KEY_AXIS); }

/* A query that has seen no key has a peak of -inf, from which nothing can be measured. */
static Value finite_peak(Builder *b, Value peak) {
  return replace_where(b, is_equal_to(b, peak, -INFINITY), 0, peak);
}

/* ---- Forward ---- */

enum { PEAK, TOTAL, MIXED, SOFTMAX_PARTS };

/* Joins a tile's keys to the softmax of those before, which is rescaled to the new peak. */
static void absorb_tile(const Attention *attention, Value *running) {
  Builder *b = attention->b;
  const Tiles *tiles = &attention->tiles;
  Value scores = masked_scores(attention), parts[SOFTMAX_PARTS], old[SOFTMAX_PARTS];
  for (int i = 0; i < SOFTMAX_PARTS; i++) old[i] = tile_take(tiles, running[i], QUERY_AXES);
  parts[PEAK] = ir_reduce(b, PRIM_MAX, scores, DIMS(KEY_AXIS));
  if (tiles_are_many(tiles)) parts[PEAK] = ir_max(b, parts[PEAK], old[PEAK]);
  Value origin = finite_peak(b, parts[PEAK]);
  Value powers = ir_exp(b, ir_sub(b, scores, per_key(b, origin)));
  Value values = tile_take(tiles, attention->values, KEY_AXES);
  parts[TOTAL] = ir_reduce(b, PRIM_ADD, powers, DIMS(KEY_AXIS));
  parts[MIXED] = product(b, dropped(attention, powers), DIMS(KEY_AXIS), values, DIMS(2));
  if (tiles_are_many(tiles)) {
    Value decay = ir_exp(b, ir_sub(b, old[PEAK], origin));
    parts[TOTAL] = ir_add(b, parts[TOTAL], ir_mul(b, old[TOTAL], decay));
    parts[MIXED] = ir_add(b, parts[MIXED], ir_mul(b, old[MIXED], per_key(b, decay)));
  }
  for (int i = 0; i < SOFTMAX_PARTS; i++)
    running[i] = tile_put(tiles, running[i], QUERY_AXES, parts[i]);
}

/* Laid out with the heads inside the positions, as the CPU's are. */
static void result_interleaved(Op *op, Value x) {
  Dims shape = shape_of(op->b, x);
  int64_t depth = shape.count == 4 ? shape.at[3] : 1, row = shape.at[1] * depth;
  result_strided(op, x, dims_slice(DIMS(shape.at[2] * row, depth, row, 1), 0, shape.count));
}

static Value join_words(Builder *b, const Value *words) {
  Value high = ir_shl(b, ir_convert(b, words[1], TT_I64), ir_int(b, TT_I64, 32));
  return ir_or(b, high, ir_convert(b, words[0], TT_I64));
}

static void split_words(Builder *b, Value x, Value *out_words) {
  out_words[0] = ir_convert(b, x, TT_U32);
  out_words[1] = ir_convert(b, ir_shr(b, x, ir_int(b, TT_I64, 32)), TT_U32);
}

static void result_what_backward_needs(Op *op, const Attention *attention, Value logsumexp) {
  Builder *b = op->b;
  result(op, logsumexp);
  result_none(op);
  result_none(op);
  result_int(op, attention->tiles.whole.at[QUERY_AXIS]);
  result_int(op, attention->tiles.whole.at[KEY_AXIS]);
  result(op, attention->drops ? join_words(b, attention->random.seed) : ir_int(b, TT_I64, 0));
  result(op, attention->drops ? join_words(b, attention->random.offset) : ir_int(b, TT_I64, 0));
  result_none(op);
}

/* A query that may see no key gives zeros, and a logsumexp of zero. */
static void attend_by_tiles(Attention *attention, Value *out_results) {
  Builder *b = attention->b;
  Dims rows = dims_slice(attention->tiles.whole, 0, KEY_AXIS);
  Value initial[SOFTMAX_PARTS];
  for (int i = 0; i < SOFTMAX_PARTS; i++) {
    Dims shape = i == MIXED ? dims_concat(rows, last_size(attention->value)) : rows;
    initial[i] = ir_full(b, attention->wide, shape, i == PEAK ? -INFINITY : 0);
  }
  Value *parts = tiles_begin(&attention->tiles, initial, SOFTMAX_PARTS);
  absorb_tile(attention, parts);
  tiles_end(&attention->tiles);

  Value total = replace_where(b, is_equal_to(b, parts[PEAK], -INFINITY), 1, parts[TOTAL]);
  Value out = ir_mul(b, parts[MIXED], per_key(b, reciprocal_of(b, total)));
  out_results[OUTPUT] =
      ir_convert(b, ir_reshape(b, out, output_shape(attention)), attention->query->dtype);
  Value origin = finite_peak(b, parts[PEAK]);
  out_results[LOGSUMEXP] = ir_add(b, origin, ir_log(b, total));
}

/* The kernel takes a query with a huge bias only if that hides all its keys alike. */
static Value from_bias_origin(const Attention *attention, Value logsumexp) {
  Builder *b = attention->b;
  if (!attention->bias_origin) return logsumexp;
  Value is_level = is_below(b, ir_squeeze(b, attention->bias_origin, KEY_AXIS), 0);
  Value keys = ir_like(b, logsumexp, (double)attention->tiles.whole.at[KEY_AXIS]);
  return ir_select(b, is_level, ir_log(b, keys), logsumexp);
}

static void lower_attention(Op *op) {
  Builder *b = op->b;
  Attention attention;
  read_attention(op, &attention, false);
  REQUIRE(op, !bool_arg(op, "return_debug_mask", false), "there is no debug mask to return");
  ignore_args(op, "compute_log_sumexp");
  if (attention.drops) attention.random = random_key(op);
  Splash splash = splash_of(&attention);
  bool is_offered = !attention.drops && splash_suits(&splash);
  Value results[FORWARD_RESULTS];
  Choice choice = {0};
  if (is_offered) {
    choice = ir_if(b, splash_admits(&splash, 0));
    splash_forward(&splash, results);
    results[OUTPUT] = ir_reshape(b, results[OUTPUT], output_shape(&attention));
    results[LOGSUMEXP] = from_bias_origin(&attention, finite_peak(b, results[LOGSUMEXP]));
    ir_else(b, &choice, results, FORWARD_RESULTS);
  }
  attend_by_tiles(&attention, results);
  if (is_offered) ir_end_if(b, &choice, results, FORWARD_RESULTS);

  if (dims_equal(output_shape(&attention), attention.query->shape))
    result_like(op, results[OUTPUT], attention.query);
  else
    result(op, results[OUTPUT]);
  Value logsumexp = ir_reshape(b, results[LOGSUMEXP], logsumexp_shape(op, &attention));
  if (op->rule->variant == FOR_CPU)
    result_interleaved(op, logsumexp);
  else
    result_what_backward_needs(op, &attention, logsumexp);
}

/* ---- Backward ---- */

/* For each query. The baseline is the weighted mean of the weights' gradients. */
typedef struct Upstream {
  Value grad, logsumexp, baseline, outputs;
} Upstream;

static Value summed_like(Builder *b, Value x, Value like) {
  Dims axes = NO_DIMS;
  for (int i = 0; i < SCORE_RANK; i++)
    if (size_of(b, like, i) == 1) axes = dims_append(axes, i);
  return sum_keepdim(b, x, axes);
}

static void add_tile_gradients(const Attention *attention, Upstream all, Value *grads, int count) {
  Builder *b = attention->b;
  const Tiles *tiles = &attention->tiles;
  Value grad = tile_take(tiles, all.grad, QUERY_AXES);
  Value normaliser = per_key(b, tile_take(tiles, all.logsumexp, QUERY_AXES));
  Value baseline = per_key(b, tile_take(tiles, all.baseline, QUERY_AXES));
  Value weights = ir_exp(b, ir_sub(b, masked_scores(attention), normaliser));
  Value values = tile_take(tiles, attention->values, KEY_AXES);
  Value weight_grads = dropped(attention, product(b, grad, DIMS(4), values, DIMS(3)));
  /* Where the CPU does not fuse, it does not take the baseline from the rounded output either. */
  if (!tiles_are_many(tiles) && attention->has_all_keys)
    baseline = per_key(b, ir_reduce(b, PRIM_ADD, ir_mul(b, weights, weight_grads), DIMS(KEY_AXIS)));
  Value score_grads = ir_mul(b, weights, ir_sub(b, weight_grads, baseline));

  Dims rows = DIMS(GROUP_AXIS, QUERY_AXIS);
  Value keys = tile_take(tiles, attention->keys, KEY_AXES);
  Value queries = tile_take(tiles, attention->queries, QUERY_AXES);
  grads[QUERY_GRAD] = tile_add(tiles, grads[QUERY_GRAD], QUERY_AXES,
                               product(b, score_grads, DIMS(KEY_AXIS), keys, DIMS(2)));
  grads[KEY_GRAD] =
      tile_add(tiles, grads[KEY_GRAD], KEY_AXES, product(b, score_grads, rows, queries, rows));
  grads[VALUE_GRAD] = tile_add(tiles, grads[VALUE_GRAD], KEY_AXES,
                               product(b, dropped(attention, weights), rows, grad, rows));
  if (count > BIAS_GRAD)
    grads[BIAS_GRAD] =
        tile_add(tiles, grads[BIAS_GRAD], SCORE_AXES, summed_like(b, score_grads, attention->bias));
}

static void read_upstream(Op *op, Attention *attention, Upstream *out_upstream) {
  Builder *b = op->b;
  Arg *grad_out = arg(op, "grad_out"), *out = arg(op, "out"), *logsumexp = arg(op, "logsumexp");
  if (builder_failed(b)) return;
  require_shape(op, grad_out, output_shape(attention));
  require_shape(op, out, output_shape(attention));
  require_shape(op, logsumexp, logsumexp_shape(op, attention));
  Dims depth = last_size(attention->value);
  Value grad = grouped(attention, load_as(op, grad_out, attention->query->dtype), depth);
  Value outputs = grouped(attention, load_as(op, out, attention->wide), depth);
  Value products = ir_mul(b, ir_convert(b, grad, attention->wide), outputs);
  Value baseline = ir_reduce(b, PRIM_ADD, products, DIMS(4));
  *out_upstream =
      (Upstream){grad, grouped(attention, load_as(op, logsumexp, attention->wide), NO_DIMS),
                 baseline, outputs};
  ignore_args(op, "cum_seq_q cum_seq_k max_q max_k philox_seed philox_offset grad_input_mask");
  if (!attention->drops) return;
  split_words(b, load_as(op, arg(op, "philox_seed"), TT_I64), attention->random.seed);
  split_words(b, load_as(op, arg(op, "philox_offset"), TT_I64), attention->random.offset);
}

static void differentiate_by_tiles(Attention *attention, Upstream upstream, Arg *const *inputs,
                                   int count, Value *out_grads) {
  Builder *b = attention->b;
  Value zeros[] = {attention->queries, attention->keys, attention->values, attention->bias};
  for (int i = 0; i < count; i++) zeros[i] = ir_full(b, attention->wide, shape_of(b, zeros[i]), 0);
  Value *grads = tiles_begin(&attention->tiles, zeros, count);
  add_tile_gradients(attention, upstream, grads, count);
  tiles_end(&attention->tiles);
  for (int i = 0; i < count; i++) {
    Value grad = i <= KEY_GRAD ? times(b, grads[i], attention->scale) : grads[i];
    out_grads[i] = ir_convert(b, ir_reshape(b, grad, inputs[i]->shape), inputs[i]->dtype);
  }
}

static void lower_attention_backward(Op *op) {
  Builder *b = op->b;
  Dims wanted = ints_arg(op, "grad_input_mask");
  int count = BIAS_GRAD +
              (wanted.count > BIAS_GRAD && wanted.at[BIAS_GRAD] && is_given(arg(op, "attn_bias")));
  Attention attention;
  Upstream upstream = {0};
  read_attention(op, &attention, count > BIAS_GRAD);
  read_upstream(op, &attention, &upstream);
  if (builder_failed(b)) return;
  Arg *inputs[] = {attention.query, attention.key, attention.value, attention.mask};
  Splash splash = splash_of(&attention);
  bool is_offered = !attention.drops && count == BIAS_GRAD && splash_suits(&splash);
  Value grads[BIAS_GRAD + 1];
  Choice choice = {0};
  if (is_offered) {
    choice = ir_if(b, splash_admits(&splash, upstream.grad));
    splash_backward(&splash, upstream.outputs, upstream.logsumexp, upstream.grad, grads);
    for (int i = 0; i < count; i++) grads[i] = ir_reshape(b, grads[i], inputs[i]->shape);
    ir_else(b, &choice, grads, count);
  }
  differentiate_by_tiles(&attention, upstream, inputs, count, grads);
  if (is_offered) ir_end_if(b, &choice, grads, count);

  for (int i = 0; i < count; i++)
    if (op->rule->variant == FOR_CPU)
      result_interleaved(op, grads[i]);
    else
      result_like(op, grads[i], inputs[i]);
  if (op->rule->variant == OVERRIDEABLE && count == BIAS_GRAD) result_none(op);
}

const Rule attention_rules[] = {
    {"_scaled_dot_product_flash_attention_for_cpu", lower_attention, FOR_CPU},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", lower_attention_backward, FOR_CPU},
    {"_scaled_dot_product_fused_attention_overrideable", lower_attention, OVERRIDEABLE},
    {"_scaled_dot_product_fused_attention_overrideable_backward", lower_attention_backward,
     OVERRIDEABLE},
    {"_scaled_dot_product_cudnn_attention", lower_attention, SHARDED},
    {"_scaled_dot_product_cudnn_attention_backward", lower_attention_backward, SHARDED},
    {0},
};

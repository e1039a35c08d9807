/* Scaled dot-product attention as one op. Products take their operands in the input's dtype, and
 * the softmax between them runs in float32. Despite its name, the op is the one that PyTorch sends
 * to every device but a GPU.
 *
 * Heads that share a key are grouped: a query is [N, key heads, group, L, depth]. */
#include <math.h>

#include "ops/lib/layers.h"

enum { QUERY_AXIS = 3, KEY_AXIS = 4 };

typedef struct Attention {
  Arg *query, *key, *value;
  Dims groups; /* [N, key heads, group] */
  double scale;
} Attention;

static void read_attention(Op *op, Attention *attention) {
  Arg *query = arg(op, "query"), *key = arg(op, "key"), *value = arg(op, "value");
  Dims shape = query->shape;
  *attention = (Attention){query, key, value};
  REQUIRE(op, shape.count == 4 && key->shape.count == 4,
          "%s: expected inputs of shape {B, H, T, K}", op->rule->name);
  REQUIRE(op, fixed_arg(op, "dropout_p", 0) == 0, "%s: dropout is not supported", op->rule->name);
  int64_t heads = key->shape.at[1];
  REQUIRE(op, heads > 0 && shape.at[1] % heads == 0,
          "%s: the number of heads in key and value must divide that in query", op->rule->name);
  require_shape(op, key, DIMS(shape.at[0], heads, key->shape.at[2], shape.at[3]));
  require_shape(op, value, key->shape);
  require_dtype(op, key, query->dtype);
  require_dtype(op, value, query->dtype);
  REQUIRE_KIND(op, query->dtype, KIND_FLOAT);
  attention->groups = DIMS(shape.at[0], heads, shape.at[1] / heads);
  attention->scale = fixed_arg(op, "scale", 1 / sqrt((double)shape.at[3]));
}

static Value grouped(Builder *b, const Attention *attention, Value x) {
  return ir_reshape(b, x, dims_concat(attention->groups, dims_slice(shape_of(b, x), 2, 4)));
}

static Value ungrouped(Builder *b, const Attention *attention, Value x) {
  return ir_convert(b, ir_reshape(b, x, attention->query->shape), attention->query->dtype);
}

/* For each key head. The left operand is first rounded to the dtype of the right. */
static Value product(Builder *b, Value left, Dims left_axes, Value right, Dims right_axes) {
  DType dtype = dtype_of(b, right);
  DotAxes axes = {DIMS(0, 1), DIMS(0, 1), left_axes, right_axes};
  return ir_dot(b, ir_convert(b, left, dtype), right, &axes, dtype_opmath(dtype));
}

static Value add_mask(Op *op, const Attention *attention, Value scores) {
  Builder *b = op->b;
  Arg *mask = arg(op, "attn_mask");
  if (!is_given(mask)) return scores;
  Dims shape = dims_replace(attention->query->shape, 3, attention->key->shape.at[2]), joint;
  if (!dtype_is(mask->dtype, KIND_FLOAT) || !dims_broadcast(mask->shape, shape, &joint) ||
      !dims_equal(joint, shape))
    return builder_fail(
        b, TT_RUNTIME_ERROR,
        "attn_mask must be a floating-point tensor that broadcasts to %s, but has size %s",
        dims_text(shape).text, dims_text(mask->shape).text);
  Value bias = load_as(op, mask, dtype_of(b, scores));
  if (size_of(b, bias, -3) > 1)
    bias = grouped(b, attention, ir_expand(b, bias, shape));
  else if (mask->shape.count == 4)
    bias = ir_unsqueeze(b, bias, 1);
  return ir_add(b, scores, bias);
}

static Value masked_scores(Op *op, const Attention *attention) {
  Builder *b = op->b;
  Value query = grouped(b, attention, load(op, attention->query));
  Value scores =
      times(b, product(b, query, DIMS(4), load(op, attention->key), DIMS(3)), attention->scale);
  if (bool_arg(op, "is_causal", false)) {
    Value is_future = ir_lt(b, positions_along(b, size_of(b, scores, QUERY_AXIS), 0, 2),
                            positions_along(b, size_of(b, scores, KEY_AXIS), 1, 2));
    scores = replace_where(b, is_future, -INFINITY, scores);
  }
  return add_mask(op, attention, scores);
}

/* Laid out with the heads inside the positions, as the CPU's are. */
static void result_interleaved(Op *op, Value x) {
  Dims shape = shape_of(op->b, x);
  int64_t depth = shape.count == 4 ? shape.at[3] : 1, row = shape.at[1] * depth;
  result_strided(op, x, dims_slice(DIMS(shape.at[2] * row, depth, row, 1), 0, shape.count));
}

/* A query that may see no key gives zeros, and a logsumexp of zero. */
static void lower_attention(Op *op) {
  Builder *b = op->b;
  Attention attention;
  read_attention(op, &attention);
  Value scores = masked_scores(op, &attention);
  Value peak = ir_reduce_keepdim(b, PRIM_MAX, scores, DIMS(KEY_AXIS));
  Value is_blind = is_equal_to(b, peak, -INFINITY);
  peak = replace_where(b, is_blind, 0, peak);
  Value powers = ir_exp(b, ir_sub(b, scores, peak));
  Value total = replace_where(b, is_blind, 1, sum_keepdim(b, powers, DIMS(KEY_AXIS)));
  Value mixed = product(b, powers, DIMS(KEY_AXIS), load(op, attention.value), DIMS(2));
  result_like(op, ungrouped(b, &attention, ir_mul(b, mixed, reciprocal_of(b, total))),
              attention.query);
  result_interleaved(op, ir_reshape(b, ir_add(b, peak, ir_log(b, total)),
                                    dims_slice(attention.query->shape, 0, 3)));
}

static void lower_attention_backward(Op *op) {
  Builder *b = op->b;
  Attention attention;
  read_attention(op, &attention);
  Arg *grad_out = arg(op, "grad_out"), *out = arg(op, "out"), *logsumexp = arg(op, "logsumexp");
  DType dtype = attention.query->dtype, wide = dtype_opmath(dtype);
  require_shape(op, grad_out, attention.query->shape);
  require_shape(op, out, attention.query->shape);
  require_shape(op, logsumexp, dims_slice(attention.query->shape, 0, 3));
  Value grad = grouped(b, &attention, load_as(op, grad_out, dtype));
  Value normaliser =
      ir_unsqueeze(b, grouped(b, &attention, load_as(op, logsumexp, wide)), KEY_AXIS);
  Value weights = ir_exp(b, ir_sub(b, masked_scores(op, &attention), normaliser));
  /* The weighted mean of the weights' gradients, found without a pass over them. */
  Value baseline = sum_keepdim(
      b, ir_mul(b, ir_convert(b, grad, wide), grouped(b, &attention, load_as(op, out, wide))),
      DIMS(4));
  Value weight_grads = product(b, grad, DIMS(4), load(op, attention.value), DIMS(3));
  Value score_grads = ir_mul(b, weights, ir_sub(b, weight_grads, baseline));
  Value query_grad = product(b, score_grads, DIMS(KEY_AXIS), load(op, attention.key), DIMS(2));
  Dims queries = DIMS(2, QUERY_AXIS);
  Value key_grad =
      product(b, score_grads, queries, grouped(b, &attention, load(op, attention.query)), queries);
  result_interleaved(op, ungrouped(b, &attention, times(b, query_grad, attention.scale)));
  result_interleaved(op, ir_convert(b, times(b, key_grad, attention.scale), dtype));
  result_interleaved(op, ir_convert(b, product(b, weights, queries, grad, queries), dtype));
}

const Rule attention_rules[] = {
    {"_scaled_dot_product_flash_attention_for_cpu", lower_attention},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", lower_attention_backward},
    {0},
};

/* The fused ops that MultiheadAttention and TransformerEncoderLayer call in inference. */
#include <math.h>

#include "ops/lib/layers.h"

enum { MASK_OF_PAIRS, MASK_OF_KEYS, MASK_OF_SCORES };

static Value linear(Op *op, Value x, const char *weight_name, const char *bias_name,
                    int64_t first_row, int64_t rows) {
  Builder *b = op->b;
  DType dtype = dtype_of(b, x);
  DotAxes axes = {.left_contracted = DIMS(2), .right_contracted = DIMS(1)};
  Value weight = ir_narrow(b, load(op, arg(op, weight_name)), 0, first_row, rows);
  Value bias = ir_narrow(b, load_wide(op, arg(op, bias_name)), 0, first_row, rows);
  return ir_convert(b, ir_add(b, ir_dot(b, x, weight, &axes, dtype_opmath(dtype)), bias), dtype);
}

static void check_affine(Op *op, const char *weight_name, const char *bias_name, Dims shape,
                         DType dtype) {
  require_shape(op, arg(op, weight_name), shape);
  require_shape(op, arg(op, bias_name), DIMS(shape.at[0]));
  require_dtype(op, arg(op, weight_name), dtype);
  require_dtype(op, arg(op, bias_name), dtype);
}

static void check_attention(Op *op, const Arg *query, int64_t heads) {
  int64_t width = int_arg(op, "embed_dim", 0);
  REQUIRE(op, query->shape.count == 3, "expected 3-D `%s`, got %d-D tensor", query->name,
          query->shape.count);
  REQUIRE(op, query->shape.at[2] == width,
          "passed-in embed_dim %" PRId64 " didn't match last dim of query %" PRId64, width,
          query->shape.at[2]);
  REQUIRE(op, heads > 0 && width % heads == 0, "`embed_dim` must divide cleanly by `num_heads`");
  REQUIRE_KIND(op, query->dtype, KIND_FLOAT);
  check_affine(op, "qkv_weight", "qkv_bias", DIMS(3 * width, width), query->dtype);
  check_affine(op, "proj_weight", "proj_bias", DIMS(width, width), query->dtype);
}

/* True, or any nonzero number, hides a score. */
static Value hide_masked(Op *op, Value scores) {
  Builder *b = op->b;
  Arg *mask = arg(op, "mask");
  int64_t type = int_arg(op, "mask_type", MASK_OF_SCORES);
  if (!is_given(mask)) return scores;
  Dims shape = shape_of(b, scores), axes = dims_range(0, shape.count);
  if (shape.count == 4 && mask->shape.count == 2 && type != MASK_OF_SCORES)
    axes = DIMS(type == MASK_OF_KEYS ? 0 : 2, 3);
  require_shape(op, mask, dims_pick(shape, axes));
  return replace_where(b, ir_broadcast(b, load_as(op, mask, TT_BOOL), shape, axes), -INFINITY,
                       scores);
}

/* From the query, key and value, each [N, L, E]. The weights are [N, heads, L, L]. */
static Value attend(Op *op, const Value *inputs, int64_t heads, Value *out_weights) {
  Builder *b = op->b;
  Dims shape = shape_of(b, inputs[0]);
  DType dtype = dtype_of(b, inputs[0]), wide = dtype_opmath(dtype);
  int64_t width = shape.at[2], depth = width / heads;
  Value parts[3];
  for (int i = 0; i < 3; i++)
    parts[i] = ir_reshape(b, linear(op, inputs[i], "qkv_weight", "qkv_bias", i * width, width),
                          DIMS(shape.at[0], shape.at[1], heads, depth));
  Value scores =
      ir_dot(b, parts[0], parts[1], &(DotAxes){DIMS(0, 2), DIMS(0, 2), DIMS(3), DIMS(3)}, wide);
  *out_weights = softmax_of(b, hide_masked(op, times(b, scores, 1 / sqrt((double)depth))), DIMS(3));
  Value mixed = ir_dot(b, ir_convert(b, *out_weights, dtype), parts[2],
                       &(DotAxes){DIMS(0, 1), DIMS(0, 2), DIMS(3), DIMS(1)}, wide);
  mixed = ir_reshape(b, ir_swap_axes(b, ir_convert(b, mixed, dtype), 1, 2), shape);
  return linear(op, mixed, "proj_weight", "proj_bias", 0, width);
}

static void lower_attention(Op *op) {
  Builder *b = op->b;
  Arg *arguments[] = {arg(op, "query"), arg(op, "key"), arg(op, "value")}, *query = arguments[0];
  int64_t heads = int_arg(op, "num_head", 0);
  check_attention(op, query, heads);
  Value inputs[3], weights;
  for (int i = 0; i < 3; i++) {
    require_shape(op, arguments[i], query->shape);
    require_dtype(op, arguments[i], query->dtype);
    inputs[i] = load(op, arguments[i]);
  }
  if (builder_failed(b)) return;
  result(op, attend(op, inputs, heads, &weights));
  if (bool_arg(op, "average_attn_weights", true))
    weights = ir_squeeze(b, mean_keepdim(b, weights, DIMS(1)), 1);
  if (bool_arg(op, "need_weights", true))
    result(op, ir_convert(b, weights, query->dtype));
  else
    result_none(op);
}

static Value layer_norm(Op *op, Value x, const char *weight_name, const char *bias_name) {
  Builder *b = op->b;
  DType dtype = dtype_of(b, x);
  check_affine(op, weight_name, bias_name, DIMS(size_of(b, x, 2)), dtype);
  x = ir_convert(b, x, dtype_opmath(dtype));
  x = ir_sub(b, x, mean_keepdim(b, x, DIMS(2)));
  x = ir_mul(
      b, x,
      ir_rsqrt(b, plus(b, mean_keepdim(b, square_of(b, x), DIMS(2)), fixed_arg(op, "eps", 0))));
  x = ir_add(b, ir_mul(b, x, load_wide(op, arg(op, weight_name))),
             load_wide(op, arg(op, bias_name)));
  return ir_convert(b, x, dtype);
}

static Value feed_forward(Op *op, Value x) {
  Builder *b = op->b;
  DType dtype = dtype_of(b, x);
  int64_t width = size_of(b, x, 2), hidden = arg(op, "ffn_weight_1")->shape.at[0];
  check_affine(op, "ffn_weight_1", "ffn_bias_1", DIMS(hidden, width), dtype);
  check_affine(op, "ffn_weight_2", "ffn_bias_2", DIMS(width, hidden), dtype);
  x = ir_convert(b, linear(op, x, "ffn_weight_1", "ffn_bias_1", 0, hidden), dtype_opmath(dtype));
  x = ir_convert(b, gelu_or_relu(b, x, bool_arg(op, "use_gelu", false)), dtype);
  return linear(op, x, "ffn_weight_2", "ffn_bias_2", 0, width);
}

static void lower_encoder_layer(Op *op) {
  Builder *b = op->b;
  Arg *source = arg(op, "src");
  int64_t heads = int_arg(op, "num_heads", 0);
  bool norms_first = bool_arg(op, "norm_first", false);
  check_attention(op, source, heads);
  if (builder_failed(b)) return;
  Value x = load(op, source), weights;
  Value input = norms_first ? layer_norm(op, x, "norm_weight_1", "norm_bias_1") : x;
  x = ir_add(b, x, attend(op, (Value[]){input, input, input}, heads, &weights));
  if (!norms_first) x = layer_norm(op, x, "norm_weight_1", "norm_bias_1");
  x = ir_add(b, x,
             feed_forward(op, norms_first ? layer_norm(op, x, "norm_weight_2", "norm_bias_2") : x));
  result(op, norms_first ? x : layer_norm(op, x, "norm_weight_2", "norm_bias_2"));
}

static void lower_masked_softmax(Op *op) {
  Arg *self = arg(op, "self");
  int rank = self->shape.count, axis = wrap_axis(op, int_arg(op, "dim", -1), rank);
  require_dtype(op, arg(op, "mask"), TT_BOOL);
  REQUIRE_KIND(op, self->dtype, KIND_FLOAT);
  Value y = softmax_of(op->b, hide_masked(op, load_wide(op, self)), rank ? DIMS(axis) : NO_DIMS);
  result(op, ir_convert(op->b, y, self->dtype));
}

static void lower_masked_softmax_backward(Op *op) {
  Builder *b = op->b;
  Arg *grad_output = arg(op, "grad_output"), *output = arg(op, "output"), *mask = arg(op, "mask");
  int rank = output->shape.count, axis = wrap_axis(op, int_arg(op, "dim", -1), rank);
  require_shape(op, output, grad_output->shape);
  require_shape(op, mask, grad_output->shape);
  require_dtype(op, output, grad_output->dtype);
  require_dtype(op, mask, TT_BOOL);
  REQUIRE_KIND(op, output->dtype, KIND_FLOAT);
  Value grad = load_wide(op, grad_output), y = load_wide(op, output), is_hidden = load(op, mask);
  Value terms = replace_where(b, is_hidden, 0, ir_mul(b, grad, y));
  grad = ir_mul(b, y, ir_sub(b, grad, sum_keepdim(b, terms, rank ? DIMS(axis) : NO_DIMS)));
  result(op, ir_convert(b, replace_where(b, is_hidden, 0, grad), output->dtype));
}

/* From [N, L, 3 * E] to the scaled query, the key and the value, each [N, heads, L, depth]. */
static void lower_split_heads(Op *op) {
  Builder *b = op->b;
  Arg *packed = arg(op, "qkv"), *bias = arg(op, "qkv_bias");
  int64_t heads = int_arg(op, "num_heads", 0);
  Dims shape = packed->shape;
  REQUIRE(op, shape.count == 3 && heads > 0 && shape.at[2] % 3 == 0 && shape.at[2] / 3 % heads == 0,
          "`qkv` of size %s does not split into three parts of %" PRId64 " heads",
          dims_text(shape).text, heads);
  require_shape(op, bias, DIMS(shape.at[2]));
  require_dtype(op, bias, packed->dtype);
  REQUIRE_KIND(op, packed->dtype, KIND_FLOAT);
  int64_t width = shape.at[2] / 3, depth = width / heads;
  Value x = ir_convert(b, ir_add(b, load_wide(op, packed), load_wide(op, bias)), packed->dtype);
  for (int i = 0; i < 3; i++) {
    Value part = ir_narrow(b, x, 2, i * width, width);
    if (i == 0) part = times(b, part, 1 / sqrt((double)depth));
    part = ir_reshape(b, part, DIMS(shape.at[0], shape.at[1], heads, depth));
    result(op, ir_swap_axes(b, part, 1, 2));
  }
}

/* Whether no row of the mask has a true after a false. */
static void lower_is_left_aligned(Op *op) {
  Builder *b = op->b;
  Arg *padded = arg(op, "t"), *mask = arg(op, "mask");
  REQUIRE(op, padded->shape.count == 3, "Input should be a 3D tensor, N * L * D");
  require_dtype(op, mask, TT_BOOL);
  require_shape(op, mask, dims_slice(padded->shape, 0, 2));
  Value is_kept = load(op, mask);
  Value follows_kept = ir_narrow(b, ir_pad_axis(b, is_kept, ir_like(b, is_kept, 1), 1, 1, 0), 1, 0,
                                 mask->shape.at[1]);
  result_int(op, read_back(op, ir_reduce(b, PRIM_AND, ir_or(b, follows_kept, ir_not(b, is_kept)),
                                         DIMS(0, 1))));
}

const Rule transformer_rules[] = {
    {"_native_multi_head_attention", lower_attention},
    {"_transformer_encoder_layer_fwd", lower_encoder_layer},
    {"_masked_softmax", lower_masked_softmax},
    {"_masked_softmax_backward", lower_masked_softmax_backward},
    {"_transform_bias_rescale_qkv", lower_split_heads},
    {"_nested_tensor_from_mask_left_aligned", lower_is_left_aligned},
    {0},
};

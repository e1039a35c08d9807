/* Layer, group, batch and weight normalisation. Variances are taken about the mean, in a second
 * pass, because E[x^2] - E[x]^2 loses every digit when the mean is large. */
#include "ops/lib/layers.h"

static Value inverse_deviation(Op *op, Value variance) {
  return ir_rsqrt(op->b, plus(op->b, variance, fixed_arg(op, "eps", 0)));
}

/* The dtype of the parameters and statistics: the input's, or float32 beside a half input. */
static DType parameter_dtype(Op *op, const Arg *input) {
  static const char *const names[] = {"weight", "bias", "running_mean", "running_var"};
  DType dtype = TT_NO_DTYPE;
  for (int i = 0; i < COUNT_OF(names); i++) {
    Arg *parameter = arg(op, names[i]);
    if (!is_given(parameter)) continue;
    if (!dtype)
      dtype = parameter->dtype == dtype_opmath(input->dtype) ? parameter->dtype : input->dtype;
    require_dtype(op, parameter, dtype);
  }
  return dtype ? dtype : input->dtype;
}

/* A parameter or a saved statistic, ready to combine with x. */
static Value load_shaped(Op *op, const char *name, Value x, Dims shape) {
  Arg *tensor = arg(op, name);
  if (!is_given(tensor))
    return builder_fail(op->b, TT_RUNTIME_ERROR, "%s: %s must be defined", op->rule->name, name);
  if (dims_product(tensor->shape) != dims_product(shape))
    return builder_fail(op->b, TT_RUNTIME_ERROR,
                        "%s should contain %" PRId64 " elements not %" PRId64, name,
                        dims_product(shape), dims_product(tensor->shape));
  return ir_reshape(op->b, load_as(op, tensor, dtype_of(op->b, x)), shape);
}

static Value apply_weight(Op *op, Value x, Dims shape) {
  if (!is_given(arg(op, "weight"))) return x;
  return ir_mul(op->b, x, load_shaped(op, "weight", x, shape));
}

static Value apply_bias(Op *op, Value x, Dims shape) {
  if (!is_given(arg(op, "bias"))) return x;
  return ir_add(op->b, x, load_shaped(op, "bias", x, shape));
}

static void result_shaped(Op *op, Value x, Dims shape, DType dtype) {
  result(op, ir_convert(op->b, ir_reshape(op->b, x, shape), dtype));
}

/* The second and third results of a backward op: the gradients of the weight and the bias. */
static void result_parameter_grads(Op *op, Value weight_grad, Value bias_grad, Dims shape,
                                   DType dtype) {
  Value grads[] = {weight_grad, bias_grad};
  for (int i = 0; i < COUNT_OF(grads); i++)
    if (is_wanted(op, i + 1))
      result_shaped(op, grads[i], shape, dtype);
    else
      result_none(op);
}

static void result_input_grad(Op *op, Value grad, const Arg *input, TtMemoryFormat format) {
  if (is_wanted(op, 0))
    result_formatted(op, ir_convert(op->b, ir_reshape(op->b, grad, input->shape), input->dtype),
                     format);
  else
    result_none(op);
}

static Value load_grad(Op *op, const Arg *input) {
  Arg *grad = arg(op, "grad_out");
  require_shape(op, grad, input->shape);
  return load_as(op, grad, dtype_opmath(input->dtype));
}

/* ---- Layer norm ---- */

typedef struct LayerNorm {
  Arg *input;
  Dims shape, axes, outer_axes, statistic_shape;
  DType parameter_dtype;
} LayerNorm;

static void read_layer_norm(Op *op, LayerNorm *norm) {
  Arg *input = arg(op, "input");
  Dims shape = ints_arg(op, "normalized_shape");
  int rank = input->shape.count, first = rank - shape.count;
  *norm = (LayerNorm){input, shape};
  REQUIRE(op, shape.count >= 1,
          "Expected normalized_shape to be at least 1-dimensional, i.e., "
          "containing at least one element, but got normalized_shape = []");
  require_shape(op, arg(op, "weight"), shape);
  require_shape(op, arg(op, "bias"), shape);
  REQUIRE(op, first >= 0 && dims_equal(dims_slice(input->shape, first, rank), shape),
          "Given normalized_shape=%s, expected input with shape [*, %s, but got input of size%s",
          dims_text(shape).text, dims_text(shape).text + 1, dims_text(input->shape).text);
  REQUIRE_KIND(op, input->dtype, KIND_FLOAT);
  norm->axes = dims_range(first, rank);
  norm->outer_axes = dims_range(0, first);
  norm->statistic_shape =
      dims_concat(dims_slice(input->shape, 0, first), dims_filled(shape.count, 1));
  norm->parameter_dtype = parameter_dtype(op, input);
}

static void lower_layer_norm(Op *op) {
  Builder *b = op->b;
  LayerNorm norm;
  read_layer_norm(op, &norm);
  Value x = load_wide(op, norm.input);
  Value mean =
      dims_product(norm.shape) ? mean_keepdim(b, x, norm.axes) : sum_keepdim(b, x, norm.axes);
  Value centered = ir_sub(b, x, mean);
  Value rstd = inverse_deviation(op, mean_keepdim(b, square_of(b, centered), norm.axes));
  Value y = apply_bias(op, apply_weight(op, ir_mul(b, centered, rstd), norm.shape), norm.shape);
  result(op, ir_convert(b, y, norm.input->dtype));
  result(op, ir_convert(b, mean, norm.parameter_dtype));
  result(op, ir_convert(b, rstd, norm.parameter_dtype));
}

static void lower_layer_norm_backward(Op *op) {
  Builder *b = op->b;
  LayerNorm norm;
  read_layer_norm(op, &norm);
  Value x = load_wide(op, norm.input), grad = load_grad(op, norm.input);
  Value rstd = load_shaped(op, "rstd", x, norm.statistic_shape);
  Value normal = ir_mul(b, ir_sub(b, x, load_shaped(op, "mean", x, norm.statistic_shape)), rstd);
  Value weighted = apply_weight(op, grad, norm.shape);
  Value slope = mean_keepdim(b, ir_mul(b, weighted, normal), norm.axes);
  Value residual = ir_sub(b, ir_sub(b, weighted, mean_keepdim(b, weighted, norm.axes)),
                          ir_mul(b, normal, slope));
  result_input_grad(op, ir_mul(b, residual, rstd), norm.input, TT_CONTIGUOUS);
  result_parameter_grads(op, sum_keepdim(b, ir_mul(b, grad, normal), norm.outer_axes),
                         sum_keepdim(b, grad, norm.outer_axes), norm.shape, norm.parameter_dtype);
}

/* ---- Group norm. Groups are formed only of [N, C] sums, so that x is never reshaped. ---- */

typedef struct GroupNorm {
  Arg *input;
  Dims shape;                      /* [N, C, ...] */
  Dims plane_axes, plane_shape;    /* the axes after C, and [N, C, 1...] */
  Dims channel_shape, group_shape; /* [1, C, 1...] and [N, G, C / G] */
  Dims statistic_shape;            /* [N, G] */
  DType parameter_dtype;
} GroupNorm;

static void read_group_norm(Op *op, GroupNorm *norm) {
  Arg *input = arg(op, "input");
  int64_t batch = int_arg(op, "N", 0), channels = int_arg(op, "C", 0),
          groups = int_arg(op, "group", 1);
  Dims flat = DIMS(batch, channels, int_arg(op, "HxW", 0));
  *norm = (GroupNorm){input};
  REQUIRE(op, groups > 0, "Expected num groups to be greater than 0, got %" PRId64, groups);
  REQUIRE(op, channels % groups == 0,
          "Expected number of channels in input to be divisible by num_groups, but got input of "
          "shape %s and num_groups=%" PRId64,
          dims_text(input->shape).text, groups);
  REQUIRE(op,
          batch >= 0 && channels >= 0 && flat.at[2] >= 0 &&
              dims_product(flat) == dims_product(input->shape),
          "Expected input of shape %s to have N * C * HxW elements", dims_text(input->shape).text);
  require_shape(op, arg(op, "weight"), DIMS(channels));
  require_shape(op, arg(op, "bias"), DIMS(channels));
  REQUIRE_KIND(op, input->dtype, KIND_FLOAT);
  norm->shape =
      dims_equal(dims_slice(input->shape, 0, 2), DIMS(batch, channels)) ? input->shape : flat;
  norm->plane_axes = dims_range(2, norm->shape.count);
  norm->plane_shape = dims_concat(DIMS(batch, channels), dims_filled(norm->plane_axes.count, 1));
  norm->channel_shape = dims_replace(norm->plane_shape, 0, 1);
  norm->group_shape = DIMS(batch, groups, channels / groups);
  norm->statistic_shape = DIMS(batch, groups);
  norm->parameter_dtype = parameter_dtype(op, input);
}

/* From the sums over each plane to the mean over each group. */
static Value group_mean(Builder *b, const GroupNorm *norm, Value plane_sums) {
  Value sums = ir_reduce(b, PRIM_ADD, ir_reshape(b, plane_sums, norm->group_shape), DIMS(2));
  Dims members = dims_append(dims_pick(norm->shape, norm->plane_axes), norm->group_shape.at[2]);
  return over(b, sums, (double)dims_product(members));
}

static Value group_to_planes(Builder *b, const GroupNorm *norm, Value statistic) {
  return ir_reshape(b, ir_broadcast(b, statistic, norm->group_shape, DIMS(0, 1)),
                    norm->plane_shape);
}

static void lower_group_norm(Op *op) {
  Builder *b = op->b;
  GroupNorm norm;
  read_group_norm(op, &norm);
  Value x = ir_reshape(b, load_wide(op, norm.input), norm.shape);
  Value mean = group_mean(b, &norm, sum_keepdim(b, x, norm.plane_axes));
  Value centered = ir_sub(b, x, group_to_planes(b, &norm, mean));
  Value squares = sum_keepdim(b, square_of(b, centered), norm.plane_axes);
  Value rstd = inverse_deviation(op, group_mean(b, &norm, squares));
  Value scale = apply_weight(op, group_to_planes(b, &norm, rstd), norm.channel_shape);
  Value y = apply_bias(op, ir_mul(b, centered, scale), norm.channel_shape);
  result_as(op, ir_reshape(b, y, norm.input->shape), norm.input);
  result(op, ir_convert(b, mean, norm.parameter_dtype));
  result(op, ir_convert(b, rstd, norm.parameter_dtype));
}

static Value weighted_group_mean(Op *op, const GroupNorm *norm, Value plane_sums) {
  Value weighted = apply_weight(op, plane_sums, norm->channel_shape);
  return group_to_planes(op->b, norm, group_mean(op->b, norm, weighted));
}

static void lower_group_norm_backward(Op *op) {
  Builder *b = op->b;
  GroupNorm norm;
  read_group_norm(op, &norm);
  Value x = ir_reshape(b, load_wide(op, norm.input), norm.shape);
  Value grad = ir_reshape(b, load_grad(op, norm.input), norm.shape);
  Value mean = group_to_planes(b, &norm, load_shaped(op, "mean", x, norm.statistic_shape));
  Value rstd = group_to_planes(b, &norm, load_shaped(op, "rstd", x, norm.statistic_shape));
  Value normal = ir_mul(b, ir_sub(b, x, mean), rstd);
  Value sums = sum_keepdim(b, grad, norm.plane_axes);
  Value moments = sum_keepdim(b, ir_mul(b, grad, normal), norm.plane_axes);
  Value fitted = ir_add(b, weighted_group_mean(op, &norm, sums),
                        ir_mul(b, normal, weighted_group_mean(op, &norm, moments)));
  Value residual = ir_sub(b, apply_weight(op, grad, norm.channel_shape), fitted);
  result_input_grad(op, ir_mul(b, residual, rstd), norm.input, suggested_format(norm.input));
  result_parameter_grads(op, sum_keepdim(b, moments, DIMS(0)), sum_keepdim(b, sums, DIMS(0)),
                         DIMS(norm.shape.at[1]), norm.parameter_dtype);
}

/* ---- Batch norm ---- */

/* Flags: whether an op with no `training` argument trains, and whether it returns a `reserve`. */
enum { TRAINS = 1, HAS_RESERVE = 2 };

typedef struct BatchNorm {
  Arg *input;
  Dims axes, channel_shape, vector_shape; /* all but C; [1, C, 1...]; [C] */
  double count;
  DType parameter_dtype;
} BatchNorm;

static void read_batch_norm(Op *op, BatchNorm *norm) {
  Arg *input = arg(op, "input");
  int rank = input->shape.count;
  *norm = (BatchNorm){input};
  REQUIRE_AS(op, TT_INDEX_ERROR, rank >= 2,
             "batch norm expects an input of at least 2 dimensions, but got %d", rank);
  REQUIRE_KIND(op, input->dtype, KIND_FLOAT);
  REQUIRE_AS(op, TT_VALUE_ERROR,
             is_given(arg(op, "running_mean")) == is_given(arg(op, "running_var")),
             "running_mean and running_var must either both be None or neither be None");
  norm->axes = dims_complement(DIMS(1), rank);
  norm->vector_shape = DIMS(input->shape.at[1]);
  norm->channel_shape = dims_replace(dims_filled(rank, 1), 1, input->shape.at[1]);
  norm->count = (double)dims_product(dims_pick(input->shape, norm->axes));
  norm->parameter_dtype = parameter_dtype(op, input);
}

static double complement(double fraction) { return 1 - fraction; }

/* The momentum is a run-time value, since a cumulative average changes it at every step. */
static void update_running(Op *op, const char *name, Value observed) {
  Builder *b = op->b;
  Arg *running = arg(op, name), *momentum = arg(op, "momentum");
  if (!is_given(running)) return;
  DType dtype = dtype_of(b, observed);
  Value kept = ir_mul(b, load_shaped(op, name, observed, shape_of(b, observed)),
                      load_mapped(op, momentum, complement, dtype));
  Value updated = ir_add(b, kept, ir_mul(b, observed, load_as(op, momentum, dtype)));
  store_unmarked(op, running, ir_reshape(b, updated, running->shape));
}

/* Takes the batch's mean and biased variance, and moves the running ones towards them. */
static void observe_batch(Op *op, const BatchNorm *norm, Value x, Value *out_mean,
                          Value *out_variance) {
  Builder *b = op->b;
  *out_mean = mean_keepdim(b, x, norm->axes);
  Value centered = ir_sub(b, x, *out_mean);
  Value squares = sum_keepdim(b, square_of(b, centered), norm->axes);
  *out_variance = over(b, squares, norm->count);
  REQUIRE(op, dims_product(norm->input->shape) > 0,
          "input tensor must have at least one element, but got input_sizes = %s",
          dims_text(norm->input->shape).text);
  update_running(op, "running_mean", *out_mean);
  update_running(op, "running_var", over(b, squares, norm->count - 1));
}

static void lower_batch_norm(Op *op) {
  Builder *b = op->b;
  BatchNorm norm;
  read_batch_norm(op, &norm);
  ignore_args(op, "momentum");
  bool is_training = bool_arg(op, "training", op->rule->variant & TRAINS);
  Value x = load_wide(op, norm.input), mean, variance;
  if (is_training) {
    observe_batch(op, &norm, x, &mean, &variance);
  } else {
    mean = load_shaped(op, "running_mean", x, norm.channel_shape);
    variance = load_shaped(op, "running_var", x, norm.channel_shape);
  }
  Value rstd = inverse_deviation(op, variance);
  Value y = ir_mul(b, ir_sub(b, x, mean), apply_weight(op, rstd, norm.channel_shape));
  result_as(op, apply_bias(op, y, norm.channel_shape), norm.input);
  Value nothing = ir_full(b, norm.parameter_dtype, DIMS(0), 0);
  Dims saved_shape = is_training ? norm.vector_shape : DIMS(0);
  result_shaped(op, is_training ? mean : nothing, saved_shape, norm.parameter_dtype);
  result_shaped(op, is_training ? rstd : nothing, saved_shape, norm.parameter_dtype);
  if (op->rule->variant & HAS_RESERVE) result(op, ir_full(b, TT_U8, DIMS(0), 0));
}

static void lower_batch_norm_update_stats(Op *op) {
  BatchNorm norm;
  read_batch_norm(op, &norm);
  ignore_args(op, "momentum");
  Value mean, variance;
  observe_batch(op, &norm, load_wide(op, norm.input), &mean, &variance);
  result_shaped(op, mean, norm.vector_shape, norm.parameter_dtype);
  result_shaped(op, variance, norm.vector_shape, norm.parameter_dtype);
}

static void lower_batch_norm_backward(Op *op) {
  Builder *b = op->b;
  BatchNorm norm;
  read_batch_norm(op, &norm);
  ignore_args(op, "save_mean save_invstd save_var eps reserve");
  bool has_reserve = op->rule->variant & HAS_RESERVE;
  bool is_training = bool_arg(op, has_reserve ? "update" : "train", false);
  Value x = load_wide(op, norm.input), grad = load_grad(op, norm.input);
  Value mean = load_shaped(op, is_training ? "save_mean" : "running_mean", x, norm.channel_shape);
  Value rstd =
      is_training ? load_shaped(op, has_reserve ? "save_var" : "save_invstd", x, norm.channel_shape)
                  : inverse_deviation(op, load_shaped(op, "running_var", x, norm.channel_shape));
  Value centered = ir_sub(b, x, mean);
  Value bias_grad = sum_keepdim(b, grad, norm.axes);
  Value weight_grad = ir_mul(b, sum_keepdim(b, ir_mul(b, grad, centered), norm.axes), rstd);
  if (is_training) {
    Value slope = over(b, ir_mul(b, weight_grad, rstd), norm.count);
    grad = ir_sub(b, ir_sub(b, grad, over(b, bias_grad, norm.count)), ir_mul(b, centered, slope));
  }
  grad = ir_mul(b, grad, apply_weight(op, rstd, norm.channel_shape));
  result_input_grad(op, grad, norm.input, suggested_format(norm.input));
  result_parameter_grads(op, weight_grad, bias_grad, norm.vector_shape, norm.parameter_dtype);
}

/* ---- Batch norm in the steps between which SyncBatchNorm talks to its peers. PyTorch has these
 * for CUDA alone, so that is their specification. Statistics are never of a half type. ---- */

static void lower_batch_norm_stats(Op *op) {
  Builder *b = op->b;
  BatchNorm norm;
  read_batch_norm(op, &norm);
  Value mean, variance;
  observe_batch(op, &norm, load_wide(op, norm.input), &mean, &variance);
  Value rstd = inverse_deviation(op, variance);
  if (fixed_arg(op, "eps", 0) == 0) rstd = replace_where(b, is_equal_to(b, variance, 0), 0, rstd);
  result(op, ir_reshape(b, mean, norm.vector_shape));
  result(op, ir_reshape(b, rstd, norm.vector_shape));
}

/* How many elements of each channel each peer saw, as [peers, 1]. */
static Value load_counts(Op *op, Value means) {
  Dims shape = DIMS(size_of(op->b, means, 0), 1);
  if (has_parameter(op, "counts")) return load_shaped(op, "counts", means, shape);
  return ir_expand(op->b, load_as(op, arg(op, "count"), dtype_of(op->b, means)), shape);
}

/* A peer that saw nothing counts for nothing, whatever its statistics hold. */
static Value sum_over_peers(Builder *b, Value counts, Value x) {
  Value terms = keep_where(b, is_above(b, counts, 0), ir_mul(b, x, counts));
  return ir_reduce(b, PRIM_ADD, terms, DIMS(0));
}

static void lower_batch_norm_gather_stats(Op *op) {
  Builder *b = op->b;
  Arg *input = arg(op, "input"), *peer_means = arg(op, "mean");
  ignore_args(op, "momentum");
  REQUIRE(op, peer_means->shape.count == 2,
          "%s: expected `mean` to have a row for each process, but got size %s", op->rule->name,
          dims_text(peer_means->shape).text);
  require_shape(op, arg(op, "invstd"), peer_means->shape);
  REQUIRE_KIND(op, input->dtype, KIND_FLOAT);
  Value means = load_as(op, peer_means, dtype_opmath(input->dtype));
  Value counts = load_counts(op, means), total = ir_reduce(b, PRIM_ADD, counts, DIMS(0, 1));
  Value deviations = reciprocal_of(b, load_shaped(op, "invstd", means, peer_means->shape));
  Value variances = plus(b, square_of(b, deviations), -fixed_arg(op, "eps", 0));
  Value mean = ir_div(b, sum_over_peers(b, counts, means), total);
  Value squares =
      sum_over_peers(b, counts, ir_add(b, variances, square_of(b, ir_sub(b, means, mean))));
  update_running(op, "running_mean", mean);
  update_running(op, "running_var", ir_div(b, squares, plus(b, total, -1)));
  result(op, mean);
  result(op, inverse_deviation(op, ir_div(b, squares, total)));
}

static Value load_centered(Op *op, const BatchNorm *norm) {
  Value x = load_wide(op, norm->input);
  return ir_sub(op->b, x, load_shaped(op, "mean", x, norm->channel_shape));
}

static void lower_batch_norm_elemt(Op *op) {
  BatchNorm norm;
  read_batch_norm(op, &norm);
  ignore_args(op, "eps");
  Value centered = load_centered(op, &norm);
  Value rstd = load_shaped(op, "invstd", centered, norm.channel_shape);
  Value y = ir_mul(op->b, centered, apply_weight(op, rstd, norm.channel_shape));
  result_as(op, apply_bias(op, y, norm.channel_shape), norm.input);
}

static void lower_batch_norm_backward_reduce(Op *op) {
  Builder *b = op->b;
  BatchNorm norm;
  read_batch_norm(op, &norm);
  Value centered = load_centered(op, &norm), grad = load_grad(op, norm.input);
  Value sums = sum_keepdim(b, grad, norm.axes);
  Value moments = sum_keepdim(b, ir_mul(b, grad, centered), norm.axes);
  Value weight_grad = ir_mul(b, moments, load_shaped(op, "invstd", grad, norm.channel_shape));
  const struct {
    const char *flag;
    Value value;
    DType dtype;
  } parts[] = {{"input_g", sums, dtype_of(b, grad)},
               {"input_g", moments, dtype_of(b, grad)},
               {"weight_g", weight_grad, norm.parameter_dtype},
               {"bias_g", sums, norm.parameter_dtype}};
  for (int i = 0; i < COUNT_OF(parts); i++)
    if (bool_arg(op, parts[i].flag, false))
      result_shaped(op, parts[i].value, norm.vector_shape, parts[i].dtype);
    else
      result_none(op);
}

static void lower_batch_norm_backward_elemt(Op *op) {
  Builder *b = op->b;
  BatchNorm norm;
  read_batch_norm(op, &norm);
  Value centered = load_centered(op, &norm), grad = load_grad(op, norm.input);
  Value counts = ir_flatten(b, load_as(op, arg(op, "count"), dtype_of(b, grad)));
  Value share = reciprocal_of(b, ir_reduce(b, PRIM_ADD, counts, DIMS(0)));
  Value rstd = load_shaped(op, "invstd", grad, norm.channel_shape);
  Value offset = ir_mul(b, load_shaped(op, "sum_dy", grad, norm.channel_shape), share);
  Value moment = ir_mul(b, load_shaped(op, "sum_dy_xmu", grad, norm.channel_shape), share);
  Value slope = ir_mul(b, moment, square_of(b, rstd));
  Value residual = ir_sub(b, ir_sub(b, grad, offset), ir_mul(b, centered, slope));
  result_as(op, ir_mul(b, residual, apply_weight(op, rstd, norm.channel_shape)), norm.input);
}

/* ---- Weight norm ---- */

static Dims weight_norm_axes(Op *op, const Arg *direction, const Arg *magnitude) {
  require_dtype(op, magnitude, direction->dtype);
  return dims_complement(DIMS(axis_arg(op, "dim", direction->shape.count)), direction->shape.count);
}

static void lower_weight_norm(Op *op) {
  Builder *b = op->b;
  Arg *direction = arg(op, "v"), *magnitude = arg(op, "g");
  Dims axes = weight_norm_axes(op, direction, magnitude);
  REQUIRE_KIND(op, direction->dtype, KIND_FLOAT);
  Value v = load_wide(op, direction);
  Value norms = ir_sqrt(b, sum_keepdim(b, square_of(b, v), axes));
  Value scale = ir_div(b, load_shaped(op, "g", v, shape_of(b, norms)), norms);
  result(op, ir_convert(b, ir_mul(b, v, scale), direction->dtype));
  result(op, ir_reshape(b, norms, magnitude->shape));
}

static void lower_weight_norm_backward(Op *op) {
  Builder *b = op->b;
  Arg *direction = arg(op, "saved_v"), *magnitude = arg(op, "saved_g"), *grad_w = arg(op, "grad_w");
  Dims axes = weight_norm_axes(op, direction, magnitude);
  require_shape(op, grad_w, direction->shape);
  REQUIRE_KIND(op, direction->dtype, KIND_FLOAT);
  Value v = load_wide(op, direction), grad = load_as(op, grad_w, dtype_of(b, v));
  Value overlap = sum_keepdim(b, ir_mul(b, grad, v), axes);
  Value norms = load_shaped(op, "saved_norms", v, shape_of(b, overlap));
  Value magnitude_grad = ir_div(b, overlap, norms);
  Value scale = ir_div(b, load_shaped(op, "saved_g", v, shape_of(b, overlap)), norms);
  Value across = ir_sub(b, grad, ir_mul(b, v, ir_div(b, magnitude_grad, norms)));
  result(op, ir_convert(b, ir_mul(b, across, scale), direction->dtype));
  result_shaped(op, magnitude_grad, magnitude->shape, magnitude->dtype);
}

const Rule normalization_rules[] = {
    {"native_layer_norm", lower_layer_norm},
    {"native_layer_norm_backward", lower_layer_norm_backward},
    {"native_group_norm", lower_group_norm},
    {"native_group_norm_backward", lower_group_norm_backward},
    {"native_batch_norm", lower_batch_norm},
    {"_native_batch_norm_legit", lower_batch_norm},
    {"_native_batch_norm_legit_no_training", lower_batch_norm},
    {"_batch_norm_with_update", lower_batch_norm, TRAINS | HAS_RESERVE},
    {"_batch_norm_no_update", lower_batch_norm, HAS_RESERVE},
    {"batch_norm_update_stats", lower_batch_norm_update_stats},
    {"native_batch_norm_backward", lower_batch_norm_backward},
    {"batch_norm_backward", lower_batch_norm_backward, HAS_RESERVE},
    {"batch_norm_stats", lower_batch_norm_stats},
    {"batch_norm_gather_stats", lower_batch_norm_gather_stats},
    {"batch_norm_gather_stats_with_counts", lower_batch_norm_gather_stats},
    {"batch_norm_elemt", lower_batch_norm_elemt},
    {"batch_norm_backward_reduce", lower_batch_norm_backward_reduce},
    {"batch_norm_backward_elemt", lower_batch_norm_backward_elemt},
    {"_weight_norm_interface", lower_weight_norm},
    {"_weight_norm_interface_backward", lower_weight_norm_backward},
    {0},
};

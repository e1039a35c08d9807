/* Losses. A class is picked by comparing with an iota, which fuses with the softmax before it,
 * where a gather or a scatter would not. */
#include "ops/lib/chunks.h"
#include "ops/lib/layers.h"

typedef enum Reduction { REDUCE_NONE, REDUCE_MEAN, REDUCE_SUM } Reduction;

static Reduction reduction_arg(Op *op) { return (Reduction)int_arg(op, "reduction", REDUCE_MEAN); }

static Value sum_all(Builder *b, Value x) {
  return ir_reduce(b, PRIM_ADD, x, dims_range(0, rank_of(b, x)));
}

static Value reduce_losses(Op *op, Value losses) {
  Reduction reduction = reduction_arg(op);
  if (reduction == REDUCE_NONE) return losses;
  Value total = sum_all(op->b, losses);
  return reduction == REDUCE_MEAN ? over(op->b, total, (double)numel_of(op->b, losses)) : total;
}

/* The gradient of each of the losses of this shape, before they were reduced. */
static Value load_loss_grad(Op *op, Dims shape, DType dtype) {
  Arg *grad_output = arg(op, "grad_output");
  Dims joint;
  if (!dims_broadcast(grad_output->shape, shape, &joint) ||
      dims_product(joint) != dims_product(shape))
    return builder_fail(op->b, TT_RUNTIME_ERROR,
                        "%s: grad_output of size %s does not fit losses of size %s", op->rule->name,
                        dims_text(grad_output->shape).text, dims_text(shape).text);
  Value grad = load_as(op, grad_output, dtype);
  if (joint.count > shape.count)
    grad = ir_reshape(op->b, grad,
                      dims_slice(grad_output->shape, joint.count - shape.count, joint.count));
  return grad;
}

static Value unreduce_grad(Op *op, Dims shape, DType dtype) {
  Value grad = load_loss_grad(op, shape, dtype);
  return reduction_arg(op) == REDUCE_MEAN ? over(op->b, grad, (double)dims_product(shape)) : grad;
}

/* ---- Losses of each element against its target ---- */

typedef Value (*Formula)(Op *op, Value x, Value target);

typedef struct ElementLoss {
  Formula loss, slope;
} ElementLoss;

static Value squared_error(Op *op, Value x, Value target) {
  Value error = ir_sub(op->b, x, target);
  return square_of(op->b, error);
}

static Value squared_error_slope(Op *op, Value x, Value target) {
  return times(op->b, ir_sub(op->b, x, target), 2);
}

static Value clamp_magnitude(Builder *b, Value x, Value limit) {
  return ir_min(b, ir_max(b, x, ir_neg(b, limit)), limit);
}

static Value huber_delta(Op *op, Value x) {
  double delta = fixed_arg(op, "delta", 1);
  if (!(delta > 0))
    return builder_fail(op->b, TT_RUNTIME_ERROR,
                        "huber_loss does not support non-positive values for delta.");
  return ir_like(op->b, x, delta);
}

static Value huber(Op *op, Value x, Value target) {
  Builder *b = op->b;
  Value delta = huber_delta(op, x), distance = ir_abs(b, ir_sub(b, x, target));
  return ir_select(b, ir_lt(b, distance, delta), times(b, square_of(b, distance), 0.5),
                   ir_mul(b, delta, ir_sub(b, distance, times(b, delta, 0.5))));
}

static Value huber_slope(Op *op, Value x, Value target) {
  return clamp_magnitude(op->b, ir_sub(op->b, x, target), huber_delta(op, x));
}

static Value smooth_l1(Op *op, Value x, Value target) {
  Builder *b = op->b;
  double beta = fixed_arg(op, "beta", 1);
  if (!(beta >= 0))
    return builder_fail(b, TT_RUNTIME_ERROR,
                        "smooth_l1_loss does not support negative values for beta.");
  Value distance = ir_abs(b, ir_sub(b, x, target));
  return ir_select(b, ir_lt(b, distance, ir_like(b, x, beta)),
                   over(b, square_of(b, distance), 2 * beta), plus(b, distance, -0.5 * beta));
}

static Value smooth_l1_slope(Op *op, Value x, Value target) {
  Builder *b = op->b;
  return clamp_magnitude(b, over(b, ir_sub(b, x, target), fixed_arg(op, "beta", 1)),
                         ir_like(b, x, 1));
}

/* The CPU rounds the soft margin's steps, and so overflows in half types. */
static Value rounded_step(Op *op, Value x) {
  return ir_convert(op->b, ir_convert(op->b, x, arg(op, "self")->dtype), dtype_of(op->b, x));
}

static Value odds_against(Op *op, Value x, Value target) {
  return rounded_step(op, ir_exp(op->b, ir_neg(op->b, ir_mul(op->b, x, target))));
}

static Value soft_margin(Op *op, Value x, Value target) {
  return ir_log1p(op->b, odds_against(op, x, target));
}

static Value soft_margin_slope(Op *op, Value x, Value target) {
  Builder *b = op->b;
  Value odds = odds_against(op, x, target);
  return ir_neg(b, ir_div(b, rounded_step(op, ir_mul(b, target, odds)), plus(b, odds, 1)));
}

static void require_probabilities(Op *op, Value x, const char *name) {
  Builder *b = op->b;
  require_on_device(op, ir_and(b, ir_ge(b, x, ir_like(b, x, 0)), ir_le(b, x, ir_like(b, x, 1))),
                    TT_RUNTIME_ERROR, "all elements of %s should be between 0 and 1", name);
}

static Value binary_entropy(Op *op, Value x, Value target) {
  Builder *b = op->b;
  require_dtype(op, arg(op, "target"), arg(op, "self")->dtype);
  require_probabilities(op, x, "input");
  require_probabilities(op, target, "target");
  Value lowest = ir_like(b, x, -100);
  Value miss = ir_mul(b, plus(b, target, -1), ir_max(b, ir_log1p(b, ir_neg(b, x)), lowest));
  return ir_sub(b, miss, ir_mul(b, target, ir_max(b, ir_log(b, x), lowest)));
}

static Value binary_entropy_slope(Op *op, Value x, Value target) {
  Builder *b = op->b;
  return ir_div(b, ir_sub(b, x, target),
                ir_max(b, ir_mul(b, one_minus(b, x), x), ir_like(b, x, 1e-12F)));
}

static DType element_loss_dtype(Op *op) {
  return RESULT_TYPE(op, arg(op, "self"), arg(op, "target"));
}

static Value weighted_formula(Op *op, Formula formula) {
  Arg *self = arg(op, "self"), *target = arg(op, "target"), *weight = arg(op, "weight");
  DType wide = dtype_opmath(element_loss_dtype(op));
  BROADCAST_SHAPE(op, self, target, weight);
  Value values = formula(op, load_as(op, self, wide), load_as(op, target, wide));
  return is_given(weight) ? ir_mul(op->b, values, load_as(op, weight, wide)) : values;
}

static void lower_element_loss(Op *op) {
  DType dtype = element_loss_dtype(op);
  REQUIRE_KIND(op, dtype, KIND_FLOAT);
  Value losses = weighted_formula(op, ((const ElementLoss *)op->rule->data)->loss);
  result_elementwise(op, ir_convert(op->b, reduce_losses(op, losses), dtype));
}

static void lower_element_loss_backward(Op *op) {
  Builder *b = op->b;
  DType dtype = element_loss_dtype(op);
  REQUIRE_KIND(op, dtype, KIND_FLOAT);
  Value slopes = weighted_formula(op, ((const ElementLoss *)op->rule->data)->slope);
  Value grad = unreduce_grad(op, shape_of(b, slopes), dtype_of(b, slopes));
  result_elementwise(op, ir_convert(b, ir_mul(b, slopes, grad), dtype));
}

/* ---- Losses of scores against a class ---- */

typedef struct Classes {
  Arg *scores;
  int axis;
  Dims loss_shape; /* the scores' without the class axis */
  Value is_target; /* shaped as the scores */
  Value weights;   /* of each loss; zero where it is ignored */
  Value is_counted, is_valid;
} Classes;

static void read_classes(Op *op, Classes *classes) {
  Builder *b = op->b;
  Arg *scores = classes->scores, *weight = arg(op, "weight");
  REQUIRE_KIND(op, scores->dtype, KIND_FLOAT);
  require_dtype(op, weight, scores->dtype);
  Dims shape = scores->shape.count ? scores->shape : DIMS(1);
  int axis = classes->axis = shape.count > 1;
  int64_t count = shape.at[axis];
  REQUIRE(op,
          !is_given(weight) || (weight->shape.count <= 1 && dims_product(weight->shape) == count),
          "weight tensor should be defined either for all %" PRId64
          " classes or no classes but got weight tensor of shape: %s",
          count, dims_text(weight->shape).text);
  classes->loss_shape = dims_remove(shape, axis);
  Value target = ir_reshape(b, load_as(op, arg(op, "target"), TT_I64), classes->loss_shape);
  classes->is_counted = has_parameter(op, "ignore_index")
                            ? ir_ne(b, target, ir_int(b, TT_I64, int_arg(op, "ignore_index", 0)))
                            : ir_full(b, TT_BOOL, classes->loss_shape, 1);
  classes->is_valid = ir_or(b, is_between(b, target, 0, count), ir_not(b, classes->is_counted));
  Value chosen =
      ir_select(b, classes->is_counted, ir_convert(b, target, TT_I32), ir_int(b, TT_I32, -1));
  classes->is_target = ir_eq(b, ir_iota(b, TT_I32, shape, axis), ir_unsqueeze(b, chosen, axis));
  DType wide = dtype_opmath(scores->dtype);
  Value weights = is_given(weight) && count
                      ? ir_take(b, ir_flatten(b, load_as(op, weight, wide)), 0, chosen)
                      : ir_float(b, wide, 1);
  classes->weights = keep_where(b, classes->is_counted, weights);
}

static Value target_scores(Builder *b, const Classes *classes, Value scores) {
  return ir_reduce(b, PRIM_ADD, keep_where(b, classes->is_target, scores), DIMS(classes->axis));
}

enum { NLL_ROWS, NLL_IMAGES };

static void check_nll_rows(Op *op, Dims scores, Dims target) {
  REQUIRE(op, scores.count == 1 || scores.count == 2, "input tensor should be 1D or 2D");
  REQUIRE(op, target.count <= 1, "0D or 1D target tensor expected, multi-target not supported");
  if (scores.count == 1)
    REQUIRE_AS(op, TT_VALUE_ERROR, dims_product(target) == 1,
               "For 1D input, 1D target must have size 1, but got target size: %" PRId64,
               target.at[0]);
  else
    REQUIRE(op, dims_equal(target, DIMS(scores.at[0])), "size mismatch (got input: %s, target: %s)",
            dims_text(scores).text, dims_text(target).text);
}

static void read_nll(Op *op, Classes *classes) {
  Arg *scores = arg(op, "self"), *target = arg(op, "target");
  *classes = (Classes){scores};
  if (op->rule->variant == NLL_ROWS)
    check_nll_rows(op, scores->shape, target->shape);
  else
    REQUIRE(op,
            scores->shape.count == 4 && dims_equal(target->shape, dims_remove(scores->shape, 1)),
            "size mismatch (got input: %s , target: %s)", dims_text(scores->shape).text,
            dims_text(target->shape).text);
  REQUIRE(op, target->dtype == TT_I64 || target->dtype == TT_U8,
          "expected target dtype to be Long or Byte, but got %s", dtype_name(target->dtype));
  read_classes(op, classes);
}

static void lower_nll(Op *op) {
  Builder *b = op->b;
  Classes classes;
  read_nll(op, &classes);
  require_on_device(op, classes.is_valid, TT_INDEX_ERROR, "Target is out of bounds.");
  Value scores = target_scores(b, &classes, load_wide(op, classes.scores));
  Value losses = keep_where(b, classes.is_counted, ir_neg(b, ir_mul(b, scores, classes.weights)));
  Value total_weight = sum_all(b, classes.weights);
  Reduction reduction = reduction_arg(op);
  if (reduction != REDUCE_NONE) losses = sum_all(b, losses);
  if (reduction == REDUCE_MEAN) losses = ir_div(b, losses, total_weight);
  result(op, ir_convert(b, losses, classes.scores->dtype));
  result(op, ir_convert(b, rank_of(b, losses) ? ir_like(b, losses, 0) : total_weight,
                        classes.scores->dtype));
}

static void lower_nll_backward(Op *op) {
  Builder *b = op->b;
  Classes classes;
  read_nll(op, &classes);
  Arg *total_weight = arg(op, "total_weight");
  REQUIRE(op, dims_product(total_weight->shape) == 1,
          "expected total_weight to be a single element tensor, got: %s",
          dims_text(total_weight->shape).text);
  DType dtype = classes.scores->dtype, wide = dtype_opmath(dtype);
  Value grad = ir_neg(b, load_loss_grad(op, classes.loss_shape, wide));
  if (reduction_arg(op) == REDUCE_MEAN)
    grad = ir_div(b, grad, ir_reshape(b, load_as(op, total_weight, wide), NO_DIMS));
  grad = ir_convert(b, ir_mul(b, grad, classes.weights), dtype);
  result(op, keep_where(b, classes.is_target, ir_unsqueeze(b, grad, classes.axis)));
}

/* ---- Margin losses. Scores are [N, C], or one row of them. ---- */

static void check_margin_scores(Op *op, Dims scores) {
  REQUIRE(op, scores.count == 0 || (scores.count <= 2 && scores.at[scores.count - 1] > 0),
          "Expected non-empty vector or matrix with optional 0-dim batch size, but got: %s",
          dims_text(scores).text);
  require_dtype(op, arg(op, "target"), TT_I64);
}

/* By how much each wrong class comes within the margin of the right one. */
static void read_multi_margin(Op *op, Classes *classes, Value *out_violations) {
  Builder *b = op->b;
  Arg *scores = arg(op, "self"), *target = arg(op, "target"), *p = arg(op, "p");
  *classes = (Classes){scores};
  *out_violations = 0;
  REQUIRE(op, scalar_equals(op, p, 1) || scalar_equals(op, p, 2),
          "only p == 1 and p == 2 supported");
  check_margin_scores(op, scores->shape);
  int64_t rows = scores->shape.count == 2 ? scores->shape.at[0] : 1;
  REQUIRE(op, target->shape.count <= 1 && dims_product(target->shape) == rows,
          "inconsistent target size, expected %" PRId64 " but got %s", rows,
          dims_text(target->shape).text);
  read_classes(op, classes);
  require_on_device(op, classes->is_valid, TT_RUNTIME_ERROR, "target out of range");
  Value x = load_wide(op, scores);
  Value right = ir_unsqueeze(b, target_scores(b, classes, x), classes->axis);
  Value violations = ir_add(b, ir_sub(b, load_as(op, arg(op, "margin"), dtype_of(b, x)), right), x);
  *out_violations = keep_where(
      b, ir_and(b, ir_not(b, classes->is_target), is_above(b, violations, 0)), violations);
}

static void lower_multi_margin(Op *op) {
  Builder *b = op->b;
  Classes classes;
  Value violations;
  read_multi_margin(op, &classes, &violations);
  if (scalar_equals(op, arg(op, "p"), 2)) violations = square_of(b, violations);
  Value losses =
      ir_mul(b, ir_squeeze(b, mean_keepdim(b, violations, DIMS(classes.axis)), classes.axis),
             classes.weights);
  losses = ir_reshape(b, losses, arg(op, "target")->shape);
  result(op, ir_convert(b, reduce_losses(op, losses), classes.scores->dtype));
}

/* Scales each row's slopes by the gradient of its loss, a mean over the classes. */
static void result_margin_grad(Op *op, Value slopes) {
  Builder *b = op->b;
  Arg *scores = arg(op, "self");
  Value grad = unreduce_grad(op, dims_slice(shape_of(b, slopes), 0, rank_of(b, slopes) - 1),
                             dtype_of(b, slopes));
  grad = ir_mul(b, slopes,
                ir_unsqueeze(b, over(b, grad, (double)size_of(b, slopes, -1)), rank_of(b, grad)));
  result(op, ir_convert(b, ir_reshape(b, grad, scores->shape), scores->dtype));
}

static void lower_multi_margin_backward(Op *op) {
  Builder *b = op->b;
  Classes classes;
  Value violations;
  read_multi_margin(op, &classes, &violations);
  Value slopes =
      scalar_equals(op, arg(op, "p"), 2) ? times(b, violations, 2) : ir_sign(b, violations);
  slopes = ir_select(b, classes.is_target, ir_neg(b, sum_keepdim(b, slopes, DIMS(classes.axis))),
                     slopes);
  result_margin_grad(op, ir_mul(b, slopes, ir_unsqueeze(b, classes.weights, classes.axis)));
}

/* How often each class is listed among a row's targets, which end at the first negative one. */
static Value count_listed(Op *op, Dims shape, DType dtype) {
  Builder *b = op->b;
  Value targets = ir_reshape(b, load(op, arg(op, "target")), shape);
  require_on_device(op, is_between(b, targets, -1, shape.at[1]), TT_RUNTIME_ERROR,
                    "target is out of range");
  targets = ir_convert(b, targets, TT_I32);
  Value columns = ir_iota(b, TT_I32, shape, 1);
  Value ends = ir_reduce_keepdim(
      b, PRIM_MIN, replace_where(b, is_at_least(b, targets, 0), INT32_MAX, columns), DIMS(1));
  Value listed = replace_where(b, ir_ge(b, columns, ends), -1, targets);
  Value zeros = ir_full(b, dtype, shape, 0);
  return ir_put_along(b, PRIM_ADD, zeros, 1, listed, ir_full(b, dtype, shape, 1));
}

/* Both are [N, classes]. */
static void read_multilabel_margin(Op *op, Value *out_scores, Value *out_counts) {
  Builder *b = op->b;
  Arg *scores = arg(op, "self"), *target = arg(op, "target");
  *out_scores = *out_counts = 0;
  check_margin_scores(op, scores->shape);
  REQUIRE(op,
          scores->shape.count == 2 ? dims_equal(target->shape, scores->shape)
                                   : target->shape.count <= 1 &&
                                         dims_product(target->shape) == dims_product(scores->shape),
          "inconsistent target size: %s for input of size: %s", dims_text(target->shape).text,
          dims_text(scores->shape).text);
  REQUIRE_KIND(op, scores->dtype, KIND_FLOAT);
  Dims shape = dims_concat(dims_filled(2 - scores->shape.count, 1), scores->shape);
  *out_scores = ir_reshape(b, load_wide(op, scores), shape);
  *out_counts = count_listed(op, shape, dtype_of(b, *out_scores));
}

/* As [N, listed class, other class]. */
static Value pair_violations(Builder *b, Value x, Value counts) {
  Value is_listed = is_above(b, counts, 0);
  Value is_pair =
      ir_and(b, ir_unsqueeze(b, is_listed, 2), ir_not(b, ir_unsqueeze(b, is_listed, 1)));
  Value violations = ir_add(b, one_minus(b, ir_unsqueeze(b, x, 2)), ir_unsqueeze(b, x, 1));
  return keep_where(b, ir_and(b, is_pair, is_above(b, violations, 0)), violations);
}

static Chunks begin_samples(Builder *b, Value x, Value *total) {
  return chunks_begin(b, size_of(b, x, 0), size_of(b, x, 1) * size_of(b, x, 1), total, 1);
}

static void lower_multilabel_margin(Op *op) {
  Builder *b = op->b;
  Arg *scores = arg(op, "self");
  Value x, counts;
  read_multilabel_margin(op, &x, &counts);
  Value sums = ir_full(b, dtype_of(b, x), DIMS(size_of(b, x, 0)), 0);
  Chunks chunks = begin_samples(b, x, &sums);
  Value listed = chunk_take(&chunks, counts, 0);
  Value violations = pair_violations(b, chunk_take(&chunks, x, 0), listed);
  Value terms = ir_mul(b, violations, ir_unsqueeze(b, listed, 2));
  sums = chunk_put(&chunks, sums, 0, ir_reduce(b, PRIM_ADD, terms, DIMS(1, 2)));
  chunks_end(&chunks);
  Value losses = ir_reshape(b, over(b, sums, (double)size_of(b, counts, 1)),
                            dims_slice(scores->shape, 0, scores->shape.count - 1));
  result(op, ir_convert(b, reduce_losses(op, losses), scores->dtype));
  result(op, ir_convert(b, ir_reshape(b, is_above(b, counts, 0), arg(op, "target")->shape),
                        scores->dtype));
}

static void lower_multilabel_margin_backward(Op *op) {
  Builder *b = op->b;
  Value x, counts;
  read_multilabel_margin(op, &x, &counts);
  require_shape(op, arg(op, "is_target"), arg(op, "target")->shape);
  Value slopes = ir_full(b, dtype_of(b, x), shape_of(b, x), 0);
  Chunks chunks = begin_samples(b, x, &slopes);
  Value listed = chunk_take(&chunks, counts, 0);
  Value violations = pair_violations(b, chunk_take(&chunks, x, 0), listed);
  Value active = ir_mul(b, ir_sign(b, violations), ir_unsqueeze(b, listed, 2));
  Value as_other = ir_reduce(b, PRIM_ADD, active, DIMS(1));
  slopes =
      chunk_put(&chunks, slopes, 0, ir_sub(b, as_other, ir_reduce(b, PRIM_ADD, active, DIMS(2))));
  chunks_end(&chunks);
  result_margin_grad(op, slopes);
}

static const ElementLoss SQUARED_ERROR = {squared_error, squared_error_slope};
static const ElementLoss HUBER = {huber, huber_slope};
static const ElementLoss SMOOTH_L1 = {smooth_l1, smooth_l1_slope};
static const ElementLoss SOFT_MARGIN = {soft_margin, soft_margin_slope};
static const ElementLoss BINARY_ENTROPY = {binary_entropy, binary_entropy_slope};

const Rule loss_rules[] = {
    {"mse_loss", lower_element_loss, .data = &SQUARED_ERROR},
    {"mse_loss_backward", lower_element_loss_backward, .data = &SQUARED_ERROR},
    {"huber_loss", lower_element_loss, .data = &HUBER},
    {"huber_loss_backward", lower_element_loss_backward, .data = &HUBER},
    {"smooth_l1_loss", lower_element_loss, .data = &SMOOTH_L1},
    {"smooth_l1_loss_backward", lower_element_loss_backward, .data = &SMOOTH_L1},
    {"soft_margin_loss", lower_element_loss, .data = &SOFT_MARGIN},
    {"soft_margin_loss_backward", lower_element_loss_backward, .data = &SOFT_MARGIN},
    {"binary_cross_entropy", lower_element_loss, .data = &BINARY_ENTROPY},
    {"binary_cross_entropy_backward", lower_element_loss_backward, .data = &BINARY_ENTROPY},
    {"nll_loss_forward", lower_nll, NLL_ROWS},
    {"nll_loss_backward", lower_nll_backward, NLL_ROWS},
    {"nll_loss2d_forward", lower_nll, NLL_IMAGES},
    {"nll_loss2d_backward", lower_nll_backward, NLL_IMAGES},
    {"multi_margin_loss", lower_multi_margin},
    {"multi_margin_loss_backward", lower_multi_margin_backward},
    {"multilabel_margin_loss_forward", lower_multilabel_margin},
    {"multilabel_margin_loss_backward", lower_multilabel_margin_backward},
    {0},
};

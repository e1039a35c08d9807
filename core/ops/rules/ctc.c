/* Connectionist temporal classification (Graves et al., 2006). A target of L labels has 2L + 1
 * states, blanks and labels in turn, and one loop over time sums the paths through them. */
#include <math.h>

#include "ops/lib/layers.h"
#include "ops/lib/reducing.h"

typedef struct Ctc {
  Arg *log_probs;
  int64_t steps, batch, classes, blank;
  Value input_lengths, target_lengths; /* [N, 1] */
  Value states, labels;                /* [N, S] */
  Value emissions;                     /* [T, N, S] */
} Ctc;

static Value listed_lengths(Op *op, const char *name, int64_t limit, int64_t *out_longest) {
  int count = arg(op, name)->count;
  const int64_t *lengths = long_ints_arg(op, name);
  int32_t *narrow = SCRATCH(op, int32_t, count);
  if (!narrow) return 0;
  for (int i = 0; i < count; i++) {
    if (lengths[i] < 0 || lengths[i] > limit)
      return builder_fail(op->b, TT_RUNTIME_ERROR,
                          "Expected %s to have value at least 0 and at most %" PRId64
                          ", but got value %" PRId64,
                          name, limit, lengths[i]);
    if (lengths[i] > *out_longest) *out_longest = lengths[i];
    narrow[i] = (int32_t)lengths[i];
  }
  return ir_literal(op->b, TT_I32, DIMS(count, 1), narrow);
}

/* Lengths come as a list or as a tensor. `out_longest` receives a bound on them. */
static Value load_lengths(Op *op, const Ctc *ctc, const char *name, int64_t limit,
                          int64_t *out_longest) {
  Builder *b = op->b;
  Arg *lengths = arg(op, name);
  bool is_list = lengths->kind == TT_ARG_INTS;
  *out_longest = is_list ? 0 : limit;
  if ((is_list ? lengths->count : dims_product(lengths->shape)) != ctc->batch)
    return builder_fail(b, TT_RUNTIME_ERROR, "%s must be of size batch_size", name);
  if (is_list) return listed_lengths(op, name, limit, out_longest);
  if (!dtype_is(lengths->dtype, KIND_INTEGER))
    return builder_fail(b, TT_RUNTIME_ERROR, "%s must be integral", name);
  Value wide = ir_reshape(b, load_as(op, lengths, TT_I64), DIMS(ctc->batch, 1));
  require_on_device(op, is_between(b, wide, 0, limit + 1), TT_RUNTIME_ERROR,
                    "Expected %s to have value at least 0 and at most %" PRId64, name, limit);
  return ir_convert(b, wide, TT_I32);
}

/* The targets as [N, longest], from rows or from one concatenation. */
static Value padded_targets(Op *op, const Ctc *ctc, Arg *targets, int64_t longest) {
  Builder *b = op->b;
  Value all = load_as(op, targets, TT_I32);
  if (targets->shape.count == 2) return ir_narrow(b, all, 1, 0, longest);
  Value ends = scan(b, PRIM_ADD, ctc->target_lengths, 0);
  require_on_device(
      op, is_equal_to(b, ir_narrow(b, ends, 0, ctc->batch - 1, 1), (double)targets->shape.at[0]),
      TT_RUNTIME_ERROR, "Expected targets to have as many elements as target_lengths add up to");
  if (!longest) return ir_full(b, TT_I32, DIMS(ctc->batch, 0), 0);
  return ir_take(
      b, all, 0,
      ir_add(b, ir_sub(b, ends, ctc->target_lengths), ir_iota(b, TT_I32, DIMS(longest), 0)));
}

static Value last_states(Builder *b, const Ctc *ctc) { return times(b, ctc->target_lengths, 2); }

static Value labels_at_all_steps(Builder *b, const Ctc *ctc) {
  return ir_expand(b, ctc->labels, dims_insert(shape_of(b, ctc->labels), 0, ctc->steps));
}

static void find_states(Op *op, Ctc *ctc, Value targets) {
  Builder *b = op->b;
  Value blank = ir_int(b, TT_I32, ctc->blank);
  Dims shape = DIMS(ctc->batch, 2 * size_of(b, targets, 1) + 1);
  ctc->states = ir_iota(b, TT_I32, shape, 1);
  Value is_used = ir_le(b, ctc->states, last_states(b, ctc));
  Value labels = size_of(b, targets, 1)
                     ? ir_pad(b, targets, blank, DIMS(0, 1), DIMS(0, 1), DIMS(0, 1))
                     : blank;
  ctc->labels = ir_select(b, is_used, labels, blank);
  require_on_device(op, is_between(b, ctc->labels, 0, ctc->classes), TT_RUNTIME_ERROR,
                    "targets must be in label range");
  Value emissions = ir_take_along(b, load_wide(op, ctc->log_probs), 2, labels_at_all_steps(b, ctc));
  ctc->emissions = replace_where(b, ir_not(b, is_used), -INFINITY, emissions);
}

static void read_ctc(Op *op, Ctc *ctc) {
  Arg *log_probs = arg(op, "log_probs"), *targets = arg(op, "targets"),
      *alpha = arg(op, "log_alpha");
  Dims shape = log_probs->shape;
  *ctc = (Ctc){log_probs, shape.at[0], shape.at[1], shape.at[2], int_arg(op, "blank", 0)};
  REQUIRE(op, shape.count == 3 && dims_product(shape),
          "log_probs tensor must be 3-dimensional and not empty");
  REQUIRE_KIND(op, log_probs->dtype, KIND_FLOAT);
  REQUIRE(op, targets->dtype == TT_I64 || targets->dtype == TT_I32,
          "Expected targets to have scalar type Int or Long, but got %s",
          dtype_name(targets->dtype));
  REQUIRE(op,
          targets->shape.count == 1 ||
              (targets->shape.count == 2 && targets->shape.at[0] == ctc->batch),
          "Expected targets to be 1-dimensional, or to have a row for each batch item, but got %s",
          dims_text(targets->shape).text);
  REQUIRE(op, ctc->blank >= 0 && ctc->blank < ctc->classes, "blank must be in label range");
  int64_t longest, room = targets->shape.at[targets->shape.count - 1];
  ctc->input_lengths = load_lengths(op, ctc, "input_lengths", ctc->steps, &longest);
  ctc->target_lengths = load_lengths(op, ctc, "target_lengths", room, &longest);
  if (arg(op, "target_lengths")->kind != TT_ARG_INTS)
    longest = is_given(alpha)
                  ? alpha->shape.at[2] / 2
                  : read_back(op, ir_reduce(op->b, PRIM_MAX, ctc->target_lengths, DIMS(0, 1)));
  REQUIRE(op, longest >= 0 && longest <= room,
          "Expected target_lengths to have value at most %" PRId64, room);
  find_states(op, ctc, padded_targets(op, ctc, targets, longest));
}

/* Each state's neighbour `distance` before it. */
static Value shifted(Builder *b, Value x, int64_t distance, double filler) {
  int64_t count = size_of(b, x, 1);
  if (distance >= count || -distance >= count)
    return ir_full(b, dtype_of(b, x), shape_of(b, x), filler);
  return ir_pad_axis(b, x, ir_like(b, x, filler), 1, distance, -distance);
}

static Value log_sum_of_three(Builder *b, Value x, Value y, Value z) {
  Value peak = ir_max(b, x, ir_max(b, y, z));
  peak = keep_where(b, differs_from(b, peak, -INFINITY), peak);
  Value sum = ir_add(b, ir_add(b, ir_exp(b, ir_sub(b, x, peak)), ir_exp(b, ir_sub(b, y, peak))),
                     ir_exp(b, ir_sub(b, z, peak)));
  return ir_add(b, ir_log(b, sum), peak);
}

/* The log-probability, as [T, N, S], of the paths that reach each state from the start
 * (direction 1) or from the end (-1). Outside its own length a sequence stands still. */
static Value sum_paths(Builder *b, const Ctc *ctc, int64_t direction) {
  Value zero = ir_int(b, TT_I32, 0);
  Value is_origin = ir_eq(b, ctc->states, direction > 0 ? zero : last_states(b, ctc));
  Value cannot_skip = ir_eq(b, ctc->labels, shifted(b, ctc->labels, 2 * direction, -1));
  Dims shape = shape_of(b, ctc->emissions);
  Value carried[] = {replace_where(b, is_origin, 0, ir_like(b, ctc->emissions, -INFINITY)),
                     ir_full(b, dtype_of(b, ctc->emissions), shape, 0)};
  Loop loop = ir_for(b, ctc->steps, carried, 2);
  Value time = direction > 0 ? loop.step : ir_sub(b, ir_int(b, TT_I32, ctc->steps - 1), loop.step);
  Value starts[] = {time, zero, zero}, paths = carried[0];
  Value emitted =
      ir_squeeze(b, ir_dynamic_slice(b, ctc->emissions, starts, dims_replace(shape, 0, 1)), 0);
  Value skipping =
      replace_where(b, cannot_skip, -INFINITY, shifted(b, paths, 2 * direction, -INFINITY));
  Value arriving = log_sum_of_three(b, paths, shifted(b, paths, direction, -INFINITY), skipping);
  carried[0] =
      ir_select(b, ir_lt(b, time, ctc->input_lengths), ir_add(b, arriving, emitted), paths);
  carried[1] = ir_dynamic_update(b, carried[1], ir_unsqueeze(b, carried[0], 0), starts);
  ir_end_for(b, &loop);
  return carried[1];
}

static void lower_ctc(Op *op) {
  Builder *b = op->b;
  Ctc ctc;
  ignore_args(op, "zero_infinity");
  read_ctc(op, &ctc);
  if (builder_failed(b)) return;
  Value alpha = sum_paths(b, &ctc, 1);
  Value last = ir_squeeze(b, ir_narrow(b, alpha, 0, ctc.steps - 1, 1), 0);
  Value endings = log_sum_of_exps(b, last, shifted(b, last, 1, -INFINITY));
  Value likelihood = ir_reduce(
      b, PRIM_ADD, keep_where(b, ir_eq(b, ctc.states, last_states(b, &ctc)), endings), DIMS(1));
  result(op, ir_convert(b, ir_neg(b, likelihood), ctc.log_probs->dtype));
  result(op, ir_convert(b, ir_swap_axes(b, alpha, 0, 1), ctc.log_probs->dtype));
}

static void lower_ctc_backward(Op *op) {
  Builder *b = op->b;
  Ctc ctc;
  read_ctc(op, &ctc);
  Arg *grad = arg(op, "grad"), *losses = arg(op, "neg_log_likelihood"),
      *alpha = arg(op, "log_alpha");
  require_shape(op, grad, DIMS(ctc.batch));
  require_shape(op, losses, DIMS(ctc.batch));
  require_shape(op, alpha, DIMS(ctc.batch, ctc.steps, size_of(b, ctc.states, 1)));
  if (builder_failed(b)) return;
  Value log_probs = load_wide(op, ctc.log_probs);
  DType wide = dtype_of(b, log_probs);
  Value loss = ir_unsqueeze(b, load_as(op, losses, wide), 1);
  Value through =
      ir_add(b, ir_swap_axes(b, load_as(op, alpha, wide), 0, 1), sum_paths(b, &ctc, -1));
  Value occupancy = ir_exp(b, ir_sub(b, ir_add(b, through, loss), ctc.emissions));
  occupancy = keep_where(b, ir_le(b, ctc.states, last_states(b, &ctc)), occupancy);
  Value slopes = ir_put_along(b, PRIM_ADD, ir_exp(b, log_probs), 2, labels_at_all_steps(b, &ctc),
                              ir_neg(b, occupancy));
  Value is_impossible = is_equal_to(b, loss, INFINITY);
  slopes = ir_mul(b, slopes, ir_unsqueeze(b, load_as(op, grad, wide), 1));
  slopes = replace_where(b, is_impossible, bool_arg(op, "zero_infinity", false) ? 0 : NAN, slopes);
  slopes = keep_where(b, ir_lt(b, positions_along(b, ctc.steps, 0, 3), ctc.input_lengths), slopes);
  result(op, ir_convert(b, slopes, ctc.log_probs->dtype));
}

const Rule ctc_rules[] = {
    {"_ctc_loss", lower_ctc},
    {"_ctc_loss_backward", lower_ctc_backward},
    {0},
};

/* Fused optimizers and loss scaling. Every hyperparameter is a run-time value, so a schedule
 * compiles nothing. */
#include "ops/lib/lists.h"
#include "ops/lib/maths.h"

/* ---- What the optimizers share ---- */

typedef struct Step {
  Op *op;
  Arg *parameters, *gradients;
  DType dtype; /* of the arithmetic */
  Value lr;
  Value decay;      /* zero if there is none */
  Value grad_scale; /* zero if there is none */
  Value is_skipped; /* zero if no step is ever skipped */
  bool maximizes;
} Step;

static double complement(double number) { return 1 - number; }

static void require_one_element(Op *op, const Arg *tensor) {
  REQUIRE(op, dims_product(tensor->shape) == 1, "%s must be a 1-element tensor.", tensor->name);
}

/* A number, or a tensor of one element, as a scalar. Zero if it is absent. */
static Value load_single(Op *op, Arg *argument, DType dtype) {
  if (!is_given(argument)) return 0;
  require_one_element(op, argument);
  return ir_reshape(op->b, load_as(op, argument, dtype), NO_DIMS);
}

static Value setting(const Step *step, const char *name) {
  return load_single(step->op, arg(step->op, name), step->dtype);
}

static Value mapped_setting(const Step *step, const char *name, double (*map)(double)) {
  return load_mapped(step->op, arg(step->op, name), map, step->dtype);
}

static void check_state(Op *op, const Arg *parameters, const Arg *state) {
  require_list_length(op, state, parameters->count);
  for (int i = 0; i < state->count && !builder_failed(op->b); i++) {
    const Arg *parameter = &parameters->items[i];
    REQUIRE_KIND(op, parameter->dtype, KIND_FLOAT);
    REQUIRE(op, dims_equal(state->items[i].shape, parameter->shape),
            "%s: %s[%d] has shape %s, but its parameter has shape %s", op->name, state->name, i,
            dims_text(state->items[i].shape).text, dims_text(parameter->shape).text);
  }
}

/* A list with a tensor like each parameter. */
static Arg *state_list(const Step *step, const char *name) {
  Arg *state = arg(step->op, name);
  check_state(step->op, step->parameters, state);
  return state;
}

static Step begin_step(Op *op) {
  Step step = {.op = op, .parameters = arg(op, "self"), .dtype = TT_F32};
  for (int i = 0; i < step.parameters->count; i++) {
    if (step.parameters->items[i].dtype == TT_F64) step.dtype = TT_F64;
  }
  step.gradients = state_list(&step, "grads");
  step.lr = setting(&step, "lr");
  if (!scalar_equals(op, arg(op, "weight_decay"), 0)) step.decay = setting(&step, "weight_decay");
  step.grad_scale = setting(&step, "grad_scale");
  Value found_inf = setting(&step, "found_inf");
  if (found_inf) step.is_skipped = is_equal_to(op->b, found_inf, 1);
  step.maximizes = bool_arg(op, "maximize", false);
  return step;
}

static Value load_item(const Step *step, Arg *list, int i) {
  return load_as(step->op, &list->items[i], step->dtype);
}

static void store_item(const Step *step, Arg *list, int i, Value value) {
  Op *op = step->op;
  Arg *tensor = &list->items[i];
  value = ir_convert(op->b, value, tensor->dtype);
  if (step->is_skipped) value = ir_select(op->b, step->is_skipped, load(op, tensor), value);
  store(op, tensor, value);
}

/* Unscales the gradient in place, and gives the direction of ascent of what is minimised. */
static Value take_gradient(const Step *step, int i) {
  Builder *b = step->op->b;
  builder_next_member(b);
  Value gradient = load_item(step, step->gradients, i);
  if (step->grad_scale) {
    gradient = ir_div(b, gradient, step->grad_scale);
    store_item(step, step->gradients, i, gradient);
  }
  if (step->maximizes) gradient = ir_neg(b, gradient);
  if (!step->decay) return gradient;
  return ir_add(b, gradient, ir_mul(b, load_item(step, step->parameters, i), step->decay));
}

/* What derives from the step counts is computed for this many at once. */
enum { COUNTS_AT_ONCE = 32 };

/* Those from `first` on, as one vector. */
static Value load_step_counts(const Step *step, int first) {
  Op *op = step->op;
  Arg *counts = arg(op, "state_steps");
  require_list_length(op, counts, step->parameters->count);
  builder_next_member(op->b);
  Value parts[COUNTS_AT_ONCE];
  int count = 0;
  for (int i = first; i < counts->count && count < COUNTS_AT_ONCE; i++) {
    require_one_element(op, &counts->items[i]);
    parts[count++] = ir_reshape(op->b, load_item(step, counts, i), DIMS(1));
  }
  return builder_failed(op->b) ? 0 : ir_concat(op->b, parts, count, 0);
}

static void unpack(Builder *b, Value vector, Value out_elements[COUNTS_AT_ONCE]) {
  for (int i = 0; i < numel_of(b, vector); i++)
    out_elements[i] = ir_reshape(b, ir_narrow(b, vector, 0, i, 1), NO_DIMS);
}

/* ---- The optimizers ---- */

enum { COUPLED_DECAY, DECOUPLED_DECAY };

/* 1 - beta^count. PyTorch uses float64; in this form float32 loses nothing to cancellation. */
static Value bias_correction(const Step *step, const char *beta, Value counts) {
  Builder *b = step->op->b;
  return ir_neg(b, ir_expm1(b, ir_mul(b, counts, mapped_setting(step, beta, log))));
}

typedef struct Adam {
  Step step;
  Arg *means, *squares, *peaks; /* the last only for AMSGrad */
  Value shrinkage;              /* zero if there is none */
  Value mean_rate, square_rate, beta2, eps;
} Adam;

static Adam begin_adam(Op *op, bool decouples_decay) {
  Adam adam = {begin_step(op)};
  Step *step = &adam.step;
  adam.means = state_list(step, "exp_avgs");
  adam.squares = state_list(step, "exp_avg_sqs");
  if (bool_arg(op, "amsgrad", false)) adam.peaks = state_list(step, "max_exp_avg_sqs");
  ignore_args(op, "max_exp_avg_sqs");
  if (decouples_decay && step->decay) {
    adam.shrinkage = one_minus(op->b, ir_mul(op->b, step->lr, step->decay));
    step->decay = 0;
  }
  adam.mean_rate = mapped_setting(step, "beta1", complement);
  adam.square_rate = mapped_setting(step, "beta2", complement);
  adam.beta2 = setting(step, "beta2");
  adam.eps = setting(step, "eps");
  return adam;
}

static void update_adam(const Adam *adam, int i, Value step_size, Value root_correction) {
  const Step *step = &adam->step;
  Builder *b = step->op->b;
  Value gradient = take_gradient(step, i);
  Value mean = load_item(step, adam->means, i);
  mean = ir_add(b, mean, ir_mul(b, adam->mean_rate, ir_sub(b, gradient, mean)));
  store_item(step, adam->means, i, mean);
  Value square = ir_add(b, ir_mul(b, load_item(step, adam->squares, i), adam->beta2),
                        ir_mul(b, ir_mul(b, adam->square_rate, gradient), gradient));
  store_item(step, adam->squares, i, square);
  if (adam->peaks) {
    square = ir_max(b, load_item(step, adam->peaks, i), square);
    store_item(step, adam->peaks, i, square);
  }
  Value spread = ir_add(b, ir_mul(b, ir_sqrt(b, square), root_correction), adam->eps);
  Value change = ir_div(b, ir_mul(b, step_size, mean), spread);
  Value parameter = load_item(step, step->parameters, i);
  if (adam->shrinkage) parameter = ir_mul(b, parameter, adam->shrinkage);
  store_item(step, step->parameters, i, ir_sub(b, parameter, change));
}

static void lower_fused_adam(Op *op) {
  Builder *b = op->b;
  Adam adam = begin_adam(op, op->rule->variant == DECOUPLED_DECAY);
  const Step *step = &adam.step;
  Value step_sizes[COUNTS_AT_ONCE] = {0}, root_corrections[COUNTS_AT_ONCE] = {0};
  for (int i = 0; i < step->parameters->count && !builder_failed(b); i++) {
    if (i % COUNTS_AT_ONCE == 0) {
      Value counts = load_step_counts(step, i);
      unpack(b, ir_div(b, step->lr, bias_correction(step, "beta1", counts)), step_sizes);
      unpack(b, ir_rsqrt(b, bias_correction(step, "beta2", counts)), root_corrections);
    }
    update_adam(&adam, i, step_sizes[i % COUNTS_AT_ONCE], root_corrections[i % COUNTS_AT_ONCE]);
  }
}

/* For parameters that share one step count, which the host keeps. See _optimizers.py. */
static void lower_adam_step(Op *op) {
  Adam adam = begin_adam(op, bool_arg(op, "decoupled_weight_decay", false));
  Value step_size = setting(&adam.step, "step_size");
  Value root_correction = setting(&adam.step, "root_correction");
  for (int i = 0; i < adam.step.parameters->count && !builder_failed(op->b); i++)
    update_adam(&adam, i, step_size, root_correction);
}

static void descend(const Step *step, int i, Value change) {
  Value parameter = load_item(step, step->parameters, i);
  store_item(step, step->parameters, i, ir_sub(step->op->b, parameter, change));
}

/* Updates the velocity, and gives the direction to move against. */
static Value accelerate(const Step *step, Arg *velocities, int i, Value gradient) {
  Op *op = step->op;
  Builder *b = op->b;
  Value momentum = setting(step, "momentum");
  Value velocity = gradient;
  if (!bool_arg(op, "is_first_step", false)) {
    velocity = ir_add(b, ir_mul(b, load_item(step, velocities, i), momentum),
                      ir_mul(b, gradient, mapped_setting(step, "dampening", complement)));
  }
  store_item(step, velocities, i, velocity);
  if (!bool_arg(op, "nesterov", false)) return velocity;
  return ir_add(b, gradient, ir_mul(b, momentum, velocity));
}

static void lower_sgd(Op *op) {
  Step step = begin_step(op);
  ignore_args(op, "momentum_buffer_list dampening nesterov is_first_step");
  bool has_momentum = !scalar_equals(op, arg(op, "momentum"), 0);
  Arg *velocities = has_momentum ? state_list(&step, "momentum_buffer_list") : NULL;
  for (int i = 0; i < step.parameters->count && !builder_failed(op->b); i++) {
    Value direction = take_gradient(&step, i);
    if (velocities) direction = accelerate(&step, velocities, i, direction);
    descend(&step, i, ir_mul(op->b, step.lr, direction));
  }
}

static void lower_adagrad(Op *op) {
  Builder *b = op->b;
  Step step = begin_step(op);
  Arg *sums = state_list(&step, "state_sums");
  Value eps = setting(&step, "eps"), decay = setting(&step, "lr_decay"),
        rates[COUNTS_AT_ONCE] = {0};
  for (int i = 0; i < step.parameters->count && !builder_failed(b); i++) {
    if (i % COUNTS_AT_ONCE == 0) {
      Value slowing = ir_mul(b, plus(b, load_step_counts(&step, i), -1), decay);
      unpack(b, ir_div(b, step.lr, plus(b, slowing, 1)), rates);
    }
    Value gradient = take_gradient(&step, i);
    Value sum = ir_add(b, load_item(&step, sums, i), square_of(b, gradient));
    store_item(&step, sums, i, sum);
    Value spread = ir_add(b, ir_sqrt(b, sum), eps);
    descend(&step, i, ir_div(b, ir_mul(b, rates[i % COUNTS_AT_ONCE], gradient), spread));
  }
}

/* ---- GradScaler ---- */

static void require_dtype(Op *op, const Arg *tensor, DType dtype) {
  REQUIRE(op, tensor->dtype == dtype, "%s must be %s tensor.", tensor->name,
          dtype == TT_F32 ? "a float" : "an int");
}

static Value load_scaler_state(Op *op, const char *name, DType dtype) {
  require_dtype(op, arg(op, name), dtype);
  return load_single(op, arg(op, name), dtype);
}

static void lower_unscale(Op *op) {
  Builder *b = op->b;
  Arg *gradients = arg(op, "self");
  Value inverse_scale = load_scaler_state(op, "inv_scale", TT_F32);
  Value found_inf = load_scaler_state(op, "found_inf", TT_F32);
  Value is_all_finite = ir_int(b, TT_BOOL, true);
  for (int i = 0; i < gradients->count; i++) {
    Arg *gradient = &gradients->items[i];
    REQUIRE_KIND(op, gradient->dtype, KIND_FLOAT);
    builder_next_member(b);
    Value x = load_as(op, gradient, dtype_opmath(gradient->dtype));
    Value is_finite = ir_reduce(b, PRIM_AND, ir_is_finite(b, x), dims_range(0, rank_of(b, x)));
    is_all_finite = ir_and(b, is_all_finite, is_finite);
    store(op, gradient, ir_mul(b, x, ir_convert(b, inverse_scale, dtype_of(b, x))));
  }
  store(op, arg(op, "found_inf"), ir_select(b, is_all_finite, found_inf, ir_float(b, TT_F32, 1)));
}

static void lower_update_scale(Op *op) {
  Builder *b = op->b;
  Value scale = load_scaler_state(op, "self", TT_F32);
  Value streak = plus(b, load_scaler_state(op, "growth_tracker", TT_I32), 1);
  Value overflowed = differs_from(b, load_scaler_state(op, "found_inf", TT_F32), 0);
  Value is_due = is_equal_to(b, streak, (double)int_arg(op, "growth_interval", 0));
  Value larger = ir_mul(b, scale, load_as(op, arg(op, "scale_growth_factor"), TT_F32));
  Value smaller = ir_mul(b, scale, load_as(op, arg(op, "scale_backoff_factor"), TT_F32));
  Value grows = ir_and(b, is_due, ir_is_finite(b, larger));
  store(op, arg(op, "self"), ir_select(b, overflowed, smaller, ir_select(b, grows, larger, scale)));
  store(op, arg(op, "growth_tracker"), replace_where(b, ir_or(b, overflowed, is_due), 0, streak));
}

const Rule optimizer_rules[] = {
    {"_fused_adam", lower_fused_adam, COUPLED_DECAY},
    {"_fused_adamw", lower_fused_adam, DECOUPLED_DECAY},
    {"torchtpu::adam_step", lower_adam_step},
    {"_fused_sgd", lower_sgd},
    {"_fused_adagrad", lower_adagrad},
    {"_amp_foreach_non_finite_check_and_unscale", lower_unscale},
    {"_amp_update_scale", lower_update_scale},
    {0},
};

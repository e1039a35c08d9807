/* One direction of one layer of a recurrent network, as a loop on the device, so that the program
 * does not grow with the sequence. See python/torch_tpu/_ops/_recurrent.py.
 *
 * `inputs` are the input's products, as [time, batch, gates * hidden], and `states` are [1 or 2,
 * batch, hidden]. Where `is_active` is false, a sequence's states stand still. For each step, the
 * workspace holds what its cell saved. */
#include "ops/lib/cells.h"
#include "ops/lib/layers.h"

typedef struct Layer {
  const RecurrentCell *cell;
  int64_t steps, batch, hidden;
  DType dtype, wide;
  bool is_reversed;
  Value weight, is_active;
} Layer;

static void read_layer(Op *op, const Arg *sequence, Layer *layer) {
  static const RecurrentCell *const cells[] = {&lstm_cell, &gru_cell, &tanh_cell, &relu_cell};
  Arg *weight = arg(op, "weight"), *states = arg(op, "states"), *is_active = arg(op, "is_active");
  *layer = (Layer){NULL,
                   sequence->shape.at[0],
                   sequence->shape.at[1],
                   weight->shape.at[1],
                   weight->dtype,
                   dtype_opmath(weight->dtype),
                   bool_arg(op, "reverse", false)};
  for (int i = 0; i < COUNT_OF(cells); i++)
    if (string_arg_is(op, "mode", cells[i]->mode)) layer->cell = cells[i];
  REQUIRE(op, layer->cell, "Unrecognized RNN mode: %s", string_arg(op, "mode", ""));
  REQUIRE(op, sequence->shape.count == 3 && layer->steps > 0,
          "Expected sequence length to be larger than 0 in RNN");
  REQUIRE_KIND(op, layer->dtype, KIND_FLOAT);
  require_shape(op, weight, DIMS(layer->cell->gates * layer->hidden, layer->hidden));
  require_shape(op, states, DIMS(layer->cell->states, layer->batch, layer->hidden));
  require_dtype(op, states, layer->dtype);
  require_dtype(op, sequence, layer->dtype);
  layer->weight = load(op, weight);
  if (!is_given(is_active)) return;
  require_shape(op, is_active, DIMS(layer->steps, layer->batch, 1));
  layer->is_active = load_as(op, is_active, TT_BOOL);
}

static Dims sequence_shape(const Layer *layer, int parts) {
  return DIMS(layer->steps, layer->batch, parts * layer->hidden);
}

static Value load_sequence(Op *op, const Layer *layer, const char *name, int parts) {
  require_shape(op, arg(op, name), sequence_shape(layer, parts));
  return load(op, arg(op, name));
}

static Value time_at(Builder *b, const Layer *layer, const Loop *loop, bool goes_down) {
  return goes_down ? ir_sub(b, ir_int(b, TT_I32, layer->steps - 1), loop->step) : loop->step;
}

static Value take_step(Builder *b, Value sequence, Value time) {
  Value zero = ir_int(b, TT_I32, 0), starts[] = {time, zero, zero};
  Dims window = dims_replace(shape_of(b, sequence), 0, 1);
  return ir_squeeze(b, ir_dynamic_slice(b, sequence, starts, window), 0);
}

static Value put_step(Builder *b, Value sequence, Value time, const Value *parts, int count) {
  Value zero = ir_int(b, TT_I32, 0), starts[] = {time, zero, zero};
  Value row = ir_convert(b, ir_concat(b, parts, count, 1), dtype_of(b, sequence));
  return ir_dynamic_update(b, sequence, ir_unsqueeze(b, row, 0), starts);
}

static Value if_active(Builder *b, const Layer *layer, Value time, Value x, Value otherwise) {
  if (!layer->is_active) return x;
  return ir_select(b, take_step(b, layer->is_active, time), x, otherwise);
}

/* Over the same axis of both, which the CPU does fastest for a few rows. The operands have the
 * layer's dtype, and the sum is wide. */
static Value product(Builder *b, const Layer *layer, Value left, Value right, int axis) {
  DotAxes axes = {.left_contracted = DIMS(axis), .right_contracted = DIMS(axis)};
  return ir_dot(b, ir_convert(b, left, layer->dtype), right, &axes, layer->wide);
}

static void unstack_states(Builder *b, const Layer *layer, Value stacked, Value *out_states) {
  for (int i = 0; i < layer->cell->states; i++)
    out_states[i] = ir_convert(b, ir_squeeze(b, ir_narrow(b, stacked, 0, i, 1), 0), layer->wide);
}

static void result_states(Op *op, const Layer *layer, Value *states) {
  Builder *b = op->b;
  for (int i = 0; i < layer->cell->states; i++) states[i] = ir_unsqueeze(b, states[i], 0);
  result(op, ir_convert(b, ir_concat(b, states, layer->cell->states, 0), layer->dtype));
}

static void lower_recurrence(Op *op) {
  enum { OUTPUTS, WORKSPACE, STATES };
  Builder *b = op->b;
  Layer layer;
  read_layer(op, arg(op, "inputs"), &layer);
  if (builder_failed(b)) return;
  const RecurrentCell *cell = layer.cell;
  Value inputs = load_sequence(op, &layer, "inputs", cell->gates), bias = 0;
  if (is_given(arg(op, "bias"))) {
    require_shape(op, arg(op, "bias"), DIMS(cell->gates * layer.hidden));
    bias = load_as(op, arg(op, "bias"), layer.wide);
  }
  Value carried[STATES + MAX_STATES] = {0};
  carried[OUTPUTS] = ir_full(b, layer.dtype, sequence_shape(&layer, 1), 0);
  carried[WORKSPACE] = ir_full(b, layer.dtype, sequence_shape(&layer, cell->saved), 0);
  Value *states = carried + STATES;
  unstack_states(b, &layer, load(op, arg(op, "states")), states);

  Loop loop = ir_for(b, layer.steps, carried, STATES + cell->states);
  Value time = time_at(b, &layer, &loop, layer.is_reversed);
  Step step = {.states = {states[HIDDEN_STATE], states[CELL_STATE]}};
  split_parts(b, ir_convert(b, take_step(b, inputs, time), layer.wide), cell->gates, step.input);
  Value hidden = product(b, &layer, states[HIDDEN_STATE], layer.weight, 1);
  split_parts(b, bias ? ir_add(b, hidden, bias) : hidden, cell->gates, step.hidden);
  cell->advance(b, &step);
  for (int i = 0; i < cell->states; i++)
    states[i] = if_active(b, &layer, time, step.states[i], states[i]);
  carried[OUTPUTS] = put_step(b, carried[OUTPUTS], time, &states[HIDDEN_STATE], 1);
  carried[WORKSPACE] = put_step(b, carried[WORKSPACE], time, step.saved, cell->saved);
  ir_end_for(b, &loop);

  result(op, carried[OUTPUTS]);
  result_states(op, &layer, states);
  result(op, carried[WORKSPACE]);
}

/* The hidden state that each step started from. */
static Value earlier_states(Op *op, const Layer *layer) {
  Builder *b = op->b;
  Value outputs = load_sequence(op, layer, "outputs", 1), parts[2];
  parts[layer->is_reversed] = ir_narrow(b, load(op, arg(op, "states")), 0, HIDDEN_STATE, 1);
  parts[!layer->is_reversed] = ir_narrow(b, outputs, 0, layer->is_reversed, layer->steps - 1);
  return ir_concat(b, parts, 2, 0);
}

static Value as_rows(Builder *b, const Layer *layer, Value sequence) {
  return ir_reshape(b, sequence, DIMS(layer->steps * layer->batch, size_of(b, sequence, 2)));
}

/* Gives the gradients of the inputs, the states, the weight and the bias. */
static void lower_recurrence_backward(Op *op) {
  enum { INPUT_GRADS, HIDDEN_GRADS, STATES };
  Builder *b = op->b;
  Layer layer;
  read_layer(op, arg(op, "outputs"), &layer);
  require_shape(op, arg(op, "grad_states"), arg(op, "states")->shape);
  if (builder_failed(b)) return;
  const RecurrentCell *cell = layer.cell;
  Value output_grads = load_sequence(op, &layer, "grad_outputs", 1);
  Value workspace = load_sequence(op, &layer, "workspace", cell->saved);
  Value transposed = ir_swap_axes(b, layer.weight, 0, 1);
  ir_barrier(b, (Value[]){transposed}, 1, &transposed); /* once, and not at each step */
  Value carried[STATES + MAX_STATES] = {0}, *grads = carried + STATES;
  carried[INPUT_GRADS] = carried[HIDDEN_GRADS] =
      ir_full(b, layer.dtype, sequence_shape(&layer, cell->gates), 0);
  unstack_states(b, &layer, load(op, arg(op, "grad_states")), grads);

  Loop loop = ir_for(b, layer.steps, carried, STATES + cell->states);
  Value time = time_at(b, &layer, &loop, !layer.is_reversed), zero = ir_float(b, layer.wide, 0);
  grads[HIDDEN_STATE] =
      ir_add(b, grads[HIDDEN_STATE], ir_convert(b, take_step(b, output_grads, time), layer.wide));
  Step step = {.states = {grads[HIDDEN_STATE], grads[CELL_STATE]}};
  split_parts(b, ir_convert(b, take_step(b, workspace, time), layer.wide), cell->saved, step.saved);
  cell->retreat(b, &step);
  Value input = if_active(b, &layer, time, ir_concat(b, step.input, cell->gates, 1), zero);
  Value hidden = if_active(b, &layer, time, ir_concat(b, step.hidden, cell->gates, 1), zero);
  step.states[HIDDEN_STATE] =
      ir_add(b, step.states[HIDDEN_STATE], product(b, &layer, hidden, transposed, 1));
  for (int i = 0; i < cell->states; i++)
    grads[i] = if_active(b, &layer, time, step.states[i], grads[i]);
  carried[INPUT_GRADS] = put_step(b, carried[INPUT_GRADS], time, &input, 1);
  carried[HIDDEN_GRADS] = put_step(b, carried[HIDDEN_GRADS], time, &hidden, 1);
  ir_end_for(b, &loop);

  Value rows = as_rows(b, &layer, carried[input == hidden ? INPUT_GRADS : HIDDEN_GRADS]);
  Value weight = product(b, &layer, rows, as_rows(b, &layer, earlier_states(op, &layer)), 0);
  Value bias = ir_reduce(b, PRIM_ADD, ir_convert(b, rows, layer.wide), DIMS(0));
  result(op, carried[INPUT_GRADS]);
  result_states(op, &layer, grads);
  result(op, ir_convert(b, weight, layer.dtype));
  result(op, ir_convert(b, bias, layer.dtype));
}

const Rule recurrence_rules[] = {
    {"torchtpu::recurrence", lower_recurrence},
    {"torchtpu::recurrence_backward", lower_recurrence_backward},
    {0},
};

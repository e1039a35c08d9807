/* Single steps of LSTMs and GRUs. PyTorch makes the matrix products, and sends an accelerator the
 * rest. The workspace holds what the gradient needs. */
#include "ops/lib/cells.h"
#include "ops/lib/layers.h"

/* Splits a [batch, count * hidden] argument, plus its bias if that is named and given. */
static void load_parts(Op *op, const char *name, const char *bias_name, const Arg *state, int count,
                       Value *out_parts) {
  Builder *b = op->b;
  Arg *tensor = arg(op, name);
  int64_t hidden = state->shape.at[1];
  for (int i = 0; i < count; i++) out_parts[i] = 0;
  REQUIRE(op, state->shape.count == 2, "%s: expected `%s` to be 2-dimensional, but got %s",
          op->rule->name, state->name, dims_text(state->shape).text);
  REQUIRE_KIND(op, state->dtype, KIND_INEXACT);
  require_shape(op, tensor, DIMS(state->shape.at[0], count * hidden));
  require_dtype(op, tensor, state->dtype);
  Value x = load_wide(op, tensor);
  if (bias_name && is_given(arg(op, bias_name))) {
    require_shape(op, arg(op, bias_name), DIMS(count * hidden));
    require_dtype(op, arg(op, bias_name), state->dtype);
    x = ir_add(b, x, load_wide(op, arg(op, bias_name)));
  }
  split_parts(b, x, count, out_parts);
}

static void result_joined(Op *op, const Value *parts, int count, DType dtype) {
  result(op, ir_convert(op->b, ir_concat(op->b, parts, count, 1), dtype));
}

static void result_bias_grad(Op *op, const Value *parts, int count, DType dtype) {
  Builder *b = op->b;
  if (bool_arg(op, "has_bias", false))
    result(op,
           ir_convert(b, ir_reduce(b, PRIM_ADD, ir_concat(b, parts, count, 1), DIMS(0)), dtype));
  else
    result_none(op);
}

/* What a gradient multiplies by: for complex numbers, the conjugate. */
static void load_saved(Op *op, const char *name, const Arg *state, int count, Value *out_parts) {
  load_parts(op, name, NULL, state, count, out_parts);
  for (int i = 0; i < count; i++) out_parts[i] = conjugate_of(op->b, out_parts[i]);
}

static void lower_cell(Op *op) {
  const RecurrentCell *cell = op->rule->data;
  Arg *state = arg(op, cell == &lstm_cell ? "cx" : "hx");
  Step step = {0};
  load_parts(op, "input_gates", "input_bias", state, cell->gates, step.input);
  load_parts(op, "hidden_gates", "hidden_bias", state, cell->gates, step.hidden);
  step.states[cell->states - 1] = load_wide(op, state);
  cell->advance(op->b, &step);
  for (int i = 0; i < cell->states; i++)
    result(op, ir_convert(op->b, step.states[i], state->dtype));
  result_joined(op, step.saved, cell == &lstm_cell ? cell->gates : cell->saved, state->dtype);
}

static Value load_grad_or_zeros(Op *op, const char *name, const Arg *state) {
  Value grad = ir_full(op->b, dtype_opmath(state->dtype), state->shape, 0);
  if (is_given(arg(op, name))) load_parts(op, name, NULL, state, 1, &grad);
  return grad;
}

static void lower_lstm_backward(Op *op) {
  Arg *state = arg(op, "cx");
  Step step = {0};
  load_saved(op, "workspace", state, lstm_cell.gates, step.saved);
  load_saved(op, "cx", state, 1, &step.saved[LSTM_OLD_CELL]);
  load_saved(op, "cy", state, 1, &step.saved[LSTM_NEW_CELL]);
  step.states[HIDDEN_STATE] = load_grad_or_zeros(op, "grad_hy", state);
  step.states[CELL_STATE] = load_grad_or_zeros(op, "grad_cy", state);
  lstm_cell.retreat(op->b, &step);
  result_joined(op, step.input, lstm_cell.gates, state->dtype);
  result(op, ir_convert(op->b, step.states[CELL_STATE], state->dtype));
  result_bias_grad(op, step.input, lstm_cell.gates, state->dtype);
}

static void lower_gru_backward(Op *op) {
  Arg *grad = arg(op, "grad_hy");
  Step step = {.states = {load_wide(op, grad)}};
  load_saved(op, "workspace", grad, gru_cell.saved, step.saved);
  gru_cell.retreat(op->b, &step);
  result_joined(op, step.input, gru_cell.gates, grad->dtype);
  result_joined(op, step.hidden, gru_cell.gates, grad->dtype);
  result(op, ir_convert(op->b, step.states[HIDDEN_STATE], grad->dtype));
  result_bias_grad(op, step.input, gru_cell.gates, grad->dtype);
  result_bias_grad(op, step.hidden, gru_cell.gates, grad->dtype);
}

const Rule recurrent_rules[] = {
    {"_thnn_fused_lstm_cell", lower_cell, 0, &lstm_cell},
    {"_thnn_fused_lstm_cell_backward_impl", lower_lstm_backward},
    {"_thnn_fused_gru_cell", lower_cell, 0, &gru_cell},
    {"_thnn_fused_gru_cell_backward", lower_gru_backward},
    {0},
};

/* The cells of LSTMs and GRUs. PyTorch runs the loop over time and the matrix products, and sends
 * an accelerator the rest of each step. The workspace holds what the gradient needs. */
#include "ops/lib/layers.h"

enum { INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE, LSTM_GATES };
enum { RESET_GATE, UPDATE_GATE, NEW_GATE, GRU_GATES, OLD_STATE = GRU_GATES, HIDDEN_NEW, GRU_SAVED };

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
  for (int i = 0; i < count; i++) out_parts[i] = ir_narrow(b, x, 1, i * hidden, hidden);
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

/* Gradients by way of a function's result y. */
static Value through_sigmoid(Builder *b, Value grad, Value y) {
  return ir_mul(b, grad, ir_mul(b, y, one_minus(b, y)));
}
static Value through_tanh(Builder *b, Value grad, Value y) {
  return ir_mul(b, grad, one_minus(b, square_of(b, y)));
}

/* What a gradient multiplies by: for complex numbers, the conjugate. */
static void load_saved(Op *op, const char *name, const Arg *state, int count, Value *out_parts) {
  load_parts(op, name, NULL, state, count, out_parts);
  for (int i = 0; i < count; i++) out_parts[i] = conjugate_of(op->b, out_parts[i]);
}

static void lower_lstm(Op *op) {
  Builder *b = op->b;
  Arg *cell = arg(op, "cx");
  Value gates[LSTM_GATES], hidden[LSTM_GATES];
  load_parts(op, "input_gates", "input_bias", cell, LSTM_GATES, gates);
  load_parts(op, "hidden_gates", "hidden_bias", cell, LSTM_GATES, hidden);
  for (int i = 0; i < LSTM_GATES; i++)
    gates[i] =
        ir_unary(b, i == CELL_GATE ? PRIM_TANH : PRIM_LOGISTIC, ir_add(b, gates[i], hidden[i]));
  Value next = ir_add(b, ir_mul(b, gates[FORGET_GATE], load_wide(op, cell)),
                      ir_mul(b, gates[INPUT_GATE], gates[CELL_GATE]));
  result(op, ir_convert(b, ir_mul(b, gates[OUTPUT_GATE], ir_tanh(b, next)), cell->dtype));
  result(op, ir_convert(b, next, cell->dtype));
  result_joined(op, gates, LSTM_GATES, cell->dtype);
}

static Value load_grad_or_zeros(Op *op, const char *name, const Arg *state) {
  Value grad = ir_full(op->b, dtype_opmath(state->dtype), state->shape, 0);
  if (is_given(arg(op, name))) load_parts(op, name, NULL, state, 1, &grad);
  return grad;
}

static void lower_lstm_backward(Op *op) {
  Builder *b = op->b;
  Arg *cell = arg(op, "cx");
  Value gates[LSTM_GATES], previous, next;
  load_saved(op, "workspace", cell, LSTM_GATES, gates);
  load_saved(op, "cx", cell, 1, &previous);
  load_saved(op, "cy", cell, 1, &next);
  Value hidden_grad = load_grad_or_zeros(op, "grad_hy", cell), squashed = ir_tanh(b, next);
  Value cell_grad = ir_add(b, load_grad_or_zeros(op, "grad_cy", cell),
                           through_tanh(b, ir_mul(b, hidden_grad, gates[OUTPUT_GATE]), squashed));
  Value grads[] = {
      through_sigmoid(b, ir_mul(b, cell_grad, gates[CELL_GATE]), gates[INPUT_GATE]),
      through_sigmoid(b, ir_mul(b, cell_grad, previous), gates[FORGET_GATE]),
      through_tanh(b, ir_mul(b, cell_grad, gates[INPUT_GATE]), gates[CELL_GATE]),
      through_sigmoid(b, ir_mul(b, hidden_grad, squashed), gates[OUTPUT_GATE]),
  };
  result_joined(op, grads, LSTM_GATES, cell->dtype);
  result(op, ir_convert(b, ir_mul(b, cell_grad, gates[FORGET_GATE]), cell->dtype));
  result_bias_grad(op, grads, LSTM_GATES, cell->dtype);
}

static void lower_gru(Op *op) {
  Builder *b = op->b;
  Arg *state = arg(op, "hx");
  Value input[GRU_GATES], hidden[GRU_GATES], saved[GRU_SAVED];
  load_parts(op, "input_gates", "input_bias", state, GRU_GATES, input);
  load_parts(op, "hidden_gates", "hidden_bias", state, GRU_GATES, hidden);
  for (int i = 0; i < NEW_GATE; i++) saved[i] = ir_logistic(b, ir_add(b, input[i], hidden[i]));
  saved[NEW_GATE] =
      ir_tanh(b, ir_add(b, input[NEW_GATE], ir_mul(b, saved[RESET_GATE], hidden[NEW_GATE])));
  saved[OLD_STATE] = load_wide(op, state);
  saved[HIDDEN_NEW] = hidden[NEW_GATE];
  Value kept = ir_mul(b, saved[UPDATE_GATE], ir_sub(b, saved[OLD_STATE], saved[NEW_GATE]));
  result(op, ir_convert(b, ir_add(b, saved[NEW_GATE], kept), state->dtype));
  result_joined(op, saved, GRU_SAVED, state->dtype);
}

static void lower_gru_backward(Op *op) {
  Builder *b = op->b;
  Arg *grad_hy = arg(op, "grad_hy");
  Value saved[GRU_SAVED], grad = load_wide(op, grad_hy);
  load_saved(op, "workspace", grad_hy, GRU_SAVED, saved);
  Value new_grad =
      through_tanh(b, ir_mul(b, grad, one_minus(b, saved[UPDATE_GATE])), saved[NEW_GATE]);
  Value reset_grad = through_sigmoid(b, ir_mul(b, new_grad, saved[HIDDEN_NEW]), saved[RESET_GATE]);
  Value update_grad = through_sigmoid(
      b, ir_mul(b, grad, ir_sub(b, saved[OLD_STATE], saved[NEW_GATE])), saved[UPDATE_GATE]);
  Value input[] = {reset_grad, update_grad, new_grad};
  Value hidden[] = {reset_grad, update_grad, ir_mul(b, new_grad, saved[RESET_GATE])};
  result_joined(op, input, GRU_GATES, grad_hy->dtype);
  result_joined(op, hidden, GRU_GATES, grad_hy->dtype);
  result(op, ir_convert(b, ir_mul(b, grad, saved[UPDATE_GATE]), grad_hy->dtype));
  result_bias_grad(op, input, GRU_GATES, grad_hy->dtype);
  result_bias_grad(op, hidden, GRU_GATES, grad_hy->dtype);
}

const Rule recurrent_rules[] = {
    {"_thnn_fused_lstm_cell", lower_lstm},
    {"_thnn_fused_lstm_cell_backward_impl", lower_lstm_backward},
    {"_thnn_fused_gru_cell", lower_gru},
    {"_thnn_fused_gru_cell_backward", lower_gru_backward},
    {0},
};

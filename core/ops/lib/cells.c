#include "ops/lib/cells.h"

#include "ops/lib/maths.h"

enum { INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE, LSTM_GATES };
enum { RESET_GATE, UPDATE_GATE, NEW_GATE, GRU_GATES, OLD_STATE = GRU_GATES, HIDDEN_NEW, GRU_SAVED };

void split_parts(Builder *b, Value x, int count, Value *out_parts) {
  int64_t width = size_of(b, x, -1) / count;
  for (int i = 0; i < count; i++) out_parts[i] = ir_narrow(b, x, 1, i * width, width);
}

/* Gradients by way of a function's result y. */
static Value through_sigmoid(Builder *b, Value grad, Value y) {
  return ir_mul(b, grad, ir_mul(b, y, one_minus(b, y)));
}
static Value through_tanh(Builder *b, Value grad, Value y) {
  return ir_mul(b, grad, one_minus(b, square_of(b, y)));
}

static Value gate_sum(Builder *b, const Step *step, int gate) {
  return ir_add(b, step->input[gate], step->hidden[gate]);
}

/* For a gate that adds its two products. */
static void set_gate_grad(Step *step, int gate, Value grad) {
  step->input[gate] = step->hidden[gate] = grad;
}

static void advance_lstm(Builder *b, Step *step) {
  Value *saved = step->saved;
  for (int i = 0; i < LSTM_GATES; i++)
    saved[i] = ir_unary(b, i == CELL_GATE ? PRIM_TANH : PRIM_LOGISTIC, gate_sum(b, step, i));
  saved[LSTM_OLD_CELL] = step->states[CELL_STATE];
  Value kept = ir_mul(b, saved[FORGET_GATE], saved[LSTM_OLD_CELL]);
  saved[LSTM_NEW_CELL] = ir_add(b, kept, ir_mul(b, saved[INPUT_GATE], saved[CELL_GATE]));
  step->states[HIDDEN_STATE] = ir_mul(b, saved[OUTPUT_GATE], ir_tanh(b, saved[LSTM_NEW_CELL]));
  step->states[CELL_STATE] = saved[LSTM_NEW_CELL];
}

static void retreat_lstm(Builder *b, Step *step) {
  const Value *saved = step->saved;
  Value hidden = step->states[HIDDEN_STATE], squashed = ir_tanh(b, saved[LSTM_NEW_CELL]);
  Value cell = ir_add(b, step->states[CELL_STATE],
                      through_tanh(b, ir_mul(b, hidden, saved[OUTPUT_GATE]), squashed));
  set_gate_grad(step, INPUT_GATE,
                through_sigmoid(b, ir_mul(b, cell, saved[CELL_GATE]), saved[INPUT_GATE]));
  set_gate_grad(step, FORGET_GATE,
                through_sigmoid(b, ir_mul(b, cell, saved[LSTM_OLD_CELL]), saved[FORGET_GATE]));
  set_gate_grad(step, CELL_GATE,
                through_tanh(b, ir_mul(b, cell, saved[INPUT_GATE]), saved[CELL_GATE]));
  set_gate_grad(step, OUTPUT_GATE,
                through_sigmoid(b, ir_mul(b, hidden, squashed), saved[OUTPUT_GATE]));
  step->states[HIDDEN_STATE] = ir_like(b, hidden, 0);
  step->states[CELL_STATE] = ir_mul(b, cell, saved[FORGET_GATE]);
}

static void advance_gru(Builder *b, Step *step) {
  Value *saved = step->saved;
  for (int i = 0; i < NEW_GATE; i++) saved[i] = ir_logistic(b, gate_sum(b, step, i));
  saved[OLD_STATE] = step->states[HIDDEN_STATE];
  saved[HIDDEN_NEW] = step->hidden[NEW_GATE];
  saved[NEW_GATE] =
      ir_tanh(b, ir_add(b, step->input[NEW_GATE], ir_mul(b, saved[RESET_GATE], saved[HIDDEN_NEW])));
  Value kept = ir_mul(b, saved[UPDATE_GATE], ir_sub(b, saved[OLD_STATE], saved[NEW_GATE]));
  step->states[HIDDEN_STATE] = ir_add(b, saved[NEW_GATE], kept);
}

static void retreat_gru(Builder *b, Step *step) {
  const Value *saved = step->saved;
  Value grad = step->states[HIDDEN_STATE];
  Value fresh = through_tanh(b, ir_mul(b, grad, one_minus(b, saved[UPDATE_GATE])), saved[NEW_GATE]);
  set_gate_grad(step, RESET_GATE,
                through_sigmoid(b, ir_mul(b, fresh, saved[HIDDEN_NEW]), saved[RESET_GATE]));
  set_gate_grad(step, UPDATE_GATE,
                through_sigmoid(b, ir_mul(b, grad, ir_sub(b, saved[OLD_STATE], saved[NEW_GATE])),
                                saved[UPDATE_GATE]));
  step->input[NEW_GATE] = fresh;
  step->hidden[NEW_GATE] = ir_mul(b, fresh, saved[RESET_GATE]);
  step->states[HIDDEN_STATE] = ir_mul(b, grad, saved[UPDATE_GATE]);
}

static void advance_tanh(Builder *b, Step *step) {
  step->states[HIDDEN_STATE] = step->saved[0] = ir_tanh(b, gate_sum(b, step, 0));
}

static void retreat_tanh(Builder *b, Step *step) {
  set_gate_grad(step, 0, through_tanh(b, step->states[HIDDEN_STATE], step->saved[0]));
  step->states[HIDDEN_STATE] = ir_like(b, step->saved[0], 0);
}

static void advance_relu(Builder *b, Step *step) {
  step->states[HIDDEN_STATE] = step->saved[0] = at_least(b, gate_sum(b, step, 0), 0);
}

static void retreat_relu(Builder *b, Step *step) {
  Value is_off = is_at_most(b, step->saved[0], 0);
  set_gate_grad(step, 0, replace_where(b, is_off, 0, step->states[HIDDEN_STATE]));
  step->states[HIDDEN_STATE] = ir_like(b, step->saved[0], 0);
}

const RecurrentCell lstm_cell = {"LSTM",       LSTM_GATES,  2, LSTM_NEW_CELL + 1,
                                 advance_lstm, retreat_lstm};
const RecurrentCell gru_cell = {"GRU", GRU_GATES, 1, GRU_SAVED, advance_gru, retreat_gru};
const RecurrentCell tanh_cell = {"RNN_TANH", 1, 1, 1, advance_tanh, retreat_tanh};
const RecurrentCell relu_cell = {"RNN_RELU", 1, 1, 1, advance_relu, retreat_relu};

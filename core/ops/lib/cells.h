/* One step of a recurrent network, after its two matrix products, and that step's gradient. */
#ifndef TT_OPS_LIB_CELLS_H
#define TT_OPS_LIB_CELLS_H

#include "ir/builder.h"

enum { HIDDEN_STATE, CELL_STATE, MAX_STATES };
enum { MAX_GATES = 4, MAX_SAVED = 6 };

/* Each value is [batch, hidden]. Going back, all but `saved` are gradients. */
typedef struct Step {
  Value input[MAX_GATES], hidden[MAX_GATES]; /* the products, with their biases */
  Value states[MAX_STATES];
  Value saved[MAX_SAVED];
} Step;

typedef struct RecurrentCell {
  const char *mode; /* as nn.RNNBase names it */
  int gates, states, saved;

  /* From the products and the states, gives the next states and what to save. */
  void (*advance)(Builder *b, Step *step);

  /* The reverse. The earlier hidden state's gradient lacks what comes through its product. */
  void (*retreat)(Builder *b, Step *step);
} RecurrentCell;

/* An LSTM saves its gates, and then these. */
enum { LSTM_OLD_CELL = 4, LSTM_NEW_CELL };

extern const RecurrentCell lstm_cell, gru_cell, tanh_cell, relu_cell;

/* Cuts the last axis into equal parts. */
void split_parts(Builder *b, Value x, int count, Value *out_parts);

#endif

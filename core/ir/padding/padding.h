/* Emitting graphs at their bounds, so that one program of static shapes serves every occasion that
 * the bounds admit.
 *
 * Padding may hold anything, NaN included. It is masked wherever it could reach a real element. A
 * form that cannot be padded fails the builder with TT_DECLINED. */
#ifndef TT_IR_PADDING_PADDING_H
#define TT_IR_PADDING_PADDING_H

#include "ir/builder.h"
#include "ir/padding/bounds.h"

/* Variable v is in words[first_word + 2v] and the next, low word first, and its bits are in
 * doubles[first_double + v]. In both, the tables come after the variables. */
typedef struct Padding {
  Builder *b;
  const Bounds *bounds;
  Value words, doubles;
  int first_word, first_double;
} Padding;

/* As ir_inline. `position` is that of the graph's first number. */
void padding_inline(const Padding *padding, const Graph *graph, int position,
                    const Value *arguments, Value *out_outputs);

bool padding_accepts(const Bounds *bounds, const Graph *graph, int position);

/* Between programs, the real elements of each axis come first; inside one they may lie apart. These
 * convert a value whose sizes are the numbers from `position` on. */
Value padding_enter(const Padding *padding, Value x, int position);
Value padding_leave(const Padding *padding, Value x, int position);

#endif

/* Running a rule to make a fragment. */
#ifndef TT_OPS_LOWERING_H
#define TT_OPS_LOWERING_H

#include "ops/draft.h"
#include "ops/rule.h"

/* For an op that has a rule. A failure is the user's error; declining gives a fragment. */
TtStatus lower(const Operands *operands, Fragment **out_fragment);

/* The rest is for the files that implement rule.h. */

typedef struct Lowering {
  Draft draft;
  Value *written; /* for each operand that owns a storage, its new value, or zero */
  Arg **destinations;
  int destination_count;
  int result_count;
  int first_result; /* of the rule that is running, under apply_rule */
  bool may_overlap_itself, must_resize;
  int read_back_count;
  Fragment *probe;
  Arg absent;
} Lowering;

/* The value of a tensor's storage, with this op's writes so far; zero if it has none. */
Value stored_value(Op *op, const Arg *tensor);

/* Fills in the result that an in-place rule left out. */
void complete_in_place_result(Op *op);

#endif

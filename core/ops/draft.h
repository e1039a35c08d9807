/* A fragment in the making. Errors are the builder's. */
#ifndef TT_OPS_DRAFT_H
#define TT_OPS_DRAFT_H

#include "base/map.h"
#include "ir/builder.h"
#include "ops/fragment.h"

typedef struct Draft {
  Builder *b;
  const Operands *operands;
  TtPrecision precision;
  Fragment *fragment;
  VECTOR(Value) values; /* of the outputs */
  VECTOR(Value) conditions;
  Map parameters, guards;
  bool is_finished; /* a rule runs on to its end after a probe, and then adds nothing */
} Draft;

TtStatus draft_initialize(Draft *draft, const Operands *operands);
void draft_deinitialize(Draft *draft);

/* One parameter serves all equal sources. */
Value draft_parameter(Draft *draft, Source source);
bool draft_ask(Draft *draft, Guard question);
void draft_fix_scalar(Draft *draft, int index);
void draft_fix_offset(Draft *draft, int index);
int draft_output(Draft *draft, Value value, int tensor);
void draft_check(Draft *draft, Value condition, TtCode code, const char *message);
void draft_warn(Draft *draft, const char *message);
void draft_result(Draft *draft, Result result); /* copies its geometry */

/* Hands the fragment over; a draft that failed with TT_DECLINED gives a FRAGMENT_DECLINED. */
TtStatus draft_finish(Draft *draft, FragmentKind kind, Fragment **out_fragment);

#endif

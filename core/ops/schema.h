/* Ops, and finding their rules. */
#ifndef TT_OPS_SCHEMA_H
#define TT_OPS_SCHEMA_H

#include "base/memory.h"
#include "ops/rule.h"

struct TtOp {
  TtSchema schema;
  const char *qualified_name; /* "add_.Tensor" */
  const Rule *rule;           /* or NULL */
  uint64_t id;                /* never reused */
  bool is_in_place;
  Arena arena;
};

/* The rule for an op of this name, in any form; or NULL. */
const Rule *rule_find(const char *name);

#endif

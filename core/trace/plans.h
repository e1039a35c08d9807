/* The cache that takes a batch straight to its executable, with no IR and no text. */
#ifndef TT_TRACE_PLANS_H
#define TT_TRACE_PLANS_H

#include "trace/program.h"

/* Run-time scalars as they were last uploaded. Most steps of most loops repeat them. */
typedef struct Upload {
  Buffer *buffer;
  void *bytes;
} Upload;

/* One way to launch the batches that have some key. */
typedef struct Plan {
  struct Plan *next;
  TtProgram *program;
  Executable *executable;
  bool is_ready;       /* plan_await has succeeded */
  uint64_t repertoire; /* its batch's, until it serves a second time */
  Upload words, doubles;

  /* A team's program is compiled only once all its ranks have agreed on it. */
  uint64_t team, fingerprint;

  bool wishes[]; /* those that it was made for */
} Plan;

/* Borrowed from the cache. Starts a compile if it must, and may give the batch bounds. There is no
 * plan if the batch is to go in pieces, or op by op. */
TtStatus plans_obtain(Batch *batch, Plan **out_plan);

/* Must succeed before the plan is launched. */
TtStatus plan_await(Plan *plan, const Batch *batch);

/* Makes the same program again from a batch that the plan serves, so that it gains names. */
TtStatus plan_rebuild(Plan *plan, const Batch *batch);

/* Keeps every team's plan from being used again. */
void plans_forget_teams(void);

#endif

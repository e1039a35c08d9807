/* How hard the compiler works on a program. A quick compile makes slower code, so a program that
 * keeps coming is compiled again in full, beside its launches, and replaced at a fixed launch. */
#ifndef TT_ENGINE_POLICY_EFFORT_H
#define TT_ENGINE_POLICY_EFFORT_H

#include "engine/policy/form.h"

typedef struct Effort {
  const char *reason;
  int quick_launches;   /* how many the quick program serves. Zero for full effort */
  int launches_to_wait; /* how many of those come before the full compile starts */
} Effort;

/* For a batch with an outline, and the graph of its program. */
Effort effort_decide(const Situation *situation, const Batch *batch, const Form *form,
                     const Graph *graph);

/* How often the batch can run while its program compiles, if each run loses this much. */
double runs_during_compile(const Costs *costs, const Batch *batch, double loss);

#endif

#include "engine/policy/effort.h"

#include <math.h>

#include "base/optimizations.h"

double runs_during_compile(const Costs *costs, const Batch *batch, double loss) {
  double run = loss + costs->launch + batch->end.record * costs->call + batch->outline.running_cost;
  return compile_cost(costs, batch->outline.weight) / run;
}

static double expected_recurrence(const Situation *situation, const Batch *batch) {
  if (batch->role == ROLE_SETUP) return 1;
  return situation->history.last_cut == TT_CUT_STEP ? STEP_RECURRENCE : RUNS_OF_A_PROGRAM;
}

Effort effort_decide(const Situation *situation, const Batch *batch, const Form *form,
                     const Graph *graph) {
  if (!is_enabled(TT_OPTIMIZE_QUICK_COMPILES)) return (Effort){"quick compiles are switched off"};
  if (!is_enabled(TT_OPTIMIZE_PROMOTIONS)) return (Effort){"it would never be replaced"};
  if (batch->peers) return (Effort){"its ranks must all run one program"};
  if (uses_stock_kernels(situation)) return (Effort){"stock kernels are compiled in full"};
  if (form->is_earned) return (Effort){"it has recurred"};
  const Costs *costs = situation->costs;
  double loss = graph_generated_work(graph) * costs->quick_work;
  double price = fmax(costs->new_kernels * compile_cost(costs, batch->outline.weight),
                      costs->compiled_node * graph_node_count(graph));
  double recurrence = expected_recurrence(situation, batch), in_this_batch = 1 + batch->repeats;
  double repaid = price / loss / recurrence; /* after this many launches */
  /* Blocks are there to make a first step quick, and the second may well have other sizes. */
  if (repaid * (batch->role >= ROLE_PART ? recurrence : 1) < MIN_QUICK_LAUNCHES * in_this_batch)
    return (Effort){"slower code would cost more than it saves"};
  int launches = (int)fmin(fmax(repaid, in_this_batch), MAX_QUICK_LAUNCHES);
  /* Launches that lose much gain little by not waiting. */
  double meanwhile = fmin(runs_during_compile(costs, batch, loss), repaid / 2);
  return (Effort){"it has not yet earned a long compile", launches + (int)ceil(meanwhile),
                  launches};
}

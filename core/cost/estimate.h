/* The time and memory of a graph on one device of a TPU slice. docs/estimates.md has the method. */
#ifndef TT_COST_ESTIMATE_H
#define TT_COST_ESTIMATE_H

#include "cost/targets.h"
#include "ir/graph.h"
#include "torchtpu_check.h"

/* `donations` and `names` are as for graph_print_named, and may be NULL. The result is for
 * tt_costs_release, and its locations last as long as the names. */
TtStatus graph_estimate(const Graph *graph, const Target *target, const int *donations,
                        const char *const *names, TtCosts *out_costs);

/* What it needs at its peak, besides its arguments. */
TtStatus graph_working_bytes(const Graph *graph, const Chip *chip, const int *donations,
                             int64_t *out_bytes);

/* The part of that time which grows with the sizes, for a graph that is one op of many. */
TtStatus graph_work_seconds(const Graph *graph, const Chip *chip, double *out_seconds);

#endif

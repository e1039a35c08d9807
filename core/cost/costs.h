/* What things cost on each platform. The unit is the time that compiling one more op takes, which
 * is about 6 ms on the CPU plugin. Nothing is timed while a program runs, so that runs repeat. */
#ifndef TT_COST_COSTS_H
#define TT_COST_COSTS_H

#include "cost/chips.h"
#include "ir/padding/outline.h"

typedef struct Costs {
  bool is_cpu;
  Generation generation;   /* otherwise */
  double compile;          /* of a program, besides its ops */
  double new_kernels;      /* the factor on compiling ops of which no two are alike */
  double compiled_node;    /* of one node of a graph, which counts where ops are large */
  double call;             /* in PyTorch and Python, of one op */
  double launch;           /* of a program, besides its work */
  double lone_collective;  /* a guess at the wait for one that nothing overlaps */
  double repadded_element; /* to the host and back, to be padded another way */
  double quick_work;       /* lost on each unit of generated work, after a quick compile */
} Costs;

/* By PJRT's names for the platform and the device. One whose figures we lack counts as a v6e. */
const Costs *costs_for(const char *platform, const char *kind);

/* Of one op's work, without its launch. On a chip it is the estimate that `torchtpu check` makes.
 */
TtStatus running_cost(const Costs *costs, const Graph *graph, const Outline *outline,
                      double *out_cost);

/* Of passing so many elements through memory, from one op to the next. */
double unfused_cost(const Costs *costs, double elements);

static inline double compile_cost(const Costs *costs, int ops) { return costs->compile + ops; }

#endif

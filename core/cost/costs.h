/* What things cost on each platform. The unit is the time that compiling one more op takes, which
 * is about 6 ms on the CPU plugin. Nothing is timed while a program runs, so that runs repeat. */
#ifndef TT_COST_COSTS_H
#define TT_COST_COSTS_H

typedef struct Costs {
  const char *platform;
  double compile;          /* of a program, besides its ops */
  double new_kernels;      /* the factor on compiling ops of which no two are alike */
  double compiled_node;    /* of one node of a graph, which counts where ops are large */
  double call;             /* in PyTorch and Python, of one op */
  double launch;           /* of a program, besides its work */
  double lone_collective;  /* a guess at the wait for one that nothing overlaps */
  double repadded_element; /* to the host and back, to be padded another way */
  double work;             /* of one unit of an Outline's work */
  double quick_work;       /* lost on each unit of generated work, after a quick compile */
} Costs;

/* By PJRT's name for the platform. Never NULL. */
const Costs *costs_for(const char *platform);

static inline double compile_cost(const Costs *costs, int ops) { return costs->compile + ops; }

#endif

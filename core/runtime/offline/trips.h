/* How often a compiled loop runs. The TPU compiler does not say, and it rewrites counters freely
 * (a 64-bit one becomes two with a carry), so we run the loop's integer arithmetic ourselves. */
#ifndef TT_RUNTIME_OFFLINE_TRIPS_H
#define TT_RUNTIME_OFFLINE_TRIPS_H

#include "runtime/offline/hlo.h"

enum { MAX_KNOWNS = 32 };

/* The integers in a loop's state whose values we know. Zero is none. */
typedef struct Knowns {
  int count;
  struct Known {
    int64_t element, value;
  } at[MAX_KNOWNS];
} Knowns;

/* Negative if the count depends on the program's inputs, or is not reached in the steps that are
 * left. `outer` holds for the computation around the loop, and `out_invariants` in every trip of
 * its body. */
double count_trips(const HloInstruction *loop, const Knowns *outer, int *steps_left,
                   Knowns *out_invariants);

#endif

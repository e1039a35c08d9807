/* Turning the markers in a trace into blocks of IR. rules/control.c says what each one means.
 *
 * A check's condition cannot leave its block. So a block also gives a fault: the number, from 1, of
 * the draft's first check that failed in it, or 0. After the block, its checks test that number. */
#ifndef TT_OPS_MARKERS_H
#define TT_OPS_MARKERS_H

#include "ops/draft.h"

typedef struct Markers {
  Draft *draft;
  bool is_export;
  int open_loops;
  struct Region *innermost;
} Markers;

/* `values` holds those that the marker was given, and gets those that it gives. */
void markers_apply(Markers *markers, Marker marker, Value *values, int count);

/* The fault of the draft's checks from `first` on, as an int32. */
Value first_fault(const Draft *draft, int first);

#endif

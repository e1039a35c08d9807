/* Counting a compiled program's collectives, and those that run beside computation. */
#ifndef TT_RUNTIME_OFFLINE_OVERLAP_H
#define TT_RUNTIME_OFFLINE_OVERLAP_H

#include "runtime/offline/hlo.h"

void count_collectives(const HloComputation *entry, TtEstimate *estimate);

#endif

/* Telling the log why a program was compiled. */
#ifndef TT_TRACE_EXPLAIN_H
#define TT_TRACE_EXPLAIN_H

#include "trace/batch.h"

void explain_compile(const Batch *batch, double seconds);

#endif

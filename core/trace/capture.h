/* Collecting the programs that are launched. */
#ifndef TT_TRACE_CAPTURE_H
#define TT_TRACE_CAPTURE_H

#include "trace/batch.h"

/* Adds the program to every capture that is open. */
void captures_add(TtProgram *program, const Batch *batch); /* before it has its outputs */
bool captures_are_open(void);

#endif

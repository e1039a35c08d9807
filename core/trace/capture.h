/* Collecting the programs that are launched. */
#ifndef TT_TRACE_CAPTURE_H
#define TT_TRACE_CAPTURE_H

#include "torchtpu.h"

/* Adds the program to every capture that is open. */
void captures_add(TtProgram *program);
bool captures_are_open(void);

#endif

/* Describing each program at its first launch, for TT_LOG_PROGRAMS. */
#ifndef TT_TRACE_DUMP_H
#define TT_TRACE_DUMP_H

#include "trace/program.h"

/* A program that cannot be printed for lack of memory is tried again at its next launch. */
void dump_program(TtProgram *program, const Batch *batch);

#endif

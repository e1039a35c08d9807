/* Telling the log why a program was compiled. */
#ifndef TT_TRACE_EXPLAIN_H
#define TT_TRACE_EXPLAIN_H

#include "trace/batch.h"

/* For a batch that needs a new program. Gives the reason as a status's text, or NULL if the log
 * has no use for it. */
TtStatus explain_program(const Batch *batch);

/* For a fragment that has just been made, while its op's line is still known. */
void explain_fragment(const Fragment *fragment);

#endif

/* Launches that wait for their programs, so that the host can go on to ask for the next ones.
 *
 * Such a launch is decided in full: its program, its donations and how its outputs are padded. Its
 * outputs are "promised" cells, which have no state yet. The backlog runs, in order, only when
 * something needs it to, and never because a compile has happened to end. */
#ifndef TT_TRACE_BACKLOG_H
#define TT_TRACE_BACKLOG_H

#include "trace/plans.h"

/* Whether the batch, of one record, has reason to join the backlog and may do so. */
bool backlog_admits(const Batch *batch, const Plan *plan);
TtStatus backlog_add(const Batch *batch, const Plan *plan);

/* Fails only with TT_INTERRUPTED. A launch that fails loses its outputs, and backlog_take_failure
 * then gives the first such failure, once. */
TtStatus backlog_run(void);
TtStatus backlog_take_failure(void);

bool backlog_is_empty(void);

#endif

/* The handles of donated buffers. On the CPU plugin, releasing one waits for the launch that took
 * it, so they are kept until the next launch is queued or the host waits anyway. */
#ifndef TT_TRACE_SPENT_H
#define TT_TRACE_SPENT_H

#include "trace/cell.h"

/* Empties a cell whose buffer the latest launch took. */
void spent_take(Cell *cell);

void spent_release(void);

#endif

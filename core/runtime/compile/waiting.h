/* Waiting for the compiler in a way that a person can follow and stop. */
#ifndef TT_RUNTIME_COMPILE_WAITING_H
#define TT_RUNTIME_COMPILE_WAITING_H

#include "base/status.h"
#include "runtime/compile/threads.h"

/* If the wait is long, writes "torchtpu: " and the activity on standard error. Fails, with
 * TT_INTERRUPTED, only if this is the main thread and the process's handler of SIGINT has run. The
 * task then goes on. */
TtStatus wait_for_task(Task *task, const char *activity);

/* The same for anything else. A glance waits no longer than it is told, and says if it is done. */
typedef bool Glance(void *subject, int milliseconds);
TtStatus wait_until(Glance *glance, void *subject, const char *activity);

#endif

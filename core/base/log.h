/* The log. Events wait on the thread that made them, since the logger may need Python's lock and so
 * cannot run under ours. tt_deliver_log hands them over. */
#ifndef TT_BASE_LOG_H
#define TT_BASE_LOG_H

#include "base/status.h"

bool log_wants(int topics);
void log_event(int topic, const char *format, ...) PRINTF_LIKE(2, 3);

#endif

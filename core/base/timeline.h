/* Reports spans of time to a profile. Any thread may call these, with any lock held. */
#ifndef TT_BASE_TIMELINE_H
#define TT_BASE_TIMELINE_H

#include <stdatomic.h>

#include "torchtpu_profile.h"

extern _Atomic(TtSpanSink) timeline_sink;

/* NULL ends the timeline, once all the runs that it expects have ended. */
void timeline_set_sink(TtSpanSink sink);

static inline bool timeline_is_on(void) {
  return atomic_load_explicit(&timeline_sink, memory_order_relaxed) != NULL;
}

int64_t timeline_now(void);
void timeline_report(TtSpan span); /* it ends now */

/* Zero, at next to no cost, when there is no profile. */
static inline int64_t span_begin(void) { return timeline_is_on() ? timeline_now() : 0; }

static inline void span_end(TtSpanKind kind, int64_t start, int64_t amount) {
  if (start) timeline_report((TtSpan){kind, start, .amount = amount});
}

/* Reports a LAUNCH, and gives its RUN, which must be passed to timeline_end_run. */
TtSpan timeline_begin_run(int64_t launch_start);
void timeline_end_run(TtSpan run, bool has_run);

#endif

/* Deciding when pending work becomes a program.
 *
 * Every decision depends only on what was recorded, never on timing, so that seeded runs repeat. */
#ifndef TT_TRACE_CUT_H
#define TT_TRACE_CUT_H

#include "base/status.h"

/* After a failure nothing is pending: what could still be computed has been, and the rest is lost.
 */
TtStatus cut_all(TtCut reason);

TtStatus cut_before_call(bool in_backward);
TtStatus cut_after_call(bool must_wait);
TtStatus cut_after_upload(int64_t bytes);

#endif

/* Deciding when pending work becomes a program.
 *
 * Every decision depends only on what was recorded, never on timing, so that seeded runs repeat. */
#ifndef TT_TRACE_CUT_H
#define TT_TRACE_CUT_H

#include "base/status.h"

/* After a failure nothing is pending: what could still be computed has been, and the rest is lost.
 * Only a collective that fails leaves pending what does not need it. After TT_INTERRUPTED nothing
 * is lost, and work is still pending. */
TtStatus cut_all(TtCut reason);
TtStatus cut_first(int count, TtCut reason);

TtStatus cut_before_call(const TtCall *call);

/* An op that overwrites a computed value never waits in the backlog, so that its failure leaves
 * that value as it was. After TT_INTERRUPTED, the op is still the last pending record. */
TtStatus cut_after_call(bool must_wait, bool overwrites);
TtStatus cut_after_upload(int64_t bytes);

#endif

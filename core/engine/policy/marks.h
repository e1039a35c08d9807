/* Bounds that the user set by hand, with tt_mark_dynamic. */
#ifndef TT_ENGINE_POLICY_MARKS_H
#define TT_ENGINE_POLICY_MARKS_H

#include "engine/policy/history.h"

void history_note_mark(History *history, int64_t size, int64_t bound);

/* Gives the marked sizes their bounds, and so the sizes that moved in step with one since
 * `earlier`. Those may become marks too. Returns whether there was any. */
bool marks_apply(Marks *marks, uint64_t step, Bounds *bounds, const Bounds *earlier);

/* Whether one of the bounds is that of a mark on these numbers. */
bool marks_chose(const Marks *marks, const Bounds *bounds, const Number *numbers);

/* Whether one of the numbers is a marked size. */
bool marks_concern(const Marks *marks, const Number *numbers, int count);

#endif

/* Bounds that the user set by hand, with tt_mark_dynamic. */
#ifndef TT_TRACE_MARKS_H
#define TT_TRACE_MARKS_H

#include "ir/padding/bounds.h"

/* Gives the marked sizes their bounds, and so the sizes that moved in step with one since
 * `earlier`. Returns whether there was any. */
bool marks_apply(Bounds *bounds, const Bounds *earlier);

/* Whether one of the bounds is that of a mark on these numbers. */
bool marks_chose(const Bounds *bounds, const Number *numbers);

/* Whether one of the numbers is a marked size. */
bool marks_concern(const Number *numbers, int count);

void marks_clear(void);

#endif

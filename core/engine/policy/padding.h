/* When batches that differ only in their numbers share one padded program, and at which bounds. */
#ifndef TT_ENGINE_POLICY_PADDING_H
#define TT_ENGINE_POLICY_PADDING_H

#include "engine/policy/form.h"

TtStatus padding_decide(const Situation *situation, const Batch *batch, Form *form);
TtStatus padding_note(Situation *situation, const Batch *batch, Form *form);

#endif

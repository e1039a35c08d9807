/* Choosing a batch's form. The batch must have its outline. */
#ifndef TT_ENGINE_POLICY_FORMS_H
#define TT_ENGINE_POLICY_FORMS_H

#include "engine/policy/form.h"

/* After a success, the form must be noted, since it may own new bounds. */
TtStatus forms_decide(const Situation *situation, const Batch *batch, Form *out_form);
TtStatus history_note_form(Situation *situation, const Batch *batch, Form *form);

#endif

/* Steps whose ops keep coming in a new number or order, as with a Python loop over a sequence or
 * layers dropped at random. Padding cannot make those alike, so each would be a long compile. Once
 * a few have been, a new one is launched op by op, until it has recurred enough to earn a program.
 */
#ifndef TT_ENGINE_POLICY_OP_BY_OP_H
#define TT_ENGINE_POLICY_OP_BY_OP_H

#include "engine/policy/form.h"

TtStatus op_by_op_decide(const Situation *situation, const Batch *batch, Form *form);
TtStatus op_by_op_note(Situation *situation, const Batch *batch, Form *form);

/* A program of this set of ops has served for a second time, so its compile was of use. */
void history_note_reuse(History *history, uint64_t op_set);

#endif

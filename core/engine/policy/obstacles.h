/* Splitting a batch round its obstacles: the few ops that need a program for each size, because
 * they cannot be padded or because their very structure follows the size, as an FFT's does. The
 * pieces between them are then padded like any other batch. */
#ifndef TT_ENGINE_POLICY_OBSTACLES_H
#define TT_ENGINE_POLICY_OBSTACLES_H

#include "engine/policy/form.h"

TtStatus obstacles_decide(const Situation *situation, const Batch *batch, Form *form);
TtStatus obstacles_note(Situation *situation, const Batch *batch, Form *form);

/* For a padded batch whose program could not be made. */
TtStatus history_note_obstacles(History *history, const Batch *batch);

#endif

/* Checks that fail on the device, such as an index out of range.
 *
 * Programs that have checks pass one word along, from launch to launch. It holds the id of the
 * first check that failed, and the next read or wait raises that check's error. */
#ifndef TT_ENGINE_LAUNCH_CHECKS_H
#define TT_ENGINE_LAUNCH_CHECKS_H

#include "base/map.h"
#include "engine/launch/in_flight.h"
#include "engine/record/batch.h"

/* Zero is empty. */
typedef struct Checks {
  Map messages;
  Buffer *zero_word, *latest_word; /* the latter is NULL if no check has run since a report */
} Checks;

/* Keeps the messages of the batch's checks for as long as a program may report them. */
TtStatus checks_remember(Checks *checks, const Batch *batch);

/* The word to pass to a launch, borrowed. */
TtStatus checks_input(Checks *checks, Device *device, Buffer **out_word);

/* Hands over a new latest word, or NULL, and gives the old one. */
Buffer *checks_exchange(Checks *checks, Buffer *word);

/* Consumes the word, which may be NULL. */
TtStatus checks_report(Checks *checks, InFlight *work, Buffer *word, bool is_at_call);

#endif

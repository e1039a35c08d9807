/* Checks that fail on the device, such as an index out of range.
 *
 * Programs that have checks pass one word along, from launch to launch. It holds the id of the
 * first check that failed, and the next read or wait raises that check's error. */
#ifndef TT_TRACE_FAULTS_H
#define TT_TRACE_FAULTS_H

#include "ops/fragment.h"
#include "runtime/runtime.h"

/* Keeps the check's message for as long as a program may report it. */
TtStatus faults_remember(const Check *check);

/* The word to pass to a launch, borrowed; and the word that it returned, handed over. */
TtStatus faults_input(Buffer **out_word);
void faults_replace(Buffer *word);

/* Takes the word, or NULL if no check has run since, and starts afresh. */
Buffer *faults_take(void);

/* Consumes the word. */
TtStatus faults_report(Buffer *word);

#endif

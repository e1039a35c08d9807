/* Finding a loop in pending work that has neither reads nor a backward pass to end its steps.
 *
 * A record's habit covers its fragment and which long-lived storages it reads. The passes of a loop
 * have the same habits, while the layers of a model, each with its own weights, do not. */
#ifndef TT_TRACE_LOOPS_H
#define TT_TRACE_LOOPS_H

#include "trace/recording.h"

/* Lengths in records. Chunks are whole passes, so every chunk after the first is one program. */
typedef struct Repetition {
  int period, first_chunk, chunk;
} Repetition;

/* All zero unless at least the later half of the records is a loop. */
Repetition loops_find(const Record *records, int count);

#endif

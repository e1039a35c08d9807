/* Telling the log how a new program differs from an earlier one. */
#ifndef TT_ENGINE_OBSERVE_EXPLAIN_H
#define TT_ENGINE_OBSERVE_EXPLAIN_H

#include "engine/record/batch.h"

enum { REMEMBERED_PROGRAMS = 32 };

typedef VECTOR(Fragment *) Sequence; /* holds a reference to each */

/* Zero is empty. */
typedef struct RecentPrograms {
  Sequence items[REMEMBERED_PROGRAMS];
  int next;
  const Fragment *suspect; /* the op in which the last one differed from its like */
} RecentPrograms;

/* For a batch that needs a new program. Gives the reason as a status's text, or NULL if the log
 * has no use for it. */
TtStatus explain_program(RecentPrograms *recent, const Batch *batch, bool cuts_each_op);

/* For a fragment that has just been made, while its op's line is still known. */
void explain_fragment(RecentPrograms *recent, const Fragment *fragment);

#endif

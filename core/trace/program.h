/* Joining a batch's fragments into one program. */
#ifndef TT_TRACE_PROGRAM_H
#define TT_TRACE_PROGRAM_H

#include <stdatomic.h>

#include "trace/batch.h"

/* A parameter is the batch's input of that number, or one of these. */
enum { PARAMETER_WORDS = -1, PARAMETER_DOUBLES = -2, PARAMETER_FAULT = -3 };

/* Immutable. It returns the outputs that the wishes name, in order, and then the fault word if the
 * batch has checks. */
struct TtProgram {
  atomic_int references;
  Graph *graph;
  int parameter_count, output_count;
  int *parameters;
  int *donations;
  bool runs_once; /* as far as we can tell, so it is not worth a long compile */
  bool is_dumped; /* changes, under the lock */

  /* For each record, if it was made during a profile. */
  const char **names;
  uint32_t profile_number;
  Arena arena;
};

/* `wishes` are the batch's, or those of an earlier batch with the same key. */
TtStatus program_create(const Batch *batch, const bool *wishes, TtProgram **out_program);

/* The text that the open device compiles. It has names only if a tracer could show them, since
 * they cost a compile. Needs no lock. */
TtStatus program_print(const TtProgram *program, char **out_text);

#endif

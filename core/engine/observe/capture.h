/* Collecting the programs that are launched. */
#ifndef TT_ENGINE_OBSERVE_CAPTURE_H
#define TT_ENGINE_OBSERVE_CAPTURE_H

#include "engine/program/program.h"

typedef struct Captured {
  TtProgram *program;
  int64_t other_bytes; /* see tt_capture_other_bytes */
} Captured;

struct TtCapture {
  TtCapture *next_open;
  VECTOR(Captured) programs;
  bool is_incomplete;
};

/* For a launch that is about to be made. */
Captured capture_measure(TtProgram *program, const Batch *batch);

/* Adds it to the first capture and to all that follow. */
void capture_add(TtCapture *first, Captured launch);

#endif

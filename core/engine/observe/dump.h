/* Describing each program at its first launch, for TT_LOG_PROGRAMS. */
#ifndef TT_ENGINE_OBSERVE_DUMP_H
#define TT_ENGINE_OBSERVE_DUMP_H

#include "engine/program/program.h"

/* The decisions that led to the launch in hand. */
typedef struct Reasons {
  TtCut kind;
  int count;                      /* of the cut's records */
  const char *cut, *split, *form; /* the second is NULL while they are one launch */
} Reasons;

const char *cut_label(TtCut cut);

/* A program that cannot be printed for lack of memory is tried again at its next launch. */
void dump_program(TtProgram *program, const Batch *batch, const Reasons *reasons);

#endif

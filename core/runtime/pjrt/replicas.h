/* Running a program for several ranks on the CPU devices of one process.
 *
 * XLA's CPU plugin has collectives only among its own devices. So each process gathers the inputs
 * of all ranks, runs all the replicas, and keeps the outputs of its own. */
#ifndef TT_RUNTIME_PJRT_REPLICAS_H
#define TT_RUNTIME_PJRT_REPLICAS_H

#include "runtime/runtime.h"

typedef struct Replicated {
  Device *home, *replicas;
  Executable *executable; /* of `replicas` */
  int count, own;
  int input_count, output_count;
  /* Gives each replica's bytes, in order. */
  TtStatus (*gather)(const void *context, const void *mine, size_t bytes, void *out_all);
  const void *context;
} Replicated;

/* The buffers are those of `home`. Waits for the outputs, and takes no donations. */
TtStatus replicas_run(const Replicated *launch, Buffer *const *inputs, Buffer **out_outputs);

#endif

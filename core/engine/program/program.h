/* Joining a batch's fragments into one program. */
#ifndef TT_ENGINE_PROGRAM_PROGRAM_H
#define TT_ENGINE_PROGRAM_PROGRAM_H

#include <stdatomic.h>

#include "engine/record/batch.h"
#include "torchtpu_check.h"

/* A parameter is the batch's input of that number, or one of these. */
enum { PARAMETER_WORDS = -1, PARAMETER_DOUBLES = -2, PARAMETER_CHECKS = -3 };

/* It returns the outputs that are alive, in order, and then the checks' word if there are any. */
struct TtProgram {
  atomic_int references;
  Graph *graph;
  Backend backend; /* of the open device */
  Device *device;
  struct Kernels *kernels; /* NULL for none */
  int parameter_count, output_count;
  int *parameters, *donations;
  bool is_quick; /* see policy/effort.h */
  const char *effort_reason;

  /* See fitting.h. The first is zero unless it holds both passes, and the rest at level zero. */
  uint32_t backward_origin;
  struct TtProgram *plain;
  int level;
  TtSavings savings;

  /* These alone change after it is made, under the lock. */
  bool is_dumped;
  const char **names; /* for each record, if it was made during a profile */
  uint32_t profile_number;
  Arena arena;
};

/* `liveness` is the batch's, or that of an earlier batch with the same key. */
TtStatus program_create(const Batch *batch, const bool *liveness, TtProgram **out_program);

/* What the device compiles. It has names only if a tracer could show them, since they cost a
 * compile. The peers may be NULL. The caller calls module_deinitialize. */
TtStatus program_print(const TtProgram *program, Device *device, const struct Peers *peers,
                       Module *out_module);

#endif

/* What we ask of XLA's compilers. */
#ifndef TT_RUNTIME_COMPILE_OPTIONS_H
#define TT_RUNTIME_COMPILE_OPTIONS_H

#include "base/status.h"
#include "runtime/compile/module.h"

typedef enum Compiler {
  COMPILER_OTHER,
  COMPILER_TPU, /* one that is neither of the next two */
  COMPILER_V5E,
  COMPILER_V6E,
  COMPILER_CPU,
  COMPILER_MEASURED_CPU /* the build that we tuned for; others may lack its options */
} Compiler;

/* From the plugin's name for a device that is not a CPU. */
Compiler options_compiler_for(const char *kind);

/* A serialized CompileOptionsProto. */
typedef struct CompileOptions {
  char *bytes; /* for memory_free */
  size_t size;
} CompileOptions;

int options_replica_count(const char *text);

/* The options for running this module on one device, or on those of its replicas. They depend on
 * nothing but the arguments. `flags` are those that the plugin read from the environment, or NULL.
 */
TtStatus options_encode(Compiler compiler, const char *flags, int own_device, const Module *module,
                        CompileOptions *out_options);

/* Whether a quick module gets other options than a full one. */
bool options_vary_with_effort(Compiler compiler);

/* Whether the module may still compile with the options of COMPILER_OTHER. Collectives that run
 * beside computation hold their results for longer, and a libtpu may lack the options for less
 * effort. */
bool options_may_be_at_fault(Compiler compiler, const Module *module, TtStatus failure);

#endif

/* What we ask of XLA's compilers. */
#ifndef TT_RUNTIME_OPTIONS_H
#define TT_RUNTIME_OPTIONS_H

#include "base/status.h"

typedef enum Compiler {
  COMPILER_OTHER,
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

/* A program of several replicas may start with this, and their devices' ids. Else those count from
 * 0. */
#define DEVICES_COMMENT "// devices: "

int options_replica_count(const char *text);

/* The options for running this text on one device, or on those of its replicas. They depend on
 * nothing but the arguments. `flags` are those that the plugin read from the environment, or NULL.
 */
TtStatus options_encode(Compiler compiler, const char *flags, int own_device, const char *text,
                        CompileOptions *out_options);

/* Collectives that run beside computation hold their results for longer. So after this failure, the
 * text may still fit with the options of COMPILER_OTHER. */
bool options_may_have_overflowed(Compiler compiler, const char *text, TtStatus failure);

/* Ends a module that is quicker to compile with the CPU's older emitters, and as quick to run. */
#define LIGHT_COMMENT "// light\n"

#endif

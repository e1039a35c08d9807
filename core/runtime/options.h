/* What we ask of XLA's compilers. */
#ifndef TT_RUNTIME_OPTIONS_H
#define TT_RUNTIME_OPTIONS_H

#include "base/status.h"

typedef enum Compiler {
  COMPILER_OTHER,
  COMPILER_CPU,
  COMPILER_MEASURED_CPU /* the build that we tuned for; others may lack its options */
} Compiler;

/* A serialized CompileOptionsProto. */
typedef struct CompileOptions {
  char *bytes; /* for memory_free */
  size_t size;
} CompileOptions;

/* The options for running this text on one device. They depend on nothing but the arguments. */
TtStatus options_encode(Compiler compiler, int device_id, const char *text,
                        CompileOptions *out_options);

#endif

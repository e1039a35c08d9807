/* What a compiler is given: a program's text, and how to compile it. */
#ifndef TT_RUNTIME_COMPILE_MODULE_H
#define TT_RUNTIME_COMPILE_MODULE_H

#include <stdint.h>

#include "base/memory.h"

typedef struct Module {
  char *text;
  bool is_small;    /* the CPU's older emitters, which compile sooner, make it as fast */
  bool is_quick;    /* it gets little of the compiler's effort, and may run slower */
  int64_t *devices; /* each replica's, or NULL if those count from 0 */
  int device_count;
} Module;

static inline void module_deinitialize(Module *module) {
  memory_free(module->text);
  memory_free(module->devices);
}

/* Borrows the text. */
static inline Module plain_module(const char *text) { return (Module){(char *)text}; }

#endif

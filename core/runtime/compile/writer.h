/* The process that writes tuned kernels: see python/torchtpu_kernels/server.py. They are wanted
 * while the engine's lock is held, when this process's own Python cannot be asked. */
#ifndef TT_RUNTIME_COMPILE_WRITER_H
#define TT_RUNTIME_COMPILE_WRITER_H

#include <sys/types.h>

#include "base/status.h"

/* Zero is one that has not started. It ends by itself when this process does. */
typedef struct Writer {
  const char *python, *script; /* borrowed */
  pid_t process;
  int socket;
} Writer;

/* Starts it if need be. The request is one line. The text is NULL if there is no such kernel, and
 * is otherwise the caller's to free. Ctrl-C ends the wait, as in waiting.h. */
TtStatus writer_ask(Writer *writer, const char *request, char **out_text);
void writer_stop(Writer *writer);

/* For a forked child, whose parent still uses it. */
void writer_disown(Writer *writer);

#endif

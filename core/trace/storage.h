/* A storage is a place that holds one cell at a time. */
#ifndef TT_TRACE_STORAGE_H
#define TT_TRACE_STORAGE_H

#include "trace/cell.h"

struct TtStorage {
  Cell *cell; /* NULL if never written. It may have fewer or more bytes than the storage. */
  int64_t bytes;
  uint64_t address;
  uint64_t epoch; /* one that is past makes it long-lived; see loops.h */
  uint64_t trace; /* the id of the trace in which it was made, or zero */

  TtStorage *older, *newer; /* among those that are alive */

  /* Scratch for a walk with this stamp. */
  uint64_t stamp;
  int number;
};

TtStorage *storage_create(int64_t bytes, uint64_t trace);
void storage_release(TtStorage *storage);

TtStorage *storage_newest(void);

/* Takes over the reference. */
void storage_assign(TtStorage *storage, Cell *cell);

/* Copies a value to the host, cut or continued with zeros to `bytes`; a NULL cell is all zeros.
 * Gives up the lock while it waits. */
TtStatus cell_read(Cell *cell, void *out_data, int64_t bytes);

#endif

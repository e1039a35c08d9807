/* A cell is an immutable, typed, shaped value: pending, on its way here, computed, or lost. */
#ifndef TT_TRACE_CELL_H
#define TT_TRACE_CELL_H

#include "ops/fragment.h"
#include "runtime/runtime.h"

typedef struct Cell {
  int references;
  int undo_references; /* those of them that do not stand in the way of donation */

  /* One of these four is set, unless the cell is promised by a launch in the backlog. */
  const struct Recording *recording;
  Buffer *buffer;
  TtStatus loss;               /* why it has no value */
  struct TtTransfer *transfer; /* which brings it from other ranks */

  /* Of an upload that may need padding: see repad.h. It stands in for the buffer until the first
   * launch, and stays while the buffer is padded. */
  void *host_copy;
  bool is_upload;

  uint64_t written_to; /* the address of the storage that an in-place op made it for, or zero */
  int position;        /* among its recording's outputs */
  int64_t bytes;
  Dims *padded; /* the buffer's shape, where that is larger than the value's */

  /* Scratch for a walk with this stamp. */
  uint64_t stamp;
  int number, uses;

  ValueType type;
  int64_t sizes[];
} Cell;

/* With one reference and no state yet. NULL when memory is short. */
Cell *cell_create(ValueType type);
void cell_release(Cell *cell);

static inline Cell *cell_retain(Cell *cell) {
  if (cell) cell->references++;
  return cell;
}

static inline bool cell_is_computed(const Cell *cell) { return cell->buffer || cell->host_copy; }

/* Both count towards engine.host_copy_bytes. The first takes over the memory, and the second gives
 * it back. */
void cell_keep_on_host(Cell *cell, void *copy);
void *cell_take_host_copy(Cell *cell);

Dims cell_buffer_shape(const Cell *cell);
int64_t cell_buffer_bytes(const Cell *cell);

void cell_fill(Cell *cell, Buffer *buffer, Dims *padded); /* takes over both */
void cell_empty(Cell *cell); /* for one that was donated, and that nothing will read again */
void cell_lose(Cell *cell, TtStatus cause); /* copies the cause */

/* Waits for the cell's transfer, if it has one. After a failure the cell is lost. */
TtStatus cell_await(Cell *cell);

/* The error for a use of a lost cell. */
TtStatus cell_loss(const Cell *cell);

#endif

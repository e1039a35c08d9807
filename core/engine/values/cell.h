/* A cell is an immutable, typed, shaped value: pending, on its way here, computed, or lost. */
#ifndef TT_ENGINE_VALUES_CELL_H
#define TT_ENGINE_VALUES_CELL_H

#include "ops/fragment.h"
#include "runtime/runtime.h"

/* What all the cells and storages of one device share. */
typedef struct Heap {
  Device *device;          /* NULL until it is open */
  struct Kernels *kernels; /* for its programs; NULL for none */
  bool drops_data;         /* see tt_drop_data */
  TtMemory memory;
  int64_t host_copy_bytes, lost_cells;
  int64_t eager_peak_bytes; /* the most that storages have come to since the last cut */
  TtStorage *newest_storage;
  uint64_t used_addresses;
  struct Cell *spare_cells;
  int spare_count;
  uint64_t stamp; /* a new one marks the objects that a walk has seen */
} Heap;

typedef struct Cell {
  union {
    Heap *heap;
    struct Cell *next_spare;
  };
  int references;
  int weak_references; /* those of them that do not stand in the way of donation */

  /* One of these four is set, unless a launch that waits in the queue will fill the cell. */
  const struct Recording *recording;
  Buffer *buffer;
  TtStatus loss;               /* why it has no value */
  struct TtTransfer *transfer; /* which brings it from other ranks */

  /* Of an upload that may need padding. It stands in for the buffer until the first launch, and
   * stays while the buffer is padded. */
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
Cell *cell_create(Heap *heap, ValueType type);
void cell_release(Cell *cell);

static inline Cell *cell_retain(Cell *cell) {
  if (cell) cell->references++;
  return cell;
}

static inline bool cell_is_computed(const Cell *cell) { return cell->buffer || cell->host_copy; }
static inline Dims cell_shape(const Cell *cell) { return dims_from(cell->sizes, cell->type.rank); }

Dims cell_buffer_shape(const Cell *cell);
int64_t cell_buffer_bytes(const Cell *cell);

/* These hand over the memory that they are given, or that they give. */
void cell_keep_on_host(Cell *cell, void *copy);
void *cell_take_host_copy(Cell *cell);
void cell_fill(Cell *cell, Buffer *buffer, Dims *padded);
Buffer *cell_take_buffer(Cell *cell);

void cell_empty(Cell *cell);                /* for one that nothing will read again */
void cell_lose(Cell *cell, TtStatus cause); /* copies the cause */
TtStatus cell_loss(const Cell *cell);       /* the error for a use of a lost cell */

/* Waits for the cell's transfer, if it has one. After a failure the cell is lost. */
TtStatus cell_await(Cell *cell);

static inline void gauge_add(TtGauge *gauge, int64_t amount) {
  gauge->current += amount;
  gauge->added += amount;
  if (gauge->current > gauge->peak) gauge->peak = gauge->current;
}

static inline void gauge_remove(TtGauge *gauge, int64_t amount) {
  assert(amount <= gauge->current);
  gauge->current -= amount;
  gauge->removed += amount;
}

#endif

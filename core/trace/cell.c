#include "trace/cell.h"

#include "trace/engine.h"

Cell *cell_create(ValueType type) {
  Cell *cell = memory_allocate(sizeof *cell + (size_t)type.rank * sizeof *cell->sizes);
  if (!cell) return NULL;
  *cell = (Cell){.references = 1, .type = {type.dtype, type.rank, cell->sizes}};
  cell->bytes = dtype_bytes(type.dtype);
  for (int i = 0; i < type.rank; i++) {
    cell->sizes[i] = type.sizes[i];
    cell->bytes *= type.sizes[i];
  }
  return cell;
}

void cell_empty(Cell *cell) {
  if (cell->buffer) {
    gauge_remove(&engine.memory.buffer_bytes, cell->bytes);
    buffer_release(engine.device, cell->buffer);
  }
  if (cell->loss) tt_status_free(cell->loss);
  cell->recording = NULL;
  cell->buffer = NULL;
  cell->loss = NULL;
}

void cell_release(Cell *cell) {
  if (!cell || --cell->references) return;
  cell_empty(cell);
  memory_free(cell);
}

void cell_fill(Cell *cell, Buffer *buffer) {
  cell->recording = NULL;
  cell->buffer = buffer;
  gauge_add(&engine.memory.buffer_bytes, cell->bytes);
}

void cell_lose(Cell *cell, TtStatus cause) {
  TtStatus loss = status_copy(cause);
  cell_empty(cell);
  cell->loss = loss;
}

TtStatus cell_loss(const Cell *cell) {
  return status_prefix(status_copy(cell->loss), "this tensor's value was lost to an earlier error");
}

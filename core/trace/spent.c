#include "trace/spent.h"

#include "trace/engine.h"

static VECTOR(Buffer *) handles;

void spent_take(Cell *cell) {
  if (cell->buffer && VECTOR_PUSH(&handles, cell->buffer)) {
    gauge_remove(&engine.memory.buffer_bytes, cell_buffer_bytes(cell));
    cell->buffer = NULL;
  }
  cell_empty(cell);
}

void spent_release(void) {
  while (handles.count) buffer_release(engine.device, handles.items[--handles.count]);
}

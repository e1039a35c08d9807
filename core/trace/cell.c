#include "trace/cell.h"

#include "torchtpu_distributed.h"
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

Dims cell_buffer_shape(const Cell *cell) {
  return cell->padded ? *cell->padded : dims_from(cell->sizes, cell->type.rank);
}

int64_t cell_buffer_bytes(const Cell *cell) {
  return cell->padded ? dims_product(*cell->padded) * dtype_bytes(cell->type.dtype) : cell->bytes;
}

void cell_keep_on_host(Cell *cell, void *copy) {
  cell->host_copy = copy;
  engine.host_copy_bytes += cell->bytes;
}

void *cell_take_host_copy(Cell *cell) {
  void *copy = cell->host_copy;
  cell->host_copy = NULL;
  if (copy) engine.host_copy_bytes -= cell->bytes;
  return copy;
}

void cell_empty(Cell *cell) {
  if (cell->host_copy) memory_free(cell_take_host_copy(cell));
  if (cell->buffer) {
    gauge_remove(&engine.memory.buffer_bytes, cell_buffer_bytes(cell));
    buffer_release(engine.device, cell->buffer);
  }
  engine.lost_cells -= cell->loss != NULL;
  if (cell->loss) tt_status_free(cell->loss);
  if (cell->transfer) cell->transfer->release(cell->transfer);
  cell->transfer = NULL;
  cell->recording = NULL;
  if (cell->padded) memory_free(cell->padded);
  cell->padded = NULL;
  cell->buffer = NULL;
  cell->loss = NULL;
}

void cell_release(Cell *cell) {
  if (!cell || --cell->references) return;
  cell_empty(cell);
  memory_free(cell);
}

void cell_fill(Cell *cell, Buffer *buffer, Dims *padded) {
  cell->recording = NULL;
  cell->padded = padded;
  cell->buffer = buffer;
  gauge_add(&engine.memory.buffer_bytes, cell_buffer_bytes(cell));
}

void cell_lose(Cell *cell, TtStatus cause) {
  TtStatus loss = status_copy(cause);
  cell_empty(cell);
  cell->loss = loss;
  engine.lost_cells += loss != NULL;
}

TtStatus cell_await(Cell *cell) {
  if (!cell->transfer) return NULL;
  const void *data = NULL;
  const char *failure = cell->transfer->wait(cell->transfer, &data);
  Buffer *buffer = NULL;
  TtStatus status = failure ? status_create(TT_RUNTIME_ERROR, "%s", failure)
                            : buffer_create(engine.device, cell->type.dtype, cell->type.rank,
                                            cell->sizes, data, &buffer);
  cell_empty(cell);
  if (status)
    cell_lose(cell, status);
  else
    cell_fill(cell, buffer, NULL);
  return status;
}

TtStatus cell_loss(const Cell *cell) {
  return status_prefix(status_copy(cell->loss), "this tensor's value was lost to an earlier error");
}

#include "engine/values/cell.h"

#include "torchtpu_distributed.h"

/* A launch frees a step's cells all at once, which malloc is slow to take back and hand out again.
 * So they are kept for the next step, except where a sanitizer should see them freed. */
enum { SPARE_RANK = 5 };
#ifdef NDEBUG
enum { MAX_SPARE_CELLS = 1 << 15 };
#else
enum { MAX_SPARE_CELLS = 0 };
#endif

static Cell *allocate(Heap *heap, int rank) {
  Cell *cell = heap->spare_cells;
  size_t room = rank > SPARE_RANK ? (size_t)rank : SPARE_RANK;
  if (!cell || rank > SPARE_RANK) return memory_allocate(sizeof *cell + room * sizeof *cell->sizes);
  heap->spare_cells = cell->next_spare;
  heap->spare_count--;
  if (heap->spare_cells)
    memory_prefetch(heap->spare_cells, sizeof *cell + room * sizeof *cell->sizes);
  return cell;
}

static void give_back(Cell *cell) {
  Heap *heap = cell->heap;
  if (heap->spare_count == MAX_SPARE_CELLS) {
    memory_free(cell);
    return;
  }
  cell->next_spare = heap->spare_cells;
  heap->spare_cells = cell;
  heap->spare_count++;
}

Cell *cell_create(Heap *heap, ValueType type) {
  Cell *cell = allocate(heap, type.rank);
  if (!cell) return NULL;
  *cell = (Cell){.heap = heap, .references = 1, .type = {type.dtype, type.rank, cell->sizes}};
  cell->bytes = dtype_bytes(type.dtype);
  for (int i = 0; i < type.rank; i++) {
    cell->sizes[i] = type.sizes[i];
    cell->bytes *= type.sizes[i];
  }
  return cell;
}

Dims cell_buffer_shape(const Cell *cell) { return cell->padded ? *cell->padded : cell_shape(cell); }

int64_t cell_buffer_bytes(const Cell *cell) {
  return cell->padded ? dims_product(*cell->padded) * dtype_bytes(cell->type.dtype) : cell->bytes;
}

void cell_keep_on_host(Cell *cell, void *copy) {
  cell->host_copy = copy;
  cell->heap->host_copy_bytes += cell->bytes;
}

void *cell_take_host_copy(Cell *cell) {
  void *copy = cell->host_copy;
  cell->host_copy = NULL;
  if (copy) cell->heap->host_copy_bytes -= cell->bytes;
  return copy;
}

void cell_fill(Cell *cell, Buffer *buffer, Dims *padded) {
  assert(!cell->buffer && !cell->loss && !cell->transfer);
  cell->recording = NULL;
  cell->padded = padded;
  cell->buffer = buffer;
  gauge_add(&cell->heap->memory.buffer_bytes, cell_buffer_bytes(cell));
}

Buffer *cell_take_buffer(Cell *cell) {
  Buffer *buffer = cell->buffer;
  cell->buffer = NULL;
  if (buffer) gauge_remove(&cell->heap->memory.buffer_bytes, cell_buffer_bytes(cell));
  return buffer;
}

void cell_empty(Cell *cell) {
  if (cell->host_copy) memory_free(cell_take_host_copy(cell));
  if (cell->buffer) buffer_release(cell->heap->device, cell_take_buffer(cell));
  cell->heap->lost_cells -= cell->loss != NULL;
  if (cell->loss) tt_status_free(cell->loss);
  if (cell->transfer) cell->transfer->release(cell->transfer);
  if (cell->padded) memory_free(cell->padded);
  cell->transfer = NULL;
  cell->recording = NULL;
  cell->padded = NULL;
  cell->loss = NULL;
}

void cell_release(Cell *cell) {
  assert(!cell || cell->references > cell->weak_references);
  if (!cell || --cell->references) return;
  cell_empty(cell);
  give_back(cell);
}

void cell_lose(Cell *cell, TtStatus cause) {
  TtStatus loss = status_copy(cause);
  cell_empty(cell);
  cell->loss = loss;
  cell->heap->lost_cells += loss != NULL;
}

TtStatus cell_loss(const Cell *cell) {
  return status_prefix(status_copy(cell->loss), "this tensor's value was lost to an earlier error");
}

TtStatus cell_await(Cell *cell) {
  if (!cell->transfer) return NULL;
  const void *data = NULL;
  const char *failure = cell->transfer->wait(cell->transfer, &data);
  Buffer *buffer = NULL;
  TtStatus status = failure ? status_create(TT_RUNTIME_ERROR, "%s", failure)
                            : buffer_create(cell->heap->device, cell->type.dtype, cell->type.rank,
                                            cell->sizes, data, &buffer);
  cell_empty(cell);
  if (status)
    cell_lose(cell, status);
  else
    cell_fill(cell, buffer, NULL);
  return status;
}

#include "engine/values/storage.h"

/* Addresses come from a range that no process maps, so a stray dereference faults at once. */
static uint64_t take_address(Heap *heap, int64_t bytes) {
  enum { ALIGNMENT = 512 };
  const uint64_t first = 1ULL << 60, end = 1ULL << 62;
  uint64_t span = ((uint64_t)bytes / ALIGNMENT + 1) * ALIGNMENT;
  if (span > end - first - heap->used_addresses) heap->used_addresses = 0;
  uint64_t address = first + heap->used_addresses;
  if (span <= end - first) heap->used_addresses += span;
  return address;
}

TtStorage *storage_create(Heap *heap, int64_t bytes, uint64_t step, uint64_t trace) {
  TtStorage *storage = memory_allocate(sizeof *storage);
  if (!storage) return NULL;
  *storage = (TtStorage){NULL,
                         bytes,
                         take_address(heap, bytes),
                         step,
                         trace,
                         .holders = NO_HOLDERS,
                         .older = heap->newest_storage};
  if (storage->older) storage->older->newer = storage;
  heap->newest_storage = storage;
  if (trace) return storage;
  gauge_add(&heap->memory.storages, 1);
  gauge_add(&heap->memory.storage_bytes, bytes);
  if (heap->memory.storage_bytes.current > heap->eager_peak_bytes)
    heap->eager_peak_bytes = heap->memory.storage_bytes.current;
  return storage;
}

void storage_release(Heap *heap, TtStorage *storage) {
  if (!storage) return;
  if (!storage->trace) {
    gauge_remove(&heap->memory.storages, 1);
    gauge_remove(&heap->memory.storage_bytes, storage->bytes);
  }
  if (storage->older) storage->older->newer = storage->newer;
  *(storage->newer ? &storage->newer->older : &heap->newest_storage) = storage->older;
  holders_leave(&storage->holders);
  cell_release(storage->cell);
  memory_free(storage);
}

void storage_resize(Heap *heap, TtStorage *storage, int64_t bytes) {
  if (!storage->trace) {
    gauge_remove(&heap->memory.storage_bytes, storage->bytes);
    gauge_add(&heap->memory.storage_bytes, bytes);
  }
  if (bytes > storage->bytes) storage->address = take_address(heap, bytes);
  if (!bytes) storage_assign(storage, NULL);
  storage->bytes = bytes;
}

bool storage_contains(const TtStorage *storage, uint64_t address, int64_t bytes) {
  return bytes <= storage->bytes && address >= storage->address &&
         address - storage->address <= (uint64_t)(storage->bytes - bytes);
}

void storage_assign(TtStorage *storage, Cell *cell) {
  cell_release(storage->cell);
  storage->cell = cell;
}

#include "base/memory.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local size_t refused_bytes;

static void *noted(void *memory, size_t bytes) {
  if (!memory) refused_bytes = bytes;
  return memory;
}

size_t memory_refused_bytes(void) { return refused_bytes; }

void *memory_allocate(size_t bytes) { return noted(malloc(bytes ? bytes : 1), bytes); }

void *memory_zeroed(size_t bytes) { return noted(calloc(1, bytes ? bytes : 1), bytes); }

void memory_free(void *memory) { free(memory); }

bool vector_grow(void *items_pointer, int *capacity, int wanted, size_t item_bytes) {
  if (wanted > INT_MAX / 2) return noted(NULL, (size_t)wanted * item_bytes);
  int grown = *capacity ? *capacity : 8;
  while (grown < wanted) grown *= 2;
  void *items;
  memcpy((void *)&items, items_pointer, sizeof items);
  size_t bytes = (size_t)grown * item_bytes;
  void *moved = noted(realloc(items, bytes), bytes);
  if (!moved) return false;
  memcpy(items_pointer, (void *)&moved, sizeof moved);
  *capacity = grown;
  return true;
}

/* Blocks start small because most arenas hold one small fragment. */
enum { ALIGNMENT = 8, FIRST_BLOCK_BYTES = 512, LARGEST_BLOCK_BYTES = 1 << 20 };

struct ArenaBlock {
  struct ArenaBlock *previous;
  size_t used, size;
  _Alignas(ALIGNMENT) char bytes[];
};

void *arena_allocate(Arena *arena, size_t bytes) {
  bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  struct ArenaBlock *block = arena->last;
  if (!block || block->size - block->used < bytes) {
    size_t size = block ? 2 * block->size : FIRST_BLOCK_BYTES;
    if (size > LARGEST_BLOCK_BYTES) size = LARGEST_BLOCK_BYTES;
    if (size < bytes) size = bytes;
    block = memory_zeroed(sizeof *block + size);
    if (!block) return NULL;
    block->previous = arena->last;
    block->size = size;
    arena->last = block;
  }
  block->used += bytes;
  return block->bytes + block->used - bytes;
}

void *arena_copy(Arena *arena, const void *source, size_t bytes) {
  void *copy = arena_allocate(arena, bytes);
  if (copy && bytes) memcpy(copy, source, bytes);
  return copy;
}

char *arena_copy_string(Arena *arena, const char *string) {
  return arena_copy(arena, string, strlen(string) + 1);
}

void arena_deinitialize(Arena *arena) {
  while (arena->last) {
    struct ArenaBlock *previous = arena->last->previous;
    memory_free(arena->last);
    arena->last = previous;
  }
}

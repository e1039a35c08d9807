/* Host memory. Everything in the core allocates here, and NULL means that there is none left. */
#ifndef TT_BASE_MEMORY_H
#define TT_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

void *memory_allocate(size_t bytes);
void *memory_zeroed(size_t bytes);
void memory_free(void *memory);

/* Between two calls PyTorch empties the processor's caches, so recording mostly waits for memory.
 */
enum { PREFETCH_DISTANCE = 8 }; /* how many items ahead a walk asks for */
static inline void memory_prefetch(const void *memory, size_t bytes) {
  enum { CACHE_LINE = 64 };
  for (size_t at = 0; at < bytes; at += CACHE_LINE)
    __builtin_prefetch((const char *)memory + at, 1);
}

/* How much this thread was last refused, or zero. */
size_t memory_refused_bytes(void);

/* A growable array. Zero is empty. */
#define VECTOR(Item) \
  struct {           \
    Item *items;     \
    int count;       \
    int capacity;    \
  }

/* Both give false, and change nothing, when memory is short. */
#define VECTOR_RESERVE(vector, wanted) \
  ((wanted) <= (vector)->capacity ||   \
   vector_grow((void *)&(vector)->items, &(vector)->capacity, (wanted), sizeof *(vector)->items))
#define VECTOR_PUSH(vector, ...)                  \
  (VECTOR_RESERVE(vector, (vector)->count + 1) && \
   ((vector)->items[(vector)->count] = (__VA_ARGS__), (vector)->count += 1, true))
#define VECTOR_PREFETCH_END(vector) /* so that later pushes do not wait */                         \
  ((vector)->count + PREFETCH_DISTANCE < (vector)->capacity                                        \
       ? memory_prefetch((const void *)((vector)->items + (vector)->count + PREFETCH_DISTANCE), 1) \
       : (void)0)
#define VECTOR_FREE(vector)                                      \
  (memory_free((void *)(vector)->items), (vector)->items = NULL, \
   (vector)->count = (vector)->capacity = 0)

bool vector_grow(void *items_pointer, int *capacity, int wanted, size_t item_bytes);

/* Memory that is freed all at once. Zero is empty. */
typedef struct Arena {
  struct ArenaBlock *last;
} Arena;

/* Zeroed, aligned for any of our types, and not NULL for zero bytes. */
void *arena_allocate(Arena *arena, size_t bytes);
void *arena_copy(Arena *arena, const void *source, size_t bytes);
char *arena_copy_string(Arena *arena, const char *string);
void arena_deinitialize(Arena *arena);

#endif

#include "runtime/cpu/memory_pool.h"

#include <malloc.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/imports.h"

/* glibc recycles smaller blocks well by itself. */
enum { SMALLEST_BLOCK = 32 << 20, MAX_BLOCKS = 8, GRACE_MICROSECONDS = 300 };

static struct {
  pthread_mutex_t lock;
  void *blocks[MAX_BLOCKS]; /* the oldest first */
  int count;
  size_t bytes, most_bytes;
  void *newest, *replaced; /* blocks that are in use, or NULL */
  size_t newest_bytes;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* ---- The pool ---- */

static void *remove_block(int index) {
  void *block = pool.blocks[index];
  pool.bytes -= malloc_usable_size(block);
  pool.count--;
  for (int i = index; i < pool.count; i++) pool.blocks[i] = pool.blocks[i + 1];
  return block;
}

static void free_smaller_than(size_t bytes) {
  for (int i = pool.count - 1; i >= 0; i--)
    if (malloc_usable_size(pool.blocks[i]) < bytes) free(remove_block(i));
}

static bool suits(size_t size, size_t wanted) { return size >= wanted && size / 2 <= wanted; }

static void *take_block(size_t alignment, size_t bytes) {
  for (int i = pool.count - 1; i >= 0; i--)
    if (suits(malloc_usable_size(pool.blocks[i]), bytes) &&
        !((uintptr_t)pool.blocks[i] & (alignment - 1)))
      return remove_block(i);
  return NULL;
}

/* A queued launch starts just before the one ahead of it frees its temporaries, so we wait a moment
 * for those. If they come too late they must not be kept, or two sets would stay resident. */
static void *take_block_in_use(size_t alignment, size_t bytes) {
  if (!pool.newest || !suits(pool.newest_bytes, bytes)) return NULL;
  pthread_mutex_unlock(&pool.lock);
  usleep(GRACE_MICROSECONDS);
  pthread_mutex_lock(&pool.lock);
  pool.replaced = pool.newest;
  return take_block(alignment, bytes);
}

static int recycling_allocate(void **out_block, size_t alignment, size_t bytes) {
  if (bytes < SMALLEST_BLOCK) return posix_memalign(out_block, alignment, bytes);
  pthread_mutex_lock(&pool.lock);
  void *block = take_block(alignment, bytes);
  if (!block) block = take_block_in_use(alignment, bytes);
  /* If work has outgrown the idle blocks, keeping them would only raise the peak. */
  if (!block) free_smaller_than(bytes);
  int error = block ? 0 : posix_memalign(&block, alignment, bytes);
  *out_block = pool.newest = block;
  pool.newest_bytes = malloc_usable_size(block);
  pthread_mutex_unlock(&pool.lock);
  return error;
}

static bool keep_block(void *block, size_t size) {
  if (block == pool.newest) pool.newest = NULL;
  bool was_replaced = block == pool.replaced;
  if (was_replaced) pool.replaced = NULL;
  if (was_replaced || size > pool.most_bytes) return false;
  while (pool.count == MAX_BLOCKS || pool.bytes + size > pool.most_bytes) free(remove_block(0));
  pool.blocks[pool.count++] = block;
  pool.bytes += size;
  return true;
}

static void recycling_free(void *block) {
  size_t size = malloc_usable_size(block);
  bool is_kept = false;
  if (size >= SMALLEST_BLOCK) {
    pthread_mutex_lock(&pool.lock);
    is_kept = keep_block(block, size);
    pthread_mutex_unlock(&pool.lock);
  }
  if (!is_kept) free(block);
}

size_t memory_pool_idle_bytes(void) {
  pthread_mutex_lock(&pool.lock);
  size_t bytes = pool.bytes;
  pthread_mutex_unlock(&pool.lock);
  return bytes;
}

void memory_pool_drain(void) {
  pthread_mutex_lock(&pool.lock);
  free_smaller_than(SIZE_MAX);
  pthread_mutex_unlock(&pool.lock);
}

void memory_pool_attach(const void *address, size_t most_idle_bytes) {
  pthread_mutex_lock(&pool.lock);
  pool.most_bytes = most_idle_bytes;
  pthread_mutex_unlock(&pool.lock);
  imports_redirect(address, "free", (uintptr_t)recycling_free);
  imports_redirect(address, "posix_memalign", (uintptr_t)recycling_allocate);
}

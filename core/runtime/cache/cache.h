/* The disk cache: payloads by key, in a folder that any number of processes use at once.
 *
 * Thread-safe. Nothing here fails: whatever goes wrong is a miss, or an entry that is not kept. */
#ifndef TT_RUNTIME_CACHE_CACHE_H
#define TT_RUNTIME_CACHE_CACHE_H

#include "runtime/cache/entry.h"
#include "torchtpu.h"

/* Gives a valid entry from the folder, or none. */
Entry cache_read(TtCache *cache, const Digest *key);

/* The same, but then tries the bucket, and keeps in the folder what it finds there. */
Entry cache_fetch(TtCache *cache, const Digest *key);

void cache_write(TtCache *cache, const Digest *key, const void *payload, size_t size);

/* Keeps other processes from making this entry, until cache_unclaim or our death. Waits for
 * another's claim, but only so long, since its holder may be suspended. Tells if it succeeded. */
bool cache_claim(TtCache *cache, const Digest *key, int64_t most_milliseconds);
void cache_unclaim(TtCache *cache, const Digest *key);

#endif

/* The disk cache's second level: a process at the other end of a socket, as TtCacheOptions
 * describes it. It is no callback, because a compile must never wait for Python's lock.
 *
 * Thread-safe. After one failure or a minute's silence, a bucket is asked nothing more. */
#ifndef TT_RUNTIME_CACHE_BUCKET_H
#define TT_RUNTIME_CACHE_BUCKET_H

#include <pthread.h>

#include "runtime/cache/entry.h"

typedef struct Bucket {
  pthread_mutex_t lock;
  int socket; /* borrowed; 0 when there is none */
} Bucket;

void bucket_initialize(Bucket *bucket, int socket);
void bucket_deinitialize(Bucket *bucket);

/* Gives what the bucket holds under this key's name, unchecked. */
Entry bucket_get(Bucket *bucket, const Digest *key);
void bucket_put(Bucket *bucket, const Digest *key, Entry entry);

#endif

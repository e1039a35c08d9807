#include "runtime/cache/bucket.h"

#include <sys/socket.h>
#include <sys/time.h>

void bucket_initialize(Bucket *bucket, int socket) {
  pthread_mutex_init(&bucket->lock, NULL);
  struct timeval patience = {.tv_sec = 60};
  bool is_usable = socket > 0 &&
                   setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0 &&
                   setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0;
  bucket->socket = is_usable ? socket : 0;
}

void bucket_deinitialize(Bucket *bucket) { pthread_mutex_destroy(&bucket->lock); }

static bool send_request(int socket, const Digest *key, Entry entry) {
  EntryName name = entry_name(key);
  uint64_t size = entry.size;
  return write_fully(socket, name.text, ENTRY_NAME_LENGTH) &&
         write_fully(socket, &size, sizeof size) && write_fully(socket, entry.bytes, entry.size);
}

static bool receive_entry(int socket, Entry *out_entry) {
  uint64_t size;
  if (!read_fully(socket, &size, sizeof size)) return false;
  if (size < ENTRY_HEADER_BYTES) return read_fully(socket, (char[ENTRY_HEADER_BYTES]){0}, size);
  *out_entry = entry_allocate(size);
  return out_entry->bytes && read_fully(socket, out_entry->bytes, size);
}

Entry bucket_get(Bucket *bucket, const Digest *key) {
  Entry entry = {0};
  pthread_mutex_lock(&bucket->lock);
  if (bucket->socket &&
      !(send_request(bucket->socket, key, entry) && receive_entry(bucket->socket, &entry))) {
    bucket->socket = 0;
    entry_deinitialize(&entry);
  }
  pthread_mutex_unlock(&bucket->lock);
  return entry;
}

void bucket_put(Bucket *bucket, const Digest *key, Entry entry) {
  pthread_mutex_lock(&bucket->lock);
  if (bucket->socket && !send_request(bucket->socket, key, entry)) bucket->socket = 0;
  pthread_mutex_unlock(&bucket->lock);
}

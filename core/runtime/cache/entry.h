/* An entry of the disk cache: its name and its bytes. docs/cache.md gives the format. */
#ifndef TT_RUNTIME_CACHE_ENTRY_H
#define TT_RUNTIME_CACHE_ENTRY_H

#include <stdbool.h>

#include "base/sha256.h"

enum { ENTRY_HEADER_BYTES = 88, ENTRY_MAX_BYTES = INT32_MAX, ENTRY_NAME_LENGTH = 68 };

/* A header, and then the payload. Zero is no entry. */
typedef struct Entry {
  char *bytes;
  size_t size;
} Entry;

typedef struct EntryName {
  char text[ENTRY_NAME_LENGTH + 1];
} EntryName;

EntryName entry_name(const Digest *key);
bool entry_name_starts(const char *text);

/* Both give no entry if the size is impossible or memory is short. */
Entry entry_allocate(uint64_t size);
Entry entry_create(const Digest *key, const void *payload, size_t payload_size);

/* Leaves no entry. */
void entry_deinitialize(Entry *entry);

/* Whether the entry is whole, unaltered, in our format and for this key. */
bool entry_is_valid(Entry entry, const Digest *key);

/* Both move all the bytes or fail. A socket whose peer has gone raises no signal. */
bool read_fully(int descriptor, void *out_bytes, size_t size);
bool write_fully(int descriptor, const void *bytes, size_t size);

#endif

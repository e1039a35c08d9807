#include "base/map.h"

#include <string.h>

#include "base/memory.h"

typedef struct MapEntry {
  struct MapEntry *next_in_bucket, *older, *newer;
  uint64_t hash;
  size_t size;
  void *value;
  char key[];
} MapEntry;

uint64_t hash_bytes(const void *bytes, size_t size) {
  const char *next = bytes;
  /* Two lanes, so that their multiplications overlap. */
  uint64_t even = size, odd = ~size, words[2];
  for (; size >= sizeof words; size -= sizeof words, next += sizeof words) {
    memcpy(words, next, sizeof words);
    even = hash_combine(even, words[0]);
    odd = hash_combine(odd, words[1]);
  }
  words[0] = words[1] = 0;
  if (size) memcpy(words, next, size);
  return hash_combine(hash_combine(even, words[0]), hash_combine(odd, words[1]) + 1);
}

static MapEntry **bucket_of(const Map *map, uint64_t hash) {
  return &map->buckets[hash & (map->bucket_count - 1)];
}

static void unlink_use(Map *map, const MapEntry *entry) {
  *(entry->older ? &entry->older->newer : &map->oldest) = entry->newer;
  *(entry->newer ? &entry->newer->older : &map->newest) = entry->older;
}

static void link_as_newest(Map *map, MapEntry *entry) {
  entry->older = map->newest;
  entry->newer = NULL;
  *(map->newest ? &map->newest->newer : &map->oldest) = entry;
  map->newest = entry;
}

static void link_to_bucket(const Map *map, MapEntry *entry) {
  MapEntry **bucket = bucket_of(map, entry->hash);
  entry->next_in_bucket = *bucket;
  *bucket = entry;
}

static MapEntry *find_entry(const Map *map, const void *key, size_t size, uint64_t hash) {
  MapEntry *entry = map->count ? *bucket_of(map, hash) : NULL;
  while (entry &&
         (entry->hash != hash || entry->size != size || memcmp(entry->key, key, size) != 0))
    entry = entry->next_in_bucket;
  return entry;
}

static void **find_hashed(Map *map, const void *key, size_t size, uint64_t hash) {
  MapEntry *entry = find_entry(map, key, size, hash);
  if (!entry) return NULL;
  unlink_use(map, entry);
  link_as_newest(map, entry);
  return &entry->value;
}

void *map_peek(const Map *map, const void *key, size_t size) {
  const MapEntry *entry = find_entry(map, key, size, hash_bytes(key, size));
  return entry ? entry->value : NULL;
}

void **map_find(Map *map, const void *key, size_t size) {
  return find_hashed(map, key, size, hash_bytes(key, size));
}

static bool grow(Map *map) {
  size_t count = map->bucket_count ? 2 * map->bucket_count : 16;
  MapEntry **buckets = (MapEntry **)memory_zeroed(count * sizeof *buckets);
  if (!buckets) return false;
  memory_free((void *)map->buckets);
  map->buckets = buckets;
  map->bucket_count = count;
  for (MapEntry *entry = map->oldest; entry; entry = entry->newer) link_to_bucket(map, entry);
  return true;
}

void **map_insert(Map *map, const void *key, size_t size) {
  uint64_t hash = hash_bytes(key, size);
  void **found = find_hashed(map, key, size, hash);
  if (found) return found;
  if (map->count == map->bucket_count && !grow(map)) return NULL;
  MapEntry *entry = memory_allocate(sizeof *entry + size);
  if (!entry) return NULL;
  *entry = (MapEntry){.hash = hash, .size = size};
  memcpy(entry->key, key, size);
  link_to_bucket(map, entry);
  link_as_newest(map, entry);
  map->count++;
  map->key_bytes += size;
  return &entry->value;
}

void *map_oldest(const Map *map) { return map->oldest->value; }

void map_renew_oldest(Map *map) {
  MapEntry *entry = map->oldest;
  unlink_use(map, entry);
  link_as_newest(map, entry);
}

void *map_remove_oldest(Map *map) {
  MapEntry *entry = map->oldest;
  MapEntry **link = bucket_of(map, entry->hash);
  while (*link != entry) link = &(*link)->next_in_bucket;
  *link = entry->next_in_bucket;
  map->oldest = entry->newer;
  *(map->oldest ? &map->oldest->older : &map->newest) = NULL;
  map->count--;
  map->key_bytes -= entry->size;
  void *value = entry->value;
  memory_free(entry);
  return value;
}

void map_clear(Map *map, void (*release)(void *value)) {
  while (map->count) {
    void *value = map_remove_oldest(map);
    if (release) release(value);
  }
  memory_free((void *)map->buckets);
  *map = (Map){0};
}

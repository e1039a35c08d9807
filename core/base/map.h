/* A hash map from byte strings to pointers that knows which entry was used longest ago.
 * Keys are copied and compared whole, so a collision never gives a wrong entry. Not thread-safe. */
#ifndef TT_BASE_MAP_H
#define TT_BASE_MAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The same in every process. */
uint64_t hash_bytes(const void *bytes, size_t size);

static inline uint64_t hash_combine(uint64_t hash, uint64_t word) {
  __extension__ unsigned __int128 product =
      (unsigned __int128)(hash ^ word ^ 0x2545f4914f6cdd1dULL) * 0x9e3779b97f4a7c15ULL;
  return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Zero is empty. */
typedef struct Map {
  struct MapEntry **buckets;
  struct MapEntry *oldest, *newest;
  size_t bucket_count, count;
  size_t key_bytes;
} Map;

/* Both return the place of the key's value and mark it as just used. The place is stable until its
 * entry is removed. map_find gives NULL for a new key; map_insert adds it with a NULL value, and
 * gives NULL only when memory is short. */
void **map_find(Map *map, const void *key, size_t size);
void **map_insert(Map *map, const void *key, size_t size);

/* The key's value, or NULL. It changes nothing. */
void *map_peek(const Map *map, const void *key, size_t size);

/* For the entry that was used longest ago, in a map that has one: give its value, mark it as just
 * used, or remove it and give its value. */
void *map_oldest(const Map *map);
void map_renew_oldest(Map *map);
void *map_remove_oldest(Map *map);

/* Leaves the map empty. Calls release, if given, on each value. */
void map_clear(Map *map, void (*release)(void *value));

#endif

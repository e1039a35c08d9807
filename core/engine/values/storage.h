/* A storage is a place that holds one cell at a time. */
#ifndef TT_ENGINE_VALUES_STORAGE_H
#define TT_ENGINE_VALUES_STORAGE_H

#include "engine/values/cell.h"
#include "engine/values/holders.h"

struct TtStorage {
  Cell *cell; /* NULL if never written. It may have fewer or more bytes than the storage. */
  int64_t bytes;
  uint64_t address;
  uint64_t step;  /* in which it was made. One from an earlier step is long-lived, as weights are */
  uint64_t trace; /* the id of the trace that it belongs to, or zero */
  bool is_lent;   /* to that trace, and only until it ends */
  int holders;    /* see holders.h */

  TtStorage *older, *newer; /* among those that are alive */

  /* Scratch for a walk with this stamp. */
  uint64_t stamp;
  int number;
};

TtStorage *storage_create(Heap *heap, int64_t bytes, uint64_t step, uint64_t trace);
void storage_release(Heap *heap, TtStorage *storage);
void storage_resize(Heap *heap, TtStorage *storage, int64_t bytes);
bool storage_contains(const TtStorage *storage, uint64_t address, int64_t bytes);
void storage_assign(TtStorage *storage, Cell *cell); /* takes over the reference */

#endif

#include "trace/explain.h"

#include <string.h>

#include "trace/engine.h"

enum { REMEMBERED_PROGRAMS = 32 };

/* Holds a reference to each. */
typedef VECTOR(Fragment *) Sequence;

static Sequence recent[REMEMBERED_PROGRAMS];
static int next_slot;

static int shared_names(const Sequence *first, const Sequence *second) {
  int count = 0;
  while (count < first->count && count < second->count &&
         strcmp(first->items[count]->name, second->items[count]->name) == 0)
    count++;
  return count;
}

/* The latest of the programs that start most like this one, if that is over half of it. */
static const Sequence *nearest(const Sequence *now) {
  const Sequence *best = NULL;
  int most = now->count / 2;
  for (int age = 1; age <= REMEMBERED_PROGRAMS; age++) {
    const Sequence *before = &recent[(next_slot + REMEMBERED_PROGRAMS - age) % REMEMBERED_PROGRAMS];
    int shared = shared_names(before, now);
    if (shared <= most) continue;
    most = shared;
    best = before;
  }
  return best;
}

static const char *describe(const Sequence *sequence, int position) {
  return position < sequence->count ? sequence->items[position]->description : "the end";
}

static TtStatus difference(const Sequence *now) {
  const Sequence *before = nearest(now);
  if (!before) return status_create(TT_OK, "new, ending in %s", describe(now, now->count - 1));
  int same = 0;
  while (same < now->count && same < before->count && now->items[same] == before->items[same])
    same++;
  if (same == now->count && same == before->count)
    return status_create(TT_OK,
                         "the same ops as before, but other tensors are shared or kept alive");
  if (strcmp(describe(now, same), describe(before, same)) == 0)
    return status_create(TT_OK, "op %d, %s, has other strides, options or aliases than before",
                         same + 1, describe(now, same));
  return status_create(TT_OK, "op %d was %s and is now %s", same + 1, describe(before, same),
                       describe(now, same));
}

void explain_compile(const Batch *batch, double seconds) {
  Sequence now = {0};
  if (!log_wants(TT_LOG_COMPILES) || !VECTOR_RESERVE(&now, batch->end.record)) return;
  for (; now.count < batch->end.record; now.count++) {
    now.items[now.count] = batch->recording->records.items[now.count].fragment;
    now.items[now.count]->references++;
  }
  TtStatus reason = difference(&now);
  log_event(TT_LOG_COMPILES, "compiled %d op%s%s in %.2f s: %s", now.count,
            now.count == 1 ? "" : "s", batch->bounds ? " with bounds" : "", seconds,
            tt_status_message(reason));
  tt_status_free(reason);

  Sequence *slot = &recent[next_slot];
  for (int i = 0; i < slot->count; i++) fragment_release(slot->items[i]);
  VECTOR_FREE(slot);
  *slot = now;
  next_slot = (next_slot + 1) % REMEMBERED_PROGRAMS;
}

#include "trace/explain.h"

#include <string.h>

#include "trace/engine.h"

enum { REMEMBERED_PROGRAMS = 32 };

/* Holds a reference to each. */
typedef VECTOR(Fragment *) Sequence;

static Sequence recent[REMEMBERED_PROGRAMS];
static int next_slot;

/* The op in which the last program differed from its like. `recent` keeps it alive. */
static const Fragment *suspect;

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

static int shared_fragments(const Sequence *first, const Sequence *second) {
  int count = 0;
  while (count < first->count && count < second->count &&
         first->items[count] == second->items[count])
    count++;
  return count;
}

static Dims first_shape(const Fragment *fragment) {
  if (!fragment->outputs.count) return NO_DIMS;
  return dims_from(fragment->outputs.items[0].type.sizes, fragment->outputs.items[0].type.rank);
}

static TtStatus difference(const Sequence *before, const Sequence *now, int same) {
  if (same == now->count && same == before->count)
    return status_create(TT_OK,
                         "the same ops as before, but other tensors are shared or kept alive");
  if (same == now->count || same == before->count ||
      strcmp(describe(now, same), describe(before, same)) != 0)
    return status_create(TT_OK, "op %d was %s and is now %s", same + 1, describe(before, same),
                         describe(now, same));
  Dims old_shape = first_shape(before->items[same]), shape = first_shape(now->items[same]);
  if (!dims_equal(old_shape, shape))
    return status_create(TT_OK, "op %d, %s, gave %s and now gives %s", same + 1,
                         describe(now, same), dims_text(old_shape).text, dims_text(shape).text);
  return status_create(TT_OK, "op %d, %s, has other strides, options or aliases than before",
                       same + 1, describe(now, same));
}

static TtStatus compare_with_recent(const Sequence *now, bool is_expected) {
  const Sequence *before = nearest(now);
  suspect = NULL;
  if (!before) return status_create(TT_OK, "new, ending in %s", describe(now, now->count - 1));
  int same = shared_fragments(before, now);
  TtStatus reason = difference(before, now, same);
  if (is_expected) return reason;
  log_event(engine_cuts_each_op() ? TT_LOG_OP_CHANGES : TT_LOG_PROGRAM_CHANGES, "%s",
            tt_status_message(reason));
  if (same < now->count) suspect = now->items[same];
  return reason;
}

TtStatus explain_program(const Batch *batch) {
  Sequence now = {0};
  if (!log_wants(TT_LOG_COMPILES | TT_LOG_OP_CHANGES | TT_LOG_PROGRAM_CHANGES) ||
      !VECTOR_RESERVE(&now, batch->end.record))
    return NULL;
  for (; now.count < batch->end.record; now.count++) {
    now.items[now.count] = batch->recording->records.items[now.count].fragment;
    now.items[now.count]->references++;
  }
  TtStatus reason = compare_with_recent(&now, batch->bounds || batch->is_one_off);

  Sequence *slot = &recent[next_slot];
  for (int i = 0; i < slot->count; i++) fragment_release(slot->items[i]);
  VECTOR_FREE(slot);
  *slot = now;
  next_slot = (next_slot + 1) % REMEMBERED_PROGRAMS;
  return reason;
}

void explain_fragment(const Fragment *fragment) {
  if (!suspect || strcmp(fragment->name, suspect->name) != 0) return;
  suspect = NULL;
  log_event(TT_LOG_SUSPECTS, "%s", fragment->name);
}

#include "engine/observe/explain.h"

#include <string.h>

#include "base/log.h"

static int shared_names(const Sequence *first, const Sequence *second) {
  int count = 0;
  while (count < first->count && count < second->count &&
         strcmp(first->items[count]->name, second->items[count]->name) == 0)
    count++;
  return count;
}

/* The latest of the programs that start most like this one, if that is over half of it. */
static const Sequence *nearest(const RecentPrograms *recent, const Sequence *now) {
  const Sequence *best = NULL;
  int most = now->count / 2;
  for (int age = 1; age <= REMEMBERED_PROGRAMS; age++) {
    const Sequence *before =
        &recent->items[(recent->next + REMEMBERED_PROGRAMS - age) % REMEMBERED_PROGRAMS];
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

static TtStatus compare_with_recent(RecentPrograms *recent, const Sequence *now, int topic) {
  const Sequence *before = nearest(recent, now);
  recent->suspect = NULL;
  if (!before) return status_create(TT_OK, "new, ending in %s", describe(now, now->count - 1));
  int same = shared_fragments(before, now);
  TtStatus reason = difference(before, now, same);
  if (!topic) return reason;
  log_event(topic, "%s", tt_status_message(reason));
  if (same < now->count) recent->suspect = now->items[same];
  return reason;
}

TtStatus explain_program(RecentPrograms *recent, const Batch *batch, bool cuts_each_op) {
  Sequence now = {0};
  if (!log_wants(TT_LOG_COMPILES | TT_LOG_OP_CHANGES | TT_LOG_PROGRAM_CHANGES) ||
      !VECTOR_RESERVE(&now, batch->end.record))
    return NULL;
  for (; now.count < batch->end.record; now.count++) {
    now.items[now.count] = batch_fragment(batch, now.count);
    now.items[now.count]->references++;
  }
  int topic = cuts_each_op ? TT_LOG_OP_CHANGES : TT_LOG_PROGRAM_CHANGES;
  bool is_lone_collective = batch->peers && batch->end.record == 1;
  bool is_expected = batch->bounds || batch->role != ROLE_WHOLE || is_lone_collective;
  TtStatus reason = compare_with_recent(recent, &now, is_expected ? 0 : topic);

  Sequence *slot = &recent->items[recent->next];
  for (int i = 0; i < slot->count; i++) fragment_release(slot->items[i]);
  VECTOR_FREE(slot);
  *slot = now;
  recent->next = (recent->next + 1) % REMEMBERED_PROGRAMS;
  return reason;
}

void explain_fragment(RecentPrograms *recent, const Fragment *fragment) {
  if (!recent->suspect || strcmp(fragment->name, recent->suspect->name) != 0) return;
  recent->suspect = NULL;
  log_event(TT_LOG_SUSPECTS, "%s", fragment->name);
}

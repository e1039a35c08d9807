#include "engine/launch/recovery.h"

#include <limits.h>

#include "base/log.h"
#include "engine/launch/in_flight.h"

/* A failed program is halved until its faulty op is found, but not without end. */
enum { MAX_FAILURES = 24 };

void recovery_spread_losses(Recording *pending) {
  TtStatus of_collective = NULL;
  for (Cursor at = {0}, next; at.record < pending->records.count; at = next) {
    next = cursor_next(pending, at);
    bool is_collective = cursor_fragment(pending, at)->collective;
    TtStatus loss = at.output < next.output ? pending->outputs.items[at.output]->loss : NULL;
    bool was_lost = loss != NULL;
    for (int i = at.input; i < next.input && !loss; i++) loss = pending->inputs.items[i]->loss;
    if (is_collective && loss && !of_collective) of_collective = status_copy(loss);
    if (is_collective && !loss) loss = of_collective;
    if (loss && !was_lost) recording_lose(pending, at, loss);
  }
  tt_status_free(of_collective);
  recording_compact(pending);
}

/* Of a pending output. */
typedef struct Lineage {
  Cell *earlier;  /* what its storage held before the pending updates of it */
  bool is_doomed; /* it needs the first record */
} Lineage;

static void find_lineages(const Recording *pending, Lineage *lineages) {
  for (Cursor at = {0}; at.record < pending->records.count; at = cursor_next(pending, at)) {
    const Fragment *fragment = cursor_fragment(pending, at);
    Cell *const *inputs = pending->inputs.items + at.input;
    bool is_doomed = !at.record;
    for (int i = 0; i < fragment->input_count; i++)
      is_doomed |= inputs[i]->recording && lineages[inputs[i]->position].is_doomed;
    for (int i = 0; i < fragment->outputs.count; i++) {
      Lineage *lineage = &lineages[at.output + i];
      lineage->is_doomed = is_doomed;
      int replaces = fragment->outputs.items[i].replaces;
      if (replaces < 0) continue;
      Cell *old = inputs[replaces];
      /* A clone shares its source's cell, and must not go back along the source's updates. */
      bool is_own = old->written_to == pending->outputs.items[at.output + i]->written_to;
      lineage->earlier = !old->recording ? old : is_own ? lineages[old->position].earlier : NULL;
    }
  }
}

/* NULL unless the storage has pending updates that can be undone. */
static const Lineage *lineage_of(const Recording *pending, const TtStorage *storage,
                                 const Lineage *lineages) {
  const Cell *cell = storage->cell;
  if (!cell || cell->recording != pending || cell->written_to != storage->address) return NULL;
  return lineages[cell->position].earlier ? &lineages[cell->position] : NULL;
}

/* For a first record that does not fit. Unless it `must`, it does so only to save a storage. */
static void undo_updates(Recovery *recovery, bool must) {
  const Recording *pending = recovery->pending;
  Lineage *lineages = memory_zeroed((size_t)pending->outputs.count * sizeof *lineages);
  if (!lineages) return;
  find_lineages(pending, lineages);
  for (const TtStorage *each = pending->heap->newest_storage; each && !must; each = each->older)
    must = lineage_of(pending, each, lineages) && lineage_of(pending, each, lineages)->is_doomed;
  for (TtStorage *each = pending->heap->newest_storage; each && must; each = each->older)
    if (lineage_of(pending, each, lineages))
      storage_assign(each, cell_retain(lineage_of(pending, each, lineages)->earlier));
  memory_free(lineages);
  recovery->has_undone_updates |= must;
}

typedef struct Search {
  int count, update_count; /* as in Recovery */
  TtStatus traced;
} Search;

/* Consumes the failure of the first `count` records, and chooses how many to try next. */
static void narrow_down(Recovery *recovery, Search *search, TtStatus failure) {
  Recording *pending = recovery->pending;
  bool is_whole_update = search->update_count == pending->records.count && is_lack_of_room(failure);
  if (search->update_count == pending->records.count) search->update_count = 0;
  if (search->count > 1 && !is_whole_update) {
    tt_status_free(failure);
    search->count -= search->count / 2;
    return;
  }
  if (!is_whole_update)
    failure = status_prefix(failure, "%s", pending->records.items[0].fragment->description);
  if (is_lack_of_room(failure)) undo_updates(recovery, is_whole_update || search->update_count);
  recording_lose(pending, (Cursor){0}, failure);
  *search = (Search){INT_MAX, 0, status_first(search->traced, failure)};
}

TtStatus recovery_salvage(Recovery *recovery, TtStatus original) {
  Recording *pending = recovery->pending;
  /* Some of the records may have run before the failure. */
  bool has_updates = recovery->update_count <= pending->records.count && is_lack_of_room(original);
  Search search = {recovery->count, has_updates ? recovery->update_count : 0};
  TtStatus failure = status_copy(original);
  for (int failures = 1; pending->records.count; failures += failure != NULL) {
    if (failures > MAX_FAILURES) {
      if (is_lack_of_room(original) && !search.traced) undo_updates(recovery, true);
      recording_deinitialize(pending, original);
      break;
    }
    if (failure) narrow_down(recovery, &search, failure);
    recovery_spread_losses(pending);
    int others = pending->records.count - search.update_count;
    if (others <= 0)
      search.count = search.update_count = pending->records.count;
    else if (search.count > others)
      search.count = others;
    bool is_final = false;
    failure = search.count ? recovery->launch(recovery->context, search.count, &is_final) : NULL;
    if (is_interruption(failure)) break;
    if (!is_final) continue;
    search.traced = status_first(search.traced, failure);
    failure = NULL;
  }
  bool has_fitted = !failure && !search.traced && is_lack_of_room(original);
  tt_status_free(failure);
  if (!has_fitted) return status_first(search.traced, original);
  log_event(TT_LOG_CUTS, "ran in parts, because the whole did not fit in memory");
  tt_status_free(original);
  return NULL;
}

#include "engine/policy/obstacles.h"

#include "base/log.h"
#include "base/optimizations.h"
#include "ir/padding/padding.h"

static const char topic[] = "places";

/* What is known of one record's place in the batches that have the same wiring. */
typedef struct Place {
  uint64_t structures[MAX_STRUCTURES_PER_OP];
  bool is_obstacle;
} Place;

static size_t bytes_for(const Batch *batch) { return (size_t)batch->end.record * sizeof(Place); }

static bool concerns(const Situation *situation, const Batch *batch) {
  return situation->bounding != TT_BOUNDING_OFF && is_enabled(TT_OPTIMIZE_OBSTACLE_SPLITS) &&
         batch->end.record > 1;
}

/* Where the fragment's structure is, or would go. Negative if the place has had too many. */
static int find_structure(const Place *place, const Fragment *fragment) {
  for (int i = 0; i < MAX_STRUCTURES_PER_OP; i++)
    if (!place->structures[i] || place->structures[i] == fragment->outline.structure) return i;
  return -1;
}

TtStatus obstacles_decide(const Situation *situation, const Batch *batch, Form *form) {
  const Recording *recording = batch->recording;
  const Place *places =
      concerns(situation, batch)
          ? history_read(&situation->history, topic, batch->outline.wiring, bytes_for(batch))
          : NULL;
  if (!places) return NULL;
  if (!VECTOR_RESERVE(&form->pieces, batch->end.record)) return status_no_memory();
  int spared = 0, specialised = 0;
  int64_t bytes = 0; /* what an obstacle reads and writes passes through the host */
  bool was_obstacle = false;
  for (Cursor at = {0}, next; at.record < batch->end.record; at = next) {
    next = cursor_next(recording, at);
    const Record *record = &recording->records.items[at.record];
    const Place *place = &places[at.record];
    bool is_obstacle = place->is_obstacle || find_structure(place, record->fragment) < 0;
    *(is_obstacle ? &specialised : &spared) += record_op_count(record);
    if (!at.record || is_obstacle != was_obstacle)
      form->pieces.items[form->pieces.count++] = (Piece){0};
    form->pieces.items[form->pieces.count - 1].count++;
    was_obstacle = is_obstacle;
    if (!is_obstacle) continue;
    for (int i = at.input; i < next.input; i++) bytes += recording->inputs.items[i]->bytes;
    for (int i = at.output; i < next.output; i++) bytes += recording->outputs.items[i]->bytes;
  }
  if (!specialised || spared < MIN_OPS_SPARED || spared < specialised) return NULL;
  const Costs *costs = situation->costs;
  Charge charge = {
      "pieces", batch->outline.wiring, batch_key_hash(batch),
      form->pieces.count * costs->launch + (double)bytes / sizeof(float) * costs->repadded_element};
  form_charge(form, charge);
  if (ledger_waste(&situation->history, charge) + charge.waste >
      compile_cost(costs, batch->end.record))
    form_choose(form, FORM_EXACT, "splitting this size would cost more than its compile");
  else
    form_choose(form, FORM_PIECES, "some ops cannot be padded, and run apart from those that can");
  return NULL;
}

static void mark_obstacle(Place *place, const Fragment *fragment, const char *reason) {
  if (!place->is_obstacle)
    log_event(TT_LOG_COMPILES, "%s %s, so it is compiled for each size", fragment->description,
              reason);
  place->is_obstacle = true;
}

TtStatus obstacles_note(Situation *situation, const Batch *batch, Form *form) {
  (void)form;
  if (!concerns(situation, batch)) return NULL;
  Place *places =
      history_write(&situation->history, topic, batch->outline.wiring, bytes_for(batch));
  for (int i = 0; places && i < batch->end.record; i++) {
    const Fragment *fragment = batch_fragment(batch, i);
    int at = find_structure(&places[i], fragment);
    if (at < 0)
      mark_obstacle(&places[i], fragment, "changes its form with the size");
    else
      places[i].structures[at] = fragment->outline.structure;
  }
  return places ? NULL : status_no_memory();
}

TtStatus history_note_obstacles(History *history, const Batch *batch) {
  Place *places = history_write(history, topic, batch->outline.wiring, bytes_for(batch));
  for (int i = 0; places && i < batch->end.record; i++) {
    const Fragment *fragment = batch_fragment(batch, i);
    if (!padding_accepts(batch->bounds, fragment->graph, batch->outline.records.items[i]))
      mark_obstacle(&places[i], fragment, "cannot be padded");
  }
  return places ? NULL : status_no_memory();
}

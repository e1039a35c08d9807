#include "engine/policy/cuts.h"

#include "base/arithmetic.h"
#include "base/optimizations.h"
#include "engine/policy/buffers.h"
#include "ops/collective.h"

#define NO_CUT ((Cut){0})

Cut cut_for_step(const Recording *pending) {
  return (Cut){"a step has ended", TT_CUT_STEP, pending->records.count, PACE_STEPS};
}

static Cut after_a_step(const Situation *situation, const CutQuestion *question) {
  return situation->history.step_has_ended ? cut_for_step(question->pending) : NO_CUT;
}

/* Cutting back at the end of the first pass makes each pass the same program. */
static Cut at_second_backward(const Situation *situation, const CutQuestion *question) {
  const History *history = &situation->history;
  if (!question->call->in_backward || history->is_in_backward ||
      !is_enabled(TT_OPTIMIZE_BACKWARD_CUTS) ||
      records_op_count(question->pending->records.items, history->backward_end) <
          MIN_OPS_PER_BACKWARD)
    return NO_CUT;
  return (Cut){"a second backward pass has begun, as in gradient accumulation", TT_CUT_BACKWARD,
               history->backward_end, PACE_STEPS};
}

/* Inference mostly ends in a read that the next pass needs, so host and device would take turns.
 * Each part is twice the last, which keeps a model of any depth to a few programs. */
static Cut ahead_of_a_read(const Situation *situation, const CutQuestion *question) {
  int count = question->pending->records.count;
  if (count < FIRST_HEAD_START << situation->history.head_starts ||
      situation->history.is_training || !question->call->is_inference ||
      !is_enabled(TT_OPTIMIZE_AHEAD_CUTS))
    return NO_CUT;
  return (Cut){"the device can start on this inference while Python records the rest", TT_CUT_AHEAD,
               count, PACE_STEPS};
}

static Cut for_a_waiting_peer(const Situation *situation, const CutQuestion *question) {
  (void)situation;
  const Collective *collective = question->fragment->collective;
  if (!collective || !(question->carries_on_host || collective->kind == TT_MESSAGE)) return NO_CUT;
  return (Cut){"another rank may be waiting for it", TT_CUT_COLLECTIVE,
               question->pending->records.count};
}

/* An op that overwrites a computed value is never queued, so that its failure leaves that value. */
static Cut after_each_op(const Situation *situation, const CutQuestion *question) {
  if (!cuts_each_op(situation)) return NO_CUT;
  bool waits = waits_for_each_op(situation) || question->fragment->raises_at_call;
  return (Cut){"this mode launches each op at its call", TT_CUT_OP,
               question->pending->records.count,
               waits ? PACE_WAIT : (question->overwrites ? PACE_FREE : PACE_QUEUED)};
}

static Cut for_an_early_error(const Situation *situation, const CutQuestion *question) {
  (void)situation;
  if (!question->fragment->raises_at_call) return NO_CUT;
  return (Cut){"the last op must raise its errors at its call", TT_CUT_READ,
               question->pending->records.count, PACE_WAIT};
}

/* The ops around it change shape with each token, and would have it compiled again each time. */
static Cut around_a_decoding_step(const Situation *situation, const CutQuestion *question) {
  (void)situation;
  const TtGraph *graph = question->graph;
  if (graph->node_count < MIN_DECODING_STEP_NODES || !graph->updates_state || !graph->gives_results)
    return NO_CUT;
  return (Cut){"a compiled decoding step is a program of its own", TT_CUT_STEP,
               question->pending->records.count, PACE_STEPS};
}

static bool pending_ops_have_doubled(const CutQuestion *question) {
  const Recording *pending = question->pending;
  if (pending->op_count < FIRST_LOOP_SEARCH) return false;
  int before =
      pending->op_count - record_op_count(&pending->records.items[pending->records.count - 1]);
  return (pending->op_count ^ before) > before;
}

/* Of a loop that makes up at least the later half of the records, or zero. Knuth, Morris and
 * Pratt's failure function, read from the last record backwards, gives the period of every tail. */
static int find_period(const Record *records, int count, int *out_length) {
  int *borders = memory_zeroed((size_t)count * sizeof *borders), period = 0;
  const Record *last = records + count - 1;
  for (int i = 1, border = 0; borders && i < count; i++) {
    while (border && last[-i].pattern != last[-border].pattern) border = borders[border - 1];
    border += last[-i].pattern == last[-border].pattern;
    borders[i] = border;
    int length = i + 1;
    if (2 * length >= count && length >= MIN_LOOP_PASSES * (length - border)) {
      period = length - border;
      *out_length = length;
    }
  }
  memory_free(borders);
  return period;
}

/* Cuts take whole passes, so all but the first are one program. The last pass stays pending, so
 * that the variables which hold its values change no program. */
static Cut in_a_loop(const Situation *situation, const CutQuestion *question) {
  (void)situation;
  if (!pending_ops_have_doubled(question) || !is_enabled(TT_OPTIMIZE_LOOP_CUTS)) return NO_CUT;
  const Record *records = question->pending->records.items;
  int count = question->pending->records.count, length = 0;
  int period = find_period(records, count, &length);
  if (!period) return NO_CUT;
  int chunk = period * (int)divide_up(MIN_OPS_PER_LOOP_CUT,
                                      records_op_count(records + count - period, period));
  int first = length == count ? chunk : chunk * (int)divide_up(count - length, chunk);
  if (first + period > count) return NO_CUT;
  return (Cut){"the same ops keep repeating on the same tensors",
               TT_CUT_LOOP,
               first,
               PACE_STEPS,
               .is_optional = true,
               .again = chunk,
               .to_keep = period};
}

static Cut at_too_many_ops(const Situation *situation, const CutQuestion *question) {
  (void)situation;
  if (question->pending->op_count < MAX_PENDING_OPS) return NO_CUT;
  return (Cut){"too many ops are pending", TT_CUT_CAP, question->pending->records.count, PACE_STEPS,
               .is_optional = true};
}

static Cut at_too_many_uploads(const Situation *situation, const CutQuestion *question) {
  if (situation->history.uploaded_bytes <= MAX_PENDING_UPLOAD_BYTES) return NO_CUT;
  return (Cut){"pending work is keeping too many uploads alive", TT_CUT_CAP,
               question->pending->records.count, PACE_STEPS};
}

/* One program would hold at once all that is to leave the device. */
static Cut to_let_values_leave(const Situation *situation, const CutQuestion *question) {
  (void)situation;
  if (question->leaving_bytes < offload_allowance(question->pending->heap)) return NO_CUT;
  return (Cut){"the values that it makes are wanted on the host", TT_CUT_OFFLOAD,
               question->pending->records.count};
}

/* And likewise all that comes back. The latest upload does not count, as nothing has used it. */
static Cut to_use_up_returned_values(const Situation *situation, const CutQuestion *question) {
  int64_t bytes = situation->history.returned_bytes;
  if (!bytes || bytes < offload_allowance(question->pending->heap)) return NO_CUT;
  return (Cut){"it keeps too many values from pinned memory on the device", TT_CUT_OFFLOAD,
               question->pending->records.count, PACE_STEPS};
}

/* The first that asks for a cut wins. */
static const struct {
  Moment moment;
  Cut (*decide)(const Situation *situation, const CutQuestion *question);
} policies[] = {
    {BEFORE_CALL, after_a_step},
    {BEFORE_CALL, at_second_backward},
    {BEFORE_CALL, ahead_of_a_read},
    {AFTER_CALL, for_a_waiting_peer},
    {AFTER_CALL, after_each_op},
    {AFTER_CALL, for_an_early_error},

    {AFTER_CALL, in_a_loop},
    {AFTER_CALL, at_too_many_ops},
    {AFTER_UPLOAD, after_a_step},
    {AFTER_UPLOAD, at_too_many_uploads},
    {AFTER_UPLOAD, to_use_up_returned_values},
    {AFTER_DOWNLOAD, to_let_values_leave},
    {AT_GRAPH_EDGE, around_a_decoding_step},
};

Cut cuts_decide(const Situation *situation, const CutQuestion *question) {
#pragma GCC unroll 16 /* it runs twice for each op, and this lets the policies be inlined */
  for (int i = 0; i < COUNT_OF(policies); i++) {
    if (policies[i].moment != question->moment) continue;
    Cut cut = policies[i].decide(situation, question);
    if (cut.reason) return cut;
  }
  return NO_CUT;
}

void history_note_call(History *history, const TtCall *call, const Recording *pending) {
  if (history->is_in_backward && !call->in_backward) history->backward_end = pending->records.count;
  history->is_in_backward = call->in_backward;
  history->is_training |= !call->is_inference;
}

void history_note_upload(History *history, int64_t bytes, const Recording *pending) {
  if (pending->records.count) history->uploaded_bytes += bytes;
}

void history_note_late_upload(History *history, int64_t bytes, const Recording *pending) {
  if (!pending->records.count) return;
  history->returned_bytes += history->last_returned_bytes;
  history->last_returned_bytes = bytes;
}

void history_note_cut(History *history, TtCut kind, int count, const Recording *pending) {
  /* What makes a loop's passes alike must outlast its cuts, and cuts inside a step do not end it.
   */
  if (kind != TT_CUT_LOOP && kind != TT_CUT_COLLECTIVE && kind != TT_CUT_AHEAD &&
      kind != TT_CUT_OFFLOAD) {
    history->step++;
    history->head_starts = 0;
  }
  if (kind == TT_CUT_AHEAD && FIRST_HEAD_START << history->head_starts < MAX_PENDING_OPS)
    history->head_starts++;
  history->is_training &= count < pending->records.count;
  history->backward_end = history->backward_end > count ? history->backward_end - count : 0;
  history->uploaded_bytes = history->returned_bytes = 0;
  if (kind != TT_CUT_OFFLOAD) history->last_returned_bytes = 0;
  history->step_has_ended = false;
  history->last_cut = kind;
}

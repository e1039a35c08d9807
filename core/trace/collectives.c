#include "trace/collectives.h"

#include <string.h>

#include "base/map.h"
#include "base/text.h"
#include "trace/backlog.h"
#include "trace/engine.h"
#include "trace/launch.h"
#include "trace/repad.h"
#include "trace/world.h"

/* What a rank has to launch. All messages between ranks have this one size, so that ranks at odds
 * can still read each other. */
typedef struct Offer {
  uint64_t collective_count, calls_hash;
  uint64_t fingerprint; /* zero if it will not run them as one program */
  TtCallText first_call;
} Offer;

typedef struct Verdict {
  int fewest; /* of the collectives that a rank offered */
  bool has_equal_calls, has_equal_programs;
} Verdict;

/* The next collectives, which the ranks have agreed to run one by one. */
static struct {
  int count;
  bool is_checked; /* their calls are known to match */
} isolated;

static Team team;
static VECTOR(Offer) offers;

void collectives_forget(void) { isolated.count = 0; }

/* ---- Finding them ---- */

static const Collective *collective_at(int record) {
  return engine.pending.records.items[record].fragment->collective;
}

/* Gives `end` if there is none. */
static int next_collective(int first, int end) {
  while (first < end && !collective_at(first)) first++;
  return first;
}

int collectives_end(void) {
  int end = world.size ? engine.pending.records.count : 0;
  while (end && !collective_at(end - 1)) end--;
  return end;
}

bool collectives_are_urgent(void) {
  int count = engine.pending.records.count;
  const Collective *newest = world.size && count ? collective_at(count - 1) : NULL;
  return newest && (world.carrier == TT_CARRIER_HOST || newest->kind == TT_MESSAGE);
}

/* The records up to the first collective that cannot share a program with the one at `first`. */
static int end_of_run(int first, int count, bool spans_groups) {
  const Collective *leader = collective_at(first);
  int end = next_collective(first + 1, count);
  for (; end < count && leader->kind != TT_MESSAGE; end = next_collective(end + 1, count)) {
    const Collective *next = collective_at(end);
    if (next->kind == TT_MESSAGE || next->is_promised != leader->is_promised) break;
    if (!spans_groups && next->group != leader->group) break;
  }
  return end;
}

/* Ranks outside a collective's group cannot know that it is there, unless they were promised. */
static TtStatus choose_team(int first, int count, int *out_end) {
  const Collective *leader = collective_at(first);
  *out_end = end_of_run(first, count, false);
  int wider = leader->is_promised ? end_of_run(first, count, true) : 0;
  if (wider > *out_end && team_of_mesh(&team, engine.pending.records.items, wider)) {
    *out_end = wider;
    return NULL;
  }
  return team_of_group(&team, leader);
}

/* ---- Comparing them ---- */

static void append_ranks(Text *text, const int64_t *ranks, const TtCallText *calls, int count,
                         int first) {
  enum { MOST_SHOWN = 8 };
  int alike = 0;
  for (int i = first; i < count; i++) alike += !strcmp(calls[i].text, calls[first].text);
  text_append(text, alike > 1 ? "ranks " : "rank ");
  for (int i = first, shown = 0; i < count && shown < MOST_SHOWN; i++) {
    if (strcmp(calls[i].text, calls[first].text) != 0) continue;
    if (shown++) text_append(text, ", ");
    text_append_int(text, ranks[i]);
  }
  if (alike > MOST_SHOWN) text_format(text, " and %d more", alike - MOST_SHOWN);
}

TtStatus tt_compare_calls(const int64_t *ranks, const TtCallText *calls, int count) {
  int same = 1;
  while (same < count && !strcmp(calls[same].text, calls[0].text)) same++;
  if (same >= count) return NULL;
  Text text = {0};
  for (int i = 0; i < count; i++) {
    int earlier = 0;
    while (strcmp(calls[earlier].text, calls[i].text) != 0) earlier++;
    if (earlier < i) continue;
    text_append(&text, "\n  ");
    append_ranks(&text, ranks, calls, count, i);
    text_format(&text, ": %s", calls[i].text);
  }
  char *lines;
  TRY(text_finish(&text, &lines));
  TtStatus status =
      status_create(TT_RUNTIME_ERROR, "the ranks called different collectives:%s", lines);
  memory_free(lines);
  return status;
}

/* Offers the first `count` records. */
static TtStatus confer(int count, uint64_t fingerprint, Verdict *out_verdict) {
  Offer mine = {.calls_hash = team.hash, .fingerprint = fingerprint};
  for (int i = next_collective(0, count); i < count; i = next_collective(i + 1, count)) {
    const Collective *collective = collective_at(i);
    if (!mine.collective_count++) mine.first_call = collective->call;
    mine.calls_hash =
        hash_combine(hash_combine(mine.calls_hash, team_hash_groups(&team, collective)),
                     hash_bytes(&collective->call, sizeof collective->call));
  }
  if (!VECTOR_RESERVE(&offers, team.ranks.count)) return status_no_memory();
  TRY(world_exchange(&team, &mine, sizeof mine, offers.items, mine.first_call.text));
  Verdict verdict = {(int)mine.collective_count, true, fingerprint != 0};
  for (const Offer *offer = offers.items; offer < offers.items + team.ranks.count; offer++) {
    if ((int)offer->collective_count < verdict.fewest)
      verdict.fewest = (int)offer->collective_count;
    verdict.has_equal_calls &= offer->calls_hash == mine.calls_hash;
    verdict.has_equal_programs &= offer->fingerprint == fingerprint;
  }
  verdict.has_equal_programs &= verdict.has_equal_calls;
  *out_verdict = verdict;
  return NULL;
}

/* For the first record. */
static TtStatus check_call(void) {
  Verdict verdict = {0};
  TRY(confer(1, 0, &verdict));
  if (verdict.has_equal_calls) return NULL;
  TtCallText *calls = memory_allocate((size_t)team.ranks.count * sizeof *calls);
  if (!calls) return status_no_memory();
  for (int i = 0; i < team.ranks.count; i++) calls[i] = offers.items[i].first_call;
  TtStatus status = tt_compare_calls(team.ranks.items, calls, team.ranks.count);
  memory_free(calls);
  if (status) return status;
  return status_create(TT_RUNTIME_ERROR, "rank %d called %s, and its peers did so in another group",
                       world.rank, collective_at(0)->call.text);
}

/* ---- Running them ---- */

/* Gives up the first collective. */
static TtStatus refuse(TtStatus cause, bool *out_is_final) {
  Recording *pending = &engine.pending;
  Cursor at = {0};
  while (!collective_at(at.record)) at = cursor_next(pending, at);
  recording_lose(pending, at, cause);
  recording_compact(pending);
  *out_is_final = true;
  return cause;
}

/* The first record's output will arrive from the transfer. */
static TtStatus hand_over(void) {
  Recording *pending = &engine.pending;
  TtTransfer *transfer = world_transfer();
  if (pending->records.items[0].fragment->input_count) {
    Cell *input = pending->inputs.items[0];
    TRY(cell_await(input));
    if (input->loss) return cell_loss(input);
    TRY(repad_to_exact(input));
    TRY(buffer_read(engine.device, input->buffer, transfer->input, (size_t)input->bytes));
  }
  TRY(team_of_group(&team, collective_at(0)));
  launch_show_alone(&team);
  transfer->start(transfer);
  pending->outputs.items[0]->recording = NULL;
  pending->outputs.items[0]->transfer = transfer;
  pending->records.items[0].is_finished = true;
  recording_compact(pending);
  return NULL;
}

static TtStatus run_alone(void) {
  isolated.count--;
  TRY(team_of_group(&team, collective_at(0)));
  if (!isolated.is_checked) TRY(check_call());
  return launch_alone(&team);
}

/* Launches the first `count` records as one program if all the team would. */
static TtStatus try_together(int count, Verdict *out_verdict, bool *out_is_final) {
  bool is_message = collective_at(next_collective(0, count))->kind == TT_MESSAGE;
  uint64_t fingerprint = count > 1 && !is_message ? launch_propose(count, &team) : 0;
  TtStatus status = confer(count, fingerprint, out_verdict);
  if (status) return refuse(status, out_is_final);
  return out_verdict->has_equal_programs ? launch_proposed() : NULL;
}

/* Either launches some collectives, or settles that they are isolated. */
static TtStatus negotiate(int first, int count, bool *out_is_final) {
  int end = 0;
  Verdict verdict = {0};
  TRY(choose_team(first, count, &end));
  TRY(try_together(end, &verdict, out_is_final));
  if (verdict.has_equal_programs) return NULL;
  int shared = verdict.fewest;
  if (shared > 1) {
    /* The team waits for a second offer, whatever becomes of this rank's own work. */
    TtStatus own = first ? launch(first) : NULL;
    int last = own ? first : 0;
    for (int i = 1; i < shared; i++) last = next_collective(last + 1, end);
    TtStatus status =
        own ? confer(last + 1, 0, &verdict) : try_together(last + 1, &verdict, out_is_final);
    if (status || verdict.has_equal_programs) return status_first(own, status);
    tt_status_free(own); /* it comes again when that work is next tried */
  }
  log_event(TT_LOG_CUTS, "%d collective%s alone", shared, shared == 1 ? " runs" : "s run");
  isolated.count = shared;
  isolated.is_checked = verdict.has_equal_calls;
  return NULL;
}

TtStatus collectives_launch(int count, bool *out_is_final) {
  *out_is_final = false;
  if (!world.size) return launch(count);
  if (next_collective(0, count) < count) TRY(backlog_run());
  bool is_on_host = world.carrier == TT_CARRIER_HOST;
  for (int rest = engine.pending.records.count - count; count;
       count = engine.pending.records.count - rest) {
    int first = next_collective(0, count);
    if (first < count && !is_on_host && !isolated.count) {
      TRY(negotiate(first, count, out_is_final));
    } else if (first) {
      TRY(launch(first));
    } else {
      TtStatus status = is_on_host ? hand_over() : run_alone();
      if (status) return refuse(status, out_is_final);
    }
  }
  return NULL;
}

#include "engine/distributed/agreement.h"

#include <limits.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "engine/launch/recovery.h"
#include "engine/launch/repadding.h"

/* What a rank has to launch. All messages between ranks have this one size, so that ranks at odds
 * can still read each other. */
typedef struct Offer {
  uint64_t collective_count, calls_hash;
  Proposal proposal; /* to run them as one program */
  TtCallText first_call;
} Offer;

typedef struct Verdict {
  int fewest; /* of the collectives that a rank offered */
  bool has_equal_calls, has_equal_programs;
  bool will_have_equal_programs; /* once they have earned them */
  int level;
} Verdict;

/* ---- Finding them ---- */

static const Collective *collective_at(const Agreement *agreement, int record) {
  return agreement->launcher->pending->records.items[record].fragment->collective;
}

/* Gives `end` if there is none. */
static int next_collective(const Agreement *agreement, int first, int end) {
  while (first < end && !collective_at(agreement, first)) first++;
  return first;
}

int collectives_end(const Agreement *agreement) {
  int end = agreement->peers.world->size ? agreement->launcher->pending->records.count : 0;
  while (end && !collective_at(agreement, end - 1)) end--;
  return end;
}

/* The records up to the first collective that cannot share a program with the one at `first`. */
static int end_of_run(const Agreement *agreement, int first, int count, bool spans_groups) {
  const Collective *leader = collective_at(agreement, first);
  int end = next_collective(agreement, first + 1, count);
  for (; end < count && leader->kind != TT_MESSAGE;
       end = next_collective(agreement, end + 1, count)) {
    const Collective *next = collective_at(agreement, end);
    if (next->kind == TT_MESSAGE || next->is_promised != leader->is_promised) break;
    if (!spans_groups && next->group != leader->group) break;
  }
  return end;
}

/* Ranks outside a collective's group cannot know that it is there, unless they were promised. */
static TtStatus choose_peers(Agreement *agreement, int first, int count, int *out_end) {
  const Collective *leader = collective_at(agreement, first);
  *out_end = end_of_run(agreement, first, count, false);
  int wider = leader->is_promised ? end_of_run(agreement, first, count, true) : 0;
  if (wider > *out_end &&
      peers_of_mesh(&agreement->peers, agreement->launcher->pending->records.items, wider)) {
    *out_end = wider;
    return NULL;
  }
  return peers_of_group(&agreement->peers, leader);
}

/* ---- Comparing them ---- */

static void append_ranks(Text *text, const int64_t *ranks, const TtCallText *calls, int count,
                         int first) {
  enum { MAX_SHOWN = 8 };
  int alike = 0;
  for (int i = first; i < count; i++) alike += !strcmp(calls[i].text, calls[first].text);
  text_append(text, alike > 1 ? "ranks " : "rank ");
  for (int i = first, shown = 0; i < count && shown < MAX_SHOWN; i++) {
    if (strcmp(calls[i].text, calls[first].text) != 0) continue;
    if (shown++) text_append(text, ", ");
    text_append_int(text, ranks[i]);
  }
  if (alike > MAX_SHOWN) text_format(text, " and %d more", alike - MAX_SHOWN);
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
static TtStatus confer(Agreement *agreement, int count, Proposal proposal, Verdict *out_verdict) {
  Offer mine = {.calls_hash = agreement->peers.hash, .proposal = proposal};
  for (int i = next_collective(agreement, 0, count); i < count;
       i = next_collective(agreement, i + 1, count)) {
    const Collective *collective = collective_at(agreement, i);
    if (!mine.collective_count++) mine.first_call = collective->call;
    mine.calls_hash = hash_combine(
        hash_combine(mine.calls_hash, peers_hash_groups(&agreement->peers, collective)),
        hash_bytes(&collective->call, sizeof collective->call));
  }
  if (!VECTOR_RESERVE(&agreement->offers, agreement->peers.ranks.count)) return status_no_memory();
  TRY(peers_exchange(&agreement->peers, &mine, sizeof mine, agreement->offers.items,
                     mine.first_call.text));
  Verdict verdict = {(int)mine.collective_count, true, proposal.fingerprint != 0,
                     proposal.likeness != 0};
  for (const Offer *offer = agreement->offers.items;
       offer < agreement->offers.items + agreement->peers.ranks.count; offer++) {
    if ((int)offer->collective_count < verdict.fewest)
      verdict.fewest = (int)offer->collective_count;
    if (offer->proposal.level > verdict.level) verdict.level = (int)offer->proposal.level;
    verdict.has_equal_calls &= offer->calls_hash == mine.calls_hash;
    verdict.has_equal_programs &= offer->proposal.fingerprint == proposal.fingerprint;
    verdict.will_have_equal_programs &= offer->proposal.likeness == proposal.likeness;
  }
  verdict.has_equal_programs &= verdict.has_equal_calls;
  verdict.will_have_equal_programs &= verdict.has_equal_calls;
  *out_verdict = verdict;
  return NULL;
}

/* For the first record. */
static TtStatus check_call(Agreement *agreement) {
  Verdict verdict = {0};
  TRY(confer(agreement, 1, (Proposal){0}, &verdict));
  if (verdict.has_equal_calls) return NULL;
  TtCallText *calls = memory_allocate((size_t)agreement->peers.ranks.count * sizeof *calls);
  if (!calls) return status_no_memory();
  for (int i = 0; i < agreement->peers.ranks.count; i++)
    calls[i] = agreement->offers.items[i].first_call;
  TtStatus status =
      tt_compare_calls(agreement->peers.ranks.items, calls, agreement->peers.ranks.count);
  memory_free(calls);
  if (status) return status;
  return status_create(TT_RUNTIME_ERROR, "rank %d called %s, and its peers did so in another group",
                       agreement->peers.world->rank, collective_at(agreement, 0)->call.text);
}

/* ---- Running them ---- */

/* Gives up the first collective. */
static TtStatus refuse(Agreement *agreement, TtStatus cause, bool *out_is_final) {
  Recording *pending = agreement->launcher->pending;
  Cursor at = {0};
  while (!collective_at(agreement, at.record)) at = cursor_next(pending, at);
  recording_lose(pending, at, cause);
  if (is_lack_of_room(cause)) recovery_spread_losses(pending); /* the peers have not given it up */
  recording_compact(pending);
  *out_is_final = true;
  return cause;
}

/* The first record's output will arrive from the transfer. */
static TtStatus hand_over(Agreement *agreement) {
  Recording *pending = agreement->launcher->pending;
  TtTransfer *transfer = agreement->transfer;
  if (pending->records.items[0].fragment->input_count) {
    Cell *input = pending->inputs.items[0];
    TRY(cell_await(input));
    if (input->loss) return cell_loss(input);
    TRY(repad_to_exact(&agreement->launcher->queue.in_flight, input));
    TRY(buffer_read(pending->heap->device, input->buffer, transfer->input, (size_t)input->bytes));
  }
  TRY(peers_of_group(&agreement->peers, collective_at(agreement, 0)));
  launch_show_alone(agreement->launcher, &agreement->peers);
  transfer->start(transfer);
  pending->outputs.items[0]->recording = NULL;
  pending->outputs.items[0]->transfer = transfer;
  recording_remove_first(pending, 1);
  return NULL;
}

static TtStatus run_alone(Agreement *agreement) {
  agreement->isolated_count--;
  TRY(peers_of_group(&agreement->peers, collective_at(agreement, 0)));
  if (!agreement->are_calls_checked) TRY(check_call(agreement));
  return launch_alone(agreement->launcher, &agreement->peers);
}

/* Launches the first `count` records as one program if all the peers would. */
static TtStatus try_together(Agreement *agreement, int count, Verdict *out_verdict,
                             bool *out_is_final) {
  bool is_message =
      collective_at(agreement, next_collective(agreement, 0, count))->kind == TT_MESSAGE;
  Proposal proposal = {0};
  bool can_propose = count > 1 && !is_message;
  if (can_propose) proposal = launch_propose(agreement->launcher, count, &agreement->peers);
  TtStatus status = confer(agreement, count, proposal, out_verdict);
  if (!status && out_verdict->level && out_verdict->has_equal_calls &&
      !out_verdict->has_equal_programs) {
    /* Ranks with more room may have chosen to start with parts, which cannot recompute. */
    agreement->launcher->planner.peer_lacks_room = true;
    if (can_propose) proposal = launch_propose(agreement->launcher, count, &agreement->peers);
    agreement->launcher->planner.peer_lacks_room = false;
    status = confer(agreement, count, proposal, out_verdict);
  }
  if (status) return refuse(agreement, status, out_is_final);
  if (out_verdict->will_have_equal_programs) {
    launch_prepare_proposed(agreement->launcher);
    agreement->count_after_parts = agreement->launcher->pending->records.count - count;
  }
  return out_verdict->has_equal_programs ? launch_proposed(agreement->launcher, out_verdict->level)
                                         : NULL;
}

/* Either launches some collectives, or settles that they are isolated. */
static TtStatus negotiate(Agreement *agreement, int first, int count, bool *out_is_final) {
  int end = 0;
  Verdict verdict = {0};
  TRY(choose_peers(agreement, first, count, &end));
  TRY(try_together(agreement, end, &verdict, out_is_final));
  if (verdict.has_equal_programs) return NULL;
  int shared = verdict.fewest;
  if (shared > 1 && !verdict.will_have_equal_programs) {
    /* The peers wait for a second offer, whatever becomes of this rank's own work. */
    int later_count = agreement->launcher->pending->records.count - end;
    TtStatus own = first ? launch(agreement->launcher, first, LAUNCH_NOW) : NULL;
    end = agreement->launcher->pending->records.count - later_count;
    int last = next_collective(agreement, 0, end);
    for (int i = 1; i < shared; i++) last = next_collective(agreement, last + 1, end);
    TtStatus status = own ? confer(agreement, last + 1, (Proposal){0}, &verdict)
                          : try_together(agreement, last + 1, &verdict, out_is_final);
    if (status || verdict.has_equal_programs) return status_first(own, status);
    tt_status_free(own); /* it comes again when that work is next tried */
  }
  log_event(TT_LOG_CUTS, "%d collective%s alone", shared, shared == 1 ? " runs" : "s run");
  agreement->isolated_count = shared;
  agreement->are_calls_checked = verdict.has_equal_calls;
  return NULL;
}

TtStatus agreement_launch(Agreement *agreement, int count, bool *out_is_final) {
  *out_is_final = false;
  agreement->count_after_parts = INT_MAX;
  if (!agreement->peers.world->size) return launch(agreement->launcher, count, LAUNCH_NOW);
  if (next_collective(agreement, 0, count) < count) TRY(queue_run(&agreement->launcher->queue));
  bool is_on_host = agreement->peers.world->carrier == TT_CARRIER_HOST;
  for (int rest = agreement->launcher->pending->records.count - count; count;
       count = agreement->launcher->pending->records.count - rest) {
    int first = next_collective(agreement, 0, count);
    int in_parts = agreement->launcher->pending->records.count - agreement->count_after_parts;
    if (first && in_parts > 0) {
      /* The next proposal thus starts where it will once this one has been earned. */
      TRY(launch_part(agreement->launcher, first < in_parts ? first : in_parts));
    } else if (first < count && !is_on_host && !agreement->isolated_count) {
      TRY(negotiate(agreement, first, count, out_is_final));
    } else if (first) {
      TRY(launch(agreement->launcher, first, LAUNCH_NOW));
    } else {
      TtStatus status = is_on_host ? hand_over(agreement) : run_alone(agreement);
      if (status) return refuse(agreement, status, out_is_final);
    }
  }
  return NULL;
}

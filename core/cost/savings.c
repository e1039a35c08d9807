#include "cost/savings.h"

#include "cost/estimate.h"
#include "cost/segments.h"
#include "ir/node.h"

static TtSavings savings_at(const Segments *segments, int level) {
  int count = segments->count;
  return (TtSavings){count, level < count ? level : count, level < count ? 0 : level - count};
}

static TtStatus apply(const Step *step, const Segments *segments, int level, Graph **out_graph) {
  TtSavings savings = savings_at(segments, level);
  Saved *saved = memory_allocate(segments->turn * sizeof *saved);
  if (!saved) return status_no_memory();
  for (Value at = 0; at < segments->turn; at++) {
    saved[at] = segments->least[at];
    int limit = saved[at].keeping == KEEPING_ON_HOST ? savings.offloaded : savings.recomputed;
    if (saved[at].keeping && saved[at].segment >= limit) saved[at].keeping = KEEPING_ON_DEVICE;
  }
  TtStatus status = graph_recompute(step->graph, segments->turn, saved, out_graph);
  memory_free(saved);
  return status;
}

TtStatus step_at_level(const Step *step, int level, Graph **out_graph, TtSavings *out_savings) {
  Arena arena = {0};
  Segments segments;
  TtStatus status = segments_find(step->graph, step->backward_origin, &arena, &segments);
  if (!status) status = apply(step, &segments, level, out_graph);
  *out_savings = savings_at(&segments, level);
  arena_deinitialize(&arena);
  return status;
}

static TtStatus weigh(const Step *step, const Segments *segments, int number, Level *out_level) {
  Graph *graph = NULL;
  if (number) TRY(apply(step, segments, number, &graph));
  out_level->number = number;
  TtStatus status = graph_working_bytes(graph ? graph : step->graph, step->chip, step->donations,
                                        &out_level->bytes);
  graph_release(graph);
  return status;
}

static TtStatus search(const Step *step, const Segments *segments, int lowest, int64_t room,
                       Level *out_level) {
  int highest = segments->count * (step->can_offload ? 2 : 1);
  Level low, high;
  TRY(weigh(step, segments, lowest, &low));
  *out_level = low;
  if (low.bytes <= room || lowest >= highest) return NULL;
  TRY(weigh(step, segments, highest, &high));
  if (high.bytes >= low.bytes) return NULL;
  if (high.bytes > room) room = high.bytes;
  while (high.number - low.number > 1) {
    Level middle;
    TRY(weigh(step, segments, (low.number + high.number) / 2, &middle));
    *(middle.bytes <= room ? &high : &low) = middle;
  }
  *out_level = high;
  return NULL;
}

TtStatus step_choose_level(const Step *step, int lowest, int64_t room, Level *out_level) {
  Arena arena = {0};
  Segments segments;
  TtStatus status = segments_find(step->graph, step->backward_origin, &arena, &segments);
  if (!status) status = search(step, &segments, lowest, room, out_level);
  arena_deinitialize(&arena);
  return status;
}

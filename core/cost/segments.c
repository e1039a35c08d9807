#include "cost/segments.h"

#include <math.h>

#include "cost/fusion.h"
#include "cost/operations.h"

typedef struct Life {
  double bytes;                    /* zero unless it has a buffer of its own */
  Value last_reader;               /* in the forward pass, and with a buffer */
  bool is_read_late;               /* by the backward pass */
  bool is_fixed;                   /* it is kept whatever becomes of its segment */
  Value first_ending, next_ending; /* list the values that a node is the last reader of */
} Life;

typedef struct Forward {
  Value first, turn;
  Life *lives;
} Forward;

/* Ranks would have to repeat a collective together, and a kernel of the user's may hold one. */
static bool can_repeat(const Node *nodes, const Node *node) {
  if (node->prim == PRIM_RESULT) node = &nodes[node->operands[0]];
  return !is_collective(node->prim) && node->prim != PRIM_CALL && node->prim != PRIM_PARAMETER;
}

static void find_lives(const Graph *graph, const Fused *fused, const Forward *forward) {
  for (Value at = (Value)graph->node_count - 1; at > 0; at--) {
    const Node *node = &graph->nodes[at];
    Life *life = &forward->lives[at];
    bool is_late = at >= forward->turn;
    if (!is_late && !node->scope && fused[at].is_stored && node->prim != PRIM_CONSTANT)
      life->bytes = stored_bytes(node);
    life->is_fixed = fused[at].is_output || !can_repeat(graph->nodes, node);
    for (int i = 0; i < node->operand_count; i++) {
      Life *operand = &forward->lives[node->operands[i]];
      Value reader = life->bytes > 0 ? at : life->last_reader;
      if (!is_late && reader > operand->last_reader) operand->last_reader = reader;
      operand->is_read_late |= is_late || (life->bytes == 0 && life->is_read_late);
    }
    if (life->bytes == 0 || !life->last_reader) continue;
    life->next_ending = forward->lives[life->last_reader].first_ending;
    forward->lives[life->last_reader].first_ending = at;
  }
}

static double saved_bytes(const Life *life) {
  return life->is_read_late && !life->is_fixed ? life->bytes : 0;
}

typedef struct Segment {
  Value end;
  double saved, passed_on; /* bytes */
} Segment;

/* The one from `start` that passes on least, of those that save about the wanted bytes. */
static Segment next_segment(const Forward *forward, Value start, double wanted) {
  Segment best = {.passed_on = INFINITY}, so_far = {start};
  while (so_far.end < forward->turn && (!best.end || so_far.saved <= 1.5 * wanted)) {
    const Life *life = &forward->lives[so_far.end++];
    so_far.saved += saved_bytes(life);
    if (life->last_reader) so_far.passed_on += life->bytes;
    for (Value ending = life->first_ending; ending; ending = forward->lives[ending].next_ending)
      if (ending >= start) so_far.passed_on -= forward->lives[ending].bytes;
    bool may_end = life->bytes > 0 && so_far.saved >= 0.5 * wanted && so_far.saved <= 1.5 * wanted;
    bool must_end = !best.end && (so_far.saved > 1.5 * wanted || so_far.end == forward->turn);
    if (must_end || (may_end && so_far.passed_on < best.passed_on)) best = so_far;
  }
  return best;
}

/* With all of them dropped, what they pass on is held beside one that is being computed again. */
static double bytes_held(const Forward *forward, double wanted) {
  double passed_on = 0, largest = 0;
  for (Segment segment = {forward->first}; segment.end < forward->turn;) {
    segment = next_segment(forward, segment.end, wanted);
    passed_on += segment.passed_on;
    largest = fmax(largest, segment.saved);
  }
  return passed_on + largest;
}

static double best_segment_bytes(const Forward *forward, double total) {
  enum { MAX_SEGMENTS = 256 };
  double best = total, least = INFINITY;
  for (int count = 2; count <= MAX_SEGMENTS; count += 1 + count / 4) {
    double held = bytes_held(forward, total / count);
    if (held < least) best = total / count;
    least = fmin(least, held);
  }
  return best;
}

/* Small values, such as a number for each row or a router's choices, cost little to keep. */
static Keeping least_keeping(const Life *life, Value end, double segment_bytes) {
  enum { SMALL = 512 };
  if (life->bytes == 0) return KEEPING_NONE;
  if (life->is_fixed || life->bytes * SMALL < segment_bytes) return KEEPING_ON_DEVICE;
  return life->last_reader < end ? KEEPING_DROPPED : KEEPING_ON_HOST;
}

TtStatus segments_find(const Graph *graph, uint32_t backward_origin, Arena *arena,
                       Segments *out_segments) {
  Value count = (Value)graph->node_count, first = (Value)graph->parameter_count + 1;
  Forward forward = {first, first, arena_allocate(arena, count * sizeof(Life))};
  while (forward.turn < count &&
         (graph->nodes[forward.turn].scope || graph->nodes[forward.turn].origin < backward_origin))
    forward.turn++;
  *out_segments = (Segments){forward.turn, 0, arena_allocate(arena, count * sizeof(Saved))};
  const Fused *fused = graph_fuse(graph, arena);
  if (!forward.lives || !out_segments->least || !fused) return status_no_memory();
  find_lives(graph, fused, &forward);
  double total = 0;
  for (Value at = first; at < forward.turn; at++) total += saved_bytes(&forward.lives[at]);
  if (total == 0) return NULL;
  double wanted = best_segment_bytes(&forward, total);
  for (Value at = 1; at < first; at++) out_segments->least[at].keeping = KEEPING_ON_DEVICE;
  for (Value at = first; at < forward.turn; out_segments->count++)
    for (Value end = next_segment(&forward, at, wanted).end; at < end; at++)
      out_segments->least[at] =
          (Saved){least_keeping(&forward.lives[at], end, wanted), out_segments->count};
  return NULL;
}

#include "cost/estimate.h"

#include <inttypes.h>
#include <math.h>

#include "base/optimizations.h"
#include "cost/fusion.h"
#include "cost/links.h"
#include "cost/loops.h"
#include "cost/operations.h"
#include "ir/collectives.h"
#include "ir/rewrite/variants.h"

static const double kernel_start_seconds = 1.5e-6;
/* A kernel computes on one window of its data while it moves the next, so only the first load and
 * the last store overlap with nothing. */
static const double window_bytes = 32 << 20;

typedef struct Notes {
  Value visitor;    /* the last kernel that has looked at it */
  Value end;        /* the last node at which its buffer is in use */
  double ready;     /* the earliest time at which it can be had */
  bool has_data;    /* it follows from a product or a gather, and not from weights alone */
  bool is_in_place; /* it has been given the buffer of an operand */
  int item_count;   /* of the kernels up to this node */
} Notes;

typedef struct Link {
  DeviceGroup group;
  double free; /* from this time on */
} Link;

typedef struct Run {
  const Graph *graph;
  const Node *nodes;
  const Target *target;
  const int *donations;
  const char *const *names;
  const Fused *fused;
  const Scope *scopes;
  Notes *notes;
  Value *stack;
  VECTOR(Link) links;
  double host_link_free[2];
  VECTOR(TtKernelCost) kernels;
  VECTOR(TtBufferUse) buffers;
  double now, finish; /* of the cores, and of all that has been started */
  bool is_lower_bound;
  TtCosts *costs;
} Run;

/* What one run of a kernel needs. */
typedef struct Load {
  Value kernel, main; /* the latter is its product, if it has one */
  Work work;
  double data_bytes, weight_bytes, inputs_ready;
  bool has_vectors; /* and not only single numbers, which have a unit of their own */
} Load;

static const char *location_of(const Run *run, Value at) {
  return run->names && run->nodes[at].origin ? run->names[run->nodes[at].origin - 1] : "";
}

/* ---- Buffers ---- */

static bool outlives_the_launch(const Run *run, Value at) {
  bool is_kept = run->nodes[at].prim == PRIM_PARAMETER &&
                 (!run->donations || run->donations[at - 1] == NOT_DONATED);
  return is_kept || run->fused[at].is_output;
}

/* A loop reads what it has captured until its last trip. */
static Value end_of_use(const Run *run, Value at) {
  if (outlives_the_launch(run, at)) return (Value)run->graph->node_count - 1;
  Value end = run->fused[at].last_reader;
  if (!end) return at;
  while (run->nodes[end].scope != run->nodes[at].scope && run->scopes[run->nodes[end].scope].owner)
    end = run->scopes[run->nodes[end].scope].owner;
  return end;
}

/* Whether the kernel may write over it. */
static bool dies_in(const Run *run, Value at, Value kernel) {
  return run->notes[at].end == kernel && !outlives_the_launch(run, at);
}

/* The compiler keeps a value in VMEM if it is small, and is soon used up. */
static bool stays_in_fast_memory(const Run *run, Value at) {
  enum { VALUES_THAT_FIT = 8, SOON = 256 /* nodes */ };
  const Node *node = &run->nodes[at];
  return run->fused[at].kernel && !run->fused[at].is_output &&
         run->notes[at].end <= run->fused[at].kernel + SOON &&
         stored_bytes(node) * VALUES_THAT_FIT <= ldexp(run->target->chip->fast_mebibytes, 20);
}

static void add_traffic(const Run *run, Load *load, Value at, double bytes) {
  if (stays_in_fast_memory(run, at)) return;
  *(run->notes[at].has_data ? &load->data_bytes : &load->weight_bytes) += bytes;
}

static bool updates_in_place(const Node *node) {
  return node->prim == PRIM_DYNAMIC_UPDATE || node->prim == PRIM_SCATTER;
}

/* What an op that writes into part of its first operand reads of that, and writes. */
static double updated_bytes(const Run *run, Value at) {
  const Node *node = &run->nodes[at];
  if (!dies_in(run, run->fused[node->operands[0]].source, at)) return stored_bytes(node);
  return stored_bytes(&run->nodes[node->operands[node->prim == PRIM_SCATTER ? 2 : 1]]);
}

/* Gives its buffer to a result of the same size, where the kernel can work in place. */
static void reuse_buffer(const Run *run, Value input, Value kernel) {
  const Node *op = &run->nodes[kernel];
  bool can_reuse = is_fusible(op) || updates_in_place(op) || op->prim == PRIM_REDUCE ||
                   op->prim == PRIM_WHILE || op->prim == PRIM_ALL_REDUCE;
  if (!can_reuse || !dies_in(run, input, kernel)) return;
  for (Value result = kernel; result; result = run->fused[result].next_result) {
    Notes *notes = &run->notes[result];
    if (notes->is_in_place || stored_bytes(&run->nodes[result]) != stored_bytes(&run->nodes[input]))
      continue;
    notes->is_in_place = true;
    run->notes[input].end = kernel - 1;
    return;
  }
}

/* ---- One kernel ---- */

static void read_operand(const Run *run, Load *load, Value reader, int position) {
  const Node *node = &run->nodes[reader];
  Value source = run->fused[node->operands[position]].source;
  double whole = stored_bytes(&run->nodes[source]);
  load->inputs_ready = fmax(load->inputs_ready, run->notes[source].ready);
  if (position == 1 && is_paged_kernel(node)) return; /* its work has the pages that it reads */
  if (!position && reads_a_part(node)) {
    add_traffic(run, load, source, fmin(whole, stored_bytes(node)));
    return;
  }
  if (run->notes[source].visitor == load->kernel) return;
  run->notes[source].visitor = load->kernel;
  add_traffic(run, load, source,
              !position && updates_in_place(node) ? updated_bytes(run, reader) : whole);
}

static void add_work(const Run *run, Load *load, Value at) {
  Work work = node_work(run->target->chip, run->nodes, &run->nodes[at]);
  load->work.flops += work.flops;
  load->work.matrix_seconds += work.matrix_seconds;
  load->work.vector_seconds += work.vector_seconds;
  load->work.scratch_bytes += work.scratch_bytes;
  load->data_bytes += work.paged_bytes;
  if (work.matrix_seconds > 0) load->main = at;
  const Node *node = &run->nodes[at];
  load->has_vectors |=
      node_numel(node->prim == PRIM_REDUCE ? &run->nodes[node->operands[0]] : node) > 1;
}

/* Walks from the kernel's results through all that is fused into it, to the buffers that it reads.
 */
static Load load_of(const Run *run, Value kernel) {
  Load load = {kernel, kernel};
  int depth = 0;
  for (Value result = kernel; result; result = run->fused[result].next_result) {
    const Node *node = &run->nodes[result];
    run->notes[run->stack[depth++] = result].visitor = kernel;
    if (node->dtype != TT_NO_DTYPE)
      add_traffic(run, &load, result,
                  updates_in_place(node) ? updated_bytes(run, result) : stored_bytes(node));
  }
  while (depth) {
    Value at = run->stack[--depth];
    const Node *node = &run->nodes[at];
    add_work(run, &load, at);
    for (int i = 0; i < data_operand_count(run->nodes, node); i++) {
      const Fused *operand = &run->fused[node->operands[i]];
      Value source = operand->source;
      load.inputs_ready = fmax(load.inputs_ready, run->notes[operand->barrier].ready);
      if (run->fused[source].is_stored && run->fused[source].kernel != kernel) {
        if (run->nodes[source].dtype != TT_NO_DTYPE) read_operand(run, &load, at, i);
        reuse_buffer(run, source, kernel);
      } else if (run->notes[source].visitor != kernel) {
        run->notes[run->stack[depth++] = source].visitor = kernel;
      }
    }
  }
  return load;
}

static bool moves_data(const Node *node) {
  switch (node->prim) {
    case PRIM_CONSTANT:
    case PRIM_BARRIER:
    case PRIM_BLOCK_BEGIN:
    case PRIM_BLOCK_END:
    case PRIM_COMBINER:
    case PRIM_WHILE:
    case PRIM_CASE: return false;
    default: return true;
  }
}

static TtKernelCost cost_on_cores(const Run *run, const Load *load) {
  const Node *main = &run->nodes[load->main];
  double rate = chip_memory_rate(run->target->chip), runs = run->scopes[main->scope].runs;
  double computing = fmax(load->work.matrix_seconds, load->work.vector_seconds);
  double moving = (load->data_bytes + load->weight_bytes) / rate;
  double seconds = kernel_start_seconds + fmax(computing, moving);
  if (load->work.matrix_seconds > 0) seconds += fmin(fmin(computing, moving), window_bytes / rate);
  bool is_of_data = run->notes[load->main].has_data;
  TtKernelCost cost = {.location = location_of(run, load->main),
                       .kind = is_attention_kernel(main) || is_paged_kernel(main)
                                   ? TT_WORK_ATTENTION
                                   : TT_WORK_PRODUCTS,
                       .is_tuned = main->prim == PRIM_KERNEL,
                       .seconds = runs * seconds,
                       .matrix_seconds = runs * load->work.matrix_seconds,
                       .data_seconds = is_of_data * runs * fmax(computing, load->data_bytes / rate),
                       .weight_seconds = runs * load->weight_bytes / rate};
  if (load->work.matrix_seconds == 0) cost.kind = TT_WORK_MEMORY;
  TtCosts *costs = run->costs;
  costs->seconds_by_kind[cost.kind] += cost.matrix_seconds;
  costs->seconds_by_kind[TT_WORK_MEMORY] += cost.seconds - cost.matrix_seconds;
  costs->figures.flops += runs * load->work.flops;
  costs->figures.bytes_accessed += runs * (load->data_bytes + load->weight_bytes);
  if (moving >= computing) costs->figures.memory_bound_seconds += cost.seconds;
  return cost;
}

/* ---- The timeline ----
 *
 * Products run in order, and wait for their operands. The compiler moves all else so as to hide the
 * links: it takes its time from the cores, but is ready as soon as its operands allow. */

static DeviceGroup group_of(const Node *collective) {
  int64_t count = 0;
  const int64_t *members = collective_members(collective, &count);
  int64_t gap = count > 1 ? imaxabs(members[1] - members[0]) : 1;
  return (DeviceGroup){
      collective->prim == PRIM_PERMUTE ? 2 : node_number(collective, COLLECTIVE_SIZE),
      gap ? gap : 1};
}

/* Groups along different axes of a mesh have different links. NULL when memory is short. */
static Link *link_for(Run *run, DeviceGroup group) {
  for (Link *link = run->links.items; link && link < run->links.items + run->links.count; link++)
    if (link->group.stride == group.stride) return link;
  return VECTOR_PUSH(&run->links, (Link){group}) ? &run->links.items[run->links.count - 1] : NULL;
}

static TtStatus run_collective(Run *run, const Load *load, double *out_ready) {
  const Node *node = &run->nodes[load->kernel];
  DeviceGroup group = group_of(node);
  Link *link = link_for(run, group);
  double bytes = fmax(stored_bytes(node), stored_bytes(&run->nodes[node->operands[0]]));
  double runs = run->scopes[node->scope].runs;
  double seconds = runs * collective_seconds(run->target, node->prim, group, bytes);
  TtKernelCost cost = {location_of(run, load->kernel), TT_WORK_LINKS, seconds,
                       .gathered_bytes = runs * bytes * (node->prim == PRIM_ALL_REDUCE ? 2 : 1)};
  if (!link || !VECTOR_PUSH(&run->kernels, cost)) return status_no_memory();
  /* Its data passes through memory on the way in and out, which holds up the cores. */
  double moving = fmin(seconds, 2 * runs * bytes / chip_memory_rate(run->target->chip));
  run->now += moving;
  double start = fmax(load->inputs_ready, link->free);
  *out_ready = link->free = start + seconds;
  run->costs->figures.collectives++;
  return NULL;
}

/* Each way has a link of its own. */
static TtStatus run_transfer(Run *run, const Load *load, double *out_ready) {
  const Node *node = &run->nodes[load->kernel];
  double *free = &run->host_link_free[node->prim == PRIM_TO_HOST];
  TtKernelCost cost = {location_of(run, load->kernel), TT_WORK_LINKS,
                       stored_bytes(node) / chip_host_rate(run->target->chip)};
  *out_ready = *free = fmax(load->inputs_ready, *free) + cost.seconds;
  return VECTOR_PUSH(&run->kernels, cost) ? NULL : status_no_memory();
}

static TtStatus run_kernel(Run *run, Value kernel) {
  const Node *node = &run->nodes[kernel];
  Load load = load_of(run, kernel);
  double ready = load.inputs_ready;
  run->is_lower_bound |= node->prim == PRIM_CALL;
  if (is_collective(node->prim)) {
    TRY(run_collective(run, &load, &ready));
  } else if (node->prim == PRIM_TO_HOST || node->prim == PRIM_TO_DEVICE) {
    TRY(run_transfer(run, &load, &ready));
  } else if (moves_data(node) && load.has_vectors) {
    TtKernelCost cost = cost_on_cores(run, &load);
    if (!VECTOR_PUSH(&run->kernels, cost)) return status_no_memory();
    TtBufferUse scratch = {cost.location, (int64_t)load.work.scratch_bytes,
                           .first = run->kernels.count - 1, .end = run->kernels.count,
                           .has_data = true};
    if (scratch.bytes && !VECTOR_PUSH(&run->buffers, scratch)) return status_no_memory();
    bool waits = cost.kind != TT_WORK_MEMORY || node->scope || node->prim == PRIM_CALL;
    run->now = (waits ? fmax(run->now, ready) : run->now) + cost.seconds;
    ready = waits ? run->now : ready + cost.seconds;
  } else if (node->prim == PRIM_WHILE || node->prim == PRIM_CASE) {
    ready = fmax(ready, run->now);
  }
  for (Value result = kernel; result; result = run->fused[result].next_result)
    run->notes[result].ready = ready;
  run->finish = fmax(run->finish, fmax(ready, run->now));
  return NULL;
}

/* ---- Memory ---- */

/* What a loop carries lies in the buffers that it began with. */
static bool has_own_buffer(const Run *run, Value at) {
  const Node *node = &run->nodes[at];
  const Node *reader = &run->nodes[run->fused[at].last_reader];
  bool is_carried = reader->prim == PRIM_BLOCK_END &&
                    run->nodes[run->scopes[node->scope].owner].prim == PRIM_WHILE;
  return run->fused[at].is_stored && node->dtype != TT_NO_DTYPE && node->prim != PRIM_ARGUMENT &&
         node->prim != PRIM_TO_HOST && !is_carried;
}

static TtStatus list_buffers(Run *run) {
  TtEstimate *figures = &run->costs->figures;
  for (Value at = 1; at < (Value)run->graph->node_count; at++) {
    if (!has_own_buffer(run, at)) continue;
    Value kernel = run->fused[at].kernel;
    TtBufferUse use = {.location = location_of(run, at),
                       .bytes = (int64_t)stored_bytes(&run->nodes[at]),
                       .elements = node_numel(&run->nodes[at]),
                       .first = kernel ? run->notes[kernel - 1].item_count : 0,
                       .end = run->notes[run->notes[at].end].item_count,
                       .has_data = run->notes[at].has_data,
                       .is_argument = !kernel,
                       .is_output = run->fused[at].is_output};
    use.end += outlives_the_launch(run, at);
    if (use.is_argument) figures->argument_bytes += use.bytes;
    if (use.is_output) figures->output_bytes += use.bytes;
    if (use.first < use.end && !VECTOR_PUSH(&run->buffers, use)) return status_no_memory();
  }
  return NULL;
}

static TtStatus find_peak(const Run *run, Arena *arena) {
  int64_t (*changes)[2] = arena_allocate(arena, (size_t)(run->kernels.count + 2) * sizeof *changes);
  if (!changes) return status_no_memory();
  for (int i = 0; i < run->buffers.count; i++) {
    const TtBufferUse *use = &run->buffers.items[i];
    bool is_temporary = !use->is_argument && !use->is_output;
    changes[use->first][is_temporary] += use->bytes;
    changes[use->end][is_temporary] -= use->bytes;
  }
  TtEstimate *figures = &run->costs->figures;
  figures->peak_bytes = figures->argument_bytes;
  int64_t lasting = 0, temporary = 0;
  for (int i = 0; i <= run->kernels.count; i++) {
    lasting += changes[i][0];
    temporary += changes[i][1];
    if (temporary > figures->temporary_bytes) figures->temporary_bytes = temporary;
    if (lasting + temporary > figures->peak_bytes) figures->peak_bytes = lasting + temporary;
  }
  return NULL;
}

/* ---- The whole ---- */

static void take_notes(const Run *run, Value at) {
  const Node *node = &run->nodes[at];
  Notes *notes = &run->notes[at];
  notes->end = end_of_use(run, at);
  notes->has_data = is_product(node) || node->prim == PRIM_GATHER || node->prim == PRIM_ARGUMENT;
  if (run->fused[at].source != at) notes->has_data = run->notes[run->fused[at].source].has_data;
  for (int i = 0; i < node->operand_count && run->fused[at].source == at; i++)
    notes->has_data |= run->notes[node->operands[i]].has_data;
}

static void sum_up(const Run *run) {
  TtCosts *costs = run->costs;
  TtEstimate *figures = &costs->figures;
  const Chip *chip = run->target->chip;
  double waiting = run->finish, on_links = 0;
  for (int kind = 0; kind < TT_WORK_LINKS; kind++) waiting -= costs->seconds_by_kind[kind];
  for (int i = 0; i < run->kernels.count; i++)
    if (run->kernels.items[i].kind == TT_WORK_LINKS) on_links += run->kernels.items[i].seconds;
  waiting = fmin(fmax(0, waiting), on_links);
  costs->seconds_by_kind[TT_WORK_LINKS] = waiting;
  if (on_links > 0)
    figures->overlapped_collectives =
        llround((1 - waiting / on_links) * (double)figures->collectives);
  figures->memory_bytes = chip->usable_mebibytes << 20;
  figures->least_seconds = run->finish;
  figures->seconds = run->is_lower_bound ? -1 : run->finish;
  figures->cycles = run->is_lower_bound ? -1 : ceil(run->finish * chip->hertz);
  figures->matrix_seconds = figures->flops / chip_matrix_rate(chip);
}

static TtStatus run_all(Run *run, Arena *arena) {
  Value count = (Value)run->graph->node_count;
  run->nodes = run->graph->nodes;
  run->fused = graph_fuse(run->graph, arena);
  run->scopes = graph_count_runs(run->graph, arena, &run->is_lower_bound);
  run->notes = arena_allocate(arena, count * sizeof *run->notes);
  run->stack = arena_allocate(arena, count * sizeof *run->stack);
  if (!run->fused || !run->scopes || !run->notes || !run->stack) return status_no_memory();
  for (Value at = 1; at < count; at++) take_notes(run, at);
  for (Value at = 1; at < count; at++) {
    if (run->fused[at].kernel == at) TRY(run_kernel(run, at));
    run->notes[at].item_count = run->kernels.count;
  }
  TRY(list_buffers(run));
  TRY(find_peak(run, arena));
  sum_up(run);
  return NULL;
}

TtStatus graph_estimate(const Graph *graph, const Target *target, const int *donations,
                        const char *const *names, TtCosts *out_costs) {
  *out_costs = (TtCosts){0};
  if (graph_replica_count(graph) > target->device_count)
    return status_create(TT_VALUE_ERROR, "the program runs on %d devices, and %s has %d",
                         graph_replica_count(graph), target->name, target->device_count);
  Graph *placed = NULL;
  TRY(graph_as_on_tpu(graph, target->chip->has_tuned_kernels && is_enabled(TT_OPTIMIZE_KERNELS),
                      &placed));
  Arena arena = {0};
  Run run = {placed, .target = target, .donations = donations, .names = names, .costs = out_costs};
  TtStatus status = run_all(&run, &arena);
  out_costs->kernels = run.kernels.items;
  out_costs->kernel_count = run.kernels.count;
  out_costs->buffers = run.buffers.items;
  out_costs->buffer_count = run.buffers.count;
  if (status) tt_costs_release(out_costs);
  VECTOR_FREE(&run.links);
  arena_deinitialize(&arena);
  graph_release(placed);
  return status;
}

void tt_costs_release(TtCosts *costs) {
  memory_free(costs->kernels);
  memory_free(costs->buffers);
  *costs = (TtCosts){0};
}

/* For questions that the slice's links have no part in. */
static Target any_slice(const Chip *chip) {
  return (Target){chip, .sides = {1, 1, 1}, .device_count = INT32_MAX};
}

TtStatus graph_working_bytes(const Graph *graph, const Chip *chip, const int *donations,
                             int64_t *out_bytes) {
  Target target = any_slice(chip);
  TtCosts costs;
  TRY(graph_estimate(graph, &target, donations, NULL, &costs));
  *out_bytes = costs.figures.peak_bytes - costs.figures.argument_bytes;
  tt_costs_release(&costs);
  return NULL;
}

TtStatus graph_work_seconds(const Graph *graph, const Chip *chip, double *out_seconds) {
  Target target = any_slice(chip);
  TtCosts costs;
  TRY(graph_estimate(graph, &target, NULL, NULL, &costs));
  *out_seconds = 0;
  for (int i = 0; i < costs.kernel_count; i++)
    if (costs.kernels[i].kind != TT_WORK_LINKS)
      *out_seconds += fmax(0, costs.kernels[i].seconds - kernel_start_seconds);
  tt_costs_release(&costs);
  return NULL;
}

#include "engine/launch/queue.h"

#include <string.h>

#include "engine/launch/repadding.h"
#include "engine/launch/shapes_only.h"
#include "engine/ranks/peers.h"
#include "runtime/pjrt/replicas.h"

/* The CPU plugin allocates when a launch starts, so those ahead of it are yet to take theirs. */
enum { CPU_LAUNCHES_AHEAD = 2 };

/* A parameter's or an output's. The checks' word has neither a cell nor a buffer. */
typedef struct Slot {
  Cell *cell;     /* held weakly, which leaves later launches free to donate it */
  Buffer *buffer; /* scalars, or a copy of the cell with other padding */
  bool is_borrowed;
} Slot;

typedef struct Launch {
  struct Launch *next;
  TtProgram *program;
  Executable *executable;
  Fragment *fragment; /* its first, for messages */
  const Peers *peers; /* only if it runs at once */
  int id;             /* the same on those peers */
  Slot slots[];       /* the parameters, then the outputs */
} Launch;

static int slot_count(const TtProgram *program) {
  return program->parameter_count + program->output_count;
}

static Device *device_of(const Queue *queue) { return queue->in_flight.heap->device; }

static void release(Queue *queue, Launch *launch) {
  if (!launch) return;
  for (Slot *slot = launch->slots; slot < launch->slots + slot_count(launch->program); slot++) {
    if (slot->buffer && !slot->is_borrowed) buffer_release(device_of(queue), slot->buffer);
    if (!slot->cell) continue;
    if (slot->cell->recording) { /* an output that was not made after all */
      memory_free(slot->cell->padded);
      slot->cell->padded = NULL;
    }
    slot->cell->weak_references--;
    cell_release(slot->cell);
  }
  tt_program_release(launch->program);
  executable_release(launch->executable);
  fragment_release(launch->fragment);
  memory_free(launch);
}

/* ---- Preparing ---- */

static Cell *hold(Cell *cell) {
  cell->weak_references++;
  return cell_retain(cell);
}

/* Unless `last` is NULL, the buffer is kept there for the plan's next launch. */
static TtStatus upload_scalars(Device *device, DType dtype, int64_t count, const void *scalars,
                               UploadedScalars *last, Slot *slot) {
  if (!last) return buffer_create(device, dtype, 1, &count, scalars, &slot->buffer);
  size_t bytes = (size_t)count * (size_t)dtype_bytes(dtype);
  slot->is_borrowed = true;
  if (!last->buffer || memcmp(last->bytes, scalars, bytes) != 0) {
    if (!last->bytes) last->bytes = memory_allocate(bytes);
    if (!last->bytes) return status_no_memory();
    TRY(buffer_create(device, dtype, 1, &count, scalars, &slot->buffer));
    buffer_release(device, last->buffer);
    last->buffer = slot->buffer;
    memcpy(last->bytes, scalars, bytes);
  }
  slot->buffer = last->buffer;
  return NULL;
}

static TtStatus prepare_input(InFlight *work, const Batch *batch, int input, Slot *slot) {
  Cell *cell = slot->cell = hold(batch->inputs.items[input]);
  TRY(cell_await(cell));
  if (cell->host_copy) TRY(repad_upload(work, cell, batch_input_shape(batch, input)));
  if (!batch_must_repad(batch, input)) return NULL;
  if (!batch->bounds) return repad_to_exact(work, cell);
  return repad_copy(work, cell, batch_input_shape(batch, input), &slot->buffer);
}

static TtStatus prepare_output(const Batch *batch, int output, Slot *slot) {
  Cell *cell = slot->cell = hold(batch_output(batch, output));
  if (!batch->bounds) return NULL;
  Dims shape = batch_output_shape(batch, output);
  if (dims_equal(shape, cell_shape(cell))) return NULL;
  cell->padded = memory_allocate(sizeof shape);
  if (cell->padded) *cell->padded = shape;
  return cell->padded ? NULL : status_no_memory();
}

/* From the calls alone, which the ranks have compared. A count of launches would differ between the
 * groups that share a program. */
static int id_among_peers(const Batch *batch) {
  uint64_t hash = 0;
  for (int i = 0; i < batch->end.record; i++) {
    const Collective *collective = batch_fragment(batch, i)->collective;
    if (collective)
      hash = hash_combine(hash, hash_bytes(&collective->call, sizeof collective->call));
  }
  return (int)(hash % INT32_MAX) + 1;
}

/* The caller releases the launch even after a failure. */
static TtStatus prepare(Queue *queue, const Batch *batch, Plan *plan, bool runs_now,
                        Launch **out_launch) {
  TtProgram *program = plan->program;
  Launch *launch = *out_launch =
      memory_zeroed(sizeof *launch + (size_t)slot_count(program) * sizeof(Slot));
  if (!launch) return status_no_memory();
  *launch = (Launch){NULL,
                     program,
                     executable_retain(plan->executable),
                     batch_fragment(batch, 0),
                     batch->peers,
                     batch->peers ? id_among_peers(batch) : 0};
  program->references++;
  launch->fragment->references++;
  Slot *slot = launch->slots;
  for (int i = 0; i < program->parameter_count; i++, slot++) {
    int parameter = program->parameters[i];
    if (parameter >= 0) TRY(prepare_input(&queue->in_flight, batch, parameter, slot));
    if (parameter == PARAMETER_WORDS)
      TRY(upload_scalars(device_of(queue), TT_U32, batch->words.count, batch->words.items,
                         runs_now ? &plan->words : NULL, slot));
    if (parameter == PARAMETER_DOUBLES)
      TRY(upload_scalars(device_of(queue), TT_F64, batch->doubles.count, batch->doubles.items,
                         runs_now ? &plan->doubles : NULL, slot));
  }
  for (int i = 0; i < batch->end.output; i++)
    if (plan->liveness[i]) TRY(prepare_output(batch, i, slot++));
  return NULL;
}

/* ---- Running ---- */

/* A launch that ran out of memory later would have consumed its donations, such as the weights. */
static TtStatus check_room(Queue *queue, const Executable *executable) {
  if (queue->in_flight.heap->drops_data) return NULL;
  int64_t bytes = executable_working_bytes(executable);
  int launches = device_uploads_at_once(device_of(queue)) ? 1 + CPU_LAUNCHES_AHEAD : 1;
  bool fits = false;
  TRY(in_flight_make_room(&queue->in_flight, bytes, launches, &fits));
  if (fits) return NULL;
  return device_out_of_memory((double)bytes, device_info(device_of(queue))->memory_bytes);
}

static TtStatus gather_inputs(const void *peers, const void *mine, size_t bytes, void *out_all) {
  return peers_exchange(peers, mine, bytes, out_all, "the inputs of a program");
}

static TtStatus start(Queue *queue, const Launch *launch, Fence **out_done) {
  const TtProgram *program = launch->program;
  const Peers *peers = launch->peers;
  Buffer **inputs = queue->buffers.items, **outputs = inputs + program->parameter_count;
  if (queue->in_flight.heap->drops_data)
    return shapes_only_launch(device_of(queue), program, inputs, outputs);
  if (!peers_are_simulated(peers, program->graph))
    return executable_launch_with_peers(launch->executable, launch->id, inputs,
                                        program->parameter_count, outputs, out_done);
  Replicated replicated = {.home = device_of(queue),
                           .replicas = peers->world->replicas,
                           .executable = launch->executable,
                           .count = peers->ranks.count,
                           .own = peers_place(peers, peers->world->rank),
                           .input_count = program->parameter_count,
                           .output_count = program->output_count,
                           .gather = gather_inputs,
                           .context = peers};
  return replicas_run(&replicated, inputs, outputs);
}

static TtStatus run(Queue *queue, const Launch *launch) {
  const TtProgram *program = launch->program;
  if (!VECTOR_RESERVE(&queue->buffers, slot_count(program))) return status_no_memory();
  Buffer **buffers = queue->buffers.items;
  for (int i = 0; i < program->parameter_count; i++) {
    const Slot *slot = &launch->slots[i];
    if (slot->buffer || slot->cell)
      buffers[i] = slot->buffer ? slot->buffer : slot->cell->buffer;
    else
      TRY(checks_input(&queue->checks, device_of(queue), &buffers[i]));
    assert(buffers[i]);
  }
  Fence *fence = NULL;
  TtStatus status = start(queue, launch, &fence);
  const World *world = launch->peers ? launch->peers->world : NULL;
  if (!status)
    in_flight_add_launch(
        &queue->in_flight, fence,
        world && world->carrier == TT_CARRIER_DEVICE ? world->timeout_milliseconds : 0);
  /* Donated bytes leave the count before the outputs that took them over enter it. */
  for (int i = 0; i < program->parameter_count; i++) {
    Cell *cell = launch->slots[i].cell;
    if (program->donations[i] == NOT_DONATED) continue;
    if (!status)
      in_flight_add_donation(&queue->in_flight, cell);
    else if (!buffer_is_alive(device_of(queue), cell->buffer))
      cell_lose(cell, status);
  }
  for (int i = program->parameter_count; !status && i < slot_count(program); i++) {
    Cell *cell = launch->slots[i].cell;
    if (cell)
      cell_fill(cell, buffers[i], cell->padded);
    else
      buffer_release(device_of(queue), checks_exchange(&queue->checks, buffers[i]));
  }
  return status;
}

TtStatus queue_launch_now(Queue *queue, const Batch *batch, Plan *plan) {
  assert(!queue->first);
  TRY(check_room(queue, plan->executable));
  Launch *launch = NULL;
  TtStatus status = prepare(queue, batch, plan, true, &launch);
  if (!status) status = run(queue, launch);
  release(queue, launch);
  return status;
}

TtStatus queue_launch_later(Queue *queue, const Batch *batch, Plan *plan) {
  assert(batch->end.record == 1 && !batch->peers);
  Launch *launch = NULL;
  TtStatus status = prepare(queue, batch, plan, false, &launch);
  if (status) {
    release(queue, launch);
    return status;
  }
  for (int i = 0; i < batch->end.output; i++) {
    if (plan->liveness[i]) batch_output(batch, i)->recording = NULL;
    queue->promised_bytes += batch_output(batch, i)->bytes;
  }
  *(queue->first ? &queue->last->next : &queue->first) = launch;
  queue->last = launch;
  queue->launch_count++;
  return NULL;
}

static TtStatus loss_among_inputs(const Launch *launch) {
  for (int i = 0; i < launch->program->parameter_count; i++)
    if (launch->slots[i].cell && launch->slots[i].cell->loss) return launch->slots[i].cell->loss;
  return NULL;
}

TtStatus queue_run(Queue *queue) {
  while (queue->first) {
    Launch *launch = queue->first;
    TtStatus status = compiles_settle(&queue->compiles, launch->executable);
    if (is_interruption(status)) return status;
    TtStatus loss = loss_among_inputs(launch);
    if (!status && !loss) status = check_room(queue, launch->executable);
    if (!status && !loss) status = run(queue, launch);
    status = status_prefix(status, "%s", launch->fragment->description);
    for (int i = launch->program->parameter_count; i < slot_count(launch->program); i++)
      if ((status || loss) && launch->slots[i].cell)
        cell_lose(launch->slots[i].cell, loss ? loss : status);
    queue->first_failure = status_first(queue->first_failure, status);
    queue->first = launch->next;
    queue->launch_count--;
    release(queue, launch);
  }
  queue->promised_bytes = 0;
  return NULL;
}

TtStatus queue_take_failure(Queue *queue) {
  TtStatus failure = queue->first_failure;
  queue->first_failure = NULL;
  return failure;
}

#include "trace/backlog.h"

#include <string.h>

#include "base/optimizations.h"
#include "base/timeline.h"
#include "trace/compiles.h"
#include "trace/engine.h"
#include "trace/faults.h"
#include "trace/in_flight.h"
#include "trace/repad.h"

enum {
  MOST_LAUNCHES = 512,
  /* Work that might not fit is launched at its call, so that it also fails there. */
  MEMORY_SHARE_DIVISOR = 8,
  ASSUMED_MEMORY_BYTES = 1 << 30,
};

/* A parameter's or an output's. The fault word has neither a cell nor a buffer. */
typedef struct Slot {
  Cell *cell;     /* held in a way that leaves later launches free to donate it */
  Buffer *buffer; /* the launch's own: scalars, or a padded copy of the cell */
} Slot;

typedef struct Launch {
  struct Launch *next;
  TtProgram *program;
  Executable *executable;
  Fragment *fragment;
  Slot slots[]; /* the parameters, then the outputs */
} Launch;

static Launch *first, **end = &first;
static int launch_count;
static int64_t promised_bytes;
static TtStatus first_failure;

bool backlog_is_empty(void) { return !first; }

static int64_t output_bytes(const Batch *batch) {
  int64_t bytes = 0;
  for (int i = 0; i < batch->end.output; i++) bytes += batch->recording->outputs.items[i]->bytes;
  return bytes;
}

static bool must_repad(const Batch *batch, int input) {
  return !dims_equal(batch_input_shape(batch, input),
                     cell_buffer_shape(batch->inputs.items[input]));
}

bool backlog_admits(const Batch *batch, const Plan *plan) {
  if (!first && (plan->is_ready || compiles_is_settled(plan->executable))) return false;
  if (!is_enabled(TT_OPTIMIZE_PARALLEL_COMPILES)) return false;
  /* The log and a profile charge a compile to the line that is running when it ends. */
  if (launch_count == MOST_LAUNCHES || log_wants(TT_LOG_COMPILES) || timeline_is_on()) return false;
  int64_t memory = device_info(engine.device)->memory_bytes;
  if (output_bytes(batch) >
      (memory ? memory : ASSUMED_MEMORY_BYTES) / MEMORY_SHARE_DIVISOR - promised_bytes)
    return false;
  for (int i = 0; i < batch->inputs.count; i++) {
    const Cell *cell = batch->inputs.items[i];
    if (cell->transfer) return false;
    /* An exact launch would replace the buffer that an earlier one is still to read. */
    if (must_repad(batch, i) &&
        (!cell_is_computed(cell) || (!batch->bounds && cell->undo_references)))
      return false;
  }
  return true;
}

static Cell *hold(Cell *cell) {
  cell->undo_references++;
  return cell_retain(cell);
}

static int slot_count(const Launch *launch) {
  return launch->program->parameter_count + launch->program->output_count;
}

static void release_launch(Launch *launch) {
  for (Slot *slot = launch->slots; slot < launch->slots + slot_count(launch); slot++) {
    buffer_release(engine.device, slot->buffer);
    if (slot->cell) slot->cell->undo_references--;
    cell_release(slot->cell);
  }
  tt_program_release(launch->program);
  executable_release(launch->executable);
  fragment_release(launch->fragment);
  memory_free(launch);
}

static TtStatus upload(DType dtype, int64_t count, const void *scalars, Slot *slot) {
  return buffer_create(engine.device, dtype, 1, &count, scalars, &slot->buffer);
}

static TtStatus fill_parameter(const Batch *batch, int parameter, Slot *slot) {
  switch (parameter) {
    case PARAMETER_WORDS: return upload(TT_U32, batch->words.count, batch->words.items, slot);
    case PARAMETER_DOUBLES: return upload(TT_F64, batch->doubles.count, batch->doubles.items, slot);
    case PARAMETER_FAULT: return NULL;
    default: slot->cell = hold(batch->inputs.items[parameter]);
  }
  TRY(repad_upload(slot->cell, batch_input_shape(batch, parameter)));
  if (!must_repad(batch, parameter)) return NULL;
  if (!batch->bounds) return repad_to_exact(slot->cell);
  return repad_copy(slot->cell, batch_input_shape(batch, parameter), &slot->buffer);
}

static TtStatus shape_outputs(const Batch *batch, const Plan *plan) {
  for (int i = 0; i < batch->end.output; i++) {
    Cell *cell = batch->recording->outputs.items[i];
    Dims shape = batch_output_shape(batch, i);
    if (!plan->wishes[i] || dims_equal(shape, cell_buffer_shape(cell))) continue;
    cell->padded = memory_allocate(sizeof shape);
    if (!cell->padded) return status_no_memory();
    *cell->padded = shape;
  }
  return NULL;
}

TtStatus backlog_add(const Batch *batch, const Plan *plan) {
  TtProgram *program = plan->program;
  size_t slots = (size_t)program->parameter_count + (size_t)program->output_count;
  Launch *launch = memory_zeroed(sizeof *launch + slots * sizeof(Slot));
  if (!launch) return status_no_memory();
  *launch = (Launch){NULL, program, executable_retain(plan->executable),
                     batch->recording->records.items[0].fragment};
  program->references++;
  launch->fragment->references++;
  TtStatus status = NULL;
  Slot *slot = launch->slots;
  for (int i = 0; i < program->parameter_count && !status; i++)
    status = fill_parameter(batch, program->parameters[i], slot++);
  if (!status) status = shape_outputs(batch, plan);
  if (status) {
    release_launch(launch);
    return status;
  }
  for (int i = 0; i < batch->end.output; i++) {
    if (!plan->wishes[i]) continue;
    slot->cell = hold(batch->recording->outputs.items[i]);
    slot++->cell->recording = NULL;
  }
  *end = launch;
  end = &launch->next;
  launch_count++;
  promised_bytes += output_bytes(batch);
  return NULL;
}

/* ---- Running ---- */

static TtStatus find_argument(const Slot *slot, Buffer **out_buffer) {
  if (!slot->cell && !slot->buffer) return faults_input(out_buffer);
  *out_buffer = slot->buffer ? slot->buffer : slot->cell->buffer;
  return NULL;
}

static TtStatus execute(const Launch *launch) {
  static VECTOR(Buffer *) buffers;
  const TtProgram *program = launch->program;
  int inputs = program->parameter_count;
  if (!VECTOR_RESERVE(&buffers, slot_count(launch))) return status_no_memory();
  for (int i = 0; i < inputs; i++) TRY(find_argument(&launch->slots[i], &buffers.items[i]));
  Fence *fence = NULL;
  TRY(executable_launch(launch->executable, buffers.items, inputs, buffers.items + inputs, &fence));
  in_flight_add_launch(fence, 0);
  for (int i = 0; i < slot_count(launch); i++) {
    Cell *cell = launch->slots[i].cell;
    if (i < inputs && program->donations[i] != NOT_DONATED) cell_empty(cell);
    if (i >= inputs && cell) cell_fill(cell, buffers.items[i], cell->padded);
    if (i >= inputs && !cell) faults_replace(buffers.items[i]);
  }
  return NULL;
}

static TtStatus loss_among_inputs(const Launch *launch) {
  for (int i = 0; i < launch->program->parameter_count; i++)
    if (launch->slots[i].cell && launch->slots[i].cell->loss) return launch->slots[i].cell->loss;
  return NULL;
}

static void lose_outputs(const Launch *launch, TtStatus cause) {
  for (int i = launch->program->parameter_count; i < slot_count(launch); i++)
    if (launch->slots[i].cell) cell_lose(launch->slots[i].cell, cause);
}

TtStatus backlog_run(void) {
  while (first) {
    Launch *launch = first;
    TtStatus status = compiles_settle(launch->executable), loss = loss_among_inputs(launch);
    if (tt_status_code(status) == TT_INTERRUPTED) return status;
    if (!status && !loss) status = execute(launch);
    status = status_prefix(status, "%s", launch->fragment->description);
    if (status || loss) lose_outputs(launch, loss ? loss : status);
    first_failure = status_first(first_failure, status);
    first = launch->next;
    launch_count--;
    release_launch(launch);
  }
  end = &first;
  promised_bytes = 0;
  return NULL;
}

TtStatus backlog_take_failure(void) {
  TtStatus failure = first_failure;
  first_failure = NULL;
  return failure;
}

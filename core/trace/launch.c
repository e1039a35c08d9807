#include "trace/launch.h"

#include <string.h>

#include "base/timeline.h"
#include "trace/backlog.h"
#include "trace/capture.h"
#include "trace/dump.h"
#include "trace/engine.h"
#include "trace/faults.h"
#include "trace/hollow.h"
#include "trace/in_flight.h"
#include "trace/kin.h"
#include "trace/plans.h"
#include "trace/profile.h"
#include "trace/repad.h"
#include "trace/room.h"
#include "trace/spent.h"
#include "trace/world.h"

static Batch batch;
static Plan *chosen; /* for the batch; NULL if it has nothing to compute */
static VECTOR(Buffer *) buffers;
static VECTOR(Buffer *) repadded;    /* copies of inputs, for this launch only */
static VECTOR(Dims *) output_shapes; /* of a bounded launch; NULL where exact */

static TtStatus upload_scalars(Upload *upload, DType dtype, const void *scalars, int64_t count,
                               Buffer **out_buffer) {
  size_t bytes = (size_t)count * (size_t)dtype_bytes(dtype);
  if (!upload->buffer || memcmp(upload->bytes, scalars, bytes) != 0) {
    if (!upload->bytes) upload->bytes = memory_allocate(bytes);
    if (!upload->bytes) return status_no_memory();
    TRY(buffer_create(engine.device, dtype, 1, &count, scalars, out_buffer));
    if (upload->buffer) buffer_release(engine.device, upload->buffer);
    upload->buffer = *out_buffer;
    memcpy(upload->bytes, scalars, bytes);
  }
  *out_buffer = upload->buffer;
  return NULL;
}

static TtStatus find_input(int input, Buffer **out_buffer) {
  Cell *cell = batch.inputs.items[input];
  TRY(cell_await(cell));
  if (cell->host_copy) TRY(repad_upload(cell, batch_input_shape(&batch, input)));
  if (!batch.bounds) TRY(repad_to_exact(cell));
  *out_buffer = cell->buffer;
  if (!batch.bounds || dims_equal(batch_input_shape(&batch, input), cell_buffer_shape(cell)))
    return NULL;
  if (!VECTOR_RESERVE(&repadded, repadded.count + 1)) return status_no_memory();
  TRY(repad_copy(cell, batch_input_shape(&batch, input), out_buffer));
  repadded.items[repadded.count++] = *out_buffer;
  return NULL;
}

/* Nothing may fail once the launch is made. */
static TtStatus prepare_output_shapes(const Plan *plan) {
  if (!VECTOR_RESERVE(&output_shapes, batch.end.output)) return status_no_memory();
  for (int i = 0; i < batch.end.output; i++) {
    Dims shape = batch_output_shape(&batch, i);
    Dims **place = &output_shapes.items[output_shapes.count++];
    *place = NULL;
    if (!plan->wishes[i] || dims_equal(shape, cell_buffer_shape(engine.pending.outputs.items[i])))
      continue;
    *place = memory_allocate(sizeof shape);
    if (!*place) return status_no_memory();
    **place = shape;
  }
  return NULL;
}

static void release_leftovers(void) {
  while (repadded.count) buffer_release(engine.device, repadded.items[--repadded.count]);
  while (output_shapes.count) memory_free(output_shapes.items[--output_shapes.count]);
}

static TtStatus find_argument(Plan *plan, int parameter, Buffer **out_buffer) {
  switch (parameter) {
    case PARAMETER_WORDS:
      return upload_scalars(&plan->words, TT_U32, batch.words.items, batch.words.count, out_buffer);
    case PARAMETER_DOUBLES:
      return upload_scalars(&plan->doubles, TT_F64, batch.doubles.items, batch.doubles.count,
                            out_buffer);
    case PARAMETER_FAULT: return faults_input(out_buffer);
    default: return find_input(parameter, out_buffer);
  }
}

static void lose_taken_inputs(const TtProgram *program, TtStatus failure) {
  for (int i = 0; i < program->parameter_count; i++) {
    if (program->donations[i] == NOT_DONATED) continue;
    Cell *cell = batch.inputs.items[program->parameters[i]];
    if (!buffer_is_alive(engine.device, cell->buffer)) cell_lose(cell, failure);
  }
}

/* Donated bytes leave the count before the outputs that took them over enter it. */
static void distribute(const Plan *plan, Buffer **outputs) {
  spent_release();
  for (int i = 0; i < plan->program->parameter_count; i++)
    if (plan->program->donations[i] != NOT_DONATED)
      spent_take(batch.inputs.items[plan->program->parameters[i]]);
  for (int i = 0; i < batch.end.output; i++)
    if (plan->wishes[i])
      cell_fill(engine.pending.outputs.items[i], *outputs++,
                batch.bounds ? output_shapes.items[i] : NULL);
  output_shapes.count = 0;
  if (batch.has_checks) faults_replace(*outputs);
}

static TtStatus put_off(const Plan *plan) {
  TRY(backlog_add(&batch, plan));
  engine.stats.launches++;
  captures_add(plan->program, &batch);
  return NULL;
}

/* The plan's compile is under way by now, so it runs beside those of the backlog. */
static TtStatus wait_for_turn(Plan *plan) {
  if (!backlog_is_empty()) {
    TRY(backlog_run());
    for (int i = 0; i < batch.inputs.count; i++)
      if (batch.inputs.items[i]->loss) return cell_loss(batch.inputs.items[i]);
  }
  return plan_await(plan, &batch);
}

static TtStatus start(const Plan *plan, Buffer **out_outputs, Fence **out_done) {
  const TtProgram *program = plan->program;
  if (engine.is_hollow) return hollow_launch(program, buffers.items, out_outputs);
  if (batch.team)
    return world_launch(program, &batch, plan->executable, buffers.items, out_outputs, out_done);
  return executable_launch(plan->executable, buffers.items, program->parameter_count, out_outputs,
                           out_done);
}

static TtStatus execute(Plan *plan, unsigned flags) {
  dump_program(plan->program, &batch); /* first, since the compiler may refuse it */
  if (flags & LAUNCH_LATER && backlog_admits(&batch, plan)) return put_off(plan);
  TRY(wait_for_turn(plan));
  if (!engine.is_hollow) TRY(room_check(plan->executable));
  if (timeline_is_on()) TRY(profile_prepare_launch(plan, &batch));
  TtProgram *program = plan->program;
  if (!VECTOR_RESERVE(&buffers, program->parameter_count + program->output_count))
    return status_no_memory();
  for (int i = 0; i < program->parameter_count; i++)
    TRY(find_argument(plan, program->parameters[i], &buffers.items[i]));
  if (batch.bounds) TRY(prepare_output_shapes(plan));
  Buffer **outputs = buffers.items + program->parameter_count;
  Fence *fence = NULL;
  TtStatus status = start(plan, outputs, &fence);
  if (status) {
    lose_taken_inputs(program, status);
    return status;
  }
  engine.stats.launches++;
  in_flight_add_launch(fence, batch.team ? world_timeout_milliseconds() : 0);
  captures_add(program, &batch);
  distribute(plan, outputs);
  return NULL;
}

static TtStatus launch_pieces(void) {
  engine.last_cut.split_reason = "some ops cannot be padded, and run apart from those that can";
  int *pieces = batch.pieces.items, count = batch.pieces.count;
  memset(&batch.pieces, 0, sizeof batch.pieces); /* each launch fills the batch anew */
  TtStatus status = NULL;
  for (int i = 0; i < count && !status; i++) status = launch(pieces[i]);
  memory_free(pieces);
  return status;
}

/* Each launch moves up the records behind it, so only a few are in sight at a time. */
static TtStatus launch_op_by_op(int count) {
  enum { IN_SIGHT = 128 };
  engine.last_cut.split_reason = "steps keep differing in their ops, so they run op by op";
  TtStatus status = NULL;
  while (count && !status) {
    int few = count < IN_SIGHT ? count : IN_SIGHT;
    Tail tail = recording_hide_tail(&engine.pending, few);
    for (count -= few; few && !status; few--) status = launch(1);
    recording_restore_tail(&engine.pending, tail);
  }
  return status;
}

static TtStatus choose_plan(int count, const Team *team, unsigned flags) {
  TRY(batch_gather(&batch, &engine.pending, count));
  batch.team = team;
  batch.is_one_off = flags & LAUNCH_ONE_OFF;
  chosen = NULL;
  return batch.has_live_output || batch.has_checks ? plans_obtain(&batch, &chosen) : NULL;
}

static TtStatus launch_chosen(unsigned flags) {
  TtStatus status = chosen ? execute(chosen, flags) : NULL;
  release_leftovers();
  if (status) return status;
  for (int i = 0; i < batch.end.record; i++) engine.pending.records.items[i].is_finished = true;
  recording_compact(&engine.pending);
  return NULL;
}

/* The exact sizes may fit, as a batch-size finder expects of a smaller batch. */
static bool is_padding_to_blame(TtStatus failure) {
  if (!batch.bounds || !room_is_lacking(failure)) return false;
  for (int i = 0; i < batch.inputs.count; i++)
    if (batch.inputs.items[i]->loss) return false;
  return true;
}

static TtStatus launch_with(int count, unsigned flags) {
  TRY(choose_plan(count, NULL, flags));
  if (batch.goes_op_by_op) return launch_op_by_op(count);
  if (batch.pieces.count) return launch_pieces();
  TtStatus status = launch_chosen(flags);
  if (!is_padding_to_blame(status)) return status;
  tt_status_free(status);
  member_give_up(batch.member);
  return launch_with(count, flags);
}

TtStatus launch(int count) { return launch_with(count, LAUNCH_NOW); }

TtStatus launch_one(unsigned flags) { return launch_with(1, flags); }

uint64_t launch_propose(int count, const Team *team) {
  TtStatus status = choose_plan(count, team, LAUNCH_NOW);
  uint64_t fingerprint = chosen ? chosen->fingerprint : 1;
  if (status || batch.pieces.count) fingerprint = 0;
  tt_status_free(status);
  return fingerprint;
}

TtStatus launch_proposed(void) { return launch_chosen(LAUNCH_NOW); }

/* Whatever this rank still holds, the output is returned and the input is kept. */
static TtStatus gather_alone(const Team *team) {
  TRY(batch_gather(&batch, &engine.pending, 1));
  batch.team = team;
  for (int i = 0; i < batch.wishes.count; i++) batch.wishes.items[i] = i == 0;
  return NULL;
}

TtStatus launch_alone(const Team *team) {
  TRY(gather_alone(team));
  TRY(plans_obtain(&batch, &chosen));
  return launch_proposed();
}

void launch_show_alone(const Team *team) {
  if (!captures_are_open()) return;
  TtProgram *program = NULL;
  TtStatus status = gather_alone(team);
  if (!status) status = program_create(&batch, batch.wishes.items, &program);
  if (!status) captures_add(program, &batch);
  tt_status_free(status);
  tt_program_release(program);
}

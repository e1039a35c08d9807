#include "trace/capture.h"

#include "torchtpu_check.h"
#include "trace/cut.h"
#include "trace/engine.h"
#include "trace/program.h"

typedef struct Captured {
  TtProgram *program;
  int64_t other_bytes;
} Captured;

struct TtCapture {
  TtCapture *next_open;
  VECTOR(Captured) programs;
  bool is_incomplete;
};

static TtCapture *open_captures;

bool captures_are_open(void) { return open_captures != NULL; }

static int64_t bytes_besides_arguments(const TtProgram *program, const Batch *batch) {
  int64_t bytes = engine.memory.buffer_bytes.current;
  for (int i = 0; i < program->parameter_count; i++) {
    const Cell *cell =
        program->parameters[i] < 0 ? NULL : batch->inputs.items[program->parameters[i]];
    if (cell && cell->buffer) bytes -= cell_buffer_bytes(cell);
  }
  return bytes;
}

void captures_add(TtProgram *program, const Batch *batch) {
  for (TtCapture *capture = open_captures; capture; capture = capture->next_open) {
    if (VECTOR_PUSH(&capture->programs,
                    (Captured){program, bytes_besides_arguments(program, batch)}))
      program->references++;
    else
      capture->is_incomplete = true;
  }
}

TtStatus tt_capture_begin(TtCapture **out_capture) {
  TRY(engine_enter());
  TtStatus status = cut_all(TT_CUT_CAPTURE);
  TtCapture *capture = status ? NULL : memory_zeroed(sizeof *capture);
  if (capture) {
    capture->next_open = open_captures;
    open_captures = *out_capture = capture;
  }
  engine_unlock();
  return status || capture ? status : status_no_memory();
}

static void close_capture(const TtCapture *capture) {
  TtCapture **link = &open_captures;
  while (*link && *link != capture) link = &(*link)->next_open;
  if (*link) *link = capture->next_open;
}

TtStatus tt_capture_end(TtCapture *capture) {
  TRY(engine_enter());
  TtStatus status = cut_all(TT_CUT_CAPTURE);
  if (tt_status_code(status) != TT_INTERRUPTED) close_capture(capture);
  engine_unlock();
  return capture->is_incomplete ? status_first(status, status_no_memory()) : status;
}

int tt_capture_count(const TtCapture *capture) {
  engine_lock();
  int count = capture->programs.count;
  engine_unlock();
  return count;
}

TtProgram *tt_capture_program(const TtCapture *capture, int index) {
  engine_lock();
  TtProgram *program =
      index >= 0 && index < capture->programs.count ? capture->programs.items[index].program : NULL;
  if (program) program->references++;
  engine_unlock();
  return program;
}

int64_t tt_capture_other_bytes(const TtCapture *capture, int index) {
  engine_lock();
  bool exists = index >= 0 && index < capture->programs.count;
  int64_t bytes = exists ? capture->programs.items[index].other_bytes : 0;
  engine_unlock();
  return bytes;
}

void tt_capture_release(TtCapture *capture) {
  if (!capture) return;
  engine_lock();
  close_capture(capture);
  engine_unlock();
  for (int i = 0; i < capture->programs.count; i++)
    tt_program_release(capture->programs.items[i].program);
  VECTOR_FREE(&capture->programs);
  memory_free(capture);
}

#include "engine/observe/capture.h"

Captured capture_measure(TtProgram *program, const Batch *batch) {
  int64_t bytes = batch->recording->heap->memory.buffer_bytes.current;
  for (int i = 0; i < program->parameter_count; i++) {
    const Cell *cell =
        program->parameters[i] < 0 ? NULL : batch->inputs.items[program->parameters[i]];
    if (cell && cell->buffer) bytes -= cell_buffer_bytes(cell);
  }
  return (Captured){program, bytes};
}

void capture_add(TtCapture *first, Captured launch) {
  for (TtCapture *capture = first; capture; capture = capture->next_open) {
    if (VECTOR_PUSH(&capture->programs, launch))
      launch.program->references++;
    else
      capture->is_incomplete = true;
  }
}

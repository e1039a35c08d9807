#include "engine/launch/shapes_only.h"

#include "ir/collectives.h"
#include "ir/rewrite/variants.h"

static TtStatus run(Device *device, Graph *part, Backend backend, Buffer *const *inputs,
                    Buffer **out_outputs) {
  Module module = {0};
  TRY(program_print(&(TtProgram){.graph = part, .backend = backend}, device, NULL, &module));
  Executable *executable = NULL;
  Origin origin = ORIGIN_MEMORY;
  TtStatus status = executable_obtain(device, module, &executable, &origin);
  module_deinitialize(&module);
  TRY(status);
  Fence *done = NULL;
  status = executable_launch(executable, inputs, graph_parameter_count(part), out_outputs, &done);
  if (!status) tt_status_free(fence_wait(device, done)); /* a read reports it */
  fence_release(device, done);
  executable_release(executable);
  return status;
}

/* There is a flag and a buffer for each parameter, and then for each output. */
static TtStatus run_known_part(Device *device, const Graph *graph, Backend backend,
                               Buffer *const *inputs, bool *is_known, Buffer **buffers,
                               Buffer **out_outputs) {
  int parameters = graph_parameter_count(graph), taken = 0;
  for (int i = 0; i < parameters; i++) is_known[i] = inputs[i] != dropped_buffer;
  Graph *part = NULL;
  TRY(graph_known_part(graph, keeps_data, is_known, &part));
  for (int i = 0; i < parameters; i++)
    if (is_known[i]) buffers[taken++] = inputs[i];
  TtStatus status =
      graph_output_count(part) ? run(device, part, backend, buffers, buffers + taken) : NULL;
  graph_release(part);
  for (int i = 0; i < graph_output_count(graph) && !status; i++)
    out_outputs[i] = is_known[parameters + i] ? buffers[taken++] : dropped_buffer;
  return status;
}

TtStatus shapes_only_launch(Device *device, const TtProgram *program, Buffer *const *inputs,
                            Buffer **out_outputs) {
  Graph *alone = NULL;
  TRY(graph_without_peers(program->graph, &alone));
  size_t count = (size_t)program->parameter_count + (size_t)program->output_count;
  bool *is_known = memory_zeroed(count);
  Buffer **buffers = (Buffer **)memory_zeroed(count * sizeof(Buffer *));
  TtStatus status = is_known && buffers ? run_known_part(device, alone, program->backend, inputs,
                                                         is_known, buffers, out_outputs)
                                        : status_no_memory();
  memory_free(is_known);
  memory_free((void *)buffers);
  graph_release(alone);
  return status;
}

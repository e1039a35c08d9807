#include "engine/program/fitting.h"

#include <math.h>
#include <string.h>

#include "base/optimizations.h"
#include "cost/operations.h"
#include "cost/targets.h"

static Step step_of(const TtProgram *program, const Chip *chip, bool can_offload) {
  const TtProgram *plain = program->plain ? program->plain : program;
  return (Step){plain->graph, plain->backward_origin, plain->donations, chip, can_offload};
}

bool program_can_save(const TtProgram *program) {
  return program->backward_origin && is_enabled(TT_OPTIMIZE_RECOMPUTE);
}

int64_t program_most_bytes(const TtProgram *program) {
  const Graph *graph = program->graph;
  double bytes = 0;
  for (int at = 1 + graph->parameter_count; at < graph->node_count; at++)
    bytes += (double)node_numel(&graph->nodes[at]) * dtype_bytes(graph->nodes[at].dtype);
  return (int64_t)fmin(bytes, 0x1p61);
}

TtStatus program_choose_level(const TtProgram *program, const Costs *costs, int64_t room,
                              Level *out_level) {
  Step step = step_of(program, chip_of(costs->generation), program->backend == BACKEND_TPU);
  return step_choose_level(&step, program->level, room, out_level);
}

TtStatus program_at_level(TtProgram *program, int level, TtProgram **out_program) {
  TtProgram *plain = program->plain ? program->plain : program;
  TtProgram *variant = level ? memory_allocate(sizeof *variant) : plain;
  if (!variant) return status_no_memory();
  plain->references++;
  *out_program = variant;
  if (!level) return NULL;
  /* It borrows its lists and names from the plain one. */
  *variant = (TtProgram){.references = 1,
                         .backend = plain->backend,
                         .device = plain->device,
                         .kernels = plain->kernels,
                         .parameter_count = plain->parameter_count,
                         .output_count = plain->output_count,
                         .parameters = plain->parameters,
                         .donations = plain->donations,
                         .effort_reason = plain->effort_reason,
                         .backward_origin = plain->backward_origin,
                         .plain = plain,
                         .level = level,
                         .names = plain->names,
                         .profile_number = plain->profile_number};
  Step step = step_of(plain, NULL, true);
  TtStatus status = step_at_level(&step, level, &variant->graph, &variant->savings);
  if (!status) status = graph_verify(variant->graph);
  if (status) {
    tt_program_release(variant);
    *out_program = NULL;
  }
  return status;
}

TtStatus tt_program_fit(TtProgram *program, const char *target, int64_t other_bytes,
                        TtProgram **out_program, TtSavings *out_savings) {
  Target parsed;
  TRY(target_parse(target, &parsed));
  int64_t room = (parsed.chip->usable_mebibytes << 20) - other_bytes;
  for (int at = 1; at <= program->graph->parameter_count; at++)
    room -= (int64_t)stored_bytes(&program->graph->nodes[at]);
  Step step = step_of(program, parsed.chip, true);
  Level level = {0};
  if (program_can_save(program) && program_most_bytes(program) > room)
    TRY(step_choose_level(&step, 0, room, &level));
  TRY(program_at_level(program, level.number, out_program));
  *out_savings = (*out_program)->savings;
  return NULL;
}

#include "cost/costs.h"

#include <string.h>

#include "cost/estimate.h"

static const double unit_seconds = 6e-3;
static const double work_on_cpu = 0x1p-25; /* of one unit of graph_work */

/* Only the CPU plugin's row was measured. The others assume that a quick compile loses little on a
 * chip, and that the host's share costs the same. */
#define ON_THE_HOST                                                                        \
  .compile = 4, .new_kernels = 2, .compiled_node = 0.5, .call = 0x1p-10, .launch = 0x1p-7, \
  .lone_collective = 0x1p-4, .repadded_element = 0x1p-21
#define ON_A_CHIP(name) [name] = {.generation = (name), ON_THE_HOST, .quick_work = 0x1p-32}
static const Costs on_cpu = {.is_cpu = true, ON_THE_HOST, .quick_work = 0x1p-21};
static const Costs on_chips[GENERATION_COUNT] = {ON_A_CHIP(TPU_V4), ON_A_CHIP(TPU_V5E),
                                                 ON_A_CHIP(TPU_V5P), ON_A_CHIP(TPU_V6E),
                                                 ON_A_CHIP(TPU_7X)};

const Costs *costs_for(const char *platform, const char *kind) {
  if (!strcmp(platform, "cpu")) return &on_cpu;
  const Chip *chip = chip_of_kind(kind);
  return &on_chips[chip ? chip - chip_of(0) : TPU_V6E];
}

TtStatus running_cost(const Costs *costs, const Graph *graph, const Outline *outline,
                      double *out_cost) {
  if (costs->is_cpu) {
    *out_cost = outline->work * work_on_cpu;
    return NULL;
  }
  TRY(graph_work_seconds(graph, chip_of(costs->generation), out_cost));
  *out_cost /= unit_seconds;
  return NULL;
}

double unfused_cost(const Costs *costs, double elements) {
  if (costs->is_cpu) return elements * work_on_cpu;
  double written_and_read = 2 * sizeof(float) * elements;
  return written_and_read / chip_memory_rate(chip_of(costs->generation)) / unit_seconds;
}

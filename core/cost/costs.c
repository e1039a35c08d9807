#include "cost/costs.h"

#include <string.h>

/* Only the CPU plugin's row was measured. The others assume that a chip works 256 times as fast,
 * that a quick compile loses little there, and that the host's share costs the same. The last row
 * is for any other platform. */
#define ON_THE_HOST                                                                        \
  .compile = 4, .new_kernels = 2, .compiled_node = 0.5, .call = 0x1p-10, .launch = 0x1p-7, \
  .lone_collective = 0x1p-4, .repadded_element = 0x1p-21
static const Costs table[] = {
    {"cpu", ON_THE_HOST, .work = 0x1p-25, .quick_work = 0x1p-21},
    {"tpu", ON_THE_HOST, .work = 0x1p-33, .quick_work = 0x1p-32},
    {NULL, ON_THE_HOST, .work = 0x1p-33, .quick_work = 0x1p-32},
};

const Costs *costs_for(const char *platform) {
  const Costs *row = table;
  while (row->platform && strcmp(row->platform, platform) != 0) row++;
  return row;
}

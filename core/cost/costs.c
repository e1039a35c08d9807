#include "cost/costs.h"

#include <string.h>

/* Only the CPU plugin's row was measured. The others assume that a chip works 256 times as fast,
 * and that the host's share costs the same. The last row is for any other platform. */
static const Costs table[] = {
    {"cpu", .compile = 4, .launch = 0x1p-5, .repadded_element = 0x1p-21, .work = 0x1p-25},
    {"tpu", .compile = 4, .launch = 0x1p-5, .repadded_element = 0x1p-21, .work = 0x1p-33},
    {NULL, .compile = 4, .launch = 0x1p-5, .repadded_element = 0x1p-21, .work = 0x1p-33},
};

const Costs *costs_for(const char *platform) {
  const Costs *row = table;
  while (row->platform && strcmp(row->platform, platform) != 0) row++;
  return row;
}

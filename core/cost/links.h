/* The time of a collective on a slice's links. */
#ifndef TT_COST_LINKS_H
#define TT_COST_LINKS_H

#include "cost/targets.h"
#include "ir/prims.h"

/* The devices first, first + stride, and so on. Devices are numbered through a chip, then along
 * each axis of the slice in turn, and last from slice to slice. All other devices are taken to be
 * in groups of the same shape, which use the links at the same time. */
typedef struct DeviceGroup {
  int64_t size, stride;
} DeviceGroup;

/* `bytes` is the larger of a device's operand and its result. */
double collective_seconds(const Target *target, Prim collective, DeviceGroup group, double bytes);

#endif

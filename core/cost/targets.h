/* Slices of TPUs, by Cloud TPU's names. */
#ifndef TT_COST_TARGETS_H
#define TT_COST_TARGETS_H

#include "base/status.h"
#include "cost/chips.h"

enum { SLICE_AXES = 3 };

typedef struct Target {
  const Chip *chip;
  char name[16];     /* in its usual spelling: "v5e-8", or "2xv5e-256" for two slices */
  char topology[24]; /* libtpu's name for one slice: "v5e:2x4" */
  const char *chip_config;
  int64_t chips_per_host[3];
  int sides[SLICE_AXES]; /* in chips */
  bool wraps[SLICE_AXES];
  int slice_count, device_count;
} Target;

/* A wrong name fails with TT_VALUE_ERROR, and the message lists the right ones. */
TtStatus target_parse(const char *name, Target *out_target);

#endif

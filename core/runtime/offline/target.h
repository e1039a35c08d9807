/* Offline TPU targets: from Cloud TPU's names to libtpu's topologies. */
#ifndef TT_RUNTIME_OFFLINE_TARGET_H
#define TT_RUNTIME_OFFLINE_TARGET_H

#include "base/status.h"
#include "runtime/chips.h"

typedef struct Target {
  const Chip *chip;
  char name[16];     /* in its usual spelling: "v5e-8" */
  char topology[24]; /* "v5e:2x4" */
  const char *chip_config;
  int64_t chips_per_host[3];
  int device_count;
} Target;

/* A wrong name fails with TT_VALUE_ERROR, and the message lists the right ones. */
TtStatus target_parse(const char *name, Target *out_target);

#endif

/* What we know of each generation of TPU. */
#ifndef TT_RUNTIME_CHIPS_H
#define TT_RUNTIME_CHIPS_H

#include <stdint.h>

typedef enum Generation { TPU_V4, TPU_V5E, TPU_V5P, TPU_V6E, TPU_7X, GENERATION_COUNT } Generation;

/* The figures are for a whole chip; its devices share all but the clock evenly. */
typedef struct Chip {
  const char *name;
  int pci_id;
  int devices;
  int memory_gibibytes;
  double hertz;
  double flops_per_second;  /* the peak, in bfloat16 */
  double bytes_per_second;  /* to and from HBM */
  int64_t usable_mebibytes; /* of one device, as the compiler says when a program does not fit */
} Chip;

const Chip *chip_of(Generation generation);

#endif

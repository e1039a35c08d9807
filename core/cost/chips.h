/* What we know of each generation of TPU. docs/estimates.md has the source of each figure. */
#ifndef TT_COST_CHIPS_H
#define TT_COST_CHIPS_H

#include <stdbool.h>
#include <stdint.h>

typedef enum Generation { TPU_V4, TPU_V5E, TPU_V5P, TPU_V6E, TPU_7X, GENERATION_COUNT } Generation;

/* The figures are for a whole chip; its devices share all but the clock evenly. */
typedef struct Chip {
  const char *name;
  int pci_id;
  int devices;
  const char *kinds[2]; /* what PJRT may call its devices */
  int cores;
  double hertz;

  int memory_gibibytes;
  int64_t usable_mebibytes; /* of one device, as the compiler says when a program does not fit */
  double bytes_per_second;  /* to and from HBM */
  int fast_mebibytes;       /* the VMEM of one core */

  double flops_per_second; /* the peak, in bfloat16 */
  double sustained_share;  /* of that peak, which a large product reaches */
  int matrix_side;         /* of a matrix unit */
  bool doubles_int8, doubles_float8;
  bool has_tuned_kernels;

  double link_bytes_per_second; /* of one link to a neighbour, one way */
  double hop_seconds;           /* that a collective waits at each link on its way */
  double host_bytes_per_second;
  double network_bytes_per_second; /* to other slices */
} Chip;

const Chip *chip_of(Generation generation);

/* NULL for a kind of device whose figures we lack. */
const Chip *chip_of_kind(const char *kind);

/* ---- What one device reaches ---- */

double chip_matrix_rate(const Chip *chip); /* flops a second, at the peak */
double chip_vector_rate(const Chip *chip); /* simple 32-bit operations a second */
double chip_memory_rate(const Chip *chip); /* bytes a second */
double chip_host_rate(const Chip *chip);   /* the same, to or from the host */
double chip_cycle_rate(const Chip *chip);  /* cycles a second, of all its cores together */

#endif

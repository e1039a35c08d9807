#include "cost/chips.h"

#include <string.h>

#include "base/status.h"

/* Only v4's clock is published. The others are derived, as the peak over the flops of a cycle: 4
 * (v5e) or 8 (v5p) matrix units of 128 x 128, and 4 (v6e) or 8 (7x) of 256 x 256, at two flops a
 * cell. The sustained shares and the hops are fitted. */
// clang-format off
static const Chip chips[GENERATION_COUNT] = {
    [TPU_V4] = {"v4", 0x005e, 1, {"TPU v4"}, .cores = 2, .hertz = 1.05e9,
        .memory_gibibytes = 32, .usable_mebibytes = 31486, .bytes_per_second = 1200e9,
        .fast_mebibytes = 16,
        .flops_per_second = 275e12, .sustained_share = 0.93, .matrix_side = 128,
        .link_bytes_per_second = 45e9, .hop_seconds = 1.5e-6,
        .host_bytes_per_second = 16e9, .network_bytes_per_second = 25e9 / 8},
    [TPU_V5E] = {"v5e", 0x0063, 1, {"TPU v5 lite", "TPU v5e"}, .cores = 1, .hertz = 1.5e9,
        .memory_gibibytes = 16, .usable_mebibytes = 16126, .bytes_per_second = 819e9,
        .fast_mebibytes = 128,
        .flops_per_second = 197e12, .sustained_share = 0.93, .matrix_side = 128,
        .doubles_int8 = true, .has_tuned_kernels = true,
        .link_bytes_per_second = 45e9, .hop_seconds = 1.5e-6,
        .host_bytes_per_second = 15e9, .network_bytes_per_second = 25e9 / 8},
    [TPU_V5P] = {"v5p", 0x0062, 1, {"TPU v5", "TPU v5p"}, .cores = 2, .hertz = 1.75e9,
        .memory_gibibytes = 95, .usable_mebibytes = 98028, .bytes_per_second = 2765e9,
        .fast_mebibytes = 64,
        .flops_per_second = 459e12, .sustained_share = 0.93, .matrix_side = 128,
        .doubles_int8 = true, .has_tuned_kernels = true,
        .link_bytes_per_second = 90e9, .hop_seconds = 1.5e-6,
        .host_bytes_per_second = 15e9, .network_bytes_per_second = 50e9 / 8},
    [TPU_V6E] = {"v6e", 0x006f, 1, {"TPU v6 lite", "TPU v6e"}, .cores = 1, .hertz = 1.75e9,
        .memory_gibibytes = 32, .usable_mebibytes = 31994, .bytes_per_second = 1640e9,
        .fast_mebibytes = 128,
        .flops_per_second = 918e12, .sustained_share = 0.82, .matrix_side = 256,
        .doubles_int8 = true, .has_tuned_kernels = true,
        .link_bytes_per_second = 90e9, .hop_seconds = 1.5e-6,
        .host_bytes_per_second = 32e9, .network_bytes_per_second = 100e9 / 8},
    [TPU_7X] = {"tpu7x", 0x0076, 2, {"TPU7x"}, .cores = 2, .hertz = 2.2e9,
        .memory_gibibytes = 192, .usable_mebibytes = 97014, .bytes_per_second = 7380e9,
        .fast_mebibytes = 64,
        .flops_per_second = 2307e12, .sustained_share = 0.85, .matrix_side = 256,
        .doubles_float8 = true, .has_tuned_kernels = true,
        .link_bytes_per_second = 100e9, .hop_seconds = 7e-6,
        .host_bytes_per_second = 32e9, .network_bytes_per_second = 100e9 / 8},
};
// clang-format on

const Chip *chip_of(Generation generation) { return &chips[generation]; }

const Chip *chip_of_kind(const char *kind) {
  for (const Chip *chip = chips; chip < chips + GENERATION_COUNT; chip++)
    for (int i = 0; i < COUNT_OF(chip->kinds) && chip->kinds[i]; i++)
      if (!strcmp(chip->kinds[i], kind)) return chip;
  return NULL;
}

double chip_matrix_rate(const Chip *chip) { return chip->flops_per_second / chip->devices; }

double chip_host_rate(const Chip *chip) { return chip->host_bytes_per_second / chip->devices; }

double chip_cycle_rate(const Chip *chip) { return chip->hertz * chip->cores / chip->devices; }

double chip_vector_rate(const Chip *chip) {
  enum { SUBLANES = 8, LANES = 128, UNITS_IN_A_LANE = 4 };
  return chip_cycle_rate(chip) * SUBLANES * LANES * UNITS_IN_A_LANE;
}

double chip_memory_rate(const Chip *chip) {
  const double share_that_a_copy_reaches = 0.86;
  return share_that_a_copy_reaches * chip->bytes_per_second / chip->devices;
}

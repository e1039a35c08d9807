#include "cost/targets.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"
#include "torchtpu_check.h"

/* The usual shape of a slice with this many chips. Each list ends with zero. */
typedef struct Slice {
  int chips;
  const char *shape;
} Slice;

static const Slice flat_slices[] = {{1, "1x1"},    {4, "2x2"},     {8, "2x4"},
                                    {16, "4x4"},   {32, "4x8"},    {64, "8x8"},
                                    {128, "8x16"}, {256, "16x16"}, {0}};
static const Slice cubic_slices[] = {{1, "1x1x1"},
                                     {4, "2x2x1"},
                                     {8, "2x2x2"},
                                     {16, "2x2x4"},
                                     {32, "2x4x4"},
                                     {64, "4x4x4"},
                                     {128, "4x4x8"},
                                     {256, "4x8x8"},
                                     {512, "8x8x8"},
                                     {1024, "8x8x16"},
                                     {2048, "8x16x16"},
                                     {4096, "16x16x16"},
                                     {0}};

static const struct Family {
  const char *alias, *topology, *chip_config;
  int count_per_chip; /* the number in a name counts cores on some generations, chips on others */
  const Slice *slices;
} families[GENERATION_COUNT] = {
    [TPU_V4] = {NULL, "v4", "megacore", 2, cubic_slices + 1},
    [TPU_V5E] = {"v5litepod", "v5e", "default", 1, flat_slices},
    [TPU_V5P] = {NULL, "v5", "megacore", 2, cubic_slices + 1},
    [TPU_V6E] = {NULL, "v6e", "default", 1, flat_slices},
    [TPU_7X] = {NULL, "tpu7x", "default", 2, cubic_slices},
};

static bool is_spelled(const char *name, const char *prefix, int count) {
  if (!prefix) return false;
  char spelling[32];
  size_t length = (size_t)snprintf(spelling, sizeof spelling, "%s-%d", prefix, count);
  while (isspace((unsigned char)*name)) name++;
  if (strncasecmp(name, spelling, length) != 0) return false;
  for (name += length; isspace((unsigned char)*name);) name++;
  return *name == '\0';
}

/* A flat slice has rings only along a whole pod's side, and a cubic one if it is made of cubes. */
static void set_sides(Target *target, const char *shape) {
  enum { POD_SIDE = 16, CUBE_SIDE = 4 };
  int count = 0;
  for (char *end = NULL; *shape; shape = end + (*end == 'x'))
    target->sides[count++] = (int)strtol(shape, &end, 10);
  for (int i = 0; i < SLICE_AXES; i++) {
    if (i >= count) target->sides[i] = 1;
    target->wraps[i] =
        count == SLICE_AXES ? target->sides[0] >= CUBE_SIDE : target->sides[i] == POD_SIDE;
  }
}

/* By chip and then by size. False past the last. */
static bool target_at(int index, Target *out_target, const struct Family **out_family) {
  for (Generation generation = 0; generation < GENERATION_COUNT; generation++) {
    const struct Family *family = *out_family = &families[generation];
    const Chip *chip = chip_of(generation);
    for (const Slice *slice = family->slices; slice->chips; slice++) {
      if (index--) continue;
      int64_t side = slice->chips == 1 ? 1 : 2;
      *out_target = (Target){.chip = chip,
                             .chip_config = family->chip_config,
                             .chips_per_host = {side, side, 1},
                             .slice_count = 1,
                             .device_count = slice->chips * chip->devices};
      set_sides(out_target, slice->shape);
      (void)snprintf(out_target->name, sizeof out_target->name, "%s-%d", chip->name,
                     slice->chips * family->count_per_chip);
      (void)snprintf(out_target->topology, sizeof out_target->topology, "%s:%s", family->topology,
                     slice->shape);
      return true;
    }
  }
  return false;
}

static TtStatus unknown_target(const char *name) {
  Text names = {0};
  TtTarget each;
  for (int i = 0; tt_list_target(i, &each); i++)
    text_format(&names, "%s%s", i ? ", " : "", each.name);
  char *list;
  TRY(text_finish(&names, &list));
  TtStatus status = status_create(
      TT_VALUE_ERROR,
      "unknown TPU target '%s'; the targets are %s, and several slices are written as 2xv6e-256",
      name, list);
  memory_free(list);
  return status;
}

TtStatus target_parse(const char *name, Target *out_target) {
  enum { MAX_SLICES = 99 };
  if (!name) name = "";
  char *rest = NULL;
  long slices = strtol(name, &rest, 10);
  while (isspace((unsigned char)*rest)) rest++;
  bool has_count = slices >= 1 && slices <= MAX_SLICES && tolower((unsigned char)*rest) == 'x';
  const char *one = has_count ? rest + 1 : name;
  const struct Family *family = NULL;
  for (int i = 0; target_at(i, out_target, &family); i++) {
    const Chip *chip = out_target->chip;
    int count = out_target->device_count / chip->devices * family->count_per_chip;
    if (!is_spelled(one, chip->name, count) && !is_spelled(one, family->alias, count)) continue;
    if (!has_count || slices == 1) return NULL;
    out_target->slice_count = (int)slices;
    out_target->device_count *= (int)slices;
    (void)snprintf(out_target->name, sizeof out_target->name, "%dx%s-%d", (int)slices, chip->name,
                   count);
    return NULL;
  }
  return unknown_target(name);
}

TtStatus tt_check_target(const char *name) {
  Target target;
  return target_parse(name, &target);
}

static TtTarget described(const Target *target) {
  const Chip *chip = target->chip;
  TtTarget result = {"",
                     chip->name,
                     target->device_count,
                     chip->usable_mebibytes << 20,
                     target->device_count / chip->devices,
                     chip_host_rate(chip)};
  memcpy(result.name, target->name, sizeof result.name);
  return result;
}

TtStatus tt_describe_target(const char *name, TtTarget *out_target) {
  Target target;
  TRY(target_parse(name, &target));
  *out_target = described(&target);
  return NULL;
}

bool tt_list_target(int index, TtTarget *out_target) {
  Target target;
  const struct Family *family = NULL;
  if (!target_at(index, &target, &family)) return false;
  *out_target = described(&target);
  return true;
}

#include "cost/links.h"

#include <math.h>

#include "torchtpu_check.h"

static const double link_share = 0.85;    /* of a link's rate, which a collective reaches */
static const double network_share = 0.33; /* likewise between slices */
static const double network_hop_seconds = 100e-6;
static const double links_between_cores = 6; /* what the two devices of a chip have, in links */

/* How a group lies on the hardware. */
typedef struct Spread {
  double cores, chips, slices; /* that it has of a chip, of a slice, and in all */
  double links;                /* that carry its data out of each of its chips */
  double hops;                 /* to its farthest member within a slice */
  double cut_links;            /* for each chip, across the narrowest cut that halves it */
} Spread;

/* Takes an axis of this length off the numbering. Gives how many of its places the group has. */
static double take_axis(DeviceGroup *group, int64_t length) {
  double places = fmin((double)group->size, ceil((double)length / (double)group->stride));
  group->size = (int64_t)ceil((double)group->size / places);
  group->stride = group->stride > length ? group->stride / length : 1;
  return places;
}

static Spread spread_of(const Target *target, DeviceGroup group) {
  Spread spread = {take_axis(&group, target->chip->devices), 1, .cut_links = INFINITY};
  spread.hops = spread.cores - 1;
  for (int axis = 0; axis < SLICE_AXES; axis++) {
    double gap = (double)group.stride, places = take_axis(&group, target->sides[axis]);
    if (places == 1) continue;
    /* A ring sends both ways. Groups that lie between this one's members share its links. */
    double ways = target->wraps[axis] && places * gap >= target->sides[axis] ? 2 : 1;
    spread.chips *= places;
    spread.links += ways / gap;
    spread.hops += gap * (ways == 2 ? places / 2 : places - 1);
    spread.cut_links = fmin(spread.cut_links, ways / gap / places);
  }
  spread.slices = (double)group.size;
  return spread;
}

static double share_of_others(double count) { return (count - 1) / count; }

/* Gathering and scattering move the same bytes, in opposite directions. */
static double gathering_seconds(const Chip *chip, Spread spread, double bytes) {
  double link = link_share * chip->link_bytes_per_second;
  double groups_on_a_chip = chip->devices / spread.cores, of_a_chip = groups_on_a_chip * bytes;
  double seconds = bytes * share_of_others(spread.cores) / (links_between_cores * link);
  if (spread.chips > 1)
    seconds = fmax(seconds, of_a_chip * share_of_others(spread.chips) / (spread.links * link));
  return seconds + of_a_chip / spread.chips * share_of_others(spread.slices) /
                       (network_share * chip->network_bytes_per_second);
}

/* A quarter of all the data crosses the narrowest cut in each direction. */
static double exchanging_seconds(const Chip *chip, Spread spread, double bytes) {
  double link = link_share * chip->link_bytes_per_second, of_a_chip = chip->devices * bytes;
  return fmax(bytes * share_of_others(spread.cores) / (links_between_cores * link),
              of_a_chip / 4 / (spread.cut_links * link)) +
         of_a_chip * share_of_others(spread.slices) /
             (network_share * chip->network_bytes_per_second);
}

double collective_seconds(const Target *target, Prim collective, DeviceGroup group, double bytes) {
  if (group.size < 2) return 0;
  const Chip *chip = target->chip;
  Spread spread = spread_of(target, group);
  double wait = spread.hops * chip->hop_seconds + log2(spread.slices) * network_hop_seconds;
  switch (collective) {
    case PRIM_ALL_REDUCE: return 2 * (wait + gathering_seconds(chip, spread, bytes));
    case PRIM_ALL_TO_ALL: return wait + exchanging_seconds(chip, spread, bytes);
    case PRIM_PERMUTE: return wait + 2 * gathering_seconds(chip, spread, bytes);
    default: return wait + gathering_seconds(chip, spread, bytes);
  }
}

TtStatus tt_gathering_seconds(const char *name, int group_size, int stride, double bytes,
                              double *out_seconds) {
  Target target;
  TRY(target_parse(name, &target));
  if (group_size < 1 || stride < 1 || (int64_t)group_size * stride > target.device_count)
    return status_create(TT_VALUE_ERROR, "%s has no group of %d devices that lie %d apart",
                         target.name, group_size, stride);
  *out_seconds =
      collective_seconds(&target, PRIM_ALL_GATHER, (DeviceGroup){group_size, stride}, bytes);
  return NULL;
}

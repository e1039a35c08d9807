/* Collectives on the links of each kind of slice. */
#include "cost/links.h"

#include <math.h>

#include "check.h"

enum { GIGABYTE = 1000000000 };

/* Of a further gigabyte, so that the hops drop out, and in units of its time on one link. */
static double link_times(const char *name, Prim prim, int size, int stride) {
  Target target, pair;
  CHECK_OK(target_parse(name, &target));
  pair = (Target){target.chip, .sides = {2, 1, 1}};
  DeviceGroup group = {size, stride}, two_chips = {(int64_t)2 * target.chip->devices, 1};
  double half = collective_seconds(&pair, PRIM_ALL_GATHER, two_chips, GIGABYTE) -
                collective_seconds(&pair, PRIM_ALL_GATHER, two_chips, 0);
  return (collective_seconds(&target, prim, group, GIGABYTE) -
          collective_seconds(&target, prim, group, 0)) /
         (2 * half);
}

static bool is_near(double value, double expected) { return fabs(value / expected - 1) < 1e-9; }

static void test_lines_rings_and_several_axes(void) {
  CHECK(is_near(link_times("v5e-32", PRIM_ALL_GATHER, 4, 1), 3.0 / 4));
  CHECK(is_near(link_times("v5e-256", PRIM_ALL_GATHER, 16, 1), 15.0 / 16 / 2));
  CHECK(is_near(link_times("v5e-256", PRIM_ALL_GATHER, 8, 1), 7.0 / 8));
  CHECK(is_near(link_times("v6e-64", PRIM_REDUCE_SCATTER, 64, 1), 63.0 / 64 / 2));
  CHECK(is_near(link_times("v5p-128", PRIM_ALL_REDUCE, 64, 1), 2 * 63.0 / 64 / 6));
  CHECK(is_near(link_times("v5p-64", PRIM_ALL_GATHER, 32, 1), 31.0 / 32 / 3));
  CHECK(is_near(link_times("v5e-256", PRIM_ALL_TO_ALL, 256, 1), 16.0 / 8));
  CHECK(is_near(link_times("v5e-8", PRIM_PERMUTE, 2, 1), 1));
}

static void test_groups_share_links(void) {
  CHECK(is_near(link_times("v5e-16", PRIM_ALL_GATHER, 2, 2), 2 * 0.5));
  CHECK(is_near(link_times("tpu7x-8", PRIM_ALL_GATHER, 4, 2),
                2 * link_times("tpu7x-8", PRIM_ALL_GATHER, 8, 1)));
  CHECK(link_times("tpu7x-8", PRIM_ALL_GATHER, 2, 1) < 0.1);
  CHECK(link_times("2xv6e-256", PRIM_ALL_GATHER, 2, 256) > 5);
}

int main(void) {
  test_lines_rings_and_several_axes();
  test_groups_share_links();
  return check_summary();
}

#include "trace/team.h"

#include <string.h>

#include "base/map.h"
#include "trace/world.h"

int team_place(const Team *team, int64_t rank) {
  for (int i = 0; i < team->ranks.count; i++)
    if (team->ranks.items[i] == rank) return i;
  return -1;
}

Placement team_placement(const Team *team, const Collective *collective) {
  const int64_t *ranks = collective->ranks;
  if (!team->spans_world)
    return (Placement){team->ranks.count, team_place(team, ranks[1]) - team_place(team, ranks[0])};
  return (Placement){world.size, (int)(ranks[1] - ranks[0]),
                     .source = collective->kind == TT_MESSAGE ? (int)ranks[0] : 0};
}

/* An axis of a mesh puts each rank in a group of `size` ranks that are `stride` apart. */
typedef struct Axis {
  int64_t stride, size;
} Axis;

static int64_t first_along(Axis axis, int64_t rank) {
  return rank - rank / axis.stride % axis.size * axis.stride;
}

static bool find_axis(const Collective *group, Axis *axis) {
  *axis = (Axis){group->ranks[1] - group->ranks[0], group->rank_count};
  if (axis->stride < 1 || world.size % (axis->stride * axis->size)) return false;
  for (int i = 0; i < group->rank_count; i++)
    if (group->ranks[i] != first_along(*axis, world.rank) + i * axis->stride) return false;
  return true;
}

TtStatus team_of_group(Team *team, const Collective *collective) {
  if (!VECTOR_RESERVE(&team->ranks, collective->rank_count)) return status_no_memory();
  team->ranks.count = collective->rank_count;
  memcpy(team->ranks.items, collective->ranks, (size_t)team->ranks.count * sizeof(int64_t));
  team->hash = collective->group;
  Axis axis;
  team->spans_world = world.carrier != TT_CARRIER_REPLICAS &&
                      (collective->kind == TT_MESSAGE || find_axis(collective, &axis));
  return NULL;
}

/* Axes that only partly overlap, as do pairs and triples, belong to no one mesh. */
static bool are_compatible(Axis first, Axis second) {
  int64_t edges[] = {first.stride, first.stride * first.size, second.stride,
                     second.stride * second.size};
  for (int i = 0; i < COUNT_OF(edges); i++)
    for (int j = 0; j < i; j++)
      if (edges[i] % edges[j] && edges[j] % edges[i]) return false;
  return true;
}

enum { MOST_AXES = 16 };

/* Returns how many there are, or zero. */
static int find_axes(const Record *records, int count, Axis *axes) {
  uint64_t groups[MOST_AXES];
  int found = 0;
  for (int i = 0; i < count; i++) {
    const Collective *collective = records[i].fragment->collective;
    int known = 0;
    while (collective && known < found && groups[known] != collective->group) known++;
    if (!collective || known < found) continue;
    if (found == MOST_AXES || !find_axis(collective, &axes[found])) return 0;
    for (int j = 0; j < found; j++)
      if (!are_compatible(axes[j], axes[found])) return 0;
    groups[found++] = collective->group;
  }
  return found;
}

static int64_t corner_of(const Axis *axes, int count, int64_t rank) {
  for (int i = 0; i < count; i++) rank = first_along(axes[i], rank);
  return rank;
}

bool team_of_mesh(Team *team, const Record *records, int count) {
  Axis axes[MOST_AXES];
  int axis_count = find_axes(records, count, axes);
  if (!axis_count || !VECTOR_RESERVE(&team->ranks, world.size)) return false;
  int64_t corner = corner_of(axes, axis_count, world.rank);
  team->ranks.count = 0;
  for (int rank = 0; rank < world.size; rank++)
    if (corner_of(axes, axis_count, rank) == corner) team->ranks.items[team->ranks.count++] = rank;
  team->hash = hash_bytes(team->ranks.items, (size_t)team->ranks.count * sizeof(int64_t));
  team->spans_world = world.carrier != TT_CARRIER_REPLICAS;
  return true;
}

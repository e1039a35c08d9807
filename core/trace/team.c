#include "trace/team.h"

#include <string.h>

#include "base/map.h"
#include "trace/groups.h"
#include "trace/world.h"

int team_place(const Team *team, int64_t rank) {
  for (int i = 0; i < team->ranks.count; i++)
    if (team->ranks.items[i] == rank) return i;
  return -1;
}

static const Groups *groups_in_program(const Team *team, const Collective *collective) {
  bool has_others = team->spans_world || team->ranks.count > collective->rank_count;
  return has_others && collective->kind != TT_MESSAGE ? groups_around(collective) : NULL;
}

uint64_t team_hash_groups(const Team *team, const Collective *collective) {
  const Groups *groups = groups_in_program(team, collective);
  return groups ? groups->hash : 0;
}

void team_place_collective(const Team *team, const Collective *collective, int ordinal,
                           Builder *b) {
  const Groups *groups = groups_in_program(team, collective);
  const int64_t *ranks = groups ? groups->ranks : collective->ranks;
  int count = groups ? world.size : collective->rank_count;
  int64_t *members = builder_scratch(b, (size_t)count * sizeof *members);
  if (!members) return;
  Placement placement = {team->spans_world ? world.size : team->ranks.count, ordinal, members};
  for (int i = 0; i < count; i++) {
    int64_t replica = team->spans_world ? ranks[i] : team_place(team, ranks[i]);
    if (replica >= 0) members[placement.member_count++] = replica;
  }
  ir_place_collective(b, placement);
}

TtStatus team_of_group(Team *team, const Collective *collective) {
  if (!VECTOR_RESERVE(&team->ranks, collective->rank_count)) return status_no_memory();
  team->ranks.count = collective->rank_count;
  memcpy(team->ranks.items, collective->ranks, (size_t)team->ranks.count * sizeof(int64_t));
  team->hash = collective->group;
  team->spans_world = world.carrier != TT_CARRIER_REPLICAS &&
                      (collective->kind == TT_MESSAGE || groups_around(collective));
  return NULL;
}

/* ---- Several groups ---- */

/* Gives each rank the lowest that a chain of these groups leads it to. */
static void join_groups(const Groups *const *axes, int count, int *lowest) {
  for (int rank = 0; rank < world.size; rank++) lowest[rank] = rank;
  for (bool has_changed = true; has_changed;) {
    has_changed = false;
    for (int axis = 0; axis < count; axis++)
      for (int start = 0; start < world.size; start += axes[axis]->size) {
        const int64_t *group = axes[axis]->ranks + start;
        int least = world.size;
        for (int i = 0; i < axes[axis]->size; i++)
          if (lowest[group[i]] < least) least = lowest[group[i]];
        for (int i = 0; i < axes[axis]->size; i++) {
          has_changed |= lowest[group[i]] != least;
          lowest[group[i]] = least;
        }
      }
  }
}

/* In a mesh each row meets each column of its plane, and in equally many ranks. Pairs and triples
 * do not. All ranks must reach one verdict, so every row is looked at. */
static bool are_axes_of_one_mesh(const Groups *rows, const Groups *columns, int *scratch) {
  int *plane = scratch, *column = plane + world.size, *plane_sizes = column + world.size;
  join_groups((const Groups *[]){rows, columns}, 2, plane);
  join_groups(&columns, 1, column);
  memset(plane_sizes, 0, (size_t)world.size * sizeof(int));
  for (int rank = 0; rank < world.size; rank++) plane_sizes[plane[rank]]++;
  for (int start = 0; start < world.size; start += rows->size) {
    const int64_t *row = rows->ranks + start;
    int shared = 0;
    for (int i = 0; i < rows->size; i++) shared += column[row[i]] == column[row[0]];
    if (plane_sizes[plane[row[0]]] * shared != rows->size * columns->size) return false;
  }
  return true;
}

enum { MOST_AXES = 16 };

/* Returns how many there are, or zero. */
static int find_axes(const Record *records, int count, const Groups **axes, int *scratch) {
  int found = 0;
  for (int i = 0; i < count; i++) {
    const Collective *collective = records[i].fragment->collective;
    if (!collective) continue;
    const Groups *groups = groups_around(collective);
    int known = 0;
    while (known < found && axes[known] != groups) known++;
    if (known < found) continue;
    if (found == MOST_AXES || !groups || groups->is_made_up) return 0;
    for (int j = 0; j < found; j++)
      if (!are_axes_of_one_mesh(axes[j], groups, scratch)) return 0;
    axes[found++] = groups;
  }
  return found;
}

bool team_of_mesh(Team *team, const Record *records, int count) {
  static VECTOR(int) scratch;
  if (!VECTOR_RESERVE(&scratch, 3 * world.size) || !VECTOR_RESERVE(&team->ranks, world.size))
    return false;
  const Groups *axes[MOST_AXES];
  int axis_count = find_axes(records, count, axes, scratch.items);
  if (!axis_count) return false;
  int *lowest = scratch.items;
  join_groups(axes, axis_count, lowest);
  team->ranks.count = 0;
  for (int rank = 0; rank < world.size; rank++)
    if (lowest[rank] == lowest[world.rank]) team->ranks.items[team->ranks.count++] = rank;
  team->hash = hash_bytes(team->ranks.items, (size_t)team->ranks.count * sizeof(int64_t));
  team->spans_world = world.carrier != TT_CARRIER_REPLICAS;
  return true;
}

#include "engine/ranks/peers.h"

#include <string.h>

int peers_place(const Peers *peers, int64_t rank) {
  for (int i = 0; i < peers->ranks.count; i++)
    if (peers->ranks.items[i] == rank) return i;
  return -1;
}

static const Groups *groups_in_program(const Peers *peers, const Collective *collective) {
  bool has_others = peers->spans_world || peers->ranks.count > collective->rank_count;
  return has_others && collective->kind != TT_MESSAGE
             ? world_groups_around(peers->world, collective)
             : NULL;
}

uint64_t peers_hash_groups(const Peers *peers, const Collective *collective) {
  const Groups *groups = groups_in_program(peers, collective);
  return groups ? groups->hash : 0;
}

void peers_place_collective(const Peers *peers, const Collective *collective, int ordinal,
                            Builder *b) {
  const Groups *groups = groups_in_program(peers, collective);
  const int64_t *ranks = groups ? groups->ranks : collective->ranks;
  int count = groups ? peers->world->size : collective->rank_count;
  int64_t *members = builder_scratch(b, (size_t)count * sizeof *members);
  if (!members) return;
  Placement placement = {peers->spans_world ? peers->world->size : peers->ranks.count, ordinal,
                         members};
  for (int i = 0; i < count; i++) {
    int64_t replica = peers->spans_world ? ranks[i] : peers_place(peers, ranks[i]);
    if (replica >= 0) members[placement.member_count++] = replica;
  }
  ir_place_collective(b, placement);
}

TtStatus peers_of_group(Peers *peers, const Collective *collective) {
  if (!VECTOR_RESERVE(&peers->ranks, collective->rank_count)) return status_no_memory();
  peers->ranks.count = collective->rank_count;
  memcpy(peers->ranks.items, collective->ranks, (size_t)peers->ranks.count * sizeof(int64_t));
  peers->hash = collective->group;
  peers->spans_world =
      peers->world->carrier != TT_CARRIER_REPLICAS &&
      (collective->kind == TT_MESSAGE || world_groups_around(peers->world, collective));
  return NULL;
}

/* ---- Several groups ---- */

/* Gives each rank the lowest that a chain of these groups leads it to. */
static void join_groups(const Peers *peers, const Groups *const *axes, int count, int *lowest) {
  for (int rank = 0; rank < peers->world->size; rank++) lowest[rank] = rank;
  for (bool has_changed = true; has_changed;) {
    has_changed = false;
    for (int axis = 0; axis < count; axis++)
      for (int start = 0; start < peers->world->size; start += axes[axis]->size) {
        const int64_t *group = axes[axis]->ranks + start;
        int least = peers->world->size;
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
static bool are_axes_of_one_mesh(const Peers *peers, const Groups *rows, const Groups *columns,
                                 int *scratch) {
  int *plane = scratch, *column = plane + peers->world->size,
      *plane_sizes = column + peers->world->size;
  join_groups(peers, (const Groups *[]){rows, columns}, 2, plane);
  join_groups(peers, &columns, 1, column);
  memset(plane_sizes, 0, (size_t)peers->world->size * sizeof(int));
  for (int rank = 0; rank < peers->world->size; rank++) plane_sizes[plane[rank]]++;
  for (int start = 0; start < peers->world->size; start += rows->size) {
    const int64_t *row = rows->ranks + start;
    int shared = 0;
    for (int i = 0; i < rows->size; i++) shared += column[row[i]] == column[row[0]];
    if (plane_sizes[plane[row[0]]] * shared != rows->size * columns->size) return false;
  }
  return true;
}

enum { MAX_AXES = 16 };

/* Returns how many there are, or zero. */
static int find_axes(const Peers *peers, const Record *records, int count, const Groups **axes,
                     int *scratch) {
  int found = 0;
  for (int i = 0; i < count; i++) {
    const Collective *collective = records[i].fragment->collective;
    if (!collective) continue;
    const Groups *groups = world_groups_around(peers->world, collective);
    int known = 0;
    while (known < found && axes[known] != groups) known++;
    if (known < found) continue;
    if (found == MAX_AXES || !groups || groups->is_made_up) return 0;
    for (int j = 0; j < found; j++)
      if (!are_axes_of_one_mesh(peers, axes[j], groups, scratch)) return 0;
    axes[found++] = groups;
  }
  return found;
}

bool peers_of_mesh(Peers *peers, const Record *records, int count) {
  const World *world = peers->world;
  if (!VECTOR_RESERVE(&peers->ranks, world->size)) return false;
  int *scratch = memory_allocate(3 * (size_t)world->size * sizeof *scratch);
  const Groups *axes[MAX_AXES];
  int axis_count = scratch ? find_axes(peers, records, count, axes, scratch) : 0;
  if (axis_count) join_groups(peers, axes, axis_count, scratch);
  peers->ranks.count = 0;
  for (int rank = 0; axis_count && rank < world->size; rank++)
    if (scratch[rank] == scratch[world->rank]) peers->ranks.items[peers->ranks.count++] = rank;
  memory_free(scratch);
  peers->hash = hash_bytes(peers->ranks.items, (size_t)peers->ranks.count * sizeof(int64_t));
  peers->spans_world = world->carrier != TT_CARRIER_REPLICAS;
  return axis_count > 0;
}

TtStatus peers_exchange(const Peers *peers, const void *mine, size_t bytes, void *out_all,
                        const char *purpose) {
  const World *world = peers->world;
  if (world->carrier == TT_CARRIER_NONE) {
    for (int i = 0; i < peers->ranks.count; i++) memcpy((char *)out_all + i * bytes, mine, bytes);
    return NULL;
  }
  const char *failure = world->exchange(world->context, peers->ranks.items, peers->ranks.count,
                                        mine, bytes, out_all, purpose);
  return failure ? status_create(TT_RUNTIME_ERROR, "%s", failure) : NULL;
}

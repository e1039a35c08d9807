#include "engine/record/members.h"

#include <math.h>
#include <string.h>

#include "base/map.h"
#include "ir/members.h"

typedef struct Finding {
  Fragment *whole;
  uint32_t *last_id;
  int *input_slots; /* the slot of each of the whole's storage inputs */
  Map known;        /* from all that tells members apart, to the fragment */
} Finding;

/* Which of the member's inputs is the one that this output of the whole replaces, or -1. */
static int find_replaced(const Finding *finding, Member member, int output) {
  const Fragment *whole = finding->whole;
  int replaces = output < whole->outputs.count ? whole->outputs.items[output].replaces : -1;
  for (int i = 0, input = 0; replaces >= 0 && i < graph_parameter_count(member.graph); i++) {
    int slot = member.parameters[i].slot;
    if (slot == finding->input_slots[replaces]) return input;
    input += slot >= whole->sources.count || whole->sources.items[slot].kind == SOURCE_STORAGE;
  }
  return -1;
}

static bool add_result(const Finding *finding, Member member, Port port, Fragment *fragment) {
  Fragment *whole = finding->whole;
  int output = port.slot - whole->sources.count, check = output - whole->outputs.count;
  if (check >= 0 && check < whole->checks.count) {
    Check own = whole->checks.items[check];
    own.message = arena_copy_string(&fragment->arena, own.message);
    return own.message && VECTOR_PUSH(&fragment->checks, own);
  }
  const int64_t *sizes =
      port.rank ? arena_copy(&fragment->arena, port.sizes, (size_t)port.rank * sizeof *sizes)
                : NULL;
  if (port.slot >= whole->slot_count) whole->slot_count = port.slot + 1;
  return (sizes || !port.rank) && VECTOR_PUSH(&whole->member_slots, port.slot) &&
         VECTOR_PUSH(
             &fragment->outputs,
             (Output){{port.dtype, port.rank, sizes}, -1, find_replaced(finding, member, output)});
}

static TtStatus describe(const Finding *finding, Member member, Fragment *fragment) {
  Fragment *whole = finding->whole;
  fragment->name = arena_copy_string(&fragment->arena, whole->name);
  fragment->description = arena_copy_string(&fragment->arena, whole->description);
  bool ok = fragment->name && fragment->description;
  for (int i = 0; ok && i < graph_parameter_count(member.graph); i++) {
    int slot = member.parameters[i].slot;
    Source source = slot < whole->sources.count ? whole->sources.items[slot] : (Source){0};
    fragment->input_count += source.kind == SOURCE_STORAGE;
    ok = VECTOR_PUSH(&fragment->sources, source) && VECTOR_PUSH(&whole->member_slots, slot);
  }
  for (int i = 0; ok && i < graph_output_count(member.graph); i++)
    ok = add_result(finding, member, member.outputs[i], fragment);
  return ok ? fragment_take_outline(fragment) : status_no_memory();
}

static uint64_t identity_of(const Fragment *fragment) {
  uint64_t hash = fragment->exact_hash;
  for (int i = 0; i < fragment->sources.count; i++)
    hash = hash_combine(hash, (uint64_t)fragment->sources.items[i].part);
  for (int i = 0; i < fragment->checks.count; i++)
    hash = hash_combine(hash, fragment->checks.items[i].id);
  return hash;
}

static TtStatus keep_once(Finding *finding, Fragment *fragment) {
  uint64_t identity = identity_of(fragment);
  void **place = map_insert(&finding->known, &identity, sizeof identity);
  if (place && !*place) {
    *place = fragment;
    fragment->id = ++*finding->last_id;
  }
  if (!place || !VECTOR_PUSH(&finding->whole->members, (Fragment *)*place))
    return status_no_memory();
  ((Fragment *)*place)->references++;
  return NULL;
}

static TtStatus take(void *context, Member member) {
  Fragment *fragment = memory_zeroed(sizeof *fragment);
  if (!fragment) {
    graph_release(member.graph);
    return status_no_memory();
  }
  fragment->references = 1;
  fragment->graph = member.graph;
  TtStatus status = describe(context, member, fragment);
  if (!status) status = keep_once(context, fragment);
  fragment_release(fragment);
  return status;
}

static double bytes_of(ValueType type) {
  return (double)dims_product(dims_from(type.sizes, type.rank)) * dtype_bytes(type.dtype);
}

/* From the last member back, a value is alive from its first sighting until its maker. */
static TtStatus measure_passed_values(Fragment *whole) {
  int first = whole->sources.count + whole->outputs.count, link = whole->member_slots.count;
  double *bytes = memory_zeroed((size_t)whole->slot_count * sizeof *bytes), alive = 0;
  if (!bytes) return status_no_memory();
  for (int i = 0, at = 0; i < whole->members.count; i++) {
    const Fragment *member = whole->members.items[i];
    at += member->sources.count;
    for (int j = 0; j < member->outputs.count; j++, at++)
      bytes[whole->member_slots.items[at]] = bytes_of(member->outputs.items[j].type);
  }
  for (int i = whole->members.count - 1; i >= 0; i--) {
    const Fragment *member = whole->members.items[i];
    for (int j = 0; j < member->outputs.count + member->sources.count; j++) {
      int slot = whole->member_slots.items[--link];
      if (slot < first) continue;
      alive += j < member->outputs.count ? fmin(bytes[slot], 0) : fmax(bytes[slot], 0);
      bytes[slot] = -fabs(bytes[slot]); /* it has been seen */
      whole->passed_bytes = fmax(whole->passed_bytes, alive);
    }
  }
  memory_free(bytes);
  return NULL;
}

TtStatus members_find(Fragment *fragment, uint32_t *last_id) {
  /* One that raises at its call may yet be taken back, as a whole. */
  if (fragment->slot_count || fragment->raises_at_call || !graph_has_members(fragment->graph))
    return NULL;
  size_t count = (size_t)fragment->sources.count + 1;
  Finding finding = {fragment, last_id, memory_allocate(count * sizeof(int))};
  bool *is_scalar = memory_allocate(count);
  TtStatus status = finding.input_slots && is_scalar ? NULL : status_no_memory();
  for (int i = 0, input = 0; !status && i < fragment->sources.count; i++) {
    is_scalar[i] = fragment->sources.items[i].kind != SOURCE_STORAGE;
    if (!is_scalar[i]) finding.input_slots[input++] = i;
  }
  fragment->slot_count = 1; /* it grows from here */
  if (!status)
    status = graph_split(fragment->graph,
                         (Splitting){is_scalar, fragment->outputs.count, take, &finding});
  if (!status) status = measure_passed_values(fragment);
  memory_free(finding.input_slots);
  memory_free(is_scalar);
  map_clear(&finding.known, NULL);
  if (!status) return NULL;
  while (fragment->members.count)
    fragment_release(fragment->members.items[--fragment->members.count]);
  fragment->member_slots.count = 0;
  fragment->slot_count = tt_status_code(status) == TT_DECLINED ? -1 : 0;
  if (!fragment->slot_count) return status;
  tt_status_free(status);
  return NULL;
}

/* ---- Replacing records ---- */

typedef union Slot {
  Cell *cell;
  uint64_t scalar;
} Slot;

/* The new recording takes references of its own, and the old one gives up its own at the end. */
static bool append(Recording *target, Record record, Slot *slots, const int *links) {
  const Fragment *fragment = record.fragment;
  if (!VECTOR_RESERVE(&target->inputs, target->inputs.count + fragment->input_count) ||
      !VECTOR_RESERVE(&target->scalars, target->scalars.count + fragment->sources.count) ||
      !VECTOR_RESERVE(&target->outputs, target->outputs.count + fragment->outputs.count) ||
      !VECTOR_PUSH(&target->records, record))
    return false;
  record.fragment->references++;
  int port = 0;
  for (; port < fragment->sources.count; port++) {
    Slot slot = slots[links ? links[port] : port];
    if (fragment->sources.items[port].kind == SOURCE_STORAGE)
      target->inputs.items[target->inputs.count++] = cell_retain(slot.cell);
    else
      target->scalars.items[target->scalars.count++] = slot.scalar;
  }
  for (int i = 0; i < fragment->outputs.count; i++, port++) {
    Cell **cell = &slots[links ? links[port] : port].cell;
    *cell = *cell ? cell_retain(*cell) : cell_create(target->heap, fragment->outputs.items[i].type);
    if (!*cell) return false;
    target->outputs.items[target->outputs.count++] = *cell;
  }
  return true;
}

static bool append_members(Recording *target, Record record, Slot *slots) {
  const Fragment *whole = record.fragment;
  const int *links = whole->member_slots.items;
  for (int i = 0; i < whole->members.count; i++) {
    record.fragment = whole->members.items[i];
    if (!append(target, record, slots, links)) return false;
    links += record.fragment->sources.count + record.fragment->outputs.count;
  }
  return true;
}

static void fill_slots(const Recording *recording, Cursor at, Slot *slots) {
  const Fragment *fragment = cursor_fragment(recording, at);
  for (int i = 0; i < fragment->sources.count; i++)
    *slots++ = fragment->sources.items[i].kind == SOURCE_STORAGE
                   ? (Slot){.cell = recording->inputs.items[at.input++]}
                   : (Slot){.scalar = recording->scalars.items[at.scalar++]};
  for (int i = 0; i < fragment->outputs.count; i++)
    slots++->cell = recording->outputs.items[at.output++];
}

static void give_up_references(const Recording *recording) {
  for (int i = 0; i < recording->inputs.count; i++) cell_release(recording->inputs.items[i]);
  for (int i = 0; i < recording->outputs.count; i++) cell_release(recording->outputs.items[i]);
  for (int i = 0; i < recording->records.count; i++)
    fragment_release(recording->records.items[i].fragment);
}

TtStatus members_replace_records(Recording *recording, int count) {
  int first = 0;
  while (first < count && !recording->records.items[first].fragment->members.count) first++;
  if (first == count) return NULL;
  Recording target = {recording->heap};
  VECTOR(Slot) slots = {0};
  bool ok = true;
  for (Cursor at = {0}; ok && at.record < recording->records.count;
       at = cursor_next(recording, at)) {
    Record record = recording->records.items[at.record];
    const Fragment *fragment = record.fragment;
    int most = fragment->sources.count + fragment->outputs.count + 1;
    if (fragment->slot_count > most) most = fragment->slot_count;
    ok = VECTOR_RESERVE(&slots, most);
    if (!ok) break;
    memset(slots.items, 0, (size_t)most * sizeof(Slot));
    fill_slots(recording, at, slots.items);
    ok = at.record < count && fragment->members.count ? append_members(&target, record, slots.items)
                                                      : append(&target, record, slots.items, NULL);
  }
  VECTOR_FREE(&slots);
  give_up_references(ok ? recording : &target);
  if (ok)
    recording_replace(recording, &target);
  else
    recording_free_vectors(&target);
  return ok ? NULL : status_no_memory();
}

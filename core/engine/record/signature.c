#include "engine/record/signature.h"

#include <string.h>

#include "ops/lowering.h"
#include "ops/schema.h"

enum {
  FIRST_ROOM = 1 << 11, /* in signatures */
  MAX_NODES = 1 << 22,
  MAX_PER_SIGNATURE = 256,
  /* Slices such as q, k and v stay static. Beyond this many, an offset is a loop's counter. */
  MAX_FIXED_OFFSETS = 8,
};

/* Room for `count` more words, or NULL. */
static int64_t *extend(Signature *signature, int count) {
  if (!VECTOR_RESERVE(&signature->words, signature->words.count + count)) return NULL;
  signature->words.count += count;
  return signature->words.items + signature->words.count - count;
}

static int64_t pack(TtArgKind kind, int64_t details) { return details << 3 | kind; }

static bool describe_tensor(Signature *signature, uint64_t stamp, const TtTensor *tensor) {
  TtStorage *storage = tensor->storage;
  if (storage->stamp != stamp) {
    storage->stamp = stamp;
    storage->number = signature->operands.tensors.count;
  }
  ValueType stored = storage->cell ? storage->cell->type : (ValueType){0};
  Operand operand = {tensor, stored, storage->bytes, storage->number, false};
  int64_t *word = extend(signature, 3 + 2 * tensor->rank + stored.rank);
  if (!word || !VECTOR_PUSH(&signature->operands.tensors, operand)) return false;
  *word++ =
      pack(TT_ARG_TENSOR, (int64_t)tensor->rank << 32 | stored.rank << 18 | stored.dtype << 10 |
                              tensor->dtype << 2 | tensor->is_conjugate << 1 | tensor->is_negative);
  *word++ = storage->bytes;
  *word++ = storage->number;
  for (int i = 0; i < tensor->rank; i++) {
    *word++ = tensor->sizes[i];
    *word++ = tensor->strides[i];
  }
  for (int i = 0; i < stored.rank; i++) *word++ = stored.sizes[i];
  return true;
}

static bool describe_bytes(Signature *signature, const TtArg *argument, const void *bytes,
                           size_t size) {
  int count = (int)((size + sizeof(int64_t) - 1) / sizeof(int64_t));
  int64_t *word = extend(signature, 1 + count);
  if (!word) return false;
  word[count] = 0;
  word[0] = pack(argument->kind, (int64_t)size);
  if (size) memcpy(word + 1, bytes, size);
  return true;
}

/* A list's items come after it. */
static bool describe_one(Signature *signature, uint64_t stamp, const TtArg *argument) {
  int64_t details = 0;
  switch (argument->kind) {
    case TT_ARG_TENSOR: return describe_tensor(signature, stamp, &argument->tensor);
    case TT_ARG_INT:
      return describe_bytes(signature, argument, &argument->integer, sizeof(int64_t));
    case TT_ARG_INTS:
      return describe_bytes(signature, argument, argument->ints,
                            (size_t)argument->count * sizeof(int64_t));
    case TT_ARG_STRING:
      return describe_bytes(signature, argument, argument->string, (size_t)argument->count);
    case TT_ARG_SCALAR:
      if (!VECTOR_PUSH(&signature->operands.scalars, &argument->scalar)) return false;
      details = argument->scalar.dtype << 1 | argument->scalar.is_number;
      break;
    case TT_ARG_LIST: details = argument->count; break;
    case TT_ARG_NONE: break;
  }
  return VECTOR_PUSH(&signature->words, pack(argument->kind, details));
}

static const TtStorage *storage_in(const TtArg *list, int at) {
  bool has_one = at < list->count && list->items[at].kind == TT_ARG_TENSOR;
  return has_one ? list->items[at].tensor.storage : NULL;
}

/* A storage must have arrived before its cell can be asked for. */
static void prefetch_after(const TtArg *list, int at) {
  const TtStorage *far = storage_in(list, at + PREFETCH_DISTANCE);
  const TtStorage *near = storage_in(list, at + PREFETCH_DISTANCE / 2);
  if (far) memory_prefetch(far, sizeof *far);
  if (near && near->cell) memory_prefetch(near->cell, sizeof(Cell) + sizeof(int64_t));
}

TtStatus signature_describe(Signature *signature, Heap *heap, const TtCall *call, bool check_nans) {
  Operands *operands = &signature->operands;
  signature->words.count = operands->tensors.count = operands->scalars.count = 0;
  operands->read_back_count = 0;
  operands->call = call;
  operands->check_nans = check_nans;
  uint64_t stamp = ++heap->stamp;
  int64_t head = (int64_t)call->op->id << 8 | call->default_dtype << 1 | check_nans;
  bool ok = VECTOR_PUSH(&signature->words, head);
  for (int i = 0; ok && i < call->op->schema.parameter_count; i++) {
    const TtArg *argument = &call->args[i];
    ok = describe_one(signature, stamp, argument);
    for (int j = 0; ok && argument->kind == TT_ARG_LIST && j < argument->count; j++) {
      prefetch_after(argument, j);
      ok = describe_one(signature, stamp, &argument->items[j]);
    }
  }
  return ok ? NULL : status_no_memory();
}

void signature_deinitialize(Signature *signature) {
  VECTOR_FREE(&signature->words);
  VECTOR_FREE(&signature->operands.tensors);
  VECTOR_FREE(&signature->operands.scalars);
}

static size_t key_bytes(const Signature *signature) {
  return (size_t)signature->words.count * sizeof *signature->words.items;
}

static int nodes_in(const Fragment *fragment) {
  return fragment->graph ? graph_node_count(fragment->graph) : 0;
}

static void drop_list(Fragments *fragments, Fragment *fragment) {
  while (fragment) {
    Fragment *next = fragment->next;
    fragments->count--;
    fragments->node_count -= nodes_in(fragment);
    fragment_release(fragment);
    fragment = next;
  }
}

static void make_room_if_seen_before(Fragments *fragments, const Signature *signature) {
  uint64_t hash = hash_bytes(signature->words.items, key_bytes(signature));
  uint32_t *past = &fragments->past_hashes[hash % COUNT_OF(fragments->past_hashes)],
           rest = (uint32_t)(hash >> 32);
  if (*past == rest)
    fragments->earned_room += 2; /* one more, for those whose hashes were overwritten */
  *past = rest;
}

static bool keys_a_plan(const Fragment *list) {
  while (list && !list->keys_a_plan) list = list->next;
  return list != NULL;
}

static void drop_surplus(Fragments *fragments) {
  while (fragments->lists.count > 1 &&
         (fragments->count > MAX_FRAGMENTS || fragments->node_count > MAX_NODES))
    drop_list(fragments, map_remove_oldest(&fragments->lists));
  while (fragments->lists.count > FIRST_ROOM + fragments->earned_room) {
    Fragment *oldest = map_oldest(&fragments->lists);
    if (keys_a_plan(oldest)) {
      fragments->earned_room += !oldest->has_own_room;
      oldest->has_own_room = true;
      map_renew_oldest(&fragments->lists);
    } else {
      drop_list(fragments, map_remove_oldest(&fragments->lists));
    }
  }
}

TtStatus fragments_add(Fragments *fragments, const Signature *signature, uint64_t step,
                       Fragment *fragment) {
  void **place = map_insert(&fragments->lists, signature->words.items, key_bytes(signature));
  if (!place) {
    fragment_release(fragment);
    return status_no_memory();
  }
  if (!*place) make_room_if_seen_before(fragments, signature);
  fragment->id = ++fragments->last_id;
  fragment->step = step;
  fragment->next = *place;
  *place = fragment;
  fragments->count++;
  fragments->node_count += nodes_in(fragment);
  for (int kept = 1; kept < MAX_PER_SIGNATURE && fragment->next; kept++) fragment = fragment->next;
  drop_list(fragments, fragment->next);
  fragment->next = NULL;
  drop_surplus(fragments);
  return NULL;
}

static uint64_t hash_view(const Operands *operands, int index) {
  const TtTensor *tensor = operands->tensors.items[index].tensor;
  uint64_t hash = hash_combine((uint64_t)operands->call->op->id, (uint64_t)index << 32);
  for (int i = 0; i < tensor->rank; i++) hash = hash_combine(hash, (uint64_t)tensor->sizes[i]);
  return hash;
}

/* An offset that is new since the last cut would change every step's program, so it becomes a
 * run-time value. */
static void choose_moving_offsets(Fragments *fragments, const Fragment *list, uint64_t step,
                                  Operands *operands) {
  int siblings = 0;
  bool moves = false;
  for (const Fragment *fragment = list; fragment; fragment = fragment->next)
    if (fragment_mark_moving_offsets(fragment, operands))
      moves |= ++siblings >= MAX_FIXED_OFFSETS || fragment->step < step;
  for (int i = 0; i < operands->tensors.count; i++) {
    Operand *operand = &operands->tensors.items[i];
    uint64_t view = hash_view(operands, i);
    uint64_t *known = &fragments->moving_views[view % COUNT_OF(fragments->moving_views)];
    if (operand->offset_moves && siblings >= MAX_FIXED_OFFSETS) *known = view;
    int64_t bytes = dims_product(dims_from(operand->tensor->sizes, operand->tensor->rank)) *
                    dtype_bytes(operand->tensor->dtype);
    operand->offset_moves =
        (operand->offset_moves && moves) || (*known == view && bytes < operand->storage_bytes);
  }
}

TtStatus fragments_obtain(Fragments *fragments, Signature *signature, uint64_t step,
                          Fragment **out_fragment) {
  Operands *operands = &signature->operands;
  void **place = map_find(&fragments->lists, signature->words.items, key_bytes(signature));
  Fragment *list = place ? *place : NULL;
  for (*out_fragment = list; *out_fragment; *out_fragment = (*out_fragment)->next)
    if (fragment_fits(*out_fragment, operands)) return NULL;
  if (!operands->call->op->rule) return status_create(TT_DECLINED, "it has no rule");
  choose_moving_offsets(fragments, list, step, operands);
  TRY(lower(operands, out_fragment));
  return fragments_add(fragments, signature, step, *out_fragment);
}

#include "trace/signature.h"

#include <string.h>

#include "base/map.h"
#include "ops/lowering.h"
#include "ops/schema.h"
#include "trace/engine.h"
#include "trace/explain.h"
#include "trace/storage.h"

enum {
  FIRST_ROOM = 1 << 11,
  MOST_FRAGMENTS = 1 << 15,
  MOST_NODES = 1 << 22,
  MOST_PER_SIGNATURE = 256,
  /* Slices such as q, k and v stay static. Beyond this many, an offset is a loop's counter. */
  MOST_FIXED_OFFSETS = 8,
};

/* From a signature to a list of fragments, newest first. */
static Map fragments;
static int64_t fragment_count, node_count;
static uint32_t last_id;

/* How many signatures are kept. It grows for those that come back after being dropped, and for
 * those that a plan is keyed on. So shapes that never recur do not fill the memory. */
static size_t room = FIRST_ROOM;
static uint32_t past_hashes[2 * MOST_FRAGMENTS];

/* Room for `count` more words, or NULL. */
static int64_t *extend(Signature *signature, int count) {
  if (!VECTOR_RESERVE(&signature->words, signature->words.count + count)) return NULL;
  signature->words.count += count;
  return signature->words.items + signature->words.count - count;
}

static int64_t pack(TtArgKind kind, int64_t details) { return details << 3 | kind; }

static bool describe_tensor(Signature *signature, const TtTensor *tensor) {
  TtStorage *storage = tensor->storage;
  if (storage->stamp != engine.stamp) {
    storage->stamp = engine.stamp;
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
static bool describe_one(Signature *signature, const TtArg *argument) {
  int64_t details = 0;
  switch (argument->kind) {
    case TT_ARG_TENSOR: return describe_tensor(signature, &argument->tensor);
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

TtStatus signature_describe(Signature *signature, const TtCall *call) {
  Operands *operands = &signature->operands;
  signature->words.count = operands->tensors.count = operands->scalars.count = 0;
  operands->read_back_count = 0;
  operands->call = call;
  operands->check_nans = engine.check_nans;
  engine.stamp++;
  int64_t head = (int64_t)call->op->id << 8 | call->default_dtype << 1 | engine.check_nans;
  bool ok = VECTOR_PUSH(&signature->words, head);
  for (int i = 0; ok && i < call->op->schema.parameter_count; i++) {
    const TtArg *argument = &call->args[i];
    ok = describe_one(signature, argument);
    for (int j = 0; ok && argument->kind == TT_ARG_LIST && j < argument->count; j++)
      ok = describe_one(signature, &argument->items[j]);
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

static void drop_list(Fragment *fragment) {
  while (fragment) {
    Fragment *next = fragment->next;
    fragment_count--;
    node_count -= nodes_in(fragment);
    fragment_release(fragment);
    fragment = next;
  }
}

static void make_room_if_seen_before(const Signature *signature) {
  uint64_t hash = hash_bytes(signature->words.items, key_bytes(signature));
  uint32_t *past = &past_hashes[hash % COUNT_OF(past_hashes)], rest = (uint32_t)(hash >> 32);
  if (*past == rest) room += 2; /* one more, for those whose hashes were overwritten */
  *past = rest;
}

static bool keys_a_plan(const Fragment *list) {
  while (list && !list->keys_a_plan) list = list->next;
  return list != NULL;
}

static void drop_surplus(void) {
  while (fragments.count > 1 && (fragment_count > MOST_FRAGMENTS || node_count > MOST_NODES))
    drop_list(map_remove_oldest(&fragments));
  while (fragments.count > room) {
    Fragment *oldest = map_oldest(&fragments);
    if (keys_a_plan(oldest)) {
      room += !oldest->has_own_room;
      oldest->has_own_room = true;
      map_renew_oldest(&fragments);
    } else {
      drop_list(map_remove_oldest(&fragments));
    }
  }
}

TtStatus fragments_add(const Signature *signature, Fragment *fragment) {
  void **place = map_insert(&fragments, signature->words.items, key_bytes(signature));
  if (!place) {
    fragment_release(fragment);
    return status_no_memory();
  }
  if (!*place) make_room_if_seen_before(signature);
  explain_fragment(fragment);
  fragment->id = ++last_id;
  fragment->epoch = engine.epoch;
  fragment->next = *place;
  *place = fragment;
  fragment_count++;
  node_count += nodes_in(fragment);
  for (int kept = 1; kept < MOST_PER_SIGNATURE && fragment->next; kept++) fragment = fragment->next;
  drop_list(fragment->next);
  fragment->next = NULL;
  drop_surplus();
  return NULL;
}

/* An offset that is new since the last cut would change every step's program, so it becomes a
 * run-time value. */
static void choose_moving_offsets(const Fragment *list, Operands *operands) {
  int siblings = 0;
  bool moves = false;
  for (const Fragment *fragment = list; fragment; fragment = fragment->next)
    if (fragment_mark_moving_offsets(fragment, operands))
      moves |= ++siblings >= MOST_FIXED_OFFSETS || fragment->epoch < engine.epoch;
  for (int i = 0; !moves && i < operands->tensors.count; i++)
    operands->tensors.items[i].offset_moves = false;
}

TtStatus fragments_obtain(Signature *signature, Fragment **out_fragment) {
  Operands *operands = &signature->operands;
  void **place = map_find(&fragments, signature->words.items, key_bytes(signature));
  Fragment *list = place ? *place : NULL;
  for (*out_fragment = list; *out_fragment; *out_fragment = (*out_fragment)->next)
    if (fragment_fits(*out_fragment, operands)) return NULL;
  if (!operands->call->op->rule) return status_create(TT_DECLINED, "it has no rule");
  choose_moving_offsets(list, operands);
  TRY(lower(operands, out_fragment));
  return fragments_add(signature, *out_fragment);
}

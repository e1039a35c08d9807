/* A builder's life, its errors, and the path that every node takes into it. */
#include <string.h>

#include "base/map.h"
#include "ir/emit/emit.h"

Builder *builder_create(TtPrecision precision) {
  Builder *b = memory_zeroed(sizeof *b);
  if (!b || !VECTOR_PUSH(&b->nodes, (Node){.prim = PRIM_POISON, .dtype = TT_F32})) {
    memory_free(b);
    return NULL;
  }
  b->precision = precision;
  return b;
}

void builder_release(Builder *b) {
  if (!b) return;
  VECTOR_FREE(&b->nodes);
  arena_deinitialize(&b->arena);
  memory_free(b->slots);
  tt_status_free(b->error);
  memory_free(b);
}

Value builder_fail(Builder *b, TtCode code, const char *format, ...) {
  if (b->error) return 0;
  va_list arguments;
  va_start(arguments, format);
  b->error = status_create_v(code, format, arguments);
  va_end(arguments);
  return 0;
}

Value builder_fail_with(Builder *b, TtStatus status) {
  b->error = status_first(b->error, status);
  return 0;
}

bool builder_failed(const Builder *b) { return b->error != NULL; }

void builder_set_origin(Builder *b, uint32_t origin) { b->origin = origin; }

void builder_next_member(Builder *b) { b->member += !b->scope; }

void *builder_scratch(Builder *b, size_t bytes) {
  void *memory = bytes < PTRDIFF_MAX ? arena_allocate(&b->arena, bytes) : NULL;
  if (!memory) builder_fail_with(b, status_no_memory());
  return memory;
}

/* ---- Types ---- */

DType dtype_of(const Builder *b, Value x) { return node_at(b, x).dtype; }
int rank_of(const Builder *b, Value x) { return node_at(b, x).rank; }

Dims shape_of(const Builder *b, Value x) {
  Node node = node_at(b, x);
  return node_shape(&node);
}

int64_t size_of(const Builder *b, Value x, int axis) {
  Node node = node_at(b, x);
  if (axis < 0) axis += node.rank;
  return axis >= 0 && axis < node.rank ? node.sizes[axis] : 1;
}

int64_t numel_of(const Builder *b, Value x) {
  Node node = node_at(b, x);
  return node_numel(&node);
}

/* ---- Appending ---- */

static const void *keep(Builder *b, const void *items, size_t bytes) {
  void *copy = bytes ? builder_scratch(b, bytes) : NULL;
  return copy ? memcpy(copy, items, bytes) : NULL;
}

static Value scope_for(const Builder *b, const Node *node) {
  if (node->prim == PRIM_PARAMETER) return 0;
  return node->prim == PRIM_BLOCK_END ? b->nodes.items[b->scope].scope : b->scope;
}

Value append_node(Builder *b, Node node) {
  Node first = node_at(b, node.operand_count ? node.operands[0] : 0);
  node.sizes =
      same_shape(&node, &first) ? first.sizes : keep(b, node.sizes, node.rank * sizeof(int64_t));
  node.operands = keep(b, node.operands, node.operand_count * sizeof(Value));
  node.words = keep(b, node.words, node.word_count * sizeof(int64_t));
  node.scope = scope_for(b, &node);
  node.origin = b->origin;
  node.member = b->member;
  if (b->error || !VECTOR_PUSH(&b->nodes, node)) return builder_fail_with(b, status_no_memory());
  Value value = (Value)b->nodes.count - 1;
  if (node.prim == PRIM_PARAMETER) b->parameter_count++;
  if (node.prim == PRIM_BLOCK_BEGIN) b->scope = value;
  if (node.prim == PRIM_BLOCK_END) b->scope = node.scope;
  return value;
}

/* ---- Reusing equal nodes ---- */

/* Each isolated block has hashes of its own, so its nodes do not displace those around it. */
static uint32_t hash_node(const Builder *b, const Node *node) {
  const Node *nodes = b->nodes.items;
  Value root = b->scope;
  while (root && !node_number(&nodes[root], BEGIN_IS_ISOLATED)) root = nodes[root].scope;
  uint64_t hash = hash_combine(0, (uint64_t)root << 16 | (uint64_t)node->prim << 8 | node->dtype);
  for (int i = 0; i < node->operand_count; i++) hash = hash_combine(hash, node->operands[i]);
  for (int i = 0; i < node->rank; i++) hash = hash_combine(hash, (uint64_t)node->sizes[i]);
  for (int i = 0; i < node->word_count; i++) hash = hash_combine(hash, (uint64_t)node->words[i]);
  return (uint32_t)hash;
}

static bool same_bytes(const void *first, const void *second, size_t bytes) {
  return !bytes || !memcmp(first, second, bytes);
}

static bool same_node(const Node *first, const Node *second) {
  return first->prim == second->prim && same_type(first, second) &&
         first->operand_count == second->operand_count && first->word_count == second->word_count &&
         same_bytes(first->operands, second->operands, first->operand_count * sizeof(Value)) &&
         same_bytes(first->words, second->words, first->word_count * sizeof(int64_t));
}

static bool grow_slots(Builder *b) {
  uint32_t count = b->slot_count ? 2 * b->slot_count : 32;
  Slot *slots = memory_zeroed(count * sizeof *slots);
  if (!slots) return false;
  for (uint32_t old = 0; old < b->slot_count; old++) {
    if (!b->slots[old].value) continue;
    uint32_t place = b->slots[old].hash & (count - 1);
    while (slots[place].value) place = (place + 1) & (count - 1);
    slots[place] = b->slots[old];
  }
  memory_free(b->slots);
  b->slots = slots;
  b->slot_count = count;
  return true;
}

static Value intern_node(Builder *b, const Node *node) {
  if (2 * b->used_slot_count >= b->slot_count && !grow_slots(b))
    return builder_fail_with(b, status_no_memory());
  const Node *nodes = b->nodes.items;
  uint32_t hash = hash_node(b, node), mask = b->slot_count - 1;
  Slot *slot = &b->slots[hash & mask];
  while (slot->value && !(slot->hash == hash && same_node(&nodes[slot->value], node)))
    slot = &b->slots[(slot - b->slots + 1) & mask];
  if (slot->value && scope_sees(nodes, b->scope, nodes[slot->value].scope)) return slot->value;
  /* An equal node in a block that has ended is of no more use, and gives up its slot. */
  b->used_slot_count += !slot->value;
  *slot = (Slot){hash, append_node(b, *node)};
  return slot->value;
}

/* ---- Emitting ---- */

static bool has_identity(Prim prim) {
  return prim == PRIM_PARAMETER || prim == PRIM_ARGUMENT || prim == PRIM_BLOCK_BEGIN ||
         prim == PRIM_BLOCK_END || is_collective(prim);
}

static Value place_node(Builder *b, Node node, bool may_reuse) {
  if (b->error) return 0;
  Type type;
  node.scope = scope_for(b, &node);
  if (node.prim == PRIM_BLOCK_END && node.operands[0] != b->scope)
    return builder_fail(b, TT_INTERNAL, "only the innermost block can end");
  b->error = infer_type(b->nodes.items, b->nodes.count, &node, &type);
  if (b->error) return 0;
  node.dtype = type.dtype;
  node.rank = (uint8_t)type.shape.count;
  node.sizes = type.shape.at;
  if (!may_reuse) return append_node(b, node);
  Value folded = fold_node(b, &node);
  return folded || b->error ? folded : intern_node(b, &node);
}

Value emit_node(Builder *b, Node node) { return place_node(b, node, !has_identity(node.prim)); }
Value emit_distinct(Builder *b, Node node) { return place_node(b, node, false); }

Value emit(Builder *b, NodeSpec spec) {
  int64_t words[MAX_LISTS * (TT_MAX_RANK + 1)];
  Node node = {.prim = spec.prim,
               .dtype = spec.dtype,
               .operands = spec.operands,
               .operand_count = spec.operand_count,
               .words = words};
  if (spec.shape) {
    node.rank = (uint8_t)spec.shape->count;
    node.sizes = spec.shape->at;
  }
  for (const Dims *list = spec.lists; list != NULL && list < spec.lists + spec.list_count; list++) {
    if (list->count < 0 || list->count > TT_MAX_RANK)
      return builder_fail(b, TT_INTERNAL, "a list of attributes has %d items", list->count);
    words[node.word_count++] = list->count;
    for (int i = 0; i < list->count; i++) words[node.word_count++] = list->at[i];
  }
  return emit_node(b, node);
}

void emit_results(Builder *b, NodeSpec spec, int count, Value *out_results) {
  Value op = emit(b, spec);
  for (int i = 0; i < count; i++)
    out_results[i] = emit(b, (NodeSpec){PRIM_RESULT, OPERANDS(op), LISTS(DIMS(i))});
}

Value *join_values(Builder *b, const Value *first, int first_count, const Value *second,
                   int second_count) {
  if (first_count < 0 || second_count < 0) builder_fail(b, TT_INTERNAL, "a negative count");
  if (b->error) return NULL;
  Value *joined = builder_scratch(b, ((size_t)first_count + second_count) * sizeof *joined);
  if (!joined) return NULL;
  for (int i = 0; i < first_count; i++) joined[i] = first[i];
  for (int i = 0; i < second_count; i++) joined[first_count + i] = second[i];
  return joined;
}

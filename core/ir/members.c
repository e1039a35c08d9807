#include "ir/members.h"

#include "ir/emit/emit.h"

enum { MAX_REPEATED_DEPTH = 32 };

/* Of one node of the whole. */
typedef struct Facts {
  int depth; /* of the repeatable nodes that end in it; zero if it is not one */
  bool needs_no_tensor, is_passed_on;
  int64_t marked_for; /* the last member that was found to need it, counting from 1 */
  int first_output;   /* that its own member makes, counting from 1 */
  int slot;           /* where other members find it, counting from 1 */
  int copied_to;      /* the builder that holds `copy`, counting from 1 */
  Value copy;
} Facts;

typedef struct Splitter {
  const Graph *graph;
  Splitting splitting;
  Facts *facts;
  int *next_output; /* for each output, the next of the same value, counting from 1 */
  int slot_count, builder_count;

  /* Of the member in hand. */
  Builder *b;
  VECTOR(Port) parameters;
  VECTOR(Port) outputs;
  VECTOR(Value) values;
} Splitter;

bool graph_has_members(const Graph *graph) {
  const Node *first = graph->nodes + 1 + graph->parameter_count;
  const Node *last = graph->nodes + graph->node_count - 1;
  return first < last && first->member != last->member;
}

static bool moves_nothing(const Node *node) {
  return node->prim == PRIM_BROADCAST || node->prim == PRIM_RESHAPE || node->prim == PRIM_SLICE ||
         node->prim == PRIM_TRANSPOSE || node->prim == PRIM_CONSTANT || node->prim == PRIM_IOTA ||
         node->prim == PRIM_COMBINER;
}

static void find_repeatable(const Splitter *s) {
  for (int value = 1; value < s->graph->node_count; value++) {
    const Node *node = &s->graph->nodes[value];
    Facts *facts = &s->facts[value];
    if (node->prim == PRIM_PARAMETER) {
      facts->needs_no_tensor = s->splitting.is_scalar[value - 1];
      facts->slot = value;
      continue;
    }
    bool is_scalar = node->dtype != TT_NO_DTYPE && node_numel(node) <= 1;
    int depth = 0;
    for (int i = 0; i < node->operand_count; i++) {
      const Facts *operand = &s->facts[node->operands[i]];
      is_scalar &= operand->needs_no_tensor;
      if (operand->depth > depth) depth = operand->depth;
    }
    /* One element is passed on, since its offset would make each member that uses it differ. */
    bool is_view = moves_nothing(node) && (node_numel(node) != 1 || !node->operand_count);
    if (node->scope || depth >= MAX_REPEATED_DEPTH || !(is_scalar || is_view)) continue;
    facts->depth = depth + 1;
    facts->needs_no_tensor = is_scalar;
  }
}

static void mark_needed(const Splitter *s, Value value, int64_t member) {
  const Node *node = &s->graph->nodes[value];
  Facts *facts = &s->facts[value];
  if (facts->marked_for == member + 1) return;
  facts->marked_for = member + 1;
  if (!facts->depth) facts->is_passed_on |= node->member != member;
  for (int i = 0; facts->depth && i < node->operand_count; i++)
    mark_needed(s, node->operands[i], member);
}

/* A parameter that is returned as it is, or a repeatable value that is returned again, as by
 * zeroing a list, belongs to no member. It gets one of its own, at the end. */
static bool stands_alone(const Splitter *s, int output) {
  Value value = s->graph->outputs[output];
  const Facts *facts = &s->facts[value];
  return (int)value <= s->graph->parameter_count ||
         (facts->depth && facts->first_output != output + 1);
}

static void find_passed_on(const Splitter *s) {
  const Graph *graph = s->graph;
  for (int value = 1; value < graph->node_count; value++)
    for (int i = 0; !s->facts[value].depth && i < graph->nodes[value].operand_count; i++)
      mark_needed(s, graph->nodes[value].operands[i], graph->nodes[value].member);
  for (int i = graph->output_count - 1; i >= 0; i--) {
    Facts *facts = &s->facts[graph->outputs[i]];
    s->next_output[i] = facts->depth ? 0 : facts->first_output;
    facts->first_output = i + 1;
  }
  for (int i = 0; i < graph->output_count; i++) {
    Value value = graph->outputs[i];
    mark_needed(s, value,
                stands_alone(s, i) ? (int64_t)UINT32_MAX + 1 + i : graph->nodes[value].member);
  }
}

/* ---- One member ---- */

static Port port_of(const Splitter *s, Value value, int slot) {
  const Node *node = &s->graph->nodes[value];
  return (Port){slot, node->dtype, node->rank, node->sizes};
}

static Value copy_of(Splitter *s, Value value);

static Value copy_node(Splitter *s, Value value) {
  Node node = s->graph->nodes[value];
  Value *operands = builder_scratch(s->b, ((size_t)node.operand_count + 1) * sizeof *operands);
  for (int i = 0; operands && i < node.operand_count; i++)
    operands[i] = copy_of(s, node.operands[i]);
  node.operands = operands;
  s->facts[value].copied_to = s->builder_count;
  return s->facts[value].copy = builder_failed(s->b) ? 0 : append_node(s->b, node);
}

static Value copy_of(Splitter *s, Value value) {
  Facts *facts = &s->facts[value];
  const Node *node = &s->graph->nodes[value];
  if (facts->copied_to == s->builder_count) return facts->copy;
  if (facts->depth) return copy_node(s, value);
  if (!facts->slot || node->dtype == TT_NO_DTYPE || node->scope)
    return builder_fail(s->b, TT_DECLINED, "one op lies in two members");
  if (!VECTOR_PUSH(&s->parameters, port_of(s, value, facts->slot - 1)))
    return builder_fail_with(s->b, status_no_memory());
  facts->copied_to = s->builder_count;
  return facts->copy = ir_parameter(s->b, node->dtype, node_shape(node));
}

static void add_output(Splitter *s, Value value, int slot) {
  Value copy = copy_of(s, value);
  if (!VECTOR_PUSH(&s->values, copy) || !VECTOR_PUSH(&s->outputs, port_of(s, value, slot)))
    builder_fail_with(s->b, status_no_memory());
}

static void add_outputs(Splitter *s, Value value, bool are_checks) {
  Facts *facts = &s->facts[value];
  for (int output = facts->first_output; output; output = s->next_output[output - 1]) {
    if ((output > s->splitting.first_check) != are_checks) continue;
    add_output(s, value, s->graph->parameter_count + output - 1);
    if (!are_checks) facts->slot = s->graph->parameter_count + output;
  }
  if (!facts->is_passed_on || facts->slot) return;
  add_output(s, value, s->slot_count);
  facts->slot = ++s->slot_count;
}

static void copy_nodes(Splitter *s, Value first, Value end) {
  for (Value value = first; value < end; value++) {
    const Node *node = &s->graph->nodes[value];
    /* What a block takes from outside is copied before it, where later nodes can see it too. */
    if (node->prim == PRIM_BLOCK_BEGIN && !node->scope)
      for (Value inner = value + 1; inner < end; inner++) {
        const Node *user = &s->graph->nodes[inner];
        for (int i = 0; i < user->operand_count; i++)
          if (user->operands[i] < value) copy_of(s, user->operands[i]);
        if (user->prim == PRIM_BLOCK_END && !user->scope) break;
      }
    if (!s->facts[value].depth) copy_node(s, value);
  }
  for (int are_checks = 0; are_checks < 2; are_checks++)
    for (Value value = first; value < end; value++) add_outputs(s, value, are_checks);
}

/* Of the nodes from `first` to `end`, or if there are none, of that output alone. */
static TtStatus split_off(Splitter *s, Value first, Value end, int output) {
  s->b = builder_create(TT_PRECISION_HIGHEST);
  if (!s->b) return status_no_memory();
  s->builder_count++;
  s->parameters.count = s->outputs.count = s->values.count = 0;
  if (first < end)
    copy_nodes(s, first, end);
  else
    add_output(s, s->graph->outputs[output], s->graph->parameter_count + output);
  Graph *graph = NULL;
  TtStatus status = s->values.count || builder_failed(s->b)
                        ? builder_finish(s->b, s->values.items, s->values.count, NULL, &graph)
                        : NULL;
  builder_release(s->b);
  if (!graph) return status;
  return s->splitting.take(s->splitting.context,
                           (Member){graph, s->parameters.items, s->outputs.items});
}

static TtStatus split(Splitter *s) {
  const Graph *graph = s->graph;
  if (!s->facts || !s->next_output) return status_no_memory();
  find_repeatable(s);
  find_passed_on(s);
  for (int first = 1 + graph->parameter_count, end; first < graph->node_count; first = end) {
    for (end = first; end < graph->node_count; end++)
      if (graph->nodes[end].member != graph->nodes[first].member) break;
    TRY(split_off(s, (Value)first, (Value)end, 0));
  }
  for (int i = 0; i < graph->output_count; i++)
    if (stands_alone(s, i)) TRY(split_off(s, 0, 0, i));
  return NULL;
}

TtStatus graph_split(const Graph *graph, Splitting splitting) {
  Splitter s = {graph, splitting, memory_zeroed((size_t)graph->node_count * sizeof(Facts)),
                memory_zeroed(((size_t)graph->output_count + 1) * sizeof(int)),
                graph->parameter_count + graph->output_count};
  TtStatus status = split(&s);
  memory_free(s.facts);
  memory_free(s.next_output);
  VECTOR_FREE(&s.parameters);
  VECTOR_FREE(&s.outputs);
  VECTOR_FREE(&s.values);
  return status;
}

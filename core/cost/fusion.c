#include "cost/fusion.h"

enum { MAX_INPUTS = 8 };

/* What is gathered about a source while its fate is decided. */
typedef struct Facts {
  Value inputs[MAX_INPUTS]; /* the stored values, or slices of such, that computing it would read */
  int input_count;          /* above MAX_INPUTS if there are more */
  int use_count;
  int stretch;        /* how many products, loops and barriers come before it */
  bool ends_product;  /* it follows from a product that nothing else uses */
  Value first_reader; /* a kernel */
  Value product;      /* of a kernel, which its other work follows */
} Facts;

typedef struct Pass {
  const Node *nodes;
  Fused *fused;
  Facts *facts;
} Pass;

bool is_fusible(const Node *node) {
  switch (node->prim) {
    case PRIM_CONSTANT: return !node->rank;
    case PRIM_IOTA:
    case PRIM_SELECT:
    case PRIM_CONVERT:
    case PRIM_BITCAST:
    case PRIM_BROADCAST:
    case PRIM_SLICE:
    case PRIM_DYNAMIC_SLICE:
    case PRIM_CONCAT:
    case PRIM_REVERSE:
    case PRIM_PAD: return true;
    default: return prim_facts[node->prim].kinds;
  }
}

bool reads_a_part(const Node *node) {
  return node->prim == PRIM_SLICE || node->prim == PRIM_DYNAMIC_SLICE || node->prim == PRIM_GATHER;
}

int data_operand_count(const Node *nodes, const Node *node) {
  if (node->prim == PRIM_RESULT) return 0;
  return tensor_operand_count(node) - (node->prim == PRIM_KERNEL ? result_count(nodes, node) : 0);
}

static double bytes_of(const Node *node) {
  return node->dtype == TT_NO_DTYPE ? 0 : (double)node_numel(node) * dtype_bytes(node->dtype);
}

/* ---- Sources and uses ---- */

/* The compiler chooses each array's layout, so most transpositions move nothing. */
static Fused find_source(const Pass *pass, Value at) {
  const Node *node = &pass->nodes[at];
  const Node *first = node->operand_count ? &pass->nodes[node->operands[0]] : NULL;
  if (!first) return (Fused){at};
  if (node->prim == PRIM_RESULT && first->prim == PRIM_BARRIER)
    return (Fused){pass->fused[first->operands[node_number(node, 0)]].source, node->operands[0]};
  bool keeps_elements = node->prim == PRIM_RESHAPE || node->prim == PRIM_TRANSPOSE ||
                        node->prim == PRIM_LAYOUT || node->prim == PRIM_BITCAST ||
                        (node->prim == PRIM_BROADCAST && node_numel(node) == node_numel(first));
  const Fused *operand = &pass->fused[node->operands[0]];
  return keeps_elements ? (Fused){operand->source, operand->barrier} : (Fused){at};
}

static bool takes_fused_operand(const Node *node, int position) {
  switch (node->prim) {
    case PRIM_DOT:
    case PRIM_CONVOLUTION:
    case PRIM_REDUCE:
    case PRIM_REDUCE_WINDOW: return true;
    case PRIM_GATHER:
    case PRIM_SCATTER:
    case PRIM_DYNAMIC_UPDATE: return position > 0;
    default: return is_fusible(node);
  }
}

static bool ends_a_stretch(const Node *node) {
  return is_product(node) || node->prim == PRIM_KERNEL || node->prim == PRIM_CALL ||
         node->prim == PRIM_BARRIER || node->prim == PRIM_BLOCK_BEGIN ||
         node->prim == PRIM_BLOCK_END;
}

static void add_input(Facts *facts, Value input) {
  for (int i = 0; i < facts->input_count && i < MAX_INPUTS; i++)
    if (facts->inputs[i] == input) return;
  if (facts->input_count < MAX_INPUTS) facts->inputs[facts->input_count] = input;
  facts->input_count += facts->input_count <= MAX_INPUTS;
}

static void count_uses(const Pass *pass, Value at) {
  const Node *node = &pass->nodes[at];
  pass->fused[at] = find_source(pass, at);
  pass->facts[at].stretch = pass->facts[at - 1].stretch + ends_a_stretch(node - 1);
  if (pass->fused[at].source != at) return;
  pass->fused[at].is_stored = !is_fusible(node) && !is_product(node);
  for (int i = 0; i < data_operand_count(pass->nodes, node); i++) {
    Value source = pass->fused[node->operands[i]].source;
    const Node *operand = &pass->nodes[source];
    pass->facts[source].use_count++;
    /* Fused, these would compute their operand many times over, or mostly in vain. */
    bool repeats_it =
        node->prim == PRIM_BROADCAST || (reads_a_part(node) && !i) || operand->scope != node->scope;
    bool is_generated = operand->prim == PRIM_IOTA || operand->prim == PRIM_BROADCAST;
    if (!takes_fused_operand(node, i) || (repeats_it && !is_generated))
      pass->fused[source].is_stored = true;
  }
}

/* ---- What computing a value again would read ---- */

/* Then doing so costs no more traffic than reading it, and keeps no more memory alive. The slack
 * is for small operands, such as a number for each row. */
static bool is_cheap_to_repeat(const Pass *pass, Value at) {
  const double slack = 1.1;
  const Facts *facts = &pass->facts[at];
  if (facts->input_count > MAX_INPUTS) return false;
  double bytes = 0;
  for (int i = 0; i < facts->input_count; i++) bytes += bytes_of(&pass->nodes[facts->inputs[i]]);
  return bytes <= slack * bytes_of(&pass->nodes[at]);
}

static void find_inputs(const Pass *pass, Value at) {
  const Node *node = &pass->nodes[at];
  Facts *facts = &pass->facts[at];
  facts->ends_product = is_product(node);
  if (pass->fused[at].source != at || !is_fusible(node)) return;
  if (reads_a_part(node)) {
    add_input(facts, at);
    return;
  }
  for (int i = 0; i < node->operand_count; i++) {
    Value source = pass->fused[node->operands[i]].source;
    const Facts *operand = &pass->facts[source];
    bool is_stored = pass->fused[source].is_stored;
    if (node_numel(&pass->nodes[source]) <= 1) continue;
    facts->ends_product |= operand->ends_product && operand->use_count == 1 && !is_stored;
    if (is_stored || is_product(&pass->nodes[source]) || !is_cheap_to_repeat(pass, source)) {
      add_input(facts, source);
      continue;
    }
    for (int j = 0; j < operand->input_count && j < MAX_INPUTS; j++)
      add_input(facts, operand->inputs[j]);
    if (operand->input_count > MAX_INPUTS) facts->input_count = MAX_INPUTS + 1;
  }
}

/* ---- Kernels, from the last to the first ---- */

static bool is_only_computed(const Pass *pass, Value at) {
  const Facts *facts = &pass->facts[at];
  Value reader = facts->first_reader;
  if (pass->fused[at].is_stored || is_product(&pass->nodes[at])) return false;
  Value product = pass->facts[reader].product, user = product > at ? product : reader;
  /* What follows a product is better done as its results come out than as the next one reads. */
  bool is_read_once = reader == pass->fused[at].last_reader &&
                      pass->facts[user].stretch == facts->stretch &&
                      !(facts->ends_product && is_product(&pass->nodes[user]));
  return is_read_once || is_cheap_to_repeat(pass, at);
}

/* A value can be one more result of the first kernel that reads it, if that follows at once and
 * walks over the same elements. */
static bool joins_its_reader(const Pass *pass, Value at) {
  const Node *node = &pass->nodes[at];
  Value reader = pass->facts[at].first_reader;
  const Node *kernel = &pass->nodes[reader];
  if (!reader || (!is_fusible(node) && !is_product(node))) return false;
  if (kernel->prim == PRIM_REDUCE)
    kernel = &pass->nodes[kernel->operands[0]];
  else if (!is_fusible(kernel) || reads_a_part(kernel))
    return false;
  return node_numel(kernel) == node_numel(node) &&
         pass->facts[reader].stretch == pass->facts[at].stretch + is_product(node);
}

static void note_readers(const Pass *pass, const Node *node, Value first, Value last) {
  for (int i = 0; i < data_operand_count(pass->nodes, node); i++) {
    Value source = pass->fused[node->operands[i]].source;
    Value *earliest = &pass->facts[source].first_reader;
    if (!*earliest || first < *earliest) *earliest = first;
    if (last > pass->fused[source].last_reader) pass->fused[source].last_reader = last;
  }
}

static void choose_kernel(const Pass *pass, Value at) {
  const Node *node = &pass->nodes[at];
  Fused *fused = &pass->fused[at];
  Value reader = pass->facts[at].first_reader;
  if (fused->source != at || node->prim == PRIM_PARAMETER || node->prim == PRIM_ARGUMENT) return;
  bool joins = joins_its_reader(pass, at);
  if (joins && is_product(node)) pass->facts[reader].product = at;
  bool stays_in_kernel = joins && !fused->is_stored && reader == fused->last_reader;
  if (stays_in_kernel || (is_fusible(node) && is_only_computed(pass, at))) {
    if (reader) note_readers(pass, node, reader, fused->last_reader);
    return;
  }
  fused->is_stored = true;
  fused->kernel = node->prim == PRIM_RESULT ? node->operands[0] : joins ? reader : at;
  if (fused->kernel != at) {
    fused->next_result = pass->fused[fused->kernel].next_result;
    pass->fused[fused->kernel].next_result = at;
  }
  note_readers(pass, node, fused->kernel, fused->kernel);
}

Fused *graph_fuse(const Graph *graph, Arena *arena) {
  Value count = (Value)graph->node_count;
  Pass pass = {graph->nodes, arena_allocate(arena, count * sizeof(Fused)),
               memory_zeroed(count * sizeof(Facts))};
  if (pass.fused && pass.facts) {
    for (Value at = 1; at < count; at++) count_uses(&pass, at);
    for (int i = 0; i < graph->output_count; i++) {
      Fused *output = &pass.fused[pass.fused[graph->outputs[i]].source];
      output->is_stored = output->is_output = true;
    }
    for (Value at = 1; at < count; at++) find_inputs(&pass, at);
    for (Value at = count - 1; at > 0; at--) choose_kernel(&pass, at);
  }
  Fused *fused = pass.facts ? pass.fused : NULL;
  memory_free(pass.facts);
  return fused;
}

/* Keeps each op's result as it was rounded, for all its users.
 *
 * XLA's simplifier rewrites pairs of ops as if floats were real numbers, and its code generators
 * contract a product into the sum after it, in some copies of a fused op and not in others. No
 * option stops either. So where the two ops of such a pair would meet, the first is pinned: a zero
 * that the compiler cannot see is taken from it. That changes no number, matches no pattern and
 * splits no fusion. A product is contracted with its own pin, and so rounded as a product is. */
#include "ir/rewrite/rewrite.h"

/* What the compiler may take a value for, once it has looked through moves and identities. */
typedef unsigned Forms;
enum {
  PRODUCT = 1 << 0,
  QUOTIENT = 1 << 1,
  POWER = 1 << 2,   /* exp or pow */
  ROOT = 1 << 3,    /* sqrt or rsqrt */
  SCALED = 1 << 4,  /* a product with a constant */
  SHIFTED = 1 << 5, /* a sum with a constant */
  TOTAL = 1 << 6,   /* a sum along axes */
  SCATTERED = 1 << 7,
  MASK = 1 << 8, /* booleans as numbers */
  CONSTANT = 1 << 9,
  ZERO = 1 << 10,
  JOINED = 1 << 11, /* read from one array or another */

  ENDS_IN_PRODUCT = PRODUCT | QUOTIENT | POWER | ROOT,
  ARITHMETIC = ENDS_IN_PRODUCT | SCALED | SHIFTED,
  OF_EVERY_ELEMENT = CONSTANT | ZERO,
};

typedef struct Copy {
  Value value;
  Forms forms;
} Copy;

typedef struct Pass {
  Builder *b;
  Backend backend;
  const Node *nodes;
  Copy *copies;
  Value zero;
} Pass;

static Forms operand_forms(const Pass *pass, const Node *node, int position) {
  return pass->copies[node->operands[position]].forms;
}

/* Of a reduction or a scatter. A block of its own may hold any arithmetic. */
static bool may_combine_by(const Pass *pass, const Node *op, Prim combiner) {
  const Node *body = &pass->nodes[op->operands[op->operand_count - 1]];
  return body->prim != PRIM_COMBINER || node_number(body, COMBINER_PRIM) == combiner;
}

/* ---- What must not meet ---- */

/* The forms in which an operand is unsafe for this op. Each case names what XLA would make. */
static Forms unsafe_forms(const Pass *pass, const Node *node, int position) {
  switch (node->prim) {
    /* fma(a, b, c); a + (c1 + c2); scatter(a) for a + scatter(0); -0 for -0 + 0 */
    case PRIM_ADD: return ENDS_IN_PRODUCT | SHIFTED | SCATTERED | ZERO;
    case PRIM_SUB: return ENDS_IN_PRODUCT | SHIFTED;
    /* select(mask, a, 0); a * (c1 * c2); exp(a + b); a for sqrt(a) * sqrt(a). A narrow dot or
     * convolution becomes a product first. */
    case PRIM_MUL: return MASK | SCALED | (operand_forms(pass, node, !position) & (POWER | ROOT));
    case PRIM_DOT:
    case PRIM_CONVOLUTION: return MASK | (operand_forms(pass, node, !position) & (POWER | ROOT));
    /* a * c / b; a * exp(-b); a * rsqrt(b); a * (1 / c). And a / (b * c); mask * (1 / b) */
    case PRIM_DIV: return position ? QUOTIENT | POWER | ROOT | CONSTANT : QUOTIENT | MASK;
    /* true for abs(a) >= 0, though a is NaN */
    case PRIM_GE:
    case PRIM_LE: return ZERO;
    /* fma(a, b, total); one sum for a sum of sums */
    case PRIM_REDUCE:
    case PRIM_REDUCE_WINDOW:
      return may_combine_by(pass, node, PRIM_ADD) ? ENDS_IN_PRODUCT | TOTAL : 0;
    case PRIM_SCATTER:
      return position == 2 && may_combine_by(pass, node, PRIM_ADD) ? ENDS_IN_PRODUCT : 0;
    /* LLVM would join the parts as bfloat16 after all, by way of float32. */
    case PRIM_BITCAST: return pass->backend == BACKEND_CPU && node->dtype == TT_BF16 ? JOINED : 0;
    /* These compare their operand or take it apart. */
    case PRIM_ABS:
    case PRIM_NEG:
    case PRIM_SIGN:
    case PRIM_CEIL:
    case PRIM_FLOOR:
    case PRIM_REAL:
    case PRIM_IMAG:
    case PRIM_COMPLEX:
    case PRIM_MAX:
    case PRIM_MIN:
    case PRIM_NEXT_AFTER: return 0;
    /* a for log(exp(a)); abs(a) for sqrt(a * a); exp(a * b) for pow(exp(a), b); and any of the
     * above in a function that the compiler expands */
    default: return prim_facts[node->prim].kinds && node->dtype != TT_BOOL ? ARITHMETIC : 0;
  }
}

/* ---- What a value looks like ---- */

/* Of a value whose elements come from these operands. */
static Forms mixed(const Pass *pass, const Node *node, int first, int count) {
  Forms any = 0, all = OF_EVERY_ELEMENT;
  for (int i = first; i < first + count; i++) {
    any |= operand_forms(pass, node, i);
    all &= operand_forms(pass, node, i);
  }
  return (any & ~OF_EVERY_ELEMENT) | all;
}

/* A constant operand may be the op's identity, which leaves the other as it came. */
static Forms with_constant(const Pass *pass, const Node *node, const Value *operands, Forms forms) {
  for (int i = 0; i < 2; i++) {
    if (!(operand_forms(pass, node, i) & CONSTANT)) continue;
    const Copy *other = &pass->copies[node->operands[!i]];
    return forms | (operands[!i] == other->value ? other->forms & ~OF_EVERY_ELEMENT : 0);
  }
  return 0;
}

static Forms constant_forms(const Node *node) {
  for (int i = 0; i < node->word_count; i++)
    if (node->words[i]) return CONSTANT;
  return CONSTANT | ZERO;
}

static Forms result_forms(const Pass *pass, const Node *node) {
  const Node *op = &pass->nodes[node->operands[0]];
  int position = (int)node_number(node, 0);
  switch (op->prim) {
    case PRIM_BARRIER:
    case PRIM_SORT: return operand_forms(pass, op, position) & ~OF_EVERY_ELEMENT;
    case PRIM_REDUCE:
    case PRIM_REDUCE_WINDOW: {
      bool may_be_idle = node_numel(node) >= node_numel(&pass->nodes[op->operands[position]]);
      /* The sum of a broadcast becomes a product. */
      return (may_be_idle ? operand_forms(pass, op, position) & ~OF_EVERY_ELEMENT : 0) |
             (may_combine_by(pass, op, PRIM_ADD) ? TOTAL | PRODUCT : 0) |
             (may_combine_by(pass, op, PRIM_MUL) ? PRODUCT : 0);
    }
    case PRIM_WHILE:
    case PRIM_CASE:
    case PRIM_CALL: return ARITHMETIC; /* the body may be inlined */
    default: return 0;
  }
}

static Forms computed_forms(const Pass *pass, const Node *node, const Value *operands) {
  switch (node->prim) {
    case PRIM_ADD:
    case PRIM_SUB: return with_constant(pass, node, operands, SHIFTED);
    case PRIM_MUL: return PRODUCT | with_constant(pass, node, operands, SCALED);
    case PRIM_DIV: return QUOTIENT;
    case PRIM_EXP: return POWER;
    case PRIM_SQRT:
    case PRIM_RSQRT: return ROOT;
    case PRIM_DOT:
    case PRIM_CONVOLUTION: return term_count(pass->nodes, node) == 1 ? PRODUCT : 0;
    case PRIM_SIGN:
    case PRIM_CEIL:
    case PRIM_FLOOR:
    case PRIM_ROUND:
    case PRIM_NEXT_AFTER: return 0;
    default: return prim_facts[node->prim].kinds ? ARITHMETIC : 0;
  }
}

static Forms forms_of(const Pass *pass, const Node *node, const Value *operands) {
  switch (node->prim) {
    case PRIM_CONSTANT: return constant_forms(node);
    case PRIM_RESULT: return result_forms(pass, node);
    case PRIM_ARGUMENT: return ARITHMETIC; /* a loop of one trip is inlined */
    case PRIM_CONVERT:
      return mixed(pass, node, 0, 1) | (pass->nodes[node->operands[0]].dtype == TT_BOOL ? MASK : 0);
    case PRIM_SELECT: {
      Forms forms = mixed(pass, node, 1, 2);
      if (!(forms & CONSTANT) || (operand_forms(pass, node, 0) & CONSTANT)) return forms;
      return MASK; /* the two constants may be one and zero */
    }
    case PRIM_SCATTER: {
      bool sums = may_combine_by(pass, node, PRIM_ADD) && !node_number(node, INDEXING_IS_UNIQUE);
      return ((operand_forms(pass, node, 0) | operand_forms(pass, node, 2)) & ~OF_EVERY_ELEMENT) |
             (sums ? SCATTERED : 0);
    }
    case PRIM_CONCAT:
    case PRIM_PAD: return mixed(pass, node, 0, node->operand_count) | JOINED;
    case PRIM_DYNAMIC_UPDATE:
    case PRIM_COMPLEX:
    case PRIM_MAX:
    case PRIM_MIN: return mixed(pass, node, 0, 2);
    case PRIM_BITCAST: return mixed(pass, node, 0, 1) & ~JOINED;
    case PRIM_RESHAPE:
    case PRIM_TRANSPOSE:
    case PRIM_BROADCAST:
    case PRIM_SLICE:
    case PRIM_REVERSE:
    case PRIM_DYNAMIC_SLICE:
    case PRIM_GATHER:
    case PRIM_LAYOUT:
    case PRIM_TO_HOST:
    case PRIM_TO_DEVICE:
    case PRIM_NEG:
    case PRIM_ABS:
    case PRIM_REAL:
    case PRIM_IMAG: return mixed(pass, node, 0, 1);
    default: break;
  }
  Forms folded = node->operand_count ? mixed(pass, node, 0, node->operand_count) & CONSTANT : 0;
  return folded | (dtype_is(node->dtype, KIND_INEXACT) ? computed_forms(pass, node, operands) : 0);
}

/* ---- Pinning ---- */

/* The CPU's compiler drops a barrier before it fuses. The others keep it until afterwards. */
static Value hidden_zero(Builder *b, Backend backend) {
  Value zero = ir_float(b, TT_F32, 0);
  if (backend == BACKEND_CPU) return materialized(b, zero);
  ir_barrier(b, &zero, 1, &zero);
  return zero;
}

static Value pinned(const Pass *pass, Value x) {
  Builder *b = pass->b;
  Node node = node_at(b, x);
  if (node.prim == PRIM_BROADCAST)
    return emit_on(b, node, (Value[]){pinned(pass, node.operands[0])});
  if (dtype_is(node.dtype, KIND_INTEGER))
    return ir_xor(b, x, ir_convert(b, ir_bitcast(b, pass->zero, TT_U32), node.dtype));
  Value zero = ir_convert(b, pass->zero, dtype_real(node.dtype));
  return ir_sub(b, x, dtype_is(node.dtype, KIND_COMPLEX) ? ir_complex(b, zero, zero) : zero);
}

static bool needs_pin(const Pass *pass, const Node *node, int position) {
  Copy operand = pass->copies[node->operands[position]];
  DType dtype = dtype_of(pass->b, operand.value);
  bool can_pin = dtype_is(dtype, node->prim == PRIM_BITCAST ? KIND_INTEGER : KIND_INEXACT) &&
                 dtype_bytes(dtype) > 1;
  /* The body of a reduction or a sort cannot see the zero. */
  return can_pin && (operand.forms & unsafe_forms(pass, node, position)) &&
         scope_sees(pass->b->nodes.items, pass->b->scope, 0);
}

static Copy copy_node(const Pass *pass, const Node *original) {
  Builder *b = pass->b;
  Node node = *original;
  Value *operands = join_values(b, node.operands, node.operand_count, NULL, 0);
  if (!operands) return (Copy){0};
  if (node.origin) b->origin = node.origin;
  for (int i = 0; i < node.operand_count; i++) {
    operands[i] = pass->copies[operands[i]].value;
    if (needs_pin(pass, original, i)) operands[i] = pinned(pass, operands[i]);
  }
  node.operands = operands;
  Forms forms = forms_of(pass, original, operands);
  /* A CPU rounds to bfloat16 with integer instructions, which no product is contracted across. */
  if (pass->backend == BACKEND_CPU && node.dtype == TT_BF16) forms &= ~PRODUCT;
  return (Copy){emit_node(b, node), forms};
}

TtStatus pin_results(const Graph *graph, Backend backend, Graph **out_graph) {
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  if (!b) return status_no_memory();
  Copy *copies = builder_scratch(b, graph->node_count * sizeof *copies);
  Value *outputs = builder_scratch(b, graph->output_count * sizeof *outputs);
  if (copies && outputs) {
    Pass pass = {b, backend, graph->nodes, copies, hidden_zero(b, backend)};
    for (int at = 1; at < graph->node_count && !b->error; at++)
      copies[at] = copy_node(&pass, &graph->nodes[at]);
    for (int i = 0; i < graph->output_count; i++) outputs[i] = copies[graph->outputs[i]].value;
  }
  TtStatus status = builder_finish(b, outputs, graph->output_count, NULL, out_graph);
  builder_release(b);
  return status;
}

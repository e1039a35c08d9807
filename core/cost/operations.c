#include "cost/operations.h"

#include <math.h>
#include <string.h>

enum { SUBLANES = 8, LANES = 128 };

static double round_up(double size, double part) { return ceil(size / part) * part; }

static double numel(const Node *node) { return (double)node_numel(node); }

/* A short axis gets a short tile. */
static double padded_rows(double rows) {
  return rows < SUBLANES ? exp2(ceil(log2(rows))) : round_up(rows, SUBLANES);
}

/* The compiler orders the axes as it likes, so the two that pad least are tiled. */
double stored_bytes(const Node *node) {
  if (node->dtype == TT_NO_DTYPE || !node_numel(node)) return 0;
  double least = node->rank ? INFINITY : 1;
  for (int last = 0; last < node->rank && least > 1; last++) {
    double columns = (double)node->sizes[last], growth = round_up(columns, LANES) / columns;
    if (node->rank == 1) least = growth;
    for (int other = 0; other < node->rank; other++) {
      double rows = (double)node->sizes[other];
      if (other != last) least = fmin(least, growth * padded_rows(rows) / rows);
    }
  }
  return rint(least * numel(node) * dtype_bytes(node->dtype));
}

/* ---- The vector units ---- */

/* A lane has four units for arithmetic, and one for roots, quotients and exponentials. */
enum { SLOW_OPERATION = 4, POLYNOMIAL = 16 };

static double operations_of(const Node *node) {
  const PrimFacts *facts = &prim_facts[node->prim];
  if (node->prim == PRIM_SELECT || node->prim == PRIM_CONVERT) return 1;
  if (!facts->kinds) return 0;
  if (!strncmp(facts->mlir_name, "chlo.", strlen("chlo."))) return POLYNOMIAL;
  switch (node->prim) {
    case PRIM_SIN:
    case PRIM_COS:
    case PRIM_TAN:
    case PRIM_POW:
    case PRIM_REM:
    case PRIM_ATAN2: return POLYNOMIAL;
    case PRIM_DIV: return dtype_is(node->dtype, KIND_INTEGER) ? POLYNOMIAL : SLOW_OPERATION;
    default: return node->prim >= PRIM_EXP && node->prim <= PRIM_TANH ? SLOW_OPERATION : 1;
  }
}

/* Wider types are made of 32-bit words, and float64 takes a routine for each operation. */
static double emulation_factor(DType dtype) {
  double words = fmax(1, dtype_bytes(dtype) / 4.0);
  return dtype_real(dtype) == TT_F64 ? POLYNOMIAL * words : words;
}

static double window_operations(const Node *node) {
  Dims window = node_list(node, WINDOW_SIZES);
  double operations = 1;
  for (int i = 0; i < window.count; i++) /* a long window is summed as a tree */
    operations *= fmin((double)window.at[i], 1 + 2 * log2((double)window.at[i]));
  return operations;
}

/* Each slice that is gathered or scattered takes at least a whole vector register, one at a time.
 */
static double indexing_operations(const Node *nodes, const Node *node, const Node *moved) {
  enum { OPERATIONS_IN_A_CYCLE = 4 * SUBLANES * LANES, CYCLES_FOR_A_SLICE = 8 };
  double slices =
      numel(&nodes[node->operands[1]]) / fmax(1, (double)node_list(node, INDEXING_INDEXED).count);
  return numel(moved) + slices * CYCLES_FOR_A_SLICE * OPERATIONS_IN_A_CYCLE;
}

static double vector_operations(const Node *nodes, const Node *node) {
  if (!node->operand_count) return 0;
  const Node *first = &nodes[node->operands[0]];
  double all = numel(first) * tensor_operand_count(node);
  double depth = first->rank ? log2(1 + (double)first->sizes[first->rank - 1]) : 0;
  switch (node->prim) {
    case PRIM_REDUCE: return all / 2;
    case PRIM_REDUCE_WINDOW: {
      double strides = (double)dims_product(node_list(node, WINDOW_STRIDES));
      return all / 2 / strides * window_operations(node);
    }
    case PRIM_SORT: /* a bitonic network, which compares and selects at each stage */
      depth = log2(1 + (double)first->sizes[node_number(node, 0)]);
      return all * depth * depth;
    case PRIM_TOP_K:
    case PRIM_FFT: return all * depth * SLOW_OPERATION;
    case PRIM_TRIANGULAR_SOLVE: return numel(node) * (double)first->sizes[first->rank - 1];
    case PRIM_GATHER: return indexing_operations(nodes, node, node);
    case PRIM_SCATTER: return 2 * indexing_operations(nodes, node, &nodes[node->operands[2]]);
    default: return numel(node) * operations_of(node) * emulation_factor(first->dtype);
  }
}

/* ---- The matrix units ---- */

typedef struct Product {
  double count, rows, columns, terms;
} Product;

/* One operand is held in the unit, in whole tiles, and the other streams through it. */
static double padded_flops(const Chip *chip, Product product) {
  double side = chip->matrix_side;
  double results = fmin(round_up(product.rows, SUBLANES) * round_up(product.columns, side),
                        round_up(product.columns, SUBLANES) * round_up(product.rows, side));
  return 2 * product.count * results * round_up(product.terms, side);
}

/* The unit multiplies bfloat16. A wider type is split into several, which are multiplied in pairs.
 */
static double passes_of(const Chip *chip, DType dtype, TtPrecision precision) {
  enum { HIGH = 3, HIGHEST = 6, COMPLEX = 4 };
  if (dtype_is(dtype, KIND_COMPLEX)) return COMPLEX * passes_of(chip, dtype_real(dtype), precision);
  if (dtype_bytes(dtype) == 1)
    return (dtype_is(dtype, KIND_FLOAT) ? chip->doubles_float8 : chip->doubles_int8) ? 0.5 : 1;
  if (dtype == TT_F64) return HIGHEST * HIGHEST;
  if (!dtype_is(dtype, KIND_FLOAT)) return HIGHEST;
  if (dtype == TT_BF16 || precision == TT_PRECISION_MEDIUM) return 1;
  return precision == TT_PRECISION_HIGH ? HIGH : HIGHEST;
}

static Product product_of(const Node *nodes, const Node *node) {
  Dims right = node_shape(&nodes[node->operands[1]]);
  Product product = {.terms = (double)term_count(nodes, node)};
  if (node->prim == PRIM_DOT) {
    product.count = (double)dims_product(dims_pick(right, node_list(node, DOT_RIGHT_BATCH)));
  } else {
    product.count = (double)(node_number(node, CONVOLUTION_FEATURE_GROUPS) *
                             node_number(node, CONVOLUTION_BATCH_GROUPS));
  }
  product.columns = (double)dims_product(right) / product.count / product.terms;
  product.rows = numel(node) / product.count / product.columns;
  if (node->prim == PRIM_CONVOLUTION) /* the zeros of a dilated input are skipped */
    product.terms /= (double)dims_product(node_list(node, WINDOW_BASE_DILATION));
  return product;
}

/* Products too narrow for the matrix units, such as depthwise ones, go to the vector units. */
static Work product_work(const Chip *chip, const Node *nodes, const Node *node) {
  if (!node_numel(node) || !term_count(nodes, node)) return (Work){0};
  Product product = product_of(nodes, node);
  DType dtype = nodes[node->operands[0]].dtype;
  double flops = 2 * numel(node) * product.terms;
  double on_matrix = passes_of(chip, dtype, (TtPrecision)node_number(node, PRECISION_LIST)) *
                     padded_flops(chip, product) / (chip->sustained_share * chip_matrix_rate(chip));
  double on_vector = flops * emulation_factor(dtype) / chip_vector_rate(chip);
  return (Work){flops, fmin(on_matrix, on_vector)};
}

/* ---- Tuned kernels ---- */

/* About what torchtpu_kernels/tuning.py chooses. */
static double block_for(double queries, double keys) {
  enum { SHORT_BLOCK = 1024, LONG_BLOCK = 2048, LONG_SEQUENCE = 8192 };
  return fmin(queries, keys) < LONG_SEQUENCE ? SHORT_BLOCK : LONG_BLOCK;
}

/* The kernel skips the blocks that a causal mask hides. A mask that is data is taken to be causal,
 * unless it is the same for every query. */
static double scores_visited(const Node *nodes, const Node *kernel, double queries, double keys) {
  enum { FORWARD = 3, BACKWARD = 6 };
  bool is_backward = node_number(kernel, KERNEL_NAME) == TUNED_ATTENTION_BACKWARD;
  const Node *ends = &nodes[kernel->operands[is_backward ? BACKWARD : FORWARD]];
  double block = block_for(queries, keys);
  double rows = ceil(queries / block), columns = ceil(keys / block), square = fmin(rows, columns);
  bool hides_nothing = ends->prim == PRIM_BROADCAST;
  double hidden = hides_nothing ? 0 : square * columns - square * (square + 1) / 2;
  double padded = round_up(queries, block / 2) * round_up(keys, block / 2);
  return padded * (1 - hidden / (rows * columns));
}

static Work attention_work(const Chip *chip, const Node *nodes, const Node *kernel) {
  enum { MOST_KEYS_FOR_ONE_KERNEL = 16384 }; /* beyond it backward makes the scores twice */
  const Node *query = &nodes[kernel->operands[0]], *value = &nodes[kernel->operands[2]];
  double queries = (double)query->sizes[3], keys = (double)value->sizes[2];
  double depth = (double)query->sizes[4], value_depth = (double)value->sizes[3];
  double heads = numel(query) / queries / depth, with_keys = 1, with_values = 1;
  /* Forward gives each logsumexp in all lanes. Backward as one kernel gives the queries' gradient
   * once for each block of keys. */
  double scratch = heads * queries * LANES * sizeof(float);
  if (node_number(kernel, KERNEL_NAME) == TUNED_ATTENTION_BACKWARD) {
    if (keys <= MOST_KEYS_FOR_ONE_KERNEL)
      scratch = stored_bytes(query) * ceil(keys / block_for(queries, keys));
    with_keys = 3 + (keys > MOST_KEYS_FOR_ONE_KERNEL);
    with_values = with_keys - 1;
  }
  double scores = heads * scores_visited(nodes, kernel, queries, keys), side = chip->matrix_side;
  double padded = with_keys * round_up(depth, side) + with_values * round_up(value_depth, side);
  double widths = with_keys * depth + with_values * value_depth, products = with_keys + with_values;
  /* For each product, an operation on each score, and the start and end of each query's row,
   * overlap with nothing. The latter take half a cycle, and one more for each register of the row.
   */
  return (Work){2 * scores * widths,
                2 * scores * padded / chip_matrix_rate(chip) +
                    scores * products / chip_vector_rate(chip) +
                    heads * queries * (products / 2 + widths / LANES) / chip_cycle_rate(chip),
                .scratch_bytes = scratch};
}

/* In published timings it uses one core, does not hide its traffic, and spends as long on storing
 * each result as on a register of terms. */
static Work grouped_work(const Chip *chip, const Node *nodes, const Node *kernel) {
  const Node *left = &nodes[kernel->operands[0]], *result = &nodes[kernel->operands[3]];
  double flops = 2 * numel(left) * (double)result->sizes[result->rank - 1];
  double rate = chip->sustained_share * chip->flops_per_second / chip->cores;
  double bytes =
      stored_bytes(left) + stored_bytes(&nodes[kernel->operands[1]]) + stored_bytes(result);
  return (Work){flops, (flops + 2 * LANES * numel(result)) / rate + bytes / chip_memory_rate(chip)};
}

/* The lengths are data, so each request is taken to fill its row of the table. The kernel copies
 * its pages while it computes on those before, a whole block of queries at a time. */
static Work paged_work(const Chip *chip, const Node *nodes, const Node *kernel) {
  enum { BLOCK_OF_QUERIES = 32 }; /* as in torchtpu_kernels/tuning.py */
  const Node *query = &nodes[kernel->operands[0]], *cache = &nodes[kernel->operands[1]];
  const Node *table = &nodes[kernel->operands[2]];
  double tokens = (double)query->sizes[0], heads = (double)query->sizes[1];
  double keys = (double)table->sizes[1] * (double)cache->sizes[1],
         pairs = (double)cache->sizes[2] / 2;
  double visits = fmax((double)table->sizes[0], ceil(tokens / BLOCK_OF_QUERIES));
  Product scores = {visits * pairs, fmin(tokens, BLOCK_OF_QUERIES) * heads / pairs, keys,
                    (double)cache->sizes[3]};
  return (Work){4 * numel(query) * keys, 2 * padded_flops(chip, scores) / chip_matrix_rate(chip),
                .paged_bytes = visits * (double)table->sizes[1] * stored_bytes(cache) /
                               (double)cache->sizes[0]};
}

Work node_work(const Chip *chip, const Node *nodes, const Node *node) {
  if (is_product(node)) return product_work(chip, nodes, node);
  if (is_paged_kernel(node)) return paged_work(chip, nodes, node);
  if (is_attention_kernel(node)) return attention_work(chip, nodes, node);
  if (node->prim == PRIM_KERNEL) return grouped_work(chip, nodes, node);
  return (Work){.vector_seconds = vector_operations(nodes, node) / chip_vector_rate(chip)};
}

/* What each primitive demands of its operands and attributes, and the type that it gives. */
#include "base/text.h"
#include "ir/builder.h"
#include "ir/node.h"

/* Each rule gives NULL, or the demand that was not met. It starts from the first operand's type. */
typedef const char *Unmet;
typedef Unmet Rule(const Node *nodes, const Node *node, Type *type);

#define NEED(condition) \
  if (!(condition)) return #condition
#define OPERAND(position) (&nodes[node->operands[position]])

/* Sizes are worked out in 128 bits, so that one that is too large is seen to be. */
__extension__ typedef __int128 Wide;

static int64_t saturate(Wide size) {
  if (size < 0) return -1;
  return size > INT64_MAX ? INT64_MAX : (int64_t)size;
}

static Wide dilate(int64_t size, Wide dilation) { return size ? (size - 1) * dilation + 1 : 0; }

static bool are_axes(Dims axes, int rank) {
  uint64_t seen = 0;
  for (int i = 0; i < axes.count; i++) {
    if (axes.at[i] < 0 || axes.at[i] >= rank || seen >> axes.at[i] & 1) return false;
    seen |= (uint64_t)1 << axes.at[i];
  }
  return true;
}

static bool is_permutation(Dims axes, int rank) {
  return axes.count == rank && are_axes(axes, rank);
}

static bool are_sorted_axes(Dims axes, int rank) {
  return dims_equal(axes, dims_complement(dims_complement(axes, rank), rank));
}

static bool is_scalar(const Node *node, DType dtype) { return !node->rank && node->dtype == dtype; }
static bool is_dtype(int64_t dtype) { return dtype > TT_NO_DTYPE && dtype < TT_DTYPE_COUNT; }
static Type type_of(const Node *node) { return (Type){node->dtype, node_shape(node)}; }

static bool is_square(const Node *x) {
  return x->rank >= 2 && x->sizes[x->rank - 1] == x->sizes[x->rank - 2];
}

/* ---- Sources and elementwise primitives ---- */

static Unmet infer_source(const Node *nodes, const Node *node, Type *type) {
  (void)nodes;
  NEED(is_dtype(node->dtype));
  *type = type_of(node);
  if (node->prim == PRIM_IOTA) {
    NEED(are_axes(node_list(node, 0), node->rank) && dtype_is(node->dtype, KIND_REAL));
  } else if (node->prim == PRIM_CONSTANT) {
    Wide bytes = (Wide)dims_product(type->shape) * dtype_bytes(node->dtype);
    NEED(node->word_count == (bytes + 7) / 8 && (node->rank <= 1 || !bytes));
  }
  return NULL;
}

static Unmet infer_elementwise(const Node *nodes, const Node *node, Type *type) {
  const PrimFacts *facts = &prim_facts[node->prim];
  NEED(node->operand_count == facts->fewest_tensors);
  NEED(dtype_is(type->dtype, facts->kinds));
  NEED(same_type(OPERAND(0), OPERAND(node->operand_count - 1)));
  NEED(node->prim != PRIM_COMPLEX || type->dtype == TT_F32 || type->dtype == TT_F64);
  type->dtype = elementwise_dtype(node->prim, type->dtype);
  return NULL;
}

static Unmet infer_select(const Node *nodes, const Node *node, Type *type) {
  NEED(OPERAND(0)->dtype == TT_BOOL && same_shape(OPERAND(0), OPERAND(1)));
  NEED(same_type(OPERAND(1), OPERAND(2)));
  type->dtype = OPERAND(1)->dtype;
  return NULL;
}

static Unmet infer_convert(const Node *nodes, const Node *node, Type *type) {
  NEED(is_dtype(node->dtype));
  NEED(dtype_is(OPERAND(0)->dtype, KIND_COMPLEX) == dtype_is(node->dtype, KIND_COMPLEX));
  type->dtype = node->dtype;
  return NULL;
}

static Unmet infer_bitcast(const Node *nodes, const Node *node, Type *type) {
  const Node *x = OPERAND(0);
  NEED(is_dtype(node->dtype) && dtype_is(node->dtype, KIND_REAL) && dtype_is(x->dtype, KIND_REAL));
  int from = dtype_bytes(x->dtype), to = dtype_bytes(node->dtype);
  if (to < from) type->shape = dims_append(type->shape, from / to);
  if (to > from) {
    NEED(x->rank && x->sizes[x->rank - 1] == to / from);
    type->shape.count--;
  }
  type->dtype = node->dtype;
  return NULL;
}

/* ---- Shapes ---- */

static Unmet infer_reshape(const Node *nodes, const Node *node, Type *type) {
  type->shape = node_shape(node);
  NEED(dims_product(type->shape) == node_numel(OPERAND(0)));
  return NULL;
}

static Unmet infer_transpose(const Node *nodes, const Node *node, Type *type) {
  Dims permutation = node_list(node, 0);
  NEED(is_permutation(permutation, OPERAND(0)->rank));
  type->shape = dims_pick(type->shape, permutation);
  return NULL;
}

static Unmet infer_broadcast(const Node *nodes, const Node *node, Type *type) {
  const Node *x = OPERAND(0);
  Dims axes = node_list(node, 0);
  NEED(axes.count == x->rank && are_axes(axes, node->rank));
  for (int i = 0; i < x->rank; i++)
    NEED(x->sizes[i] == 1 || x->sizes[i] == node->sizes[axes.at[i]]);
  type->shape = node_shape(node);
  return NULL;
}

static Unmet infer_slice(const Node *nodes, const Node *node, Type *type) {
  const Node *x = OPERAND(0);
  Dims starts = node_list(node, SLICE_STARTS), limits = node_list(node, SLICE_LIMITS);
  Dims steps = node_list(node, SLICE_STEPS);
  NEED(starts.count == x->rank && limits.count == x->rank && steps.count == x->rank);
  for (int i = 0; i < x->rank; i++) {
    NEED(0 <= starts.at[i] && starts.at[i] <= limits.at[i] && limits.at[i] <= x->sizes[i]);
    NEED(steps.at[i] > 0);
    int64_t span = limits.at[i] - starts.at[i];
    type->shape.at[i] = span ? (span - 1) / steps.at[i] + 1 : 0;
  }
  return NULL;
}

static Unmet infer_concat(const Node *nodes, const Node *node, Type *type) {
  int64_t axis = node_number(node, 0);
  NEED(axis >= 0 && axis < type->shape.count);
  for (int i = 1; i < node->operand_count; i++) {
    const Node *part = OPERAND(i);
    NEED(part->dtype == type->dtype && part->rank == type->shape.count);
    for (int j = 0; j < part->rank; j++) NEED(j == axis || part->sizes[j] == type->shape.at[j]);
    type->shape.at[axis] = saturate((Wide)type->shape.at[axis] + part->sizes[axis]);
  }
  return NULL;
}

static Unmet infer_reverse(const Node *nodes, const Node *node, Type *type) {
  (void)nodes;
  NEED(are_axes(node_list(node, 0), type->shape.count));
  return NULL;
}

static Unmet infer_pad(const Node *nodes, const Node *node, Type *type) {
  const Node *x = OPERAND(0);
  Dims low = node_list(node, PAD_LOW), high = node_list(node, PAD_HIGH);
  Dims interior = node_list(node, PAD_INTERIOR);
  NEED(is_scalar(OPERAND(1), x->dtype));
  NEED(low.count == x->rank && high.count == x->rank && interior.count == x->rank);
  for (int i = 0; i < x->rank; i++) {
    NEED(interior.at[i] >= 0);
    Wide spread = dilate(x->sizes[i], (Wide)interior.at[i] + 1);
    type->shape.at[i] = saturate(spread + low.at[i] + high.at[i]);
  }
  return NULL;
}

/* The starts are the operands from `first` on. */
static Unmet check_dynamic(const Node *nodes, const Node *node, int first, Dims sizes) {
  const Node *x = OPERAND(0);
  NEED(sizes.count == x->rank && node->operand_count == first + x->rank);
  for (int i = 0; i < x->rank; i++) {
    const Node *start = OPERAND(first + i);
    NEED(is_scalar(start, OPERAND(first)->dtype) && dtype_is(start->dtype, KIND_INTEGER));
    NEED(sizes.at[i] <= x->sizes[i]);
  }
  return NULL;
}

static Unmet infer_dynamic_slice(const Node *nodes, const Node *node, Type *type) {
  type->shape = node_list(node, 0);
  return check_dynamic(nodes, node, 1, type->shape);
}

static Unmet infer_dynamic_update(const Node *nodes, const Node *node, Type *type) {
  NEED(OPERAND(1)->dtype == type->dtype);
  return check_dynamic(nodes, node, 2, node_shape(OPERAND(1)));
}

/* ---- Windows and contractions ---- */

/* Replaces the sizes that a window slides over by the numbers of its positions. */
static Unmet slide_window(const Node *node, Dims window, Dims *sizes) {
  Dims lists[WINDOW_LIST_COUNT] = {window};
  for (int list = WINDOW_STRIDES; list < WINDOW_LIST_COUNT; list++)
    lists[list] = node_list(node, list);
  for (int list = 0; list < WINDOW_LIST_COUNT; list++) NEED(lists[list].count == sizes->count);
  for (int i = 0; i < sizes->count; i++) {
    int64_t stride = lists[WINDOW_STRIDES].at[i], dilation = lists[WINDOW_DILATION].at[i];
    int64_t base_dilation = lists[WINDOW_BASE_DILATION].at[i];
    NEED(window.at[i] > 0 && stride > 0 && dilation > 0 && base_dilation > 0);
    Wide room = dilate(sizes->at[i], base_dilation) + lists[WINDOW_LOW].at[i] +
                lists[WINDOW_HIGH].at[i] - dilate(window.at[i], dilation);
    sizes->at[i] = room < 0 ? 0 : saturate(room / stride + 1);
  }
  return NULL;
}

static Unmet infer_product_dtype(const Node *nodes, const Node *node, Type *type) {
  DType left = OPERAND(0)->dtype, right = OPERAND(1)->dtype;
  NEED(is_dtype(node->dtype) && (left == right || (is_float8(left) && is_float8(right))));
  NEED(dtype_is(node->dtype, KIND_COMPLEX) == dtype_is(type->dtype, KIND_COMPLEX));
  type->dtype = node->dtype;
  return NULL;
}

static Unmet infer_dot(const Node *nodes, const Node *node, Type *type) {
  Dims left = type->shape, right = node_shape(OPERAND(1)), batch = node_list(node, DOT_LEFT_BATCH);
  Dims left_axes = dims_concat(batch, node_list(node, DOT_LEFT_CONTRACTED));
  Dims right_batch = node_list(node, DOT_RIGHT_BATCH);
  Dims right_axes = dims_concat(right_batch, node_list(node, DOT_RIGHT_CONTRACTED));
  NEED(are_axes(left_axes, left.count) && are_axes(right_axes, right.count));
  NEED(batch.count == right_batch.count);
  NEED(dims_equal(dims_pick(left, left_axes), dims_pick(right, right_axes)));
  type->shape =
      dims_concat(dims_pick(left, dims_concat(batch, dims_complement(left_axes, left.count))),
                  dims_pick(right, dims_complement(right_axes, right.count)));
  return infer_product_dtype(nodes, node, type);
}

static Unmet infer_convolution(const Node *nodes, const Node *node, Type *type) {
  int rank = type->shape.count;
  NEED(rank >= 2 && OPERAND(1)->rank == rank);
  for (int list = CONVOLUTION_INPUT_LAYOUT; list <= CONVOLUTION_OUTPUT_LAYOUT; list++)
    NEED(is_permutation(node_list(node, list), rank));
  Dims input = dims_pick(type->shape, node_list(node, CONVOLUTION_INPUT_LAYOUT));
  Dims kernel = dims_pick(node_shape(OPERAND(1)), node_list(node, CONVOLUTION_KERNEL_LAYOUT));
  int64_t groups = node_number(node, CONVOLUTION_FEATURE_GROUPS);
  int64_t batch_groups = node_number(node, CONVOLUTION_BATCH_GROUPS);
  NEED(groups > 0 && batch_groups > 0 && (groups == 1 || batch_groups == 1));
  NEED(input.at[1] == (Wide)kernel.at[1] * groups && input.at[0] % batch_groups == 0);
  NEED(kernel.at[0] % groups == 0 && kernel.at[0] % batch_groups == 0);
  Dims spatial = dims_slice(input, 2, rank);
  Unmet unmet = slide_window(node, dims_slice(kernel, 2, rank), &spatial);
  Dims output = dims_concat(DIMS(input.at[0] / batch_groups, kernel.at[0]), spatial);
  type->shape = dims_pick(output, dims_inverse(node_list(node, CONVOLUTION_OUTPUT_LAYOUT)));
  return unmet ? unmet : infer_product_dtype(nodes, node, type);
}

/* ---- Blocks and their users ---- */

static Unmet infer_block(const Node *nodes, const Node *node, Type *type) {
  *type = (Type){TT_NO_DTYPE};
  if (node->prim == PRIM_COMBINER) {
    int64_t prim = node_number(node, COMBINER_PRIM), dtype = node_number(node, COMBINER_DTYPE);
    NEED(prim >= 0 && prim < PRIM_COUNT && is_dtype(dtype));
    NEED(prim == SCATTER_REPLACE ||
         (prim_facts[prim].fewest_tensors == 2 && dtype_is((DType)dtype, prim_facts[prim].kinds)));
  } else if (node->prim == PRIM_BLOCK_END) {
    NEED(node->operand_count && OPERAND(0)->prim == PRIM_BLOCK_BEGIN);
  }
  return NULL;
}

static bool is_isolated(const Node *nodes, const Node *block) {
  return block->prim == PRIM_COMBINER || node_number(&nodes[block->operands[0]], BEGIN_IS_ISOLATED);
}

static bool takes_scalar(const Node *nodes, const Node *block, int position, DType dtype) {
  Node argument = block_argument(nodes, block, position);
  return is_scalar(&argument, dtype);
}

static bool gives_scalar(const Node *nodes, const Node *block, int position, DType dtype) {
  Node result = block_result(nodes, block, position);
  return is_scalar(&result, dtype);
}

static bool is_predicate(const Node *nodes, const Node *block) {
  return block_result_count(block) == 1 && gives_scalar(nodes, block, 0, TT_BOOL);
}

/* Whether the last operand combines elements of the first `count`. */
static bool combines(const Node *nodes, const Node *node, int count) {
  const Node *block = OPERAND(node->operand_count - 1);
  if (!is_isolated(nodes, block) || block_arity(nodes, block) != 2 * count ||
      block_result_count(block) != count)
    return false;
  for (int i = 0; i < count; i++) {
    DType dtype = OPERAND(i)->dtype;
    if (!takes_scalar(nodes, block, i, dtype) || !takes_scalar(nodes, block, count + i, dtype) ||
        !gives_scalar(nodes, block, i, dtype))
      return false;
  }
  return true;
}

/* Whether the block compares pairs of elements of the first `count` operands. */
static bool compares(const Node *nodes, const Node *node, int count, const Node *block) {
  if (!is_isolated(nodes, block) || block_arity(nodes, block) != 2 * count) return false;
  for (int i = 0; i < 2 * count; i++)
    if (!takes_scalar(nodes, block, i, OPERAND(i / 2)->dtype)) return false;
  return is_predicate(nodes, block);
}

static Unmet infer_reduction(const Node *nodes, const Node *node, Type *type) {
  int count = result_count(nodes, node);
  NEED(node->operand_count == 2 * count + 1 && combines(nodes, node, count));
  for (int i = 0; i < count; i++)
    NEED(same_shape(OPERAND(i), OPERAND(0)) && is_scalar(OPERAND(count + i), OPERAND(i)->dtype));
  if (node->prim == PRIM_REDUCE_WINDOW)
    return slide_window(node, node_list(node, WINDOW_SIZES), &type->shape);
  NEED(are_axes(node_list(node, 0), type->shape.count));
  return NULL;
}

static Unmet infer_sort(const Node *nodes, const Node *node, Type *type) {
  int count = result_count(nodes, node);
  NEED(are_axes(node_list(node, 0), type->shape.count));
  NEED(compares(nodes, node, count, OPERAND(count)));
  for (int i = 1; i < count; i++) NEED(same_shape(OPERAND(i), OPERAND(0)));
  return NULL;
}

static Unmet infer_top_k(const Node *nodes, const Node *node, Type *type) {
  const Node *x = OPERAND(0);
  int64_t k = node_number(node, 0);
  NEED(x->rank && dtype_is(type->dtype, KIND_ORDERED) && k >= 0 && k <= x->sizes[x->rank - 1]);
  return NULL;
}

static Unmet infer_while(const Node *nodes, const Node *node, Type *type) {
  (void)type;
  int count = result_count(nodes, node);
  const Node *condition = OPERAND(count), *body = OPERAND(count + 1);
  NEED(block_arity(nodes, condition) == count && is_predicate(nodes, condition));
  NEED(block_arity(nodes, body) == count && block_result_count(body) == count);
  for (int i = 0; i < count; i++) {
    Node tested = block_argument(nodes, condition, i), taken = block_argument(nodes, body, i);
    Node given = block_result(nodes, body, i);
    NEED(same_type(OPERAND(i), &tested) && same_type(&tested, &taken) && same_type(&taken, &given));
  }
  return NULL;
}

static Unmet infer_case(const Node *nodes, const Node *node, Type *type) {
  (void)type;
  NEED(is_scalar(OPERAND(0), TT_I32));
  int count = result_count(nodes, node);
  for (int branch = 1; branch < node->operand_count; branch++) {
    NEED(!block_arity(nodes, OPERAND(branch)) && block_result_count(OPERAND(branch)) == count);
    for (int i = 0; i < count; i++) {
      Node first = block_result(nodes, OPERAND(1), i),
           other = block_result(nodes, OPERAND(branch), i);
      NEED(same_type(&first, &other));
    }
  }
  return NULL;
}

Type node_result_type(const Node *nodes, const Node *node, int position) {
  if (node->prim == PRIM_CALL) {
    int list = CALL_FIRST_TYPE + 2 * position;
    return (Type){(DType)node_number(node, list), node_list(node, list + 1)};
  }
  if (node->prim == PRIM_CASE) {
    Node result = block_result(nodes, OPERAND(1), position);
    return type_of(&result);
  }
  if (node->prim == PRIM_KERNEL) position += node->operand_count - result_count(nodes, node);
  Type type = type_of(OPERAND(node->prim == PRIM_TOP_K ? 0 : position));
  if (node->prim == PRIM_REDUCE) {
    type.shape = dims_pick(type.shape, dims_complement(node_list(node, 0), type.shape.count));
  } else if (node->prim == PRIM_REDUCE_WINDOW) {
    (void)slide_window(node, node_list(node, WINDOW_SIZES), &type.shape);
  } else if (node->prim == PRIM_TOP_K) {
    type.shape = dims_replace(type.shape, type.shape.count - 1, node_number(node, 0));
    if (position) type.dtype = TT_I32;
  }
  return type;
}

static Unmet infer_result(const Node *nodes, const Node *node, Type *type) {
  int64_t position = node_number(node, 0);
  NEED(node->operand_count == 1 && position >= 0 && position < result_count(nodes, OPERAND(0)));
  *type = node_result_type(nodes, OPERAND(0), (int)position);
  return NULL;
}

static Unmet infer_call(const Node *nodes, const Node *node, Type *type) {
  (void)type;
  NEED(result_count(nodes, node) > 0);
  for (int i = 0; i < result_count(nodes, node); i++)
    NEED(is_dtype(node_result_type(nodes, node, i).dtype));
  return NULL;
}

static Unmet infer_kernel(const Node *nodes, const Node *node, Type *type) {
  (void)type;
  NEED(result_count(nodes, node) > 0 && result_count(nodes, node) < node->operand_count);
  NEED((uint64_t)node_number(node, KERNEL_NAME) < TUNED_COUNT);
  return NULL;
}

/* ---- Indexing ---- */

/* The operand's axes that a window spans, and the sizes over which the indices range. */
static Unmet check_indexing(const Node *nodes, const Node *node, Dims *out_spanned,
                            Dims *out_batch) {
  Dims x = node_shape(OPERAND(0)), indices = node_shape(OPERAND(1));
  Dims window = node_list(node, INDEXING_WINDOW), collapsed = node_list(node, INDEXING_COLLAPSED);
  Dims batch = node_list(node, INDEXING_OPERAND_BATCH), indexed = node_list(node, INDEXING_INDEXED);
  Dims index_batch = node_list(node, INDEXING_INDEX_BATCH), dropped = dims_concat(collapsed, batch);
  int64_t vector_axis = node_number(node, INDEXING_VECTOR_AXIS);
  NEED(dtype_is(OPERAND(1)->dtype, KIND_INTEGER));
  NEED(vector_axis >= 0 && vector_axis <= indices.count &&
       indexed.count == indices.at[vector_axis]);
  NEED(are_sorted_axes(collapsed, x.count) && are_sorted_axes(batch, x.count));
  NEED(are_axes(dropped, x.count) && are_axes(dims_concat(indexed, batch), x.count));
  NEED(are_axes(index_batch, indices.count) && !dims_contain(index_batch, vector_axis));
  NEED(dims_equal(dims_pick(x, batch), dims_pick(indices, index_batch)));
  *out_spanned = dims_complement(dropped, x.count);
  *out_batch = dims_remove(indices, (int)vector_axis);
  NEED(window.count == out_spanned->count);
  NEED(are_sorted_axes(window, window.count + out_batch->count) ||
       window.count + out_batch->count >= TT_MAX_RANK);
  return NULL;
}

static Unmet infer_gather(const Node *nodes, const Node *node, Type *type) {
  Dims spanned, batch, sizes = node_list(node, GATHER_SLICE_SIZES);
  Unmet unmet = check_indexing(nodes, node, &spanned, &batch);
  if (unmet) return unmet;
  NEED(sizes.count == type->shape.count);
  for (int i = 0; i < sizes.count; i++)
    NEED(dims_contain(spanned, i) ? sizes.at[i] <= type->shape.at[i]
                                  : sizes.at[i] == 1 || !type->shape.at[i]);
  Dims window = node_list(node, INDEXING_WINDOW);
  type->shape = batch;
  for (int i = 0; i < window.count; i++)
    type->shape = dims_insert(type->shape, (int)window.at[i], sizes.at[spanned.at[i]]);
  return NULL;
}

static Unmet infer_scatter(const Node *nodes, const Node *node, Type *type) {
  Dims spanned, batch, updates = node_shape(OPERAND(2)), window = node_list(node, INDEXING_WINDOW);
  Unmet unmet = check_indexing(nodes, node, &spanned, &batch);
  if (unmet) return unmet;
  NEED(OPERAND(2)->dtype == type->dtype && combines(nodes, node, 1));
  NEED(updates.count == window.count + batch.count);
  NEED(dims_equal(dims_pick(updates, dims_complement(window, updates.count)), batch));
  for (int i = 0; i < window.count; i++)
    NEED(updates.at[window.at[i]] <= type->shape.at[spanned.at[i]]);
  return NULL;
}

/* ---- Transforms and factorisations ---- */

static Unmet infer_fft(const Node *nodes, const Node *node, Type *type) {
  (void)nodes;
  int64_t kind = node_number(node, FFT_KIND);
  Dims lengths = node_list(node, FFT_LENGTHS);
  int rank = type->shape.count;
  NEED(kind >= FFT_FORWARD && kind <= FFT_REAL_INVERSE);
  NEED(lengths.count >= 1 && lengths.count <= 3 && lengths.count <= rank);
  NEED(kind == FFT_REAL ? type->dtype == TT_F32 || type->dtype == TT_F64
                        : dtype_is(type->dtype, KIND_COMPLEX));
  int64_t length = lengths.at[lengths.count - 1], halved = length ? length / 2 + 1 : 0;
  if (kind == FFT_REAL_INVERSE) lengths.at[lengths.count - 1] = halved;
  NEED(dims_equal(lengths, dims_slice(type->shape, rank - lengths.count, rank)));
  type->shape.at[rank - 1] = kind == FFT_REAL ? halved : length;
  type->dtype = kind == FFT_REAL_INVERSE ? dtype_real(type->dtype) : dtype_complex(type->dtype);
  return NULL;
}

static Unmet infer_triangular_solve(const Node *nodes, const Node *node, Type *type) {
  Dims matrix = type->shape;
  NEED(is_square(OPERAND(0)) && dtype_is(type->dtype, KIND_INEXACT));
  NEED(OPERAND(1)->dtype == type->dtype);
  type->shape = node_shape(OPERAND(1));
  int free_axis = matrix.count - (node_number(node, SOLVE_IS_LEFT) ? 1 : 2);
  NEED(dims_equal(dims_replace(matrix, free_axis, type->shape.at[free_axis]), type->shape));
  return NULL;
}

/* ---- Collectives ---- */

static Unmet infer_collective(const Node *nodes, const Node *node, Type *type) {
  (void)nodes;
  int64_t size = node_number(node, COLLECTIVE_SIZE), *length = &type->shape.at[0];
  NEED(size > 1 && type->shape.count && !node->scope);
  NEED(*length % size == 0 || (node->prim != PRIM_REDUCE_SCATTER && node->prim != PRIM_ALL_TO_ALL));
  if (node->prim == PRIM_ALL_GATHER) *length = saturate((Wide)*length * size);
  if (node->prim == PRIM_REDUCE_SCATTER) *length /= size;
  return NULL;
}

/* ---- Every node ---- */

/* Elementwise primitives share one rule, and a barrier needs none. */
static Rule *const rules[PRIM_COUNT] = {
    [PRIM_PARAMETER] = infer_source,
    [PRIM_ARGUMENT] = infer_source,
    [PRIM_CONSTANT] = infer_source,
    [PRIM_IOTA] = infer_source,
    [PRIM_BLOCK_BEGIN] = infer_block,
    [PRIM_BLOCK_END] = infer_block,
    [PRIM_COMBINER] = infer_block,
    [PRIM_RESULT] = infer_result,
    [PRIM_SELECT] = infer_select,
    [PRIM_CONVERT] = infer_convert,
    [PRIM_BITCAST] = infer_bitcast,
    [PRIM_RESHAPE] = infer_reshape,
    [PRIM_TRANSPOSE] = infer_transpose,
    [PRIM_BROADCAST] = infer_broadcast,
    [PRIM_SLICE] = infer_slice,
    [PRIM_CONCAT] = infer_concat,
    [PRIM_REVERSE] = infer_reverse,
    [PRIM_LAYOUT] = infer_reverse, /* both list distinct axes, and keep the type */
    [PRIM_TO_HOST] = infer_reverse,
    [PRIM_TO_DEVICE] = infer_reverse,
    [PRIM_PAD] = infer_pad,
    [PRIM_DYNAMIC_SLICE] = infer_dynamic_slice,
    [PRIM_DYNAMIC_UPDATE] = infer_dynamic_update,
    [PRIM_DOT] = infer_dot,
    [PRIM_CONVOLUTION] = infer_convolution,
    [PRIM_REDUCE] = infer_reduction,
    [PRIM_REDUCE_WINDOW] = infer_reduction,
    [PRIM_SORT] = infer_sort,
    [PRIM_TOP_K] = infer_top_k,
    [PRIM_GATHER] = infer_gather,
    [PRIM_SCATTER] = infer_scatter,
    [PRIM_WHILE] = infer_while,
    [PRIM_CASE] = infer_case,
    [PRIM_CALL] = infer_call,
    [PRIM_KERNEL] = infer_kernel,
    [PRIM_ALL_REDUCE] = infer_collective,
    [PRIM_REDUCE_SCATTER] = infer_collective,
    [PRIM_ALL_GATHER] = infer_collective,
    [PRIM_ALL_TO_ALL] = infer_collective,
    [PRIM_PERMUTE] = infer_collective,
    [PRIM_FFT] = infer_fft,
    [PRIM_TRIANGULAR_SOLVE] = infer_triangular_solve,
};

static Unmet check_operands(const Node *nodes, int count, const Node *node) {
  const PrimFacts *facts = &prim_facts[node->prim];
  NEED(node->operand_count >= facts->fewest_tensors + facts->blocks);
  bool is_end = node->prim == PRIM_BLOCK_END;
  int tensor_count = tensor_operand_count(node);
  for (int i = 0; i < node->operand_count; i++) {
    bool is_defined_earlier = node->operands[i] && node->operands[i] < (Value)count;
    NEED(is_defined_earlier);
    if (is_end && i == 0) continue;
    bool is_in_scope =
        scope_sees(nodes, is_end ? node->operands[0] : node->scope, OPERAND(i)->scope);
    NEED(is_in_scope);
    bool is_tensor = OPERAND(i)->dtype != TT_NO_DTYPE;
    bool is_block = OPERAND(i)->prim == PRIM_BLOCK_END || OPERAND(i)->prim == PRIM_COMBINER;
    NEED(node->prim == PRIM_RESULT || (i < tensor_count ? is_tensor : is_block));
  }
  return NULL;
}

static TtStatus describe_misuse(const Node *nodes, int count, const Node *node, Unmet unmet) {
  enum { MAX_SHOWN = 6 };
  Text text = {0};
  for (int i = 0; i < node->operand_count && i < MAX_SHOWN; i++) {
    const Node *operand = &nodes[node->operands[i] < (Value)count ? node->operands[i] : 0];
    text_format(&text, " %s%s", dtype_name(operand->dtype), dims_text(node_shape(operand)).text);
  }
  if (node->rank) text_format(&text, " to %s", dims_text(node_shape(node)).text);
  if (node->word_count && !holds_data(node)) text_append(&text, " with");
  for (int list = 0, word = 0; word < node->word_count && !holds_data(node); list++) {
    text_format(&text, " %s", dims_text(node_list(node, list)).text);
    word += (int)node->words[word] + 1;
  }
  char *details;
  TRY(text_finish(&text, &details));
  TtStatus status = status_create(TT_INTERNAL, "the primitive %s of%s needs %s",
                                  prim_facts[node->prim].name, details, unmet);
  memory_free(details);
  return status;
}

static TtStatus check_size(DType dtype, const int64_t *sizes, int rank) {
  if (rank >= TT_MAX_RANK)
    return status_create(TT_DECLINED, "tensors on the device have fewer than %d dimensions",
                         TT_MAX_RANK);
  Wide bytes = dtype_bytes(dtype);
  for (int i = 0; i < rank; i++) {
    if (sizes[i] < 0)
      return status_create(TT_INTERNAL, "the shape %s is negative",
                           dims_text(dims_from(sizes, rank)).text);
    bytes = saturate(bytes * sizes[i]);
  }
  if (bytes < INT64_MAX) return NULL;
  return status_create(TT_RUNTIME_ERROR, "Storage size calculation overflowed with sizes=%s",
                       dims_text(dims_from(sizes, rank)).text);
}

TtStatus infer_type(const Node *nodes, int count, const Node *node, Type *out_type) {
  if (node->prim == PRIM_POISON || node->prim >= PRIM_COUNT || node->dtype >= TT_DTYPE_COUNT)
    return status_create(TT_INTERNAL, "a node has no valid primitive or dtype");
  TRY(check_size(node->dtype, node->sizes, node->rank));
  Unmet unmet = check_operands(nodes, count, node);
  if (!unmet) {
    Rule *rule = prim_facts[node->prim].kinds ? infer_elementwise : rules[node->prim];
    *out_type = type_of(node->operand_count ? OPERAND(0) : node);
    if (rule) unmet = rule(nodes, node, out_type);
  }
  if (unmet) return describe_misuse(nodes, count, node, unmet);
  if (node->prim == PRIM_CASE || result_count(nodes, node)) *out_type = (Type){TT_NO_DTYPE};
  return check_size(out_type->dtype, out_type->shape.at, out_type->shape.count);
}

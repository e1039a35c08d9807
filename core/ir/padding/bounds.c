#include "ir/padding/bounds.h"

#include <string.h>

#include "base/map.h"
#include "ir/node.h"

enum { MIN_BOUND = 8 }; /* a TPU pads to this by itself */

void bounds_release(Bounds *bounds) {
  if (!bounds) return;
  memory_free(bounds->numbers);
  memory_free(bounds->variable_at);
  VECTOR_FREE(&bounds->variables);
  memory_free(bounds);
}

static bool find_variables(Bounds *bounds, const Bounds *earlier) {
  Map histories = {0};
  bool ok = true;
  for (int i = 0; ok && i < bounds->count; i++) {
    Number now = bounds->numbers[i];
    int64_t history[] = {now.kind, now.value, earlier->numbers[i].value, earlier->variable_at[i]};
    if (!earlier->variable_at[i] && now.value == earlier->numbers[i].value) continue;
    void **first = map_insert(&histories, history, sizeof history);
    ok = first && (*first || VECTOR_PUSH(&bounds->variables, (Variable){.position = i}));
    if (!ok) break;
    bounds->variable_at[i] = *first ? *(int *)*first : bounds->variables.count - 1;
    *first = &bounds->variable_at[i];
  }
  map_clear(&histories, NULL);
  return ok;
}

TtStatus bounds_create(const Number *numbers, int count, const Bounds *earlier,
                       Bounds **out_bounds) {
  Bounds *bounds = memory_zeroed(sizeof *bounds);
  if (!bounds) return status_no_memory();
  bounds->count = count;
  bounds->numbers = memory_allocate((size_t)count * sizeof *numbers);
  bounds->variable_at = memory_zeroed((size_t)count * sizeof *bounds->variable_at);
  bool ok =
      bounds->numbers && bounds->variable_at && VECTOR_PUSH(&bounds->variables, (Variable){0});
  if (ok && count) memcpy(bounds->numbers, numbers, (size_t)count * sizeof *numbers);
  if (!ok || (earlier && !find_variables(bounds, earlier))) {
    bounds_release(bounds);
    return status_no_memory();
  }
  *out_bounds = bounds;
  return NULL;
}

Extent bounds_extent(const Bounds *bounds, int position) {
  int variable = bounds->variable_at[position];
  return variable ? -variable : bounds->numbers[position].value;
}

static int64_t value_in(const Bounds *bounds, Extent extent, const Number *numbers) {
  return extent < 0 ? numbers[bounds->variables.items[-extent].position].value : extent;
}

/* ---- Factors ---- */

/* The extents of a shape, without its fixed ones. */
static Dims long_extents(const Bounds *bounds, int position, int rank) {
  Dims extents = NO_DIMS;
  for (int i = 0; i < rank; i++)
    if (bounds_extent(bounds, position + i) != 1)
      extents = dims_append(extents, bounds_extent(bounds, position + i));
  return extents;
}

/* A factor must be smaller than its product, so that no variable comes to depend on itself. */
static void define_product(Bounds *bounds, Dims whole, Dims factors) {
  if (whole.count != 1 || whole.at[0] >= 0 || factors.count < 2 || factors.count > MAX_FACTORS)
    return;
  Variable *product = &bounds->variables.items[-whole.at[0]];
  if (product->factor_count) return;
  for (int i = 0; i < factors.count; i++)
    if (value_in(bounds, factors.at[i], bounds->numbers) >=
        value_in(bounds, whole.at[0], bounds->numbers))
      return;
  product->factor_count = factors.count;
  memcpy(product->factors, factors.at, (size_t)factors.count * sizeof *factors.at);
}

/* Pairs off the shortest runs of axes that hold the same elements. */
static void factor_reshape(Bounds *bounds, Dims from, Dims to) {
  for (int i = 0, j = 0; i < from.count && j < to.count;) {
    int first_i = i, first_j = j;
    int64_t left = value_in(bounds, from.at[i++], bounds->numbers);
    int64_t right = value_in(bounds, to.at[j++], bounds->numbers);
    while (left != right) {
      if (left < right ? i == from.count : j == to.count) return;
      if (left < right)
        left *= value_in(bounds, from.at[i++], bounds->numbers);
      else
        right *= value_in(bounds, to.at[j++], bounds->numbers);
    }
    define_product(bounds, dims_slice(from, first_i, i), dims_slice(to, first_j, j));
    define_product(bounds, dims_slice(to, first_j, j), dims_slice(from, first_i, i));
  }
}

TtStatus bounds_find_factors(Bounds *bounds, const Graph *graph, int position) {
  int *positions = memory_allocate((size_t)graph->node_count * sizeof *positions);
  if (!positions) return status_no_memory();
  for (int i = 0; i < graph->node_count; position += node_number_count(&graph->nodes[i++])) {
    const Node *node = &graph->nodes[i];
    positions[i] = position;
    if (node->prim != PRIM_RESHAPE) continue;
    Value x = node->operands[0];
    factor_reshape(bounds, long_extents(bounds, positions[x], graph->nodes[x].rank),
                   long_extents(bounds, position, node->rank));
  }
  memory_free(positions);
  return NULL;
}

/* ---- Bounds ---- */

static bool is_plain_size(const Bounds *bounds, const Variable *variable) {
  return bounds->numbers[variable->position].kind == NUMBER_SIZE && !variable->factor_count;
}

static int64_t bound_for(const Bounds *bounds, const Variable *variable, const Number *numbers) {
  if (variable->given_bound) return variable->given_bound;
  int64_t own = numbers[variable->position].value, most = own, bound = MIN_BOUND;
  for (int i = 1; i < bounds->variables.count; i++) {
    const Variable *other = &bounds->variables.items[i];
    int64_t value = numbers[other->position].value;
    if (is_plain_size(bounds, other) && value > most && value - own <= NEIGHBOURHOOD) most = value;
  }
  while (bound < most && bound <= INT32_MAX) bound *= 2;
  return bound;
}

static int64_t product_bound(const Bounds *bounds, Extent extent) {
  if (extent >= 0) return extent;
  const Variable *variable = &bounds->variables.items[-extent];
  if (!variable->factor_count) return variable->bound;
  Dims factors = NO_DIMS;
  for (int i = 0; i < variable->factor_count; i++)
    factors = dims_append(factors, product_bound(bounds, variable->factors[i]));
  return dims_product(factors);
}

static bool place_tables(Bounds *bounds) {
  enum { MAX_ELEMENTS = 1 << 24 };
  bounds->table_words = bounds->table_doubles = 0;
  for (int i = 1; i < bounds->variables.count; i++) {
    Variable *variable = &bounds->variables.items[i];
    NumberKind kind = bounds->numbers[variable->position].kind;
    if (!is_table(kind)) continue;
    int *total = kind == NUMBER_TABLE ? &bounds->table_words : &bounds->table_doubles;
    variable->table_start = *total;
    *total += (int)bounds_padded_shape(bounds, variable->position - 1, 1).at[0];
    if (*total > MAX_ELEMENTS) return false;
  }
  return true;
}

/* Finds what follows from the bounds of the plain sizes. */
static bool complete(Bounds *bounds) {
  Variable *variables = bounds->variables.items;
  for (int i = 1; i < bounds->variables.count; i++) {
    variables[i].bound = product_bound(bounds, -i);
    if (variables[i].bound > INT32_MAX / 4) return false;
  }
  return place_tables(bounds) && bounds_admit(bounds, bounds->numbers);
}

bool bounds_settle(Bounds *bounds, const Number *at_least) {
  Variable *variables = bounds->variables.items;
  for (int i = 1; i < bounds->variables.count; i++) {
    if (!is_plain_size(bounds, &variables[i])) continue;
    int64_t least = at_least ? bound_for(bounds, &variables[i], at_least) : 0;
    variables[i].bound = bound_for(bounds, &variables[i], bounds->numbers);
    if (variables[i].bound < least) variables[i].bound = least;
  }
  return complete(bounds);
}

bool bounds_raise(Bounds *bounds, const Bounds *earlier) {
  for (int i = 1; i < bounds->variables.count; i++) {
    Variable *variable = &bounds->variables.items[i];
    const Variable *before = &earlier->variables.items[earlier->variable_at[variable->position]];
    if (is_plain_size(bounds, variable) && !before->factor_count && before->bound > variable->bound)
      variable->bound = before->bound;
  }
  return complete(bounds);
}

int bounds_count_misfits(const Bounds *bounds, const Number *numbers) {
  int misfits = 0;
  for (int i = 0; i < bounds->count; i++) {
    int variable = bounds->variable_at[i];
    const Number *expected =
        variable ? &numbers[bounds->variables.items[variable].position] : &bounds->numbers[i];
    misfits += numbers[i].value != expected->value;
  }
  return misfits;
}

bool bounds_admit(const Bounds *bounds, const Number *numbers) {
  for (int i = 1; i < bounds->variables.count; i++) {
    const Variable *variable = &bounds->variables.items[i];
    int64_t value = numbers[variable->position].value;
    if (variable->bound && (value < 1 || value > variable->bound)) return false;
    Dims factors = NO_DIMS;
    for (int j = 0; j < variable->factor_count; j++)
      factors = dims_append(factors, value_in(bounds, variable->factors[j], numbers));
    if (factors.count && dims_product(factors) != value) return false;
  }
  return true;
}

bool bounds_are_alike(const Bounds *first, const Bounds *second) {
  for (int i = 0; i < first->count; i++) {
    Extent extent = bounds_extent(first, i);
    if (first->variable_at[i] != second->variable_at[i] || extent != bounds_extent(second, i) ||
        (first->variable_at[i] &&
         bounds_padded_size(first, extent) != bounds_padded_size(second, extent)))
      return false;
  }
  return !bounds_count_misfits(first, second->numbers) && bounds_admit(first, second->numbers);
}

bool bounds_are_loose(const Bounds *bounds, const Number *numbers) {
  for (int i = 1; i < bounds->variables.count; i++) {
    const Variable *variable = &bounds->variables.items[i];
    if (is_plain_size(bounds, variable) && bound_for(bounds, variable, numbers) < variable->bound)
      return true;
  }
  return false;
}

int64_t bounds_padded_size(const Bounds *bounds, Extent extent) {
  return extent < 0 ? bounds->variables.items[-extent].bound : extent;
}

Dims bounds_padded_shape(const Bounds *bounds, int position, int rank) {
  Dims shape = NO_DIMS;
  for (int i = 0; i < rank; i++)
    shape = dims_append(shape, bounds_padded_size(bounds, bounds_extent(bounds, position + i)));
  return shape;
}

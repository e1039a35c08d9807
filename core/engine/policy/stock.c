#include "engine/policy/stock.h"

#include <string.h>

#include "ir/members.h"

/* Each bound more multiplies the library's size. python/torchtpu/_stock.py has a size for each. */
static const int64_t stock_sizes[] = {128, 512, 1024};

static int64_t stock_size_for(int64_t size) {
  for (int i = 0; i < COUNT_OF(stock_sizes); i++)
    if (size <= stock_sizes[i]) return stock_sizes[i];
  return 0;
}

static bool fits(const Cell *cell) {
  for (int i = 0; i < cell->type.rank; i++)
    if (!cell->sizes[i] || !stock_size_for(cell->sizes[i])) return false;
  return cell->type.rank <= MAX_STOCK_RANK;
}

static bool is_stocked(const Batch *batch) {
  if (batch->end.record != 1 || batch->inputs.count > MAX_STOCK_INPUTS) return false;
  for (int i = 0; i < batch->inputs.count; i++)
    if (!fits(batch->inputs.items[i])) return false;
  for (int i = 0; i < batch->end.output; i++)
    if (!fits(batch_output(batch, i))) return false;
  return true;
}

/* A size, or a constant that is one, as an integer or as the divisor of a mean. */
static bool follows_sizes(const Number *numbers, int count, Number number) {
  if (number.kind == NUMBER_SIZE) return number.value > 1;
  uint32_t bits = (uint32_t)number.value;
  float real;
  memcpy(&real, &bits, sizeof real);
  for (int i = 0; i < count; i++) {
    int64_t size = numbers[i].kind == NUMBER_SIZE ? numbers[i].value : 0;
    int64_t area = i && numbers[i - 1].kind == NUMBER_SIZE ? size * numbers[i - 1].value : 0;
    if (size > 1 && (number.value == size || number.value == size - 1 || real == (float)size ||
                     (area && real == (float)area)))
      return true;
  }
  return false;
}

/* Bounds come from comparing two occasions, so this makes up an earlier one. */
static TtStatus create_varied(const Number *numbers, int count, Bounds **out_bounds) {
  Bounds *other = NULL;
  TRY(bounds_create(numbers, count, NULL, &other));
  for (int i = 0; i < count; i++)
    other->numbers[i].value += follows_sizes(numbers, count, numbers[i]);
  TtStatus status = bounds_create(numbers, count, other, out_bounds);
  bounds_release(other);
  return status;
}

bool stock_needs_members(const Situation *situation, const Batch *batch) {
  const Fragment *fragment = batch_fragment(batch, 0);
  return uses_stock_kernels(situation) && batch->end.record == 1 && !fragment->inner_ops &&
         graph_has_members(fragment->graph);
}

TtStatus stock_bounds(const Batch *batch, Bounds **out_bounds) {
  *out_bounds = NULL;
  if (!is_stocked(batch)) return NULL;
  Bounds *bounds = NULL;
  TRY(create_varied(batch->outline.numbers.items, batch->outline.numbers.count, &bounds));
  TtStatus status =
      bounds_find_factors(bounds, batch_fragment(batch, 0)->graph, batch->outline.records.items[0]);
  for (int i = 1; i < bounds->variables.count; i++) {
    Variable *variable = &bounds->variables.items[i];
    variable->given_bound = stock_size_for(bounds->numbers[variable->position].value);
  }
  if (!status && bounds->variables.count > 1 && bounds_settle(bounds, NULL))
    *out_bounds = bounds;
  else
    bounds_release(bounds);
  return status;
}

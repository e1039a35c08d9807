#include "base/dims.h"

#include <inttypes.h>
#include <stdio.h>

static void push(Dims *dims, int64_t item) {
  if (dims->count < TT_MAX_RANK) dims->at[dims->count++] = item;
}

Dims dims_from(const int64_t *items, int count) {
  Dims dims = NO_DIMS;
  for (int i = 0; i < count; i++) push(&dims, items[i]);
  return dims;
}

Dims dims_filled(int count, int64_t item) {
  Dims dims = NO_DIMS;
  for (int i = 0; i < count; i++) push(&dims, item);
  return dims;
}

Dims dims_range(int first, int end) {
  Dims dims = NO_DIMS;
  for (int i = first; i < end; i++) push(&dims, i);
  return dims;
}

Dims dims_slice(Dims dims, int first, int end) {
  Dims slice = NO_DIMS;
  for (int i = first < 0 ? 0 : first; i < end && i < dims.count; i++) push(&slice, dims.at[i]);
  return slice;
}

Dims dims_append(Dims dims, int64_t item) {
  push(&dims, item);
  return dims;
}

Dims dims_concat(Dims first, Dims second) {
  for (int i = 0; i < second.count; i++) push(&first, second.at[i]);
  return first;
}

Dims dims_insert(Dims dims, int position, int64_t item) {
  Dims head = dims_append(dims_slice(dims, 0, position), item);
  return dims_concat(head, dims_slice(dims, position, dims.count));
}

Dims dims_remove(Dims dims, int position) {
  return dims_concat(dims_slice(dims, 0, position), dims_slice(dims, position + 1, dims.count));
}

Dims dims_replace(Dims dims, int position, int64_t item) {
  if (position >= 0 && position < dims.count) dims.at[position] = item;
  return dims;
}

Dims dims_pick(Dims dims, Dims positions) {
  Dims picked = NO_DIMS;
  for (int i = 0; i < positions.count; i++)
    if (positions.at[i] >= 0 && positions.at[i] < dims.count)
      push(&picked, dims.at[positions.at[i]]);
  return picked;
}

Dims dims_complement(Dims axes, int rank) {
  Dims rest = NO_DIMS;
  for (int axis = 0; axis < rank; axis++)
    if (!dims_contain(axes, axis)) push(&rest, axis);
  return rest;
}

Dims dims_inverse(Dims permutation) {
  Dims inverse = dims_filled(permutation.count, 0);
  for (int i = 0; i < permutation.count; i++)
    if (permutation.at[i] >= 0 && permutation.at[i] < permutation.count)
      inverse.at[permutation.at[i]] = i;
  return inverse;
}

bool dims_equal(Dims first, Dims second) {
  if (first.count != second.count) return false;
  for (int i = 0; i < first.count; i++)
    if (first.at[i] != second.at[i]) return false;
  return true;
}

bool dims_contain(Dims dims, int64_t item) {
  for (int i = 0; i < dims.count; i++)
    if (dims.at[i] == item) return true;
  return false;
}

int64_t dims_product(Dims dims) {
  int64_t product = 1;
  for (int i = 0; i < dims.count; i++)
    if (__builtin_mul_overflow(product, dims.at[i], &product)) product = INT64_MAX;
  return product;
}

bool dims_broadcast(Dims first, Dims second, Dims *out_shape) {
  const Dims *shorter = first.count < second.count ? &first : &second;
  *out_shape = first.count < second.count ? second : first;
  int64_t *aligned = out_shape->at + out_shape->count - shorter->count;
  for (int i = 0; i < shorter->count; i++) {
    if (aligned[i] == 1) aligned[i] = shorter->at[i];
    if (shorter->at[i] != 1 && shorter->at[i] != aligned[i]) return false;
  }
  return true;
}

DimsText dims_text(Dims dims) {
  enum { LONGEST_ITEM = 24 };
  DimsText result = {"["};
  int length = 1;
  for (int i = 0; i < dims.count && length + LONGEST_ITEM < (int)sizeof result.text; i++)
    length += snprintf(result.text + length, LONGEST_ITEM, "%s%" PRId64, i ? ", " : "", dims.at[i]);
  result.text[length] = ']';
  return result;
}

int64_t greatest_divisor(int64_t first, int64_t second) {
  while (second) {
    int64_t rest = first % second;
    first = second;
    second = rest;
  }
  return first;
}

#include "ir/padding/padded_axes.h"

AxisSet axis_set(Dims axes) {
  AxisSet set = 0;
  for (int i = 0; i < axes.count; i++) set |= (AxisSet)1 << axes.at[i];
  return set;
}

Dims extents_at(const Padding *padding, int position, int rank) {
  Dims extents = NO_DIMS;
  for (int i = 0; i < rank; i++)
    extents = dims_append(extents, bounds_extent(padding->bounds, position + i));
  return extents;
}

Value variable_value(const Padding *padding, int variable, DType dtype) {
  Builder *b = padding->b;
  if (dtype == TT_F64) return ir_element(b, padding->doubles, padding->first_double + variable);
  DType carrier = dtype_unsigned(dtype_bytes(dtype));
  int first = padding->first_word + 2 * variable;
  Value bits = ir_convert(b, ir_element(b, padding->words, first), carrier);
  if (carrier == TT_U64) {
    Value high = ir_convert(b, ir_element(b, padding->words, first + 1), carrier);
    bits = ir_or(b, bits, ir_shl(b, high, ir_int(b, carrier, 32)));
  }
  return dtype_is(dtype, KIND_FLOAT) ? ir_bitcast(b, bits, dtype) : ir_convert(b, bits, dtype);
}

Value table_value(const Padding *padding, int variable, DType dtype) {
  Builder *b = padding->b;
  const Variable *table = &padding->bounds->variables.items[variable];
  int64_t length = bounds_padded_shape(padding->bounds, table->position - 1, 1).at[0];
  int variables = padding->bounds->variables.count, start = table->table_start;
  if (dtype == TT_F64)
    return ir_narrow(b, padding->doubles, 0, padding->first_double + variables + start, length);
  Value words =
      ir_narrow(b, padding->words, 0, padding->first_word + 2 * variables + start, length);
  return dtype == TT_U32 ? words : ir_bitcast(b, words, dtype);
}

Value extent_value(const Padding *padding, Extent extent) {
  return extent < 0 ? variable_value(padding, (int)-extent, TT_I32)
                    : ir_int(padding->b, TT_I32, extent);
}

Value offset_value(const Padding *padding, int position) {
  int variable = padding->bounds->variable_at[position];
  if (variable) return variable_value(padding, variable, TT_I32);
  return ir_int(padding->b, TT_I32, padding->bounds->numbers[position].value);
}

/* ---- Factors: a row-major list of extents, none a product, and no two fixed ones in a row ---- */

static void add_factors(const Padding *padding, Extent extent, Dims *factors) {
  const Variable *variable = extent < 0 ? &padding->bounds->variables.items[-extent] : NULL;
  if (variable && variable->factor_count) {
    for (int i = 0; i < variable->factor_count; i++)
      add_factors(padding, variable->factors[i], factors);
  } else if (!variable && factors->count && factors->at[factors->count - 1] >= 0) {
    factors->at[factors->count - 1] *= extent;
  } else if (extent != 1) {
    *factors = dims_append(*factors, extent);
    if (factors->count == TT_MAX_RANK) builder_fail(padding->b, TT_DECLINED, "too many sizes vary");
  }
}

static Dims factors_of(const Padding *padding, Dims extents) {
  Dims factors = NO_DIMS;
  for (int i = 0; i < extents.count; i++) add_factors(padding, extents.at[i], &factors);
  return factors;
}

static Dims padded_sizes(const Padding *padding, Dims extents) {
  for (int i = 0; i < extents.count; i++)
    extents.at[i] = bounds_padded_size(padding->bounds, extents.at[i]);
  return extents;
}

static bool are_packed(Dims factors) {
  for (int i = 1; i < factors.count; i++)
    if (factors.at[i] < 0) return false;
  return true;
}

bool is_packed(const Padding *padding, Extent extent) {
  return are_packed(factors_of(padding, DIMS(extent)));
}

static Value to_real_positions(const Padding *padding, Dims factors) {
  Builder *b = padding->b;
  Dims shape = padded_sizes(padding, factors);
  if (are_packed(factors)) return ir_iota(b, TT_I32, DIMS(dims_product(shape)), 0);
  Value position = ir_iota(b, TT_I32, shape, 0);
  for (int i = 1; i < factors.count; i++)
    position = ir_add(b, ir_mul(b, position, extent_value(padding, factors.at[i])),
                      ir_iota(b, TT_I32, shape, i));
  return ir_flatten(b, position);
}

static Value to_padded_positions(const Padding *padding, Dims factors, Value real) {
  if (are_packed(factors)) return real;
  Builder *b = padding->b;
  Value position = ir_int(b, TT_I32, 0);
  int64_t stride = 1;
  for (int i = factors.count - 1; i >= 0; i--) {
    Value size = extent_value(padding, factors.at[i]), digit = i ? ir_rem(b, real, size) : real;
    position = ir_add(b, position, ir_mul(b, digit, ir_int(b, TT_I32, stride)));
    real = ir_div(b, real, size);
    stride *= bounds_padded_size(padding->bounds, factors.at[i]);
  }
  return position;
}

Value real_positions(const Padding *padding, Extent extent) {
  return to_real_positions(padding, factors_of(padding, DIMS(extent)));
}

/* ---- Packing ---- */

Value with_length(Builder *b, Value x, int axis, int64_t length) {
  int64_t missing = length - size_of(b, x, axis);
  if (missing <= 0) return ir_narrow(b, x, axis, 0, length);
  return ir_pad_axis(b, x, ir_like(b, x, 0), axis, 0, missing);
}

Value pack(const Padding *padding, Value x, Dims extents, AxisSet axes) {
  Builder *b = padding->b;
  for (int axis = 0; axis < extents.count; axis++) {
    if (!has_axis(axes, axis) || is_packed(padding, extents.at[axis])) continue;
    Value real = ir_iota(b, TT_I32, DIMS(size_of(b, x, axis)), 0);
    x = ir_take(b, x, axis,
                to_padded_positions(padding, factors_of(padding, DIMS(extents.at[axis])), real));
  }
  return x;
}

Value unpack(const Padding *padding, Value x, Dims extents, AxisSet axes) {
  for (int axis = 0; axis < extents.count; axis++) {
    Extent extent = extents.at[axis];
    if (!has_axis(axes, axis)) continue;
    x = is_packed(padding, extent)
            ? with_length(padding->b, x, axis, bounds_padded_size(padding->bounds, extent))
            : ir_take(padding->b, x, axis, real_positions(padding, extent));
  }
  return x;
}

Value padding_enter(const Padding *padding, Value x, int position) {
  return unpack(padding, x, extents_at(padding, position, rank_of(padding->b, x)), ALL_AXES);
}

Value padding_leave(const Padding *padding, Value x, int position) {
  return pack(padding, x, extents_at(padding, position, rank_of(padding->b, x)), ALL_AXES);
}

/* ---- Masking ---- */

static Value is_real(const Padding *padding, Dims factors, Dims shape) {
  Builder *b = padding->b;
  Value all = 0;
  for (int i = 0; i < factors.count; i++) {
    if (factors.at[i] >= 0) continue;
    Value one = ir_lt(b, ir_iota(b, TT_I32, shape, i), extent_value(padding, factors.at[i]));
    all = all ? ir_and(b, all, one) : one;
  }
  return ir_flatten(b, all);
}

static Value mask_axes(const Padding *padding, Value x, Dims extents, AxisSet axes, Value filler,
                       bool are_axes_packed) {
  Builder *b = padding->b;
  for (int axis = 0; axis < extents.count; axis++) {
    if (!has_axis(axes, axis) || extents.at[axis] >= 0) continue;
    Dims whole = DIMS(extents.at[axis]),
         factors = are_axes_packed ? whole : factors_of(padding, whole);
    Dims shape = are_axes_packed ? DIMS(size_of(b, x, axis)) : padded_sizes(padding, factors);
    x = ir_select(b, ir_broadcast(b, is_real(padding, factors, shape), shape_of(b, x), DIMS(axis)),
                  x, filler);
  }
  return x;
}

Value mask(const Padding *padding, Value x, Dims extents, AxisSet axes, Value filler) {
  return mask_axes(padding, x, extents, axes, filler, false);
}

Value mask_packed(const Padding *padding, Value x, Dims extents, AxisSet axes, Value filler) {
  return mask_axes(padding, x, extents, axes, filler, true);
}

Value window_positions(const Padding *padding, Extent whole, Extent window, Value start) {
  Builder *b = padding->b;
  Value real = ir_add(b, real_positions(padding, window), start);
  return mask(padding, to_padded_positions(padding, factors_of(padding, DIMS(whole)), real),
              DIMS(window), ALL_AXES,
              ir_int(b, TT_I32, bounds_padded_size(padding->bounds, whole)));
}

/* ---- Reshaping ---- */

/* Takes from both lists what they end in, and gives its padded size. */
static int64_t take_common_end(const Padding *padding, Dims *first, Dims *second) {
  int64_t size = 1;
  while (first->count && second->count) {
    Extent *one = &first->at[first->count - 1], *other = &second->at[second->count - 1];
    if (*one == *other) {
      size *= bounds_padded_size(padding->bounds, *one);
      first->count--;
      second->count--;
      continue;
    }
    int64_t common = *one > 0 && *other > 0 ? greatest_divisor(*one, *other) : 1;
    *one /= common;
    *other /= common;
    return size * common;
  }
  return size;
}

/* Factors that both shapes begin or end with stay in place, and a gather moves the rest. */
Value reshape_padded(const Padding *padding, Value x, Dims from, Dims to) {
  Builder *b = padding->b;
  Dims shape = padded_sizes(padding, to), source = factors_of(padding, from),
       target = factors_of(padding, to);
  if (dims_equal(source, target)) return ir_reshape(b, x, shape);
  int64_t after = take_common_end(padding, &source, &target), before = 1;
  while (source.count && target.count && source.at[0] == target.at[0]) {
    before *= bounds_padded_size(padding->bounds, source.at[0]);
    source = dims_remove(source, 0);
    target = dims_remove(target, 0);
  }
  int64_t old_length = dims_product(padded_sizes(padding, source));
  int64_t new_length = dims_product(padded_sizes(padding, target));
  if (old_length > INT32_MAX || new_length > INT32_MAX)
    return builder_fail(b, TT_DECLINED, "a reshape moves too many elements");
  x = ir_reshape(b, x, DIMS(before, old_length, after));
  x = are_packed(source) && are_packed(target)
          ? with_length(b, x, 1, new_length)
          : ir_take(b, x, 1,
                    to_padded_positions(padding, source, to_real_positions(padding, target)));
  return ir_reshape(b, x, shape);
}

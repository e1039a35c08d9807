#include "ops/view.h"

#include "ops/geometry.h"
#include "ops/reinterpret.h"

/* A strided slice of an array reshaped to `frame`, whose axis i steps over units[i] elements. */
typedef struct Box {
  Dims frame, units, starts, sizes, steps;
} Box;

typedef struct View {
  Draft *draft;
  Builder *b;
  int index;
  const TtTensor *tensor;
  Geometry geometry;
  int64_t count;   /* elements of the view's dtype in the storage */
  int64_t extent;  /* elements from the view's first to its last */
  Dims axes;       /* those that move through the storage, major first */
  Geometry moving; /* their sizes and strides */
  bool offset_moves;
} View;

static int64_t box_span(const Box *box, int axis) {
  return (box->sizes.at[axis] - 1) * box->steps.at[axis] + 1;
}

/* Each stride opens an axis of the frame at the largest unit that divides both it and the axis
 * before. The view is a box if it then stays inside every axis. */
static bool find_box(const Geometry *moving, int64_t count, int64_t offset, Box *box) {
  Geometry all = *moving;
  if (!all.shape.count || all.strides.at[all.shape.count - 1] != 1)
    all = (Geometry){dims_append(all.shape, 1), dims_append(all.strides, 1)};
  if (all.shape.count == TT_MAX_RANK) return false;
  *box = (Box){all.shape, all.shape, all.shape, all.shape, all.shape};
  int64_t outer = count;
  for (int i = 0; i < all.shape.count; i++) {
    int64_t unit = greatest_divisor(outer, all.strides.at[i]);
    box->units.at[i] = unit;
    box->frame.at[i] = outer / unit;
    box->steps.at[i] = all.strides.at[i] / unit;
    box->starts.at[i] = offset / unit % box->frame.at[i];
    if (box->starts.at[i] + box_span(box, i) > box->frame.at[i]) return false;
    outer = unit;
  }
  return true;
}

/* Adds the stored array's own axes that the view only selects from. Without them the frame would
 * merge axes, which costs a relayout on a TPU. */
static Geometry with_selected_axes(const Geometry *moving, Dims stored_shape) {
  Geometry all = *moving;
  Dims strides = strides_for_format(stored_shape, TT_CONTIGUOUS);
  for (int i = 0; i < strides.count; i++) {
    if (stored_shape.at[i] == 1 || dims_contain(all.strides, strides.at[i])) continue;
    int place = 0;
    while (place < all.strides.count && all.strides.at[place] > strides.at[i]) place++;
    if (place < all.shape.count && all.shape.at[place] * all.strides.at[place] > strides.at[i])
      continue;
    all = (Geometry){dims_insert(all.shape, place, 1),
                     dims_insert(all.strides, place, strides.at[i])};
  }
  return all;
}

/* As a diagonal is. Its step follows the size, and a slice's step cannot vary in a bounded program.
 */
static bool is_skewed(const View *view, Value base, const Box *box) {
  int64_t row = size_of(view->b, base, -1);
  for (int i = 0; i < box->steps.count; i++) {
    int64_t stride = box->steps.at[i] * box->units.at[i];
    if (box->sizes.at[i] > 1 && box->steps.at[i] > 1 && stride > row && stride % row) return true;
  }
  return false;
}

static bool find_box_in_storage(const View *view, Value base, Box *box) {
  Geometry refined = with_selected_axes(&view->moving, shape_of(view->b, base));
  return find_box(&refined, view->count, view->tensor->offset, box) ||
         find_box(&view->moving, view->count, view->tensor->offset, box);
}

static DType index_dtype(const View *view) { return view->count <= INT32_MAX ? TT_I32 : TT_I64; }

/* Where the box starts on each axis, at run time if it is placed by an offset that moves. That goes
 * for an axis that it fills too, so that its structure is the same for sizes where it does not. */
static void box_starts(const View *view, const Box *box, bool moves, Value *starts) {
  for (int i = 0; i < box->frame.count; i++) {
    int64_t unit = box->units.at[i], size = box->frame.at[i], room = size - box_span(box, i);
    if (moves) draft_ask(view->draft, (Guard){GUARD_START_AT_MOST, view->index, unit, size, room});
    Source start = {SOURCE_START, view->index, TT_I32, .number = unit, .modulus = size};
    starts[i] = moves && size > 1 ? draft_parameter(view->draft, start)
                                  : ir_int(view->b, index_dtype(view), box->starts.at[i]);
  }
}

/* The smallest unstrided box around this one. */
static Value read_span(const View *view, Value array, const Box *box, bool moves) {
  Dims spans = box->sizes, limits = box->sizes;
  for (int i = 0; i < spans.count; i++) {
    spans.at[i] = box_span(box, i);
    limits.at[i] = box->starts.at[i] + spans.at[i];
  }
  array = ir_reshape(view->b, array, box->frame);
  if (!moves) return ir_slice(view->b, array, box->starts, limits, dims_filled(spans.count, 1));
  Value starts[TT_MAX_RANK];
  box_starts(view, box, true, starts);
  return ir_dynamic_slice(view->b, array, starts, spans);
}

static Value read_box(const View *view, Value array, const Box *box, bool moves) {
  Value span = read_span(view, array, box, moves);
  return ir_slice(view->b, span, dims_filled(box->steps.count, 0), shape_of(view->b, span),
                  box->steps);
}

static Value write_box(const View *view, Value array, const Box *box, bool moves, Value update) {
  Builder *b = view->b;
  update = ir_reshape(b, update, box->sizes);
  Dims gaps = box->steps, none = dims_filled(gaps.count, 0);
  for (int i = 0; i < gaps.count; i++) gaps.at[i] = box->sizes.at[i] > 1 ? gaps.at[i] - 1 : 0;
  if (!dims_equal(gaps, none)) {
    Value everywhere = ir_full(b, TT_BOOL, box->sizes, 1);
    update = ir_select(b, ir_pad(b, everywhere, ir_int(b, TT_BOOL, 0), none, none, gaps),
                       ir_pad(b, update, ir_like(b, update, 0), none, none, gaps),
                       read_span(view, array, box, moves));
  }
  Value starts[TT_MAX_RANK];
  box_starts(view, box, moves, starts);
  return ir_dynamic_update(b, ir_reshape(b, array, box->frame), update, starts);
}

/* A view that is no box of the whole storage may be one of the flat window that it spans, as a
 * parameter is in a flat buffer. */
static Box window_of(const View *view) {
  return (Box){DIMS(view->count), DIMS(1), DIMS(view->tensor->offset), DIMS(view->extent), DIMS(1)};
}

static bool find_box_in_window(const View *view, Box *box) {
  int64_t rounded = view->moving.shape.at[0] * view->moving.strides.at[0];
  return rounded >= view->extent && find_box(&view->moving, rounded, 0, box);
}

static Value with_count(Builder *b, Value x, int64_t count) {
  return reinterpret(b, x, dtype_of(b, x), count);
}

static Value positions_in_window(const View *view) {
  Builder *b = view->b;
  DType dtype = index_dtype(view);
  Value positions = ir_int(b, dtype, 0);
  for (int i = 0; i < view->axes.count; i++) {
    Value stride = ir_int(b, dtype, view->moving.strides.at[i]);
    positions = ir_add(b, positions, ir_mul(b, ir_iota(b, dtype, view->moving.shape, i), stride));
  }
  return positions;
}

/* Both deal in the view's moving axes, major first. */
static Value read_part(const View *view, Value base) {
  Box box, window = window_of(view);
  bool is_box = find_box_in_storage(view, base, &box);
  if (is_box && !is_skewed(view, base, &box)) return read_box(view, base, &box, view->offset_moves);
  Value flat = read_box(view, base, &window, view->offset_moves);
  if (is_box || !find_box_in_window(view, &box))
    return ir_take(view->b, flat, 0, positions_in_window(view));
  return read_box(view, with_count(view->b, flat, dims_product(box.frame)), &box, false);
}

static Value write_part(const View *view, Value base, Value update) {
  Builder *b = view->b;
  Box box, window = window_of(view);
  bool is_box = find_box_in_storage(view, base, &box);
  if (is_box && !is_skewed(view, base, &box))
    return write_box(view, base, &box, view->offset_moves, update);
  Value flat = read_box(view, base, &window, view->offset_moves);
  if (!is_box && find_box_in_window(view, &box)) {
    flat = write_box(view, with_count(b, flat, dims_product(box.frame)), &box, false, update);
    flat = with_count(b, flat, view->extent);
  } else {
    flat = ir_put(b, SCATTER_REPLACE, flat, 0, positions_in_window(view), update);
  }
  return write_box(view, base, &window, view->offset_moves, flat);
}

/* False if there is nothing to do: the view is empty or lies outside its storage. */
static bool view_initialize(View *view, Draft *draft, int index) {
  const Operand *operand = &draft->operands->tensors.items[index];
  const TtTensor *tensor = operand->tensor;
  *view = (View){draft, draft->b, index, tensor, geometry_of(tensor)};
  view->count = operand->storage_bytes / dtype_bytes(tensor->dtype);
  view->extent = geometry_extent(&view->geometry);
  if (!view->extent || builder_failed(view->b)) return false;
  if (tensor->offset + view->extent > view->count) {
    builder_fail(
        view->b, TT_RUNTIME_ERROR,
        "a tensor of size %s at offset %lld is out of bounds for its storage of %lld bytes",
        dims_text(view->geometry.shape).text, (long long)tensor->offset,
        (long long)operand->storage_bytes);
    return false;
  }
  Dims order = geometry_order(&view->geometry);
  for (int i = 0; i < order.count; i++)
    if (tensor->sizes[order.at[i]] > 1 && tensor->strides[order.at[i]])
      view->axes = dims_append(view->axes, order.at[i]);
  view->moving.shape = dims_pick(view->geometry.shape, view->axes);
  view->moving.strides = dims_pick(view->geometry.strides, view->axes);
  view->offset_moves = operand->offset_moves && index_dtype(view) == TT_I32;
  if (view->offset_moves)
    draft_ask(draft, (Guard){GUARD_START_AT_MOST, index, 1, INT64_MAX, view->count - view->extent});
  else
    draft_fix_offset(draft, index);
  return true;
}

static bool covers_storage(const View *view) {
  return view->extent == view->count && geometry_is_dense(&view->geometry);
}

static Dims physical_order(const Geometry *geometry) {
  if (geometry_has_format(geometry, TT_CONTIGUOUS)) return dims_range(0, geometry->shape.count);
  return geometry_order(geometry);
}

/* Its own inverse, so it serves reads and writes. */
static Value apply_bits(Builder *b, const TtTensor *tensor, Value x) {
  if (tensor->is_conjugate && dtype_is(tensor->dtype, KIND_COMPLEX))
    x = ir_complex(b, ir_real(b, x), ir_neg(b, ir_imag(b, x)));
  return tensor->is_negative ? ir_neg(b, x) : x;
}

/* The order in which the view has its moving axes. */
static Dims logical_order(const View *view) {
  Dims ranks = view->axes;
  for (int i = 0; i < ranks.count; i++) {
    ranks.at[i] = 0;
    for (int j = 0; j < ranks.count; j++) ranks.at[i] += view->axes.at[j] < view->axes.at[i];
  }
  return dims_inverse(ranks);
}

Value view_read(Draft *draft, int index, Value stored) {
  View view;
  Builder *b = draft->b;
  if (!view_initialize(&view, draft, index) || !stored)
    return ir_full(b, view.tensor->dtype, view.geometry.shape, 0);
  Dims shape = view.geometry.shape;
  Value x = reinterpret(b, stored, view.tensor->dtype, view.count);
  if (covers_storage(&view)) {
    Dims order = physical_order(&view.geometry);
    x = ir_transpose(b, ir_reshape(b, x, dims_pick(shape, order)), dims_inverse(order));
  } else {
    Dims order = logical_order(&view);
    x = ir_transpose(b, ir_reshape(b, read_part(&view, x), view.moving.shape), order);
    x = geometry_is_expanded(&view.geometry)
            ? ir_broadcast(b, x, shape, dims_pick(view.axes, order))
            : ir_reshape(b, x, shape);
  }
  return apply_bits(b, view.tensor, x);
}

Value view_lay_out(Builder *b, Value x, Dims strides) {
  return ir_transpose(b, x, physical_order(&(Geometry){shape_of(b, x), strides}));
}

static Value keep_moving_axes(const View *view, Value update) {
  Dims order = logical_order(view);
  for (int axis = 0; axis < view->tensor->rank; axis++)
    if (!view->tensor->strides[axis]) update = ir_narrow(view->b, update, axis, 0, 1);
  update = ir_reshape(view->b, update, dims_pick(view->moving.shape, order));
  return ir_transpose(view->b, update, dims_inverse(order));
}

static Value write_into(const View *view, Value stored, Value update) {
  Builder *b = view->b;
  DType dtype = view->tensor->dtype;
  update = keep_moving_axes(view, update);
  if (!stored) return write_part(view, ir_full(b, dtype, DIMS(view->count), 0), update);
  /* Bytes of another type need not be valid booleans or floats, and must come through unchanged. */
  if (dtype_of(b, stored) != dtype && dtype_is(dtype, KIND_BOOLEAN | KIND_FLOAT) &&
      dtype_real(dtype_of(b, stored)) != dtype) {
    dtype = dtype_unsigned(dtype_bytes(dtype));
    update = reinterpret(b, update, dtype, numel_of(b, update));
  }
  Value base = reinterpret(b, stored, dtype, view->count);
  Value written = write_part(view, base, update);
  return rank_of(b, base) > 1 ? ir_reshape(b, written, shape_of(b, base)) : written;
}

static Dims without_unit_axes(Dims shape) {
  Dims kept = NO_DIMS;
  for (int i = 0; i < shape.count; i++)
    if (shape.at[i] != 1) kept = dims_append(kept, shape.at[i]);
  return kept;
}

Value view_write(Draft *draft, int index, Value stored, Value update) {
  View view;
  Builder *b = draft->b;
  if (!view_initialize(&view, draft, index)) return stored;
  update = apply_bits(b, view.tensor, update);
  Value written = covers_storage(&view) ? view_lay_out(b, update, view.geometry.strides)
                                        : write_into(&view, stored, update);
  int64_t bytes = draft->operands->tensors.items[index].storage_bytes;
  int64_t covered = view.count * dtype_bytes(view.tensor->dtype);
  /* A gradient is often a view that drops unit axes. Keeping them keeps later signatures too. */
  if (stored && dtype_of(b, stored) == dtype_of(b, written) &&
      dims_equal(without_unit_axes(shape_of(b, stored)), without_unit_axes(shape_of(b, written))))
    written = ir_reshape(b, written, shape_of(b, stored));
  if (covered == bytes || !stored) return written;
  /* The storage ends in a fraction of an element. */
  Value old_bytes = ir_flatten(b, reinterpret(b, stored, TT_U8, bytes));
  Value parts[] = {ir_flatten(b, reinterpret(b, written, TT_U8, covered)),
                   ir_narrow(b, old_bytes, 0, covered, bytes - covered)};
  return ir_concat(b, parts, 2, 0);
}

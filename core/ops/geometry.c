#include "ops/geometry.h"

#include "base/dtype.h"

Geometry geometry_of(const TtTensor *tensor) {
  return (Geometry){dims_from(tensor->sizes, tensor->rank),
                    dims_from(tensor->strides, tensor->rank)};
}

static void swap(int64_t *first, int64_t *second) {
  int64_t kept = *first;
  *first = *second;
  *second = kept;
}

Dims geometry_order(const Geometry *geometry) {
  const int64_t *strides = geometry->strides.at;
  Dims order = dims_range(0, geometry->shape.count);
  for (int i = 1; i < order.count; i++)
    for (int j = i; j > 0 && strides[order.at[j - 1]] < strides[order.at[j]]; j--)
      swap(&order.at[j - 1], &order.at[j]);
  return order;
}

int64_t geometry_extent(const Geometry *geometry) {
  int64_t extent = 1;
  for (int i = 0; i < geometry->shape.count; i++) {
    if (!geometry->shape.at[i]) return 0;
    extent += (geometry->shape.at[i] - 1) * geometry->strides.at[i];
  }
  return extent;
}

/* Whether the elements lie side by side when the axes are taken in this order, major first. */
static bool is_packed(const Geometry *geometry, Dims order) {
  int64_t expected = 1;
  for (int i = order.count - 1; i >= 0; i--) {
    int64_t size = geometry->shape.at[order.at[i]];
    if (size != 1 && geometry->strides.at[order.at[i]] != expected) return false;
    expected *= size;
  }
  return true;
}

static bool is_empty(const Geometry *geometry) { return dims_contain(geometry->shape, 0); }

bool geometry_is_dense(const Geometry *geometry) {
  return is_empty(geometry) || is_packed(geometry, geometry_order(geometry));
}

bool geometry_is_expanded(const Geometry *geometry) {
  for (int i = 0; i < geometry->shape.count; i++)
    if (geometry->shape.at[i] > 1 && geometry->strides.at[i] == 0) return !is_empty(geometry);
  return false;
}

static TtMemoryFormat channels_last_for(int rank) {
  if (rank == 4) return TT_CHANNELS_LAST;
  return rank == 5 ? TT_CHANNELS_LAST_3D : TT_CONTIGUOUS;
}

static Dims format_order(int rank, TtMemoryFormat format) {
  if (format == TT_CONTIGUOUS || format != channels_last_for(rank)) return dims_range(0, rank);
  return dims_append(dims_remove(dims_range(0, rank), 1), 1);
}

bool geometry_has_format(const Geometry *geometry, TtMemoryFormat format) {
  int rank = geometry->shape.count;
  if (format == TT_CONTIGUOUS && is_empty(geometry)) return true;
  if (format != TT_CONTIGUOUS && format != channels_last_for(rank)) return false;
  return is_packed(geometry, format_order(rank, format));
}

TtMemoryFormat geometry_suggested_format(const Geometry *geometry) {
  TtMemoryFormat format = channels_last_for(geometry->shape.count);
  const int64_t *sizes = geometry->shape.at, *strides = geometry->strides.at;
  if (format == TT_CONTIGUOUS || strides[1] == 0) return TT_CONTIGUOUS;
  Dims order = format_order(geometry->shape.count, format);
  int64_t least = strides[1];
  for (int i = order.count - 1; i >= 0; i--) {
    int64_t axis = order.at[i];
    /* Where both formats describe the strides, as for N111, PyTorch takes the contiguous one. */
    bool is_ambiguous = axis == 0 && least == strides[1];
    if (sizes[axis] == 0 || strides[axis] < least || is_ambiguous) return TT_CONTIGUOUS;
    least = strides[axis] * sizes[axis];
  }
  return format;
}

static Dims strides_in_order(Dims shape, Dims order) {
  Dims strides = shape;
  uint64_t next = 1; /* wraps only for an empty tensor of absurd sizes */
  for (int i = order.count - 1; i >= 0; i--) {
    int64_t size = shape.at[order.at[i]];
    strides.at[order.at[i]] = (int64_t)next;
    next *= size > 1 ? (uint64_t)size : 1;
  }
  return strides;
}

Dims strides_for_format(Dims shape, TtMemoryFormat format) {
  return strides_in_order(shape, format_order(shape.count, format));
}

static int64_t broadcast_stride(const Geometry *input, const Dims *shape, int64_t axis) {
  int64_t own = axis - (shape->count - input->shape.count);
  if (own < 0 || input->shape.at[own] != shape->at[axis]) return 0;
  return input->strides.at[own];
}

/* Positive if `minor` should be the more major axis. The first input with an opinion decides. */
static int compare_axes(const Dims *shape, const Geometry *inputs, int count, int64_t minor,
                        int64_t major) {
  for (int i = 0; i < count; i++) {
    int64_t minor_stride = broadcast_stride(&inputs[i], shape, minor);
    int64_t major_stride = broadcast_stride(&inputs[i], shape, major);
    if (!minor_stride || !major_stride) continue;
    if (minor_stride != major_stride) return minor_stride > major_stride ? 1 : -1;
    if (shape->at[minor] > shape->at[major]) return 1;
  }
  return 0;
}

/* An insertion sort that looks past ties, since the comparison is not a total order. */
static Dims strides_following(Dims shape, const Geometry *inputs, int count) {
  Dims order = dims_range(0, shape.count);
  for (int first = order.count - 2; first >= 0; first--) {
    int moving = first;
    for (int other = first + 1; other < order.count; other++) {
      int comparison = compare_axes(&shape, inputs, count, order.at[other], order.at[moving]);
      if (comparison < 0) break;
      if (comparison == 0) continue;
      swap(&order.at[other], &order.at[moving]);
      moving = other;
    }
  }
  return strides_in_order(shape, order);
}

Dims strides_preserving(const Geometry *geometry) {
  if (geometry_is_dense(geometry)) return geometry->strides;
  return strides_following(geometry->shape, geometry, 1);
}

Dims strides_for_elementwise(Dims shape, const Geometry *inputs, int count) {
  bool contiguous = true, channels_last = true, alike = true;
  for (int i = 0; i < count; i++) {
    if (!dims_equal(inputs[i].shape, shape)) return strides_following(shape, inputs, count);
    contiguous &= geometry_has_format(&inputs[i], TT_CONTIGUOUS);
    channels_last &= geometry_has_format(&inputs[i], TT_CHANNELS_LAST);
    alike &= geometry_is_dense(&inputs[i]) && dims_equal(inputs[i].strides, inputs[0].strides);
  }
  if (contiguous) return strides_for_format(shape, TT_CONTIGUOUS);
  if (channels_last) return strides_for_format(shape, TT_CHANNELS_LAST);
  return alike ? inputs[0].strides : strides_following(shape, inputs, count);
}

Overlap tensors_overlap(const TtTensor *first, const TtTensor *second) {
  Geometry one = geometry_of(first), other = geometry_of(second);
  if (is_empty(&one) || is_empty(&other)) return OVERLAP_UNPROVEN;
  if (!geometry_is_dense(&one) || !geometry_is_dense(&other)) return OVERLAP_UNPROVEN;
  int64_t begin = first->offset * dtype_bytes(first->dtype);
  int64_t other_begin = second->offset * dtype_bytes(second->dtype);
  int64_t end = begin + dims_product(one.shape) * dtype_bytes(first->dtype);
  int64_t other_end = other_begin + dims_product(other.shape) * dtype_bytes(second->dtype);
  if (begin == other_begin && end == other_end && dims_equal(one.strides, other.strides))
    return OVERLAP_PLACE_FOR_PLACE;
  return begin < other_end && other_begin < end ? OVERLAP_IN_PART : OVERLAP_UNPROVEN;
}

/* Where the real elements of a padded axis lie. Private to this folder.
 *
 * An axis is "packed" when they come first. One that is a product of padded factors is not, and is
 * packed with a gather only for the primitives to which position matters. */
#ifndef TT_IR_PADDING_PADDED_AXES_H
#define TT_IR_PADDING_PADDED_AXES_H

#include "ir/padding/padding.h"

/* A set of axes, one bit each. */
typedef uint32_t AxisSet;
#define ALL_AXES UINT32_MAX
static inline bool has_axis(AxisSet axes, int64_t axis) { return axes >> axis & 1; }
AxisSet axis_set(Dims axes);

Dims extents_at(const Padding *padding, int position, int rank);

/* A variable, as a scalar that has its bits; and any size, or any number, as an int32. */
Value variable_value(const Padding *padding, int variable, DType dtype);
Value extent_value(const Padding *padding, Extent extent);
Value offset_value(const Padding *padding, int position);

/* A variable that is a table, packed, at its padded length. */
Value table_value(const Padding *padding, int variable, DType dtype);

/* For each element of the axis, its place among the real ones. */
Value real_positions(const Padding *padding, Extent extent);
bool is_packed(const Padding *padding, Extent extent);

/* Cuts or extends an axis at its end. */
Value with_length(Builder *b, Value x, int axis, int64_t length);

Value pack(const Padding *padding, Value x, Dims extents, AxisSet axes);

/* The reverse, from packed axes of any length. */
Value unpack(const Padding *padding, Value x, Dims extents, AxisSet axes);

/* Puts `filler`, a scalar or a tensor like x, in the padding of the axes, packed or not. */
Value mask(const Padding *padding, Value x, Dims extents, AxisSet axes, Value filler);
Value mask_packed(const Padding *padding, Value x, Dims extents, AxisSet axes, Value filler);

/* For each element of a window that begins at the real place `start`, where it lies in the whole
 * axis. The window's own padding lies out of range. */
Value window_positions(const Padding *padding, Extent whole, Extent window, Value start);

Value reshape_padded(const Padding *padding, Value x, Dims from, Dims to);

#endif

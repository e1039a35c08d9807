/* PyTorch's reasoning about sizes and strides. */
#ifndef TT_OPS_GEOMETRY_H
#define TT_OPS_GEOMETRY_H

#include "base/dims.h"

typedef struct Geometry {
  Dims shape, strides;
} Geometry;

Geometry geometry_of(const TtTensor *tensor);

/* The axes from the largest stride to the smallest. Equal strides keep their order. */
Dims geometry_order(const Geometry *geometry);

/* How many elements lie from the first that it touches to the last. */
int64_t geometry_extent(const Geometry *geometry);

bool geometry_is_dense(const Geometry *geometry); /* no gaps and no overlap, in any order */
bool geometry_is_expanded(const Geometry *geometry);
bool geometry_has_format(const Geometry *geometry, TtMemoryFormat format); /* is_contiguous */
TtMemoryFormat geometry_suggested_format(const Geometry *geometry);

Dims strides_for_format(Dims shape, TtMemoryFormat format);
Dims strides_preserving(const Geometry *geometry); /* those of empty_like */

/* The strides that TensorIterator gives to a new tensor of this shape. */
Dims strides_for_elementwise(Dims shape, const Geometry *inputs, int count);

typedef enum Overlap { OVERLAP_UNPROVEN, OVERLAP_PLACE_FOR_PLACE, OVERLAP_IN_PART } Overlap;

/* For two tensors over one storage. Like PyTorch, it judges only dense ones. */
Overlap tensors_overlap(const TtTensor *first, const TtTensor *second);

#endif

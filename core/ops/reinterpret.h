/* Seeing a storage's bytes as another dtype, as Tensor.view(dtype) and view_as_real do. */
#ifndef TT_OPS_REINTERPRET_H
#define TT_OPS_REINTERPRET_H

#include "ir/builder.h"

/* The first `count` elements of `dtype` in x's bytes, which are continued with zeros. The shape is
 * x's where that still fits, and otherwise unspecified. */
Value reinterpret(Builder *b, Value x, DType dtype, int64_t count);

#endif

/* What the forms of a convolution on the CPU share. Each form gives zero where it does not suit. */
#ifndef TT_IR_REWRITE_CPU_CONVOLUTIONS_H
#define TT_IR_REWRITE_CPU_CONVOLUTIONS_H

#include "ir/rewrite/rewrite.h"

/* A convolution whose operands and result are in PyTorch's layout. A kernel's gradient is one too:
 * its window is nearly as large as the image, and it has few outputs. */
typedef struct Plain {
  Value input, kernel;
  Convolution settings;
  Dims output_shape;
} Plain;

static inline Dims spatial_sizes(Dims shape) { return dims_slice(shape, 2, shape.count); }

/* These need no convolution from the compiler. A tap is one position in the window. */
Value depthwise_by_taps(Builder *b, const Plain *plain);
Value depthwise_by_outputs(Builder *b, const Plain *plain);
Value by_shifted_products(Builder *b, const Plain *plain);
Value by_overlapping_products(Builder *b, const Plain *plain);
Value by_patches(Builder *b, const Plain *plain);
Value by_patches_of_outputs(Builder *b, const Plain *plain);

#endif
